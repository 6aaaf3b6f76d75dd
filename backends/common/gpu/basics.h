// Helpers that the GPU kernels share (vector loads, warp and block reductions), built on a vendor's primitives.h.
//
// The primitives have SYCL's names: a subgroup is a warp (a wave, on AMD), local memory is shared memory (LDS), and an
// Item is a thread. item.stage() is an asynchronous 16-byte copy from global to shared memory (cp.async).
//
// A kernel is a struct of its arguments with kMaxThreads and `void operator()(Item) const`. It may start while the
// previous kernel still runs (programmatic dependent launch), so it must call item.await_previous_kernel() before it
// writes anything, reads what that kernel may write, or returns. Every thread of a warp must reach each shuffle, so
// tails are masked at the store and not by leaving early.
#pragma once

#include "operations.h"
#include "portable/arithmetic.h"
#include "primitives.h"

namespace strata {

constexpr float kLowestFloat = -3.4e38f;

// A Quad is four floats that move as one 16-byte access, like CUDA's float4.
struct alignas(16) Quad {
  float at[4];
};

template <class T>
STRATA_DEVICE T& as(void* address) {
  return *static_cast<T*>(address);
}
template <class T>
STRATA_DEVICE const T& as(const void* address) {
  return *static_cast<const T*>(address);
}

STRATA_DEVICE void add_scaled(Quad& sum, float factor, const Quad& quad) {
#pragma unroll
  for (int i = 0; i < 4; ++i) sum.at[i] = multiply_add(factor, quad.at[i], sum.at[i]);
}

STRATA_DEVICE Quad scaled(float factor, Quad quad) {
#pragma unroll
  for (float& element : quad.at) element *= factor;
  return quad;
}

// RMSNorm's first pass over four values: multiplies the norm's weights by them in place, and adds up their squares.
STRATA_DEVICE void norm_first_pass(const Quad& values, Quad& norm_weights, float& squares) {
  Quad weighted = norm_weights;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    squares = multiply_add(values.at[i], values.at[i], squares);
    weighted.at[i] *= values.at[i];
  }
  norm_weights = weighted;
}

// Loads elements [first, first + 4) of a row of any width, with zeros past its end.
STRATA_DEVICE Quad load_quad(const float* row, int first, int width) {
  if (width % 4 == 0) return first < width ? as<Quad>(row + first) : Quad{};
  Quad quad;
#pragma unroll
  for (int i = 0; i < 4; ++i) quad.at[i] = first + i < width ? row[first + i] : 0;
  return quad;
}

// A block asks for these bytes to be brought to the L2, and does not wait for them.
STRATA_DEVICE void prefetch_bytes(Item item, const uint8_t* start, int bytes) {
  constexpr int kLine = 128;
  for (int at = kLine * item.thread(); at < bytes; at += kLine * item.threads()) item.prefetch(start + at);
}

// A butterfly reduction. Each group of `lanes` threads (a power of two, up to a warp) gets its own result.
template <class Combine>
STRATA_DEVICE uint32_t reduce_lanes(Item item, uint32_t value, int lanes, Combine combine) {
#pragma unroll
  for (int mask = 1; mask < kSubgroup; mask *= 2)
    if (mask < lanes) value = combine(value, item.shuffle_xor(value, mask));
  return value;
}

STRATA_DEVICE float sum_lanes(Item item, float value, int lanes = kSubgroup) {
  const auto add = [](uint32_t a, uint32_t b) { return to_bits(from_bits(a) + from_bits(b)); };
  return from_bits(reduce_lanes(item, to_bits(value), lanes, add));
}

STRATA_DEVICE float max_lanes(Item item, float value, int lanes = kSubgroup) {
  const auto larger = [](uint32_t a, uint32_t b) { return to_bits(greater(from_bits(a), from_bits(b))); };
  return from_bits(reduce_lanes(item, to_bits(value), lanes, larger));
}

STRATA_DEVICE uint32_t sum_words(Item item, uint32_t value, int lanes) {
  return reduce_lanes(item, value, lanes, [](uint32_t a, uint32_t b) { return a + b; });
}

STRATA_DEVICE uint32_t max_words(Item item, uint32_t value, int lanes) {
  return reduce_lanes(item, value, lanes, [](uint32_t a, uint32_t b) { return greater(a, b); });
}

// Sums over groups of `threads`, which may span warps. `partials` is shared memory, a float for each warp of the block.
STRATA_DEVICE float sum_threads(Item item, float value, int threads, float* partials) {
  value = sum_lanes(item, value, threads);
  if (threads <= kSubgroup) return value;
  if (item.thread() % kSubgroup == 0) partials[item.thread() / kSubgroup] = value;
  item.barrier();
  const float* own = partials + (item.thread() & -threads) / kSubgroup;
  float sum = 0;
  for (int i = 0; i < threads / kSubgroup; ++i) sum += own[i];
  return sum;
}

}  // namespace strata

// Small tools that the kernels share, built on a vendor's primitives.
//
// A kernel is a struct of its arguments with kMaxThreads and `void operator()(Item) const`. It must call
// item.await_previous_kernel() before it writes anything, reads what that kernel may write, or returns.
// Every thread of a sub-group must reach each shuffle, so tails are masked at the store and not by leaving early.
#pragma once

#include "operations.h"
#include "portable/arithmetic.h"
#include "primitives.h"

namespace strata {

constexpr float kLowestFloat = -3.4e38f;

// Four floats that move as one 16-byte access.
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

// A norm's first pass over four values: multiplies their gains by them, and adds up their squares.
STRATA_DEVICE void norm_first_pass(const Quad& values, Quad& norm_weights, float& squares) {
  Quad weighted = norm_weights;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    squares = multiply_add(values.at[i], values.at[i], squares);
    weighted.at[i] *= values.at[i];
  }
  norm_weights = weighted;
}

// Elements [first, first + 4) of a row of any width, with zeros beyond its end.
STRATA_DEVICE Quad load_quad(const float* row, int first, int width) {
  if (width % 4 == 0) return first < width ? as<Quad>(row + first) : Quad{};
  Quad quad;
#pragma unroll
  for (int i = 0; i < 4; ++i) quad.at[i] = first + i < width ? row[first + i] : 0;
  return quad;
}

// Each run of `lanes` threads (a power of two, up to a sub-group) gets its own total.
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

// sum_lanes for runs of several sub-groups. `partials` is local memory, a float for each sub-group of the block.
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

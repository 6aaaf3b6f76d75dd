// GEMV of float weights by a decode batch of unquantised tokens. op.lanes threads, up to a whole block, share a row: a
// router has only as many rows as there are experts, and would otherwise leave most of the GPU idle.
#pragma once

#include "gpu/gemv.h"

namespace strata {

// Loads 16 bytes of weights. They are zero past the row's end, as the activations are.
template <class Type>
STRATA_DEVICE Words<4> load_run(const uint8_t* row, int first, int columns) {
  constexpr int kRun = 16 / Type::kBytes;
  if (columns % kRun == 0) return first < columns ? as<Words<4>>(row + first * Type::kBytes) : Words<4>{};
  Words<4> run{};
  const auto* stored = reinterpret_cast<const typename Type::Stored*>(row) + first;
#pragma unroll
  for (int i = 0; i < kRun; ++i)
    if (first + i < columns) run.word[i * Type::kBytes / 4] |= uint32_t(stored[i]) << i * Type::kBytes % 4 * 8;
  return run;
}

template <class Type>
STRATA_DEVICE float run_value(const Words<4>& run, int i) {
  return Type::value(run[i * Type::kBytes / 4] >> i * Type::kBytes % 4 * 8);
}

template <class Type, int Tokens>
struct FloatGemv {
  static constexpr int kTokens = Tokens;
  static constexpr int kRun = 16 / Type::kBytes;  // weights in one load
  static constexpr int kInFlight = 4;

  int tile_rows;

  static STRATA_DEVICE float add_run(float sum, const Words<4>& run, const float* x) {
#pragma unroll
    for (int quad = 0; quad < kRun; quad += 4) {
      const Quad values = as<Quad>(x + quad);
#pragma unroll
      for (int i = quad; i < quad + 4; ++i) sum = multiply_add(run_value<Type>(run, i), values.at[i % 4], sum);
    }
    return sum;
  }

  STRATA_DEVICE void operator()(Item item, const ops::Gemv& op, const GemvTile<Tokens>& tile) const {
    const int lane = item.thread() & (op.lanes - 1), row = tile.first_row + item.thread() / op.lanes;
    const int columns = op.input.width, stride = op.lanes * kRun;
    const uint8_t* weights = tile.matrix + int64_t(lesser(row, tile.rows - 1)) * row_bytes<Type>(columns);
    float sums[Tokens] = {};

    for (int start = 0; start < columns; start += kInFlight * stride) {
      const int first = start + lane * kRun;
      Words<4> runs[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) runs[i] = load_run<Type>(weights, first + i * stride, columns);
      item.await_previous_kernel();
#pragma unroll
      for (int t = 0; t < Tokens; ++t) {
        if (t > 0 && t >= tile.count) continue;  // with `break`, clang holds all tokens' values at once, and spills
        const float* x = values_row(op.input, tile.input[t]);
        // Zero weights past the end multiply the row's first values. Without a branch, the loads issue together.
#pragma unroll
        for (int i = 0; i < kInFlight; ++i)
          sums[t] = add_run(sums[t], runs[i], x + (first + i * stride < columns ? first + i * stride : 0));
      }
    }

    float* partials = &as<float>(item.local_memory());
#pragma unroll
    for (int t = 0; t < Tokens; ++t) {
      if (t > 0 && t >= tile.count) break;
      const float sum = sum_threads(item, sums[t], op.lanes, partials + t * (op.threads / kSubgroup));
      if (lane == 0) tile.store(op, t, row, sum);
    }
    if (op.lanes > kSubgroup) item.barrier();  // the next batch reuses the partials
  }

  static void enqueue(Queue& queue, const ops::Gemv& op) {
    launch_gemv(queue, op, FloatGemv{op.threads / op.lanes}, Tokens * op.threads / kSubgroup * sizeof(float));
  }
};

}  // namespace strata

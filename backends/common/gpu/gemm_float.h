// GEMM of float weights by a prefill chunk, on matrix cores.
//
// A router's near-ties need more than bfloat16's 8 bits. So each operand is split into a bfloat16 and the bfloat16 of
// its rounding error, and three of their four products are summed (bf16x3): 16 bits, with float32's range. The next
// columns are prefetched into registers while these are multiplied.
#pragma once

#include <type_traits>

#include "gpu/gemm.h"
#include "gpu/gemv_float.h"

namespace strata {

template <class Type, int Tokens>
struct FloatGemm {
  using Sums = GemmAccumulators<Tokens>;
  static constexpr int kTokens = Tokens, kRows = Sums::kRows, kThreads = Sums::kThreads, kMaxThreads = kThreads;
  static constexpr bool kSplitsWeights = !std::is_same_v<Type, BF16>;
  static constexpr int kStep = Tokens == ops::kTileTokens ? 32 : 64, kLine = kStep + 8;
  static constexpr int kRun = 16 / Type::kBytes, kRowRuns = kStep / kRun, kTokenQuads = kStep / 4;

  struct Local {
    uint16_t weights[2][kRows][kLine], tokens[2][Tokens][kLine];  // the bfloat16s, then their rounding errors
    typename Sums::Places places;
  };

  // One thread's part of the prefetched columns.
  struct Loaded {
    Words<4> weights[kRows * kRowRuns / kThreads];
    Quad tokens[Tokens * kTokenQuads / kThreads];
  };

  static STRATA_DEVICE const void* input_row(const ops::Activations& input, int row) { return values_row(input, row); }

  static STRATA_DEVICE Loaded load(Item item, const Local& local, const ops::Activations& input, TileRows rows,
                                   int count, int first) {
    Loaded loaded;
    const auto load_weights = [&](int columns) {
#pragma unroll
      for (uint32_t n = 0, i = item.thread(); n < kRows * kRowRuns / kThreads; ++n, i += kThreads) {
        const uint8_t* const row = rows.boundary + rows.skew + lesser<int>(i / kRowRuns, rows.count - 1) * rows.stride;
        loaded.weights[n] = load_run<Type>(row, first + i % kRowRuns * kRun, columns);
      }
    };
    // When the width is known to be a multiple of kRun, the loads have no branches between them, and issue together.
    input.width % kRun ? load_weights(input.width) : load_weights(input.width / kRun * kRun);
#pragma unroll
    for (uint32_t n = 0, i = item.thread(); n < Tokens * kTokenQuads / kThreads; ++n, i += kThreads) {
      const int token = i / kTokenQuads, column = first + i % kTokenQuads * 4;
      const bool exists = token < count && column < input.width;
      loaded.tokens[n] = exists ? as<Quad>(local.places.inputs[token] + 4 * column) : Quad{};
    }
    return loaded;
  }

  static STRATA_DEVICE void split(const Quad& values, uint16_t* rounded, uint16_t* lost) {
    Words<2> pairs, rests;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const float low = values.at[2 * i], high = values.at[2 * i + 1];
      pairs.word[i] = to_bfloats(low, high);
      rests.word[i] = to_bfloats(low - from_bits(pairs[i] << 16), high - from_bits(pairs[i] & 0xFFFF0000));
    }
    as<Words<2>>(rounded) = pairs, as<Words<2>>(lost) = rests;
  }

  static STRATA_DEVICE void lay_out(Item item, Local& local, const Loaded& loaded) {
#pragma unroll
    for (uint32_t n = 0, i = item.thread(); n < kRows * kRowRuns / kThreads; ++n, i += kThreads) {
      const uint32_t row = i / kRowRuns, column = i % kRowRuns * kRun;
      if constexpr (!kSplitsWeights) as<Words<4>>(&local.weights[0][row][column]) = in_registers(loaded.weights[n]);
#pragma unroll
      for (int at = 0; kSplitsWeights && at < kRun; at += 4) {
        Quad values;
#pragma unroll
        for (int k = 0; k < 4; ++k) values.at[k] = run_value<Type>(loaded.weights[n], at + k);
        split(values, &local.weights[0][row][column + at], &local.weights[1][row][column + at]);
      }
    }
#pragma unroll
    for (uint32_t n = 0, i = item.thread(); n < Tokens * kTokenQuads / kThreads; ++n, i += kThreads) {
      const uint32_t token = i / kTokenQuads, column = i % kTokenQuads * 4;
      split(loaded.tokens[n], &local.tokens[0][token][column], &local.tokens[1][token][column]);
    }
  }

  static STRATA_DEVICE void add_all(Item item, Local& local, const ops::Activations& input, TileRows rows, int count,
                                    Sums& sums) {
    item.barrier();  // local.places is now filled
    Loaded loaded = load(item, local, input, rows, count, 0);
#pragma unroll 1
    for (int first = 0; first < input.width; first += kStep) {
      lay_out(item, local, loaded);
      item.barrier();
      if (first + kStep < input.width) loaded = load(item, local, input, rows, count, first + kStep);
      // The loop takes 32 columns at a time, so that the order of summation is the same for every kStep.
#pragma unroll 1
      for (int column = 0; column < kStep; column += 32)
#pragma unroll
        for (int term = 0; term < 2 + kSplitsWeights; ++term)
          sums.template add<32, kLine, kLine>(item, &local.weights[term / 2][0][column],
                                              &local.tokens[term % 2][0][column], count);
      item.barrier();
    }
  }
};

}  // namespace strata

// GEMM of quantised weights by a prefill chunk, on matrix cores.
//
// A block copies 256 columns of raw GGUF blocks to shared memory at a time, and dequantises them to bfloat16, 64 at a
// time. With the scales folded into the weights, the accumulators never leave the matrix cores, and every type is the
// same from there on. Several blocks share an SM, and one's arithmetic hides another's latency.
#pragma once

#include "gpu/gemm.h"

namespace strata {

// Dequantises eight weights of a unit. A code placed in the mantissa of 2^15 becomes a float without a conversion.
STRATA_DEVICE Words<4> bfloat_octet(const Unit& unit, int octet) {
  constexpr float kPlacedZero = 32768 + 128;
  const float scale = unit.scale[octet / 2], offset = multiply_add(-kPlacedZero, scale, unit.offset[octet / 2]);
  const auto weight = [&](int i) {
    const uint32_t placed = pick_bytes(unit.codes[i / 4] ^ 0x80808080, 0x47000000, 0x7404 | i % 4 << 4);
    return multiply_add(from_bits(placed), scale, offset);
  };
  Words<4> pairs;
#pragma unroll
  for (int i = 0; i < 4; ++i) pairs.word[i] = to_bfloats(weight(8 * octet + 2 * i), weight(8 * octet + 2 * i + 1));
  return pairs;
}

template <class Type, int Tokens>
struct QuantisedGemm {
  using Sums = GemmAccumulators<Tokens>;
  static constexpr int kTokens = Tokens, kRows = Sums::kRows, kThreads = Sums::kThreads;
  // This is more than are launched, to cap registers so that four blocks fit an SM.
  static constexpr int kMaxThreads = 512;
  static constexpr int kStepUnits = 2, kStepColumns = kStepUnits * kUnitWeights, kPieceUnits = 8;
  // A short tile loads more columns of its tokens at a time. It has little arithmetic to hide latency, so it waits less
  // often.
  static constexpr int kTokenUnits = kStepUnits * ops::kTileTokens / Tokens,
                       kTokenRuns = kTokenUnits * kUnitWeights / 8;
  static constexpr int kWeightLine = kStepColumns + 8, kTokenLine = kTokenUnits * kUnitWeights + 8;
  static constexpr int kRawRuns = divide_up(unit_bytes<Type>(kPieceUnits) + kStagingSlack<Type>, 16);

  struct Local {
    Words<4> raw[kRows][kRawRuns];
    uint16_t weights[kRows][kWeightLine];
    uint16_t tokens[Tokens][kTokenLine];
    typename Sums::Places places;
  };

  static STRATA_DEVICE int start_of(TileRows rows, int row, int unit) {
    return rows.skew + row * rows.stride + unit_bytes<Type>(unit);
  }

  static STRATA_DEVICE const void* input_row(const ops::Activations& input, int row) { return rounded_row(input, row); }

  // A thread copies the same 16 bytes of every kRowsAtOnce'th row, which keeps its address arithmetic small.
  static STRATA_DEVICE void stage_raw(Item item, Local& local, TileRows rows, int first, int units) {
    constexpr int kRowsAtOnce = kThreads / kRawRuns;
    const int own_row = uint32_t(item.thread()) / kRawRuns, run = uint32_t(item.thread()) % kRawRuns;
    const int bytes = own_row < kRowsAtOnce ? unit_bytes<Type>(lesser(kPieceUnits, units - first)) : -16;
    int start = start_of(rows, own_row, first);
#pragma unroll
    for (int row = 0; row < kRows; row += kRowsAtOnce, start += kRowsAtOnce * rows.stride) {
      const int skew = kBlockAlignment<Type> == 16 ? 0 : start & 15;
      if (own_row + row < rows.count && 16 * run - skew < bytes)
        item.stage(&local.raw[own_row + row][run], rows.boundary + uint32_t(start - skew + 16 * run));
    }
  }

  // Rows past the last token keep stale values, which reach only their own accumulators. Columns past the end repeat
  // the last valid ones, and are multiplied by weights of zero.
  static STRATA_DEVICE void stage_tokens(Item item, Local& local, const ops::Activations& input, int count, int first) {
    const uint32_t run = uint32_t(item.thread()) % kTokenRuns, line = uint32_t(item.thread()) / kTokenRuns;
    const uint32_t at = 2 * lesser<int>(first * kUnitWeights + 8 * run, input.width - 8);
#pragma unroll
    for (int token = line, i = 0; i < Tokens * kTokenRuns / kThreads; ++i, token += kThreads / kTokenRuns) {
      if (token >= count) break;
      item.stage(&local.tokens[token][8 * run], local.places.inputs[token] + at);
    }
  }

  static STRATA_DEVICE void decode(Item item, Local& local, TileRows rows, uint32_t first, int units) {
#pragma unroll 1
    for (uint32_t done = 0; done < kRows * kStepUnits; done += kThreads) {
      const uint32_t i = done + item.thread();
      if (kThreads > kRows * kStepUnits && i >= kRows * kStepUnits) break;
      const uint32_t row = i % kRows, step_unit = i / kRows, unit = first % kPieceUnits + step_unit;
      const int skew = kBlockAlignment<Type> == 16 ? 0 : start_of(rows, row, first - first % kPieceUnits) & 15;
      const StagedBlock<kBlockAlignment<Type>> block{&as<uint8_t>(local.raw[row]), skew + unit_bytes<Type>(unit)};
      Unit weights = Type::decode(block, unit % kUnitsInBlock<Type>);
      if (Type::kWeights < kStepColumns && first + step_unit >= uint32_t(units)) weights.set_scale(0);
#pragma unroll
      for (int octet = 0; octet < 4; ++octet)
        as<Words<4>>(&local.weights[row][step_unit * kUnitWeights + 8 * octet]) = bfloat_octet(weights, octet);
    }
  }

  static STRATA_DEVICE void add_all(Item item, Local& local, const ops::Activations& input, TileRows rows, int count,
                                    Sums& sums) {
    const int units = blocks_of(input);
    stage_raw(item, local, rows, 0, units);
#pragma unroll 1
    for (int first = 0; first < units; first += kStepUnits) {
      item.barrier();
      if (first % kTokenUnits == 0) stage_tokens(item, local, input, count, first);
      if (first % kPieceUnits == 0) item.await_staged(), item.barrier();
      decode(item, local, rows, first, units);
      item.await_staged();
      item.barrier();
      if (const int next = first + kStepUnits; next % kPieceUnits == 0 && next < units)
        stage_raw(item, local, rows, next, units);
      sums.template add<kStepColumns, kWeightLine, kTokenLine>(
          item, local.weights[0], &local.tokens[0][first % kTokenUnits * kUnitWeights], count);
    }
  }
};

}  // namespace strata

// The layouts of activations for GEMV and GEMM: float32, bfloat16, and packed (quantised to int8 in blocks of 32).
//
// A packed row is three planes of 16 bytes a block: the first 16 codes, the last 16, and the BlockScales. Neighbouring
// lanes work on neighbouring blocks, so their loads are coalesced.
#pragma once

#include "gpu/basics.h"
#include "quants/unit.h"
#include "tile.h"

namespace strata {

struct alignas(16) BlockScales {
  float scale;
  float half_sums[2];  // sums of the quantised values, which a weight's offset multiplies
  float sum;
};

struct PackedBlock {
  Words<4> codes[2];
  BlockScales scales;
};

constexpr int kQuadsInBlock = ops::kActivationBlock / 4;

constexpr int blocks_of(const ops::Activations& rows) { return divide_up(rows.width, ops::kActivationBlock); }

STRATA_DEVICE float* values_row(const ops::Activations& rows, int row) {
  return rows.values + size_t(row) * blocks_of(rows) * ops::kActivationBlock;
}
STRATA_DEVICE uint8_t* packed_row(const ops::Activations& rows, int row) {
  return rows.packed + size_t(row) * blocks_of(rows) * ops::kPackedBlockBytes;
}

STRATA_DEVICE uint16_t* rounded_row(const ops::Activations& rows, int row) {
  return rows.rounded + size_t(row) * blocks_of(rows) * ops::kActivationBlock;
}

STRATA_DEVICE PackedBlock load_block(const uint8_t* row, int blocks, int block) {
  const auto* planes = reinterpret_cast<const Words<4>*>(row) + block;
  return {{planes[0], planes[blocks]}, as<BlockScales>(planes + 2 * blocks)};
}

STRATA_DEVICE Words<2> to_halves(const Quad& x) { return {{to_halves(x.at[0], x.at[1]), to_halves(x.at[2], x.at[3])}}; }

struct QuadCodes {
  float scale;  // of the whole block
  uint32_t codes, sum;
};

// Eight neighbouring lanes quantise one block to int8. The whole warp must call.
STRATA_DEVICE QuadCodes quantise_quad(Item item, const Quad& values) {
  // Magnitudes are compared as integers, among which NaN is the greatest, so a NaN propagates to the scale.
  uint32_t largest = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) largest = greater(largest, to_bits(values.at[i]) & 0x7FFFFFFF);
  const float scale = from_bits(max_words(item, largest, kQuadsInBlock)) * (1.0f / 127);
  const float inverse = scale > 1e-37f ? 1 / scale : 0;

  uint32_t codes = 0, sum = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int code = round_to_int(values.at[i] * inverse);
    codes |= uint32_t(code & 0xFF) << 8 * i;
    sum += code;
  }
  return {scale, codes, sum};
}

// Eight neighbouring lanes store one block; `quad` counts from the row's start. The whole warp must call.
STRATA_DEVICE void store_activations(Item item, const ops::Activations& rows, int row, int quad, Quad values,
                                     bool active) {
  if (active && rows.values) as<Quad>(values_row(rows, row) + 4 * quad) = values;
  if (active && rows.rounded)
    as<Words<2>>(rounded_row(rows, row) +
                 4 * quad) = {{to_bfloats(values.at[0], values.at[1]), to_bfloats(values.at[2], values.at[3])}};
  if (!rows.packed) return;

  const auto [scale, codes, sum] = quantise_quad(item, values);
  const int half = sum_words(item, sum, kQuadsInBlock / 2);
  const int other_half = item.shuffle_xor(half, kQuadsInBlock / 2);
  if (!active) return;

  const int blocks = blocks_of(rows), block = quad / kQuadsInBlock, lane = quad % kQuadsInBlock;
  auto* planes = reinterpret_cast<Words<4>*>(packed_row(rows, row)) + block;
  planes[lane / 4 * blocks].word[lane % 4] = codes;
  if (lane == 0)
    as<BlockScales>(planes + 2 * blocks) = {
        scale, {scale * float(half), scale * float(other_half)}, scale * float(half + other_half)};
}

// Returns sum + weights · activations for 32 weights, by int8 dot products (dp4a).
template <class Type>
STRATA_DEVICE float add_dot(float sum, const Unit& weights, const PackedBlock& x) {
  int dots[2] = {0, 0};
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    int& dot = dots[Type::kHalves ? i / 4 : 0];
    dot = dot4(weights.codes[i], x.codes[i / 4][i % 4], dot);
  }
  float scaled = weights.scale[0] * float(dots[0]);
  if constexpr (Type::kHalves) scaled = multiply_add(weights.scale[1], float(dots[1]), scaled);
  sum = multiply_add(x.scales.scale, scaled, sum);
  if constexpr (!Type::kOffset) return sum;
  if constexpr (!Type::kHalves) return multiply_add(weights.offset[0], x.scales.sum, sum);
  sum = multiply_add(weights.offset[0], x.scales.half_sums[0], sum);
  return multiply_add(weights.offset[1], x.scales.half_sums[1], sum);
}

}  // namespace strata

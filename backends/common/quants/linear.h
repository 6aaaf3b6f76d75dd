// The types whose blocks hold evenly spaced codes under a single float16 scale, d: Q8_0, Q4_0 and the like. The comment
// above each type lists its block's fields in order.
#pragma once

#include "quants/unit.h"

namespace strata {

// d, 32 signed bytes.
struct Q8_0 {
  static constexpr int kWeights = 32, kBytes = 34;
  static constexpr bool kHalves = false, kOffset = false;

  template <class Block>
  static STRATA_DEVICE Unit decode(Block block, int) {
    Unit unit;
    const auto bytes = read<8, 2>(block, 2);
#pragma unroll
    for (int i = 0; i < 8; ++i) unit.codes[i] = bytes[i];
    unit.set_scale(from_half(block.u16(0)));
    return unit;
  }
};

// d, [minimum], [32 fifth bits], 16 bytes whose low nibbles are the first 16 codes.
template <int Bits, bool HasMinimum>
struct NibbleType {
  static constexpr int kHeader = HasMinimum ? 4 : 2;
  static constexpr int kWeights = 32, kBytes = kHeader + 4 * Bits;
  static constexpr bool kHalves = false, kOffset = true;

  template <class Block>
  static STRATA_DEVICE Unit decode(Block block, int) {
    Unit unit;
    const auto body = read<Bits, kHeader>(block, kHeader);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      unit.codes[i] = fields<4>(body[Bits - 4 + i % 4], i / 4 * 4);
      if constexpr (Bits == 5) unit.codes[i] |= spread_bits(body[0] >> 4 * i) << 4;
    }
    unit.set_scale(from_half(block.u16(0)), 1 << (Bits - 1));
    if constexpr (HasMinimum) unit.set_offset(from_half(block.u16(2)));
    return unit;
  }
};

using Q4_0 = NibbleType<4, false>;
using Q4_1 = NibbleType<4, true>;
using Q5_0 = NibbleType<5, false>;
using Q5_1 = NibbleType<5, true>;

// d, 64 two-bit codes in order.
struct Q2_0 {
  static constexpr int kWeights = 64, kBytes = 18;
  static constexpr bool kHalves = false, kOffset = true;

  template <class Block>
  static STRATA_DEVICE Unit decode(Block block, int u) {
    Unit unit;
    const auto bytes = read<2, 2>(block, 2 + 8 * u);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint32_t nibbles = ((bytes[i / 4] >> i % 4 * 8 & 0xFF) * 0x1001) & 0x000F000F;
      unit.codes[i] = fields<2>(nibbles * 0x41, 0);
    }
    unit.set_scale(from_half(block.u16(0)), 1);
    return unit;
  }
};

// Twice 32 bytes that hold four units each, two bits apiece; d.
struct TQ2_0 {
  static constexpr int kWeights = 256, kBytes = 66;
  static constexpr bool kHalves = false, kOffset = true;

  template <class Block>
  static STRATA_DEVICE Unit decode(Block block, int u) {
    Unit unit;
    const auto bytes = read<8, 16>(block, u / 4 * 32);
#pragma unroll
    for (int i = 0; i < 8; ++i) unit.codes[i] = fields<2>(bytes[i], u % 4 * 2);
    unit.set_scale(from_half(block.u16(64)), 1);
    return unit;
  }
};

// Bytes are base-3 fractions: 32 bytes of five digits, 16 of five, 4 of four; d.
struct TQ1_0 {
  static constexpr int kWeights = 256, kBytes = 54;
  static constexpr bool kHalves = false, kOffset = true;

  // Multiplying by 3^place, modulo 256, brings a digit to the front, and one more 3 lifts it out of the byte.
  static STRATA_DEVICE uint32_t digits(uint32_t bytes, int place) {
    constexpr uint32_t kEven = 0x00FF00FF;
    const uint32_t power = pick_bytes(0x1B090301, 0x51, 0x5550 | place);
    const uint32_t even = ((bytes & kEven) * power & kEven) * 3, odd = ((bytes >> 8 & kEven) * power & kEven) * 3;
    return pick_bytes(even, odd, 0x7351);
  }

  template <class Block>
  static STRATA_DEVICE Unit decode(Block block, int u) {
    Unit unit;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int run = 2 * u + half;  // of 16 weights
      const bool last = half == 1 && u == 7;
      const auto bytes = read<4, 4>(block, run < 10 ? 16 * half : last ? 36 : 32);
#pragma unroll
      for (int i = 0; i < 4; ++i)
        unit.codes[4 * half + i] = digits(last ? bytes[3] : bytes[i], last ? i : run < 10 ? u : run - 10);
    }
    unit.set_scale(from_half(block.u16(52)), 1);
    return unit;
  }
};

}  // namespace strata

// The K-quants: blocks of 256 weights with small integer scales under one or two float16 scales, d and dmin. The
// comment above each type lists its block's fields in order.
#pragma once

#include "quants/unit.h"

namespace strata {

// 16 bytes of scale and minimum nibbles; twice 32 bytes that hold four units each; d; dmin.
struct Q2_K {
  static constexpr int kWeights = 256, kBytes = 84;
  static constexpr bool kHalves = true, kOffset = true;

  template <class Block>
  static STRATA_DEVICE Unit decode(Block block, int u) {
    Unit unit;
    const auto bytes = read<8, 16>(block, 16 + u / 4 * 32);
#pragma unroll
    for (int i = 0; i < 8; ++i) unit.codes[i] = fields<2>(bytes[i], u % 4 * 2);
    const uint32_t nibbles = block.u16(2 * u), factors = read<1, 4>(block, 80)[0];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      unit.scale[half] = from_half(factors) * float(nibbles >> 8 * half & 15);
      unit.offset[half] = -from_half(factors >> 16) * float(nibbles >> (8 * half + 4) & 15);
    }
    return unit;
  }
};

// 32 bytes of third bits; twice 32 bytes of low bits; 16 six-bit scales as 8 + 4 bytes; d.
struct Q3_K {
  static constexpr int kWeights = 256, kBytes = 110;
  static constexpr bool kHalves = true, kOffset = true;

  template <class Block>
  static STRATA_DEVICE Unit decode(Block block, int u) {
    Unit unit;
    const auto high = read<8, 16>(block, 0), low = read<8, 16>(block, 32 + u / 4 * 32);
#pragma unroll
    for (int i = 0; i < 8; ++i) unit.codes[i] = fields<2>(low[i], u % 4 * 2) | fields<1>(high[i], u) << 2;
    const uint32_t scales =
        fields<4>(block.u16(96 + u % 4 * 2), u / 4 * 4) | fields<2>(block.u16(104 + u % 2 * 2), u / 2 * 2) << 4;
    const float d = from_half(block.u16(108));
    unit.set_scales(d * float(int(scales & 63) - 32), d * float(int(scales >> 8 & 63) - 32), 4);
    return unit;
  }
};

// d; dmin; 8 six-bit scales and minimums in 12 bytes; [32 bytes of fifth bits]; 4 times 32 bytes of two units each.
template <int Bits>
struct MinimumKType {
  static constexpr int kWeights = 256, kBytes = 16 + 32 * Bits;
  static constexpr bool kHalves = false, kOffset = true;

  template <class Block>
  static STRATA_DEVICE Unit decode(Block block, int u) {
    Unit unit;
    const auto low = read<8, 16>(block, kBytes - 128 + u / 2 * 32);
#pragma unroll
    for (int i = 0; i < 8; ++i) unit.codes[i] = fields<4>(low[i], u % 2 * 4);
    if constexpr (Bits == 5) {
      const auto high = read<8, 16>(block, 16);
#pragma unroll
      for (int i = 0; i < 8; ++i) unit.codes[i] |= fields<1>(high[i], u) << 4;
    }
    // The last four units take a nibble from the third word and two spare bits from the first four's bytes.
    const auto header = read<4, 16>(block, 0);
    const int shift = u % 4 * 8;
    const uint32_t scales = header[1] >> shift, minimums = header[2] >> shift, nibbles = header[3] >> shift;
    const int scale = u < 4 ? scales & 63 : (nibbles & 15) | (scales >> 2 & 48);
    const int minimum = u < 4 ? minimums & 63 : (nibbles >> 4 & 15) | (minimums >> 2 & 48);
    unit.set_scale(from_half(header[0]) * float(scale));
    unit.set_offset(-from_half(header[0] >> 16) * float(minimum));
    return unit;
  }
};

using Q4_K = MinimumKType<4>;
using Q5_K = MinimumKType<5>;

// 128 bytes of low nibbles; 64 bytes of high bit pairs; 16 signed scales; d.
struct Q6_K {
  static constexpr int kWeights = 256, kBytes = 210;
  static constexpr bool kHalves = true, kOffset = true;

  template <class Block>
  static STRATA_DEVICE Unit decode(Block block, int u) {
    Unit unit;
    const auto low = read<8, 16>(block, u / 4 * 64 + u % 2 * 32), high = read<8, 16>(block, 128 + u / 4 * 32);
#pragma unroll
    for (int i = 0; i < 8; ++i) unit.codes[i] = fields<4>(low[i], (u & 2) * 2) | fields<2>(high[i], u % 4 * 2) << 4;
    const uint32_t scales = block.u16(192 + 2 * u);
    const float d = from_half(block.u16(208));
    unit.set_scales(d * float(int8_t(scales)), d * float(int8_t(scales >> 8)), 32);
    return unit;
  }
};

}  // namespace strata

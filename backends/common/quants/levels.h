// The 4-bit types whose nibbles index a table of 16 unevenly spaced levels: IQ4_NL, IQ4_XS, MXFP4 and NVFP4. The
// comment above each type lists its block's fields in order; d is the float16 scale.
#pragma once

#include "codebooks.h"
#include "quants/unit.h"

namespace strata {

// Looks up a word's eight nibbles without touching memory: the table is four constants, and pick_bytes reads
// eight entries at a time, so each half of the table is tried and the nibble's top bit chooses.
template <uint64_t Low, uint64_t High>
STRATA_DEVICE void look_up_levels(uint32_t word, uint32_t& of_low_nibbles, uint32_t& of_high_nibbles) {
  const uint32_t entries = word & 0x77777777, halves = 0x32103210 | (word >> 1 & 0x44444444);
  uint32_t levels[2];
#pragma unroll
  for (int i = 0; i < 2; ++i)
    levels[i] = pick_bytes(pick_bytes(uint32_t(Low), uint32_t(Low >> 32), entries >> 16 * i),
                           pick_bytes(uint32_t(High), uint32_t(High >> 32), entries >> 16 * i), halves >> 16 * i);
  of_low_nibbles = pick_bytes(levels[0], levels[1], 0x6420);
  of_high_nibbles = pick_bytes(levels[0], levels[1], 0x7531);
}

// Decodes 16 bytes whose low nibbles are the first 16 weights.
template <uint64_t Low, uint64_t High>
STRATA_DEVICE Unit unit_of_levels(Words<4> bytes, float scale) {
  Unit unit;
#pragma unroll
  for (int i = 0; i < 4; ++i) look_up_levels<Low, High>(bytes[i], unit.codes[i], unit.codes[4 + i]);
  unit.set_scale(scale);
  return unit;
}

// d, 16 bytes.
struct IQ4_NL {
  static constexpr int kWeights = 32, kBytes = 18;
  static constexpr bool kHalves = false, kOffset = false;

  template <class Block>
  static STRATA_DEVICE Unit decode(Block block, int) {
    return unit_of_levels<kLevelsIQ4_NLLow, kLevelsIQ4_NLHigh>(read<4, 2>(block, 2), from_half(block.u16(0)));
  }
};

// d; 8 six-bit scales as 2 + 4 bytes; 16 bytes a unit.
struct IQ4_XS {
  static constexpr int kWeights = 256, kBytes = 136;
  static constexpr bool kHalves = false, kOffset = false;

  template <class Block>
  static STRATA_DEVICE Unit decode(Block block, int u) {
    const auto header = read<2, 8>(block, 0);
    const int scale = (header[1] >> 4 * u & 15) | (header[0] >> (16 + 2 * u) & 3) << 4;
    return unit_of_levels<kLevelsIQ4_NLLow, kLevelsIQ4_NLHigh>(read<4, 8>(block, 8 + 16 * u),
                                                               from_half(header[0]) * float(scale - 32));
  }
};

// A power of two, 16 bytes. The levels are E2M1 values doubled, so the scale is halved: 2^(exponent - 128).
struct MXFP4 {
  static constexpr int kWeights = 32, kBytes = 17;
  static constexpr bool kHalves = false, kOffset = false;

  template <class Block>
  static STRATA_DEVICE Unit decode(Block block, int) {
    const uint32_t exponent = block.u8(0);
    const float scale = from_bits(exponent < 2 ? 0x00200000 << exponent : (exponent - 1) << 23);
    return unit_of_levels<kLevelsMXFP4Low, kLevelsMXFP4High>(read<4, 1>(block, 1), scale);
  }
};

// Four E4M3 scales; for each, 8 bytes whose low nibbles are the first 8 of its 16 weights.
struct NVFP4 {
  static constexpr int kWeights = 64, kBytes = 36;
  static constexpr bool kHalves = true, kOffset = false;

  // E4M3's bits, placed in a float16, give its value / 256, subnormals included. Its NaN counts as zero.
  static STRATA_DEVICE float half_scale(uint32_t bits) {
    return bits == 0x7F ? 0 : from_half((bits & 0x7F) << 7) * 128;
  }

  template <class Block>
  static STRATA_DEVICE Unit decode(Block block, int u) {
    Unit unit;
    const auto bytes = read<4, 4>(block, 4 + 16 * u);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int first = i / 2 * 4 + i % 2;
      look_up_levels<kLevelsMXFP4Low, kLevelsMXFP4High>(bytes[i], unit.codes[first], unit.codes[first + 2]);
    }
    const uint32_t scales = block.u16(2 * u);
    unit.set_scales(half_scale(scales & 0xFF), half_scale(scales >> 8));
    return unit;
  }
};

}  // namespace strata

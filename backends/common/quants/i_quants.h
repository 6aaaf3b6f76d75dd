// The I-quants: blocks of 256 weights in which each run of eight (or twice four) is an entry of a codebook. The comment
// above each type lists its block's fields in order; d is the float16 scale.
#pragma once

#include "codebooks.h"
#include "quants/unit.h"

namespace strata {

// Negates the bytes that the lowest four bits name. No magnitude is zero, so no carry leaves its byte.
STRATA_DEVICE uint32_t with_signs(uint32_t magnitudes, uint32_t signs) {
  const uint32_t ones = spread_bits(signs);
  return (magnitudes ^ ones * 0xFF) + ones;
}

STRATA_DEVICE void set_run(Unit& unit, int run, uint32_t first, uint32_t second, uint32_t signs) {
  unit.codes[2 * run] = with_signs(first, signs);
  unit.codes[2 * run + 1] = with_signs(second, signs >> 4);
}

STRATA_DEVICE void set_run(Unit& unit, int run, uint64_t entry, uint32_t signs) {
  set_run(unit, run, uint32_t(entry), uint32_t(entry >> 32), signs);
}

// Completes seven stored sign bits with the eighth, which makes their parity even.
STRATA_DEVICE uint32_t even_signs(uint32_t bits) { return (bits & 127) | count_ones(bits & 127) << 7; }

STRATA_DEVICE uint32_t byte_of(uint32_t word, int i) { return word >> 8 * i & 0xFF; }
STRATA_DEVICE float odd_scale(uint32_t stored) { return float(int(2 * stored + 1)); }

// d; for each unit 4 entries, then 4 times 7 signs and a scale nibble.
struct IQ2_XXS {
  static constexpr int kWeights = 256, kBytes = 66;
  static constexpr bool kHalves = false, kOffset = false;

  template <class Block>
  static STRATA_DEVICE Unit decode(Block block, int u) {
    Unit unit;
    const auto body = read<2, 2>(block, 2 + 8 * u);
#pragma unroll
    for (int i = 0; i < 4; ++i) set_run(unit, i, kCodebookIQ2_XXS[byte_of(body[0], i)], even_signs(body[1] >> 7 * i));
    unit.set_scale(from_half(block.u16(0)) * 0.125f * odd_scale(body[1] >> 28));
    return unit;
  }
};

// d; 32 times a 9-bit entry with 7 signs; 16 scale nibbles.
struct IQ2_XS {
  static constexpr int kWeights = 256, kBytes = 74;
  static constexpr bool kHalves = true, kOffset = false;

  template <class Block>
  static STRATA_DEVICE Unit decode(Block block, int u) {
    Unit unit;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t run = block.u16(2 + 8 * u + 2 * i);
      set_run(unit, i, kCodebookIQ2_XS[run & 511], even_signs(run >> 9));
    }
    const float d = from_half(block.u16(0)) * 0.125f;
    const uint32_t scales = block.u8(66 + u);
    unit.set_scales(d * odd_scale(scales & 15), d * odd_scale(scales >> 4));
    return unit;
  }
};

// d; 32 entries' low bytes; 32 bytes of signs; the entries' high bit pairs; 16 scale nibbles.
struct IQ2_S {
  static constexpr int kWeights = 256, kBytes = 82;
  static constexpr bool kHalves = true, kOffset = false;

  template <class Block>
  static STRATA_DEVICE Unit decode(Block block, int u) {
    Unit unit;
    const uint32_t low = read<1, 2>(block, 2 + 4 * u)[0], signs = read<1, 2>(block, 34 + 4 * u)[0];
    const uint32_t high = block.u8(66 + u), scales = block.u8(74 + u);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      set_run(unit, i, kCodebookIQ2_S[byte_of(low, i) | (high << (8 - 2 * i) & 0x300)], signs >> 8 * i);
    const float d = from_half(block.u16(0)) * 0.125f;
    unit.set_scales(d * odd_scale(scales & 15), d * odd_scale(scales >> 4));
    return unit;
  }
};

// d; 64 entries of four weights; for each unit 4 times 7 signs and a scale nibble.
struct IQ3_XXS {
  static constexpr int kWeights = 256, kBytes = 98;
  static constexpr bool kHalves = false, kOffset = false;

  template <class Block>
  static STRATA_DEVICE Unit decode(Block block, int u) {
    Unit unit;
    const auto entries = read<2, 2>(block, 2 + 8 * u);
    const uint32_t rest = read<1, 2>(block, 66 + 4 * u)[0];
    const auto entry = [&](int i) { return kCodebookIQ3_XXS[byte_of(entries[i / 4], i % 4)]; };
#pragma unroll
    for (int i = 0; i < 4; ++i) set_run(unit, i, entry(2 * i), entry(2 * i + 1), even_signs(rest >> 7 * i));
    unit.set_scale(from_half(block.u16(0)) * 0.25f * odd_scale(rest >> 28));
    return unit;
  }
};

// d; the low bytes of 64 entries of four weights; their ninth bits; 32 bytes of signs; 8 scale nibbles.
struct IQ3_S {
  static constexpr int kWeights = 256, kBytes = 110;
  static constexpr bool kHalves = false, kOffset = false;

  template <class Block>
  static STRATA_DEVICE Unit decode(Block block, int u) {
    Unit unit;
    const auto low = read<2, 2>(block, 2 + 8 * u);
    const uint32_t high = block.u8(66 + u), signs = read<1, 2>(block, 74 + 4 * u)[0];
#pragma unroll
    for (int i = 0; i < 8; ++i)
      unit.codes[i] = with_signs(kCodebookIQ3_S[byte_of(low[i / 4], i % 4) | (high << (8 - i) & 256)], signs >> 4 * i);
    unit.set_scale(from_half(block.u16(0)) * odd_scale(block.u8(106 + u / 2) >> u % 2 * 4 & 15));
    return unit;
  }
};

// d; 32 entries' low bytes; for each unit their 4 times 3 high bits, 3 bits of scale, and the sign of a shift of 1/8.
struct IQ1_S {
  static constexpr int kWeights = 256, kBytes = 50;
  static constexpr bool kHalves = false, kOffset = true;

  template <class Block>
  static STRATA_DEVICE Unit decode(Block block, int u) {
    Unit unit;
    const uint32_t low = read<1, 2>(block, 2 + 4 * u)[0], rest = block.u16(34 + 2 * u);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint64_t entry = kCodebookIQ1_S[byte_of(low, i) | (rest >> 3 * i & 7) << 8];
      unit.codes[2 * i] = uint32_t(entry), unit.codes[2 * i + 1] = uint32_t(entry >> 32);
    }
    unit.set_scale(from_half(block.u16(0)) * odd_scale(rest >> 12 & 7), rest & 0x8000 ? 0.125f : -0.125f);
    return unit;
  }
};

// 32 entries' low bytes; for each a nibble of 3 high bits and the shift's sign; 4 times (4 scales and a quarter of d).
struct IQ1_M {
  static constexpr int kWeights = 256, kBytes = 56;
  static constexpr bool kHalves = true, kOffset = true;

  // The shift changes every eight weights, so it goes into the codes: 8 * (digit ± 1/8) + 9, which is never negative.
  static STRATA_DEVICE uint32_t shifted(uint32_t digits, bool down) {
    return (((digits & 3 * kEachByte) * 8 + 8 * kEachByte) & 24 * kEachByte) | (down ? 0 : 2 * kEachByte);
  }

  template <class Block>
  static STRATA_DEVICE float eighth_of_d(Block block) {
    const auto tail = read<2, 8>(block, 48);
    const uint32_t d =
        (tail[0] >> 12 & 0xF) | (tail[0] >> 24 & 0xF0) | (tail[1] >> 4 & 0xF00) | (tail[1] >> 16 & 0xF000);
    return from_half(d) * 0.125f;
  }

  template <class Block>
  static STRATA_DEVICE Unit decode(Block block, int u) {
    Unit unit;
    const uint32_t low = read<1, 4>(block, 4 * u)[0], high = block.u16(32 + 2 * u);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint64_t entry = kCodebookIQ1_S[byte_of(low, i) | (high >> 4 * i & 7) << 8];
      unit.codes[2 * i] = shifted(uint32_t(entry), high >> 4 * i & 8);
      unit.codes[2 * i + 1] = shifted(uint32_t(entry >> 32), high >> 4 * i & 8);
    }
    const uint32_t scales = block.u16(48 + u / 2 * 2) >> u % 2 * 6;
    const float eighth = eighth_of_d(block);
    unit.set_scales(eighth * odd_scale(scales & 7), eighth * odd_scale(scales >> 3 & 7), 9);
    return unit;
  }
};

}  // namespace strata

// SIMD decoders for the types of quants/linear.h and quants/levels.h.
#pragma once

#include "kernels/panels.h"

namespace strata {

template <>
struct Panels<Q8_0> {
  static constexpr int kCodeBits = kSignedCodes;
  static constexpr bool kOffset = false;

  static STRATA_DEVICE Panel decode(const uint8_t* span, int index) {
    const uint8_t* const blocks = span + index * kPanelUnits * Q8_0::kBytes;
    Panel panel;
    Bits in_order[4];
    for (int i = 0; i < 4; ++i) in_order[i] = load_runs<32>(blocks + 2, Q8_0::kBytes, i);
    transpose_codes(panel, in_order);
    panel.scale = __builtin_shuffle(from_halves(load_words(blocks, Q8_0::kBytes)), kLane & ~1);
    return panel;
  }
};

// Each unit is 16 bytes whose low nibbles are its first run, and units lie `stride` apart.
STRATA_DEVICE void split_nibbles(Panel& panel, const uint8_t* first, int stride) {
#ifdef STRATA_INTERLEAVES_LANES
  interleave_nibbles<1>(panel, load_runs<16>(first, 2 * stride), load_runs<16>(first + stride, 2 * stride));
#else
  const Bits early = load_runs<16>(first, stride), late = load_runs<16>(first + kPanelUnits / 2 * stride, stride);
#pragma GCC unroll 4
  for (int word = 0; word < 4; ++word)
    panel.codes[word] = __builtin_shuffle(early, late, kLane / 2 * 4 + word) >> kLane % 2 * 4 & kNibbles;
#endif
}

template <int CodeBits, bool HasMinimum>
struct Panels<NibbleType<CodeBits, HasMinimum>> {
  using Type = NibbleType<CodeBits, HasMinimum>;
  static constexpr int kCodeBits = CodeBits;
  static constexpr bool kOffset = true;

  static STRATA_DEVICE Panel decode(const uint8_t* span, int index) {
    const uint8_t* const blocks = span + index * kPanelUnits * Type::kBytes;
    Panel panel;
    split_nibbles(panel, blocks + Type::kBytes - 16, Type::kBytes);
    if constexpr (CodeBits == 5) {
      const Bits fifth = widened(load_words(blocks + Type::kHeader, Type::kBytes));
      for (int word = 0; word < 4; ++word) panel.codes[word] |= (fifth >> 4 * word & 15) * 0x02040810 & 0x10101010;
    }
    const Floats headers = from_halves(load_words(blocks, Type::kBytes));
    panel.scale = __builtin_shuffle(headers, kLane & ~1);
    panel.offset = HasMinimum ? __builtin_shuffle(headers, kLane | 1) : -float(1 << (CodeBits - 1)) * panel.scale;
    return panel;
  }
};

// Codes 0, 1, 2 and 3 stand for -1, 0, 1 and 2.
struct TwoBitPanels {
  static constexpr int kCodeBits = 2;
  static constexpr bool kOffset = true;

  static STRATA_DEVICE Panel scaled(Panel panel, Floats scale) {
    panel.scale = scale, panel.offset = -scale;
    return panel;
  }
};

template <>
struct Panels<Q2_0> : TwoBitPanels {
  static STRATA_DEVICE Panel decode(const uint8_t* span, int index) {
    const uint8_t* const blocks = span + index * kLanes / 4 * Q2_0::kBytes;
    const Bits pairs = load_runs<16>(blocks + 2, Q2_0::kBytes);
    Panel panel;
#pragma GCC unroll 4
    for (int word = 0; word < 4; ++word) {
      // Each copy of the word's byte keeps one pair of bits, in its low nibble, and the table brings that down.
      const Bits copies = pick_in_lanes(pairs, word * kEachByte);
      const Bits nibbles = (copies & 0x00000C03) | (copies >> 4 & 0x0C030000);
      panel.codes[word] = look_up(Table{0x0000000103020100, 0x0000000300000002}, nibbles);
    }
    return scaled(panel, __builtin_shuffle(from_halves(load_words<kLanes / 4>(blocks, Q2_0::kBytes)), kLane / 4 * 2));
  }
};

template <>
struct Panels<TQ2_0> : TwoBitPanels {
  static STRATA_DEVICE Panel decode(const uint8_t* block, int index) {
    Panel panel;
#pragma GCC unroll 4
    for (int word = 0; word < 4; ++word) panel.codes[word] = bit_pairs(block, index, word);
    return scaled(panel, repeated_half(block + 64));
  }
};

#ifndef STRATA_NEON  // its shuffles need a vector to hold 32 bytes
template <>
struct Panels<TQ1_0> : TwoBitPanels {
  static STRATA_DEVICE Panel decode(const uint8_t* block, int index) {
    using Pairs = Vector<uint16_t, 2 * kLanes>;
    const Bits run = kLane + index * kLanes, early = load_runs<32>(block, 0), late = load_runs<32>(block + 20, 0);
    Panel panel;
#pragma GCC unroll 4
    for (int word = 0; word < 4; ++word) {
      const Bits source = run < 10 ? run % 2 * 4 + word : run < 15 ? Bits{} + kLanes + 3 + word : Bits{} + kLanes + 7;
      const Bits place = run < 10 ? run / 2 : run < 15 ? run - 10 : Bits{} + word;
      const Pairs bytes = Pairs(__builtin_shuffle(early, late, source));
      const Pairs power = Pairs(__builtin_shuffle(Bits{1, 3, 9, 27, 81}, place) * 0x10001);
      panel.codes[word] = Bits((bytes * power & 0xFF) * 3 >> 8 | (((bytes >> 8) * power & 0xFF) * 3 & 0x300));
    }
    return scaled(panel, repeated_half(block + 52));
  }
};
#endif

struct LevelPanels {
  static constexpr int kCodeBits = kSignedCodes;
  static constexpr bool kOffset = false;

  static STRATA_DEVICE Panel of(Table levels, const uint8_t* nibbles, int stride, Floats scale) {
    Panel panel;
    split_nibbles(panel, nibbles, stride);
    for (Bits& codes : panel.codes) codes = look_up(levels, codes);
    panel.scale = scale;
    return panel;
  }
};

template <>
struct Panels<IQ4_NL> : LevelPanels {
  static STRATA_DEVICE Panel decode(const uint8_t* span, int index) {
    const uint8_t* const blocks = span + index * kPanelUnits * IQ4_NL::kBytes;
    const Floats scale = __builtin_shuffle(from_halves(load_words(blocks, IQ4_NL::kBytes)), kLane & ~1);
    return of(Table{kLevelsIQ4_NLLow, kLevelsIQ4_NLHigh}, blocks + 2, IQ4_NL::kBytes, scale);
  }
};

template <>
struct Panels<IQ4_XS> : LevelPanels {
  static STRATA_DEVICE Panel decode(const uint8_t* block, int index) {
    const Bits unit = lane_units(index);
    const Bits stored = (load<uint32_t>(block + 4) >> 4 * unit & 15) | (load<uint32_t>(block) >> (12 + 2 * unit) & 48);
    const Floats scale = for_each_run(repeated_half(block) * to_floats(stored - 32), index);
    return of(Table{kLevelsIQ4_NLLow, kLevelsIQ4_NLHigh}, block + 8 + index * kPanelUnits * 16, 16, scale);
  }
};

template <>
struct Panels<MXFP4> : LevelPanels {
  static STRATA_DEVICE Panel decode(const uint8_t* span, int index) {
    const uint8_t* const blocks = span + index * kPanelUnits * MXFP4::kBytes;
    const Bits exponent = __builtin_shuffle(widened(load_words(blocks, MXFP4::kBytes)), kLane & ~1) & 0xFF;
    const Floats scale = Floats(exponent < 2 ? (exponent + 1) << 21 : (exponent - 1) << 23);
    return of(Table{kLevelsMXFP4Low, kLevelsMXFP4High}, blocks + 1, MXFP4::kBytes, scale);
  }
};

template <>
struct Panels<NVFP4> : LevelPanels {
  static STRATA_DEVICE Panel decode(const uint8_t* span, int index) {
    constexpr int kBlocks = kLanes / 4, kBytes = NVFP4::kBytes;
    const uint8_t* const blocks = span + index * kBlocks * kBytes;
    const Bits early = load_runs<32>(blocks + 4, kBytes, 0), late = load_runs<32>(blocks + 4, kBytes, 1);
    Panel panel;
#pragma GCC unroll 4
    for (int word = 0; word < 4; ++word) {
      const Bits nibbles = __builtin_shuffle(early, late, 2 * kLane + word % 2) >> word / 2 * 4 & kNibbles;
      panel.codes[word] = look_up(Table{kLevelsMXFP4Low, kLevelsMXFP4High}, nibbles);
    }
    const Bits stored = __builtin_shuffle(widened(load_words<kBlocks>(blocks, kBytes)), kLane / 2) >> kLane % 2 * 8;
    const Bits size = (stored & 0xFF) == 0x7F ? 0 : stored & 0x7F;
    panel.scale = size < 8 ? to_floats(size) * 0x1p-10f : Floats((size << 20) + (119 << 23));
    return panel;
  }
};

}  // namespace strata

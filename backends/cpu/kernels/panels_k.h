// SIMD decoders for the types of quants/k_quants.h.
#pragma once

#include "kernels/panels.h"

namespace strata {

// Returns word `word` of each run, from 32 bytes that hold a bit of every unit.
STRATA_DEVICE Bits single_bits(const uint8_t* bytes, int index, int word) {
  return alternate_words(bytes, word) >> (kLane / 2 + index * kPanelUnits) & kEachByte;
}

template <>
struct Panels<Q2_K> {
  static constexpr int kCodeBits = 2;
  static constexpr bool kOffset = true;

  static STRATA_DEVICE Panel decode(const uint8_t* block, int index) {
    Panel panel;
#pragma GCC unroll 4
    for (int word = 0; word < 4; ++word) panel.codes[word] = bit_pairs(block + 16, index, word);
    const Bits nibbles = load_signed_bytes(block + index * kLanes);
    panel.scale = repeated_half(block + 80) * to_floats(nibbles & 15);
    panel.offset = -(repeated_half(block + 82) * to_floats(nibbles >> 4 & 15));
    return panel;
  }
};

template <>
struct Panels<Q3_K> {
  static constexpr int kCodeBits = 3;
  static constexpr bool kOffset = true;

  static STRATA_DEVICE Panel decode(const uint8_t* block, int index) {
    Panel panel;
#pragma GCC unroll 4
    for (int word = 0; word < 4; ++word)
      panel.codes[word] = bit_pairs(block + 32, index, word) | single_bits(block, index, word) << 2;
    const Bits run = kLane + index * kLanes, byte = run % 4 * 8;
    const Bits words = run % 8 < 4 ? Bits{} + load<uint32_t>(block + 96) : Bits{} + load<uint32_t>(block + 100);
    const Bits low = words >> (byte + run / 8 * 4) & 15, high = load<uint32_t>(block + 104) >> (byte + run / 4 * 2) & 3;
    panel.scale = repeated_half(block + 108) * to_floats((low | high << 4) - 32);
    panel.offset = -4 * panel.scale;
    return panel;
  }
};

template <int CodeBits>
struct Panels<MinimumKType<CodeBits>> {
  static constexpr int kCodeBits = CodeBits;
  static constexpr bool kOffset = true;

  static STRATA_DEVICE Panel decode(const uint8_t* block, int index) {
    const uint8_t* const nibbles = block + MinimumKType<CodeBits>::kBytes - 128 + index * 2 * sizeof(Bits);
    Panel panel;
#ifdef STRATA_INTERLEAVES_LANES
    interleave_nibbles<2>(panel, load_runs<16>(nibbles, 32), load_runs<16>(nibbles + 16, 32));
#else
    const Bits early = load<Bits>(nibbles), late = load<Bits>(nibbles + sizeof(Bits));
#pragma GCC unroll 4
    for (int word = 0; word < 4; ++word)
      panel.codes[word] =
          __builtin_shuffle(early, late, kLane / 4 * 8 + kLane % 2 * 4 + word) >> kLane / 2 % 2 * 4 & kNibbles;
#endif
#pragma GCC unroll 4
    for (int word = 0; word < 4; ++word)
      if constexpr (CodeBits == 5) panel.codes[word] |= single_bits(block + 16, index, word) << 4;

    // The first four units have six bits of a byte. The rest have that byte's other two, and a nibble further on.
    const Bits unit = lane_units(index), is_late = unit / 4, shift = unit % 4 * 8,
               spare = Bits{} + load<uint32_t>(block + 12);
    const auto six_bits = [&](int at, int nibble) {
      const Bits bytes = Bits{} + load<uint32_t>(block + at);
      return to_floats((bytes >> (shift + 2 * is_late) & (63 - 15 * is_late)) |
                       (spare >> (shift + 4 * nibble) & 15 * is_late));
    };
    panel.scale = for_each_run(repeated_half(block) * six_bits(4, 0), index);
    panel.offset = for_each_run(-(repeated_half(block + 2) * six_bits(8, 1)), index);
    return panel;
  }
};

template <>
struct Panels<Q6_K> {
  static constexpr int kCodeBits = 6;
  static constexpr bool kOffset = true;

  static STRATA_DEVICE Panel decode(const uint8_t* block, int index) {
    Panel panel;
#ifdef STRATA_INTERLEAVES_LANES
    // Four lanes take the low or the high nibbles of 64 bytes, and their high bits from 32 more.
    const int side = index * kPanelUnits / 4;
    const Bits shift = (kLane / 4 + index * kPanelUnits / 2) % 2 * 4;
    const auto run = [&](int i) {
      const Bits low = repeated_run(block + side * 64 + i * kRun) >> shift;
      const Bits high = repeated_run(block + 128 + side * 32 + i % 2 * kRun) >> shift;
      return (low & kNibbles) | (high << (i < 2 ? 4 : 2) & 0x30303030);
    };
#pragma GCC unroll 4
    for (int word = 0; word < 4; ++word)
      panel.codes[word] = interleave_lanes<2>(interleave_lanes<1>(run(0), run(1), word / 2),
                                              interleave_lanes<1>(run(2), run(3), word / 2), word % 2);
#else
    const uint8_t* const nibbles = block + index * 2 * sizeof(Bits);
    const Bits early = load<Bits>(nibbles), late = load<Bits>(nibbles + sizeof(Bits));
    constexpr Bits kSide = kLane / 8, kUnit = kLane / 2 % 4;  // a side is 128 weights
#pragma GCC unroll 4
    for (int word = 0; word < 4; ++word) {
      const Bits low = __builtin_shuffle(early, late, kSide * 16 + kLane % 4 * 4 + word) >> kUnit / 2 * 4;
      panel.codes[word] = (low & kNibbles) | bit_pairs(block + 128, index, word) << 4;
    }
#endif
    panel.scale = repeated_half(block + 208) * to_floats(load_signed_bytes(block + 192 + index * kLanes));
    panel.offset = -32 * panel.scale;
    return panel;
  }
};

}  // namespace strata

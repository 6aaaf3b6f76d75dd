// AVX-512 decoders for the types of quants/i_quants.h.
//
// A codebook has few distinct values, so its entries are packed into 16 bits as ranks. A lane then looks up two at
// once, and so it holds their indices, and their signs, one in each of its halves.
#pragma once

#include "kernels/panels.h"

#ifdef STRATA_AVX512
namespace strata {

// Nibble i of an entry has the rank of weight i, and if there are eight weights, that of weight i + 4 above it.
template <class Entry, int Entries>
struct alignas(sizeof(Bits)) PackedCodebook {
  static constexpr int kWeights = sizeof(Entry), kWords = kWeights / 4, kRankBits = 4 / kWords;
  uint16_t entries[Entries + 1] = {};
  uint8_t codes[kWords][sizeof(Table)] = {};  // by nibble

  constexpr PackedCodebook(const Entry (&codebook)[Entries], int factor, int zero_code) {
    const auto code = [&](int entry, int i) { return int8_t(codebook[entry] >> 8 * i) * factor + zero_code; };
    bool is_used[128] = {};
    for (int entry = 0; entry < Entries; ++entry)
      for (int i = 0; i < kWeights; ++i) is_used[code(entry, i)] = true;
    int ranks[128] = {}, ranked[1 << kRankBits] = {};
    for (int value = 0, rank = 0; value < 128; ++value)
      if (is_used[value]) ranked[rank] = value, ranks[value] = rank++;
    for (int entry = 0; entry < Entries; ++entry)
      for (int i = 0; i < kWeights; ++i) entries[entry] |= ranks[code(entry, i)] << (i % 4 * 4 + i / 4 * kRankBits);
    for (int word = 0; word < kWords; ++word)
      for (int nibble = 0; nibble < 16; ++nibble)
        codes[word][nibble] = ranked[(nibble >> word * kRankBits) % (1 << kRankBits)];
  }

  // Each lane of `indices` has two. Entries of four weights take two calls: the first for words 0 and 2, and the second
  // for words 1 and 3.
  STRATA_DEVICE void fill(Panel& panel, Bits indices, int first_word = 0) const {
    const Bits found = look_up_halves<Entries>(entries, indices);
#pragma GCC unroll 2
    for (int half = 0; half < 2; ++half) {
      const Bits twice = pick_in_lanes(found, 0x01010000 + 2 * half * kEachByte);
      const Bits nibbles = (twice & 0x000F000F) | (twice >> 4 & 0x0F000F00);
#pragma GCC unroll 2
      for (int word = 0; word < kWords; ++word)
        panel.codes[2 * half + first_word + word] = look_up(load<Table>(codes[word]), nibbles);
    }
  }
};

// Its codes are the codebook's values times Factor, plus ZeroCode.
template <const auto& Codebook, int ZeroCode, int Factor = 1>
constexpr PackedCodebook kPacked(Codebook, Factor, ZeroCode);

constexpr uint32_t kEachHalf = 0x00010001;

// Moves the lowest two fields of Width bits to the two halves of a lane.
template <int Width, int Stride = Width>
STRATA_DEVICE Bits to_halves(Bits bits) {
  constexpr uint32_t kField = (1 << Width) - 1;
  return (bits & kField) | (bits << (16 - Stride) & kField << 16);
}

// Loads each run's two bytes of an array.
STRATA_DEVICE Bits two_bytes(const uint8_t* bytes, Bits runs) { return to_halves<8>(load_fields<16, 16>(bytes, runs)); }

// Loads the first and third, or the second and fourth, of each run's four bytes.
STRATA_DEVICE Bits alternate_bytes(const uint8_t* bytes, Bits runs, int first) {
  return load_fields<16, 32>(bytes, runs) >> 8 * first & 255 * kEachHalf;
}

STRATA_DEVICE Bits with_even_signs(Bits sevens) {
  constexpr Table kIsOdd{0x8000008000808000, 0x0080800080000080};
  return sevens | look_up(kIsOdd, (sevens ^ sevens >> 4) & 15 * kEachHalf);
}

// The codes are biased to be unsigned, as the dot instructions require.
struct SignedPanels {
  static constexpr int kCodeBits = 7, kZeroCode = 64;
  static constexpr bool kOffset = true;

  // Each half of `signs` has a byte of sign bits. Each of `indices` is passed to PackedCodebook::fill in turn.
  template <const auto& Codebook, class... Indices>
  static STRATA_DEVICE Panel of(Floats scale, Bits signs, Indices... indices) {
    Panel panel;
    int call = 0;
    (kPacked<Codebook, kZeroCode>.fill(panel, indices, call++), ...);
#pragma GCC unroll 4
    for (int word = 0; word < 4; ++word) {
      const Bytes sign = Bytes(pick_in_lanes(signs, word / 2 * 2 * kEachByte) & 0x08040201u << word % 2 * 4);
      const Bytes codes = Bytes(panel.codes[word]);
      panel.codes[word] = Bits(sign != 0 ? uint8_t(2 * kZeroCode) - codes : codes);
    }
    panel.scale = scale, panel.offset = -float(kZeroCode) * scale;
    return panel;
  }

  // Extracts the signs from the word that holds a unit's signs and scale in the XXS types.
  static STRATA_DEVICE Bits signs_in(Bits word) { return with_even_signs(to_halves<7>(word >> kLane % 2 * 14)); }
};

template <>
struct Panels<IQ2_XXS> : SignedPanels {
  static STRATA_DEVICE Panel decode(const uint8_t* block, int index) {
    const Bits rest = __builtin_shuffle(load<Bits>(block + 2 + index * sizeof(Bits)), kLane | 1);
    const Floats scale = repeated_half(block) * 0.125f * odd_scales(rest >> 28);
    const Bits runs = kLane + index * kLanes;
    const Bits indices = to_halves<8>(load_fields<32, 16>(block + 2, runs / 2 * 4 + runs % 2));
    return of<kCodebookIQ2_XXS>(scale, signs_in(rest), indices);
  }
};

template <>
struct Panels<IQ2_XS> : SignedPanels {
  static STRATA_DEVICE Panel decode(const uint8_t* block, int index) {
    const Bits signs = with_even_signs(load<Bits>(block + 2 + index * sizeof(Bits)) >> 9 & 127 * kEachHalf);
    const Bits runs = kLane + index * kLanes, stored = load_fields<16, 4>(block + 66, runs);
    const Bits indices = load_fields<16, 32>(block + 2, runs) & 511 * kEachHalf;
    return of<kCodebookIQ2_XS>(repeated_half(block) * 0.125f * odd_scales(stored), signs, indices);
  }
};

template <>
struct Panels<IQ2_S> : SignedPanels {
  static STRATA_DEVICE Panel decode(const uint8_t* block, int index) {
    const Bits runs = kLane + index * kLanes;
    const Floats scale = repeated_half(block) * 0.125f * odd_scales(load_fields<16, 4>(block + 74, runs));
    const Bits indices = two_bytes(block + 2, runs) | to_halves<2>(load_fields<16, 4>(block + 66, runs)) << 8;
    return of<kCodebookIQ2_S>(scale, two_bytes(block + 34, runs), indices);
  }
};

template <>
struct Panels<IQ3_XXS> : SignedPanels {
  static STRATA_DEVICE Panel decode(const uint8_t* block, int index) {
    const Bits rest = load_fields<8, 32>(block + 66, kLane / 2 + index * kPanelUnits);
    const Floats scale = repeated_half(block) * 0.25f * odd_scales(rest >> 28);
    const auto indices = [&](int first) { return alternate_bytes(block + 2, kLane + index * kLanes, first); };
    return of<kCodebookIQ3_XXS>(scale, signs_in(rest), indices(0), indices(1));
  }
};

template <>
struct Panels<IQ3_S> : SignedPanels {
  static STRATA_DEVICE Panel decode(const uint8_t* block, int index) {
    const Bits runs = kLane + index * kLanes;
    const Floats scale = repeated_half(block) * odd_scales(load_fields<8, 4>(block + 106, runs / 2));
    const auto indices = [&](int first) {
      const Bits high = to_halves<1, 2>(load_fields<16, 4>(block + 66, runs) >> first);
      return alternate_bytes(block + 2, runs, first) | high << 8;
    };
    return of<kCodebookIQ3_S>(scale, two_bytes(block + 74, runs), indices(0), indices(1));
  }
};

template <>
struct Panels<IQ1_S> {
  static constexpr int kCodeBits = 2;
  static constexpr bool kOffset = true;

  static STRATA_DEVICE Panel decode(const uint8_t* block, int index) {
    const Bits runs = kLane + index * kLanes, rest = load_fields<8, 16>(block + 34, runs / 2);
    Panel panel;
    kPacked<kCodebookIQ1_S, 1>.fill(panel, two_bytes(block + 2, runs) | to_halves<3>(rest >> runs % 2 * 6) << 8);
    panel.scale = repeated_half(block) * odd_scales(rest >> 12 & 7);
    panel.offset = panel.scale * (rest < 0x8000 ? repeated(-0.875f) : repeated(-1.125f));
    return panel;
  }
};

template <>
struct Panels<IQ1_M> {
  static constexpr int kCodeBits = 5;
  static constexpr bool kOffset = true;

  static STRATA_DEVICE Panel decode(const uint8_t* block, int index) {
    const Bits runs = kLane + index * kLanes, high = load_fields<16, 8>(block + 32, runs);
    Panel panel;
    kPacked<kCodebookIQ1_S, 8, 8>.fill(panel, two_bytes(block, runs) | to_halves<3, 4>(high) << 8);
#pragma GCC unroll 4
    for (int word = 0; word < 4; ++word)
      panel.codes[word] |= (high & 8 << word / 2 * 4) == 0 ? Bits{} + 2 * kEachByte : Bits{};
    const Bits stored = load_fields<4, 16>(block + 48, runs / 4) >> runs % 4 * 3 & 7;
    panel.scale = IQ1_M::eighth_of_d(ExactBlock{block}) * odd_scales(stored);
    panel.offset = -9 * panel.scale;
    return panel;
  }
};

}  // namespace strata
#endif

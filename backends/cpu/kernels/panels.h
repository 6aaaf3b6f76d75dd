// Decodes GGUF blocks for the SIMD GEMV. A panel has a run of 16 weights in each lane, laid out as the activations are.
// Every type can go through its scalar decoder in quants/. The panels_*.h files decode a vector at a time.
#pragma once

#include "kernels/activations.h"
#include "quants/all.h"
#include "vectors.h"

namespace strata {

constexpr int kSpanPanels = kSpanRuns / kLanes;
constexpr int kPanelUnits = kLanes / 2;
constexpr uint32_t kNibbles = 0x0F0F0F0F;

// In each lane, a weight is scale * code + offset.
struct Panel {
  Bits codes[4];
  Floats scale, offset;
};

#ifdef STRATA_ONLY_AVX2
// In each lane, a weight is scale * magnitude, with the sign of its byte of `signs`.
template <int AtOnce>
struct SignMagnitudePanel {
  Bits magnitudes[4], signs[4];
  Floats scale;
};
#endif

#if defined(STRATA_ONLY_AVX2) || defined(STRATA_NEON)
#define STRATA_INTERLEAVES_LANES

// Loads 16 bytes into every segment. That costs no more than a load, whereas a shuffle across segments is slow on Zen.
STRATA_DEVICE Bits repeated_run(const uint8_t* bytes) {
  return load_segments([bytes](int) { return bytes; });
}

// Fills a panel's codes from 16 bytes of `a` and of `b` for each four lanes, with no shuffle across segments. Those
// lanes take the low nibbles of Width of the two, then their high nibbles, and so on.
template <int Width>
STRATA_DEVICE void interleave_nibbles(Panel& panel, Bits a, Bits b) {
#pragma GCC unroll 2
  for (int half = 0; half < 2; ++half) {
    const Bits low = interleave_lanes<1>(a, b, half), high = low >> 4;
    panel.codes[2 * half] = interleave_lanes<Width>(low, high, false) & kNibbles;
    panel.codes[2 * half + 1] = interleave_lanes<Width>(low, high, true) & kNibbles;
  }
}
#endif

// A value that a unit's two runs share is computed for `lane_units`, and then goes through `for_each_run`. On AVX2 and
// NEON, one vector then serves two panels.
#if defined(STRATA_ONLY_AVX2)
STRATA_DEVICE Bits lane_units(int) { return Bits{0, 1, 4, 5, 2, 3, 6, 7}; }
STRATA_DEVICE Floats for_each_run(Floats of_units, int index) {
  return index ? _mm256_unpackhi_ps(of_units, of_units) : _mm256_unpacklo_ps(of_units, of_units);
}
#elif defined(STRATA_NEON)
STRATA_DEVICE Bits lane_units(int index) { return kLane + index / 2 * kLanes; }
STRATA_DEVICE Floats for_each_run(Floats of_units, int index) {
  return Floats(interleave_lanes<1>(Bits(of_units), Bits(of_units), index % 2));
}
#else
STRATA_DEVICE Bits lane_units(int index) { return kLane / 2 + index * kPanelUnits; }
STRATA_DEVICE Floats for_each_run(Floats of_units, int) { return of_units; }
#endif

// Fills a panel's codes from four vectors of codes in the weights' own order.
STRATA_DEVICE void transpose_codes(Panel& panel, const Bits (&in_order)[4]) {
  constexpr Bits kSide = kLane / (kLanes / 2), kRunInSide = kLane % (kLanes / 2);
#pragma GCC unroll 2
  for (int word = 0; word < 4; word += 2) {
    const Bits two_words = 4 * kRunInSide + kSide + word;
    const Bits early = __builtin_shuffle(in_order[0], in_order[1], two_words);
    const Bits late = __builtin_shuffle(in_order[2], in_order[3], two_words);
    panel.codes[word] = __builtin_shuffle(early, late, kSide * kLanes + kRunInSide);
    panel.codes[word + 1] = __builtin_shuffle(early, late, kSide * kLanes + kRunInSide + kLanes / 2);
  }
}

// Returns word `word` of the first 16 of 32 bytes in even lanes, and of the other 16 in odd lanes.
STRATA_DEVICE Bits alternate_words(const uint8_t* bytes, int word) {
#ifdef STRATA_INTERLEAVES_LANES
  const Bits both = interleave_lanes<1>(repeated_run(bytes), repeated_run(bytes + 16), word / 2);
  return interleave_lanes<2>(both, both, word % 2);
#else
  return __builtin_shuffle(load<Bits>(bytes), kLane % 2 * 4 + word);
#endif
}

// Returns word `word` of each run, from twice 32 bytes that hold two bits of four units each.
STRATA_DEVICE Bits bit_pairs(const uint8_t* bytes, int index, int word) {
#ifdef STRATA_INTERLEAVES_LANES
  const int first_unit = index * kPanelUnits;
  return alternate_words(bytes + first_unit / 4 * 32, word) >> (kLane / 2 + first_unit % 4) * 2 & 0x03030303;
#else
  const Bits pairs = load<Bits>(bytes + index * sizeof(Bits));
  return __builtin_shuffle(pairs, kLane / 8 * 8 + kLane % 2 * 4 + word) >> kLane / 2 % 4 * 2 & 0x03030303;
#endif
}

// The i-quants store an odd scale as its half, rounded down.
STRATA_DEVICE Floats odd_scales(Bits stored) { return to_floats(2 * stored + 1); }

// decode() gives panel `index` of the 256 weights at `span`.
template <class Type>
struct Panels {
  static constexpr int kCodeBits = kSignedCodes;
  static constexpr bool kOffset = Type::kOffset;

  static Panel decode(const uint8_t* span, int index) {
    Panel panel;
    Bits in_order[4];
#pragma GCC unroll 8
    for (int u = 0; u < kPanelUnits; ++u) {
      const Unit unit = decode_unit<Type>(span, index * kPanelUnits + u);
      std::memcpy(reinterpret_cast<uint8_t*>(in_order) + u * kUnitWeights, unit.codes, kUnitWeights);
      for (int half = 0; half < 2; ++half)
        panel.scale[2 * u + half] = unit.scale[half], panel.offset[2 * u + half] = unit.offset[half];
    }
    transpose_codes(panel, in_order);
    return panel;
  }
};

}  // namespace strata

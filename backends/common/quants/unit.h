// The Unit of 32 weights that every decoder returns, and the two ways in which a decoder can read a GGUF block.
//
// A weight type is a struct with kWeights and kBytes (of one GGUF block), kHalves, kOffset, and
//   template <class Block> static Unit decode(Block block, int unit);
#pragma once

#include <cstdint>

#include "primitives.h"

namespace strata {

constexpr int kUnitWeights = 32;

// A Unit is 32 consecutive weights: scale * code + offset, with a scale and an offset for each half. A type without
// kHalves has the same for both, and one without kOffset has offsets of zero.
struct Unit {
  uint32_t codes[8];  // four signed bytes each
  float scale[2];
  float offset[2];

  STRATA_DEVICE void set_scale(float common, float zero_code = 0) { set_scales(common, common, zero_code); }
  STRATA_DEVICE void set_scales(float low, float high, float zero_code = 0) {
    scale[0] = low, scale[1] = high;
    offset[0] = -zero_code * low, offset[1] = -zero_code * high;
  }
  STRATA_DEVICE void set_offset(float common) { offset[0] = offset[1] = common; }

  STRATA_DEVICE int code(int i) const { return int8_t(codes[i / 4] >> (i % 4 * 8)); }
  STRATA_DEVICE float weight(int i) const { return scale[i / 16] * float(code(i)) + offset[i / 16]; }
};

template <int N>
struct alignas(N % 4 == 0   ? 16
               : N % 2 == 0 ? 8
                            : 4) Words {
  uint32_t word[N];
  STRATA_DEVICE uint32_t operator[](int i) const { return word[i]; }
};

// A block anywhere in memory. Nothing outside it is touched, and no alignment is assumed.
struct ExactBlock {
  const uint8_t* start;

  STRATA_DEVICE uint32_t u8(int at) const { return start[at]; }
  STRATA_DEVICE uint32_t u16(int at) const { return u8(at) | u8(at + 1) << 8; }
};

template <int N, int Multiple>
STRATA_DEVICE Words<N> read(ExactBlock block, int at) {
  Words<N> words;
  __builtin_memcpy(&words, block.start + at, sizeof words);
  return words;
}

// A block in shared memory, at a multiple of Alignment from a 16-byte boundary, with four readable bytes after it.
template <int Alignment>
struct StagedBlock {
  const uint8_t* boundary;
  int start;

  STRATA_DEVICE uint32_t u8(int at) const { return boundary[start + at]; }
  STRATA_DEVICE uint32_t u16(int at) const {
    if constexpr (Alignment == 1) return u8(at) | u8(at + 1) << 8;
    return *reinterpret_cast<const uint16_t*>(boundary + start + at);
  }
};

// Reads N words at an offset that is a multiple of Multiple, by the widest loads that this allows.
template <int N, int Multiple, int Alignment>
STRATA_DEVICE Words<N> read(StagedBlock<Alignment> block, int at) {
  constexpr int kKnown = Multiple < Alignment ? Multiple : Alignment;
  at += block.start;
  if constexpr (kKnown >= alignof(Words<N>)) return *reinterpret_cast<const Words<N>*>(block.boundary + at);
  const auto* source = reinterpret_cast<const uint32_t*>(block.boundary + (at & ~3));
  Words<N> words;
#pragma unroll
  for (int i = 0; i < N; ++i)
    words.word[i] = kKnown >= 4 ? source[i] : funnel_right(source[i], source[i + 1], (at & 3) * 8);
  return words;
}

constexpr uint32_t kEachByte = 0x01010101;

// Extracts the `Bits` bits at `shift` from each of four bytes.
template <int Bits>
STRATA_DEVICE uint32_t fields(uint32_t word, int shift) {
  return (word >> shift) & (kEachByte * ((1 << Bits) - 1));
}

// Spreads the lowest four bits, one to a byte.
STRATA_DEVICE uint32_t spread_bits(uint32_t bits) { return ((bits & 15) * 0x00204081) & kEachByte; }

}  // namespace strata

// The operations of portable.h for NEON with the dot product extension.
#pragma once

#include <arm_neon.h>

#include "vectors/types.h"

namespace strata {

STRATA_DEVICE Floats multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }
STRATA_DEVICE Floats from_halves(Halves bits) { return vcvt_f32_f16(vreinterpret_f16_u16(bits)); }
STRATA_DEVICE Bits load_signed_bytes(const uint8_t* source) {
  const int8x8_t bytes = vreinterpret_s8_u32(vdup_n_u32(load<uint32_t>(source)));
  return Bits(vmovl_s16(vget_low_s16(vmovl_s8(bytes))));
}
STRATA_DEVICE Bits widened(Halves words) { return vmovl_u16(words); }
STRATA_DEVICE Bits look_up(Table table, Bits nibbles) { return Bits(vqtbl1q_u8(Bytes(table), Bytes(nibbles))); }

STRATA_DEVICE Floats repeated_half(const uint8_t* source) { return from_halves(vdup_n_u16(load<uint16_t>(source))); }
STRATA_DEVICE Floats load_halves(const uint16_t* source, int) { return from_halves(load<Halves>(source)); }

template <class Address>
STRATA_DEVICE Bits load_segments(Address address) {
  return load<Bits>(address(0));
}

STRATA_DEVICE Bits interleave_words(Bits a, Bits b, bool upper) {
  return Bits(upper ? vzip2q_u16(uint16x8_t(a), uint16x8_t(b)) : vzip1q_u16(uint16x8_t(a), uint16x8_t(b)));
}

// This is interleave_words for groups of Width lanes, where Width is 1 or 2.
template <int Width>
STRATA_DEVICE Bits interleave_lanes(Bits a, Bits b, bool upper) {
  if constexpr (Width == 1) return upper ? vzip2q_u32(a, b) : vzip1q_u32(a, b);
  return Bits(upper ? vzip2q_u64(uint64x2_t(a), uint64x2_t(b)) : vzip1q_u64(uint64x2_t(a), uint64x2_t(b)));
}

STRATA_DEVICE Halves half_of(Bits words, bool upper) {
  return Halves(upper ? vget_high_u32(words) : vget_low_u32(words));
}

// Unsigned codes are below 128, so SDOT serves them too.
template <int CodeBits>
STRATA_DEVICE Floats dot_bytes(const Bits (&codes)[4], const Bits (&x)[4], Floats) {
  Ints dots{};
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) dots = vdotq_s32(dots, int8x16_t(codes[i]), int8x16_t(x[i]));
  return to_floats(Bits(dots));
}

}  // namespace strata

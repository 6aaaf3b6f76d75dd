// The operations of portable.h for AVX-512 with VNNI, and a codebook search in registers.
#pragma once

#include "vectors/types.h"

namespace strata {

STRATA_DEVICE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
STRATA_DEVICE Floats from_halves(Halves bits) { return _mm512_cvtph_ps(__m256i(bits)); }
STRATA_DEVICE Bits load_signed_bytes(const uint8_t* source) {
  return Bits(_mm512_cvtepi8_epi32(load<__m128i>(source)));
}
STRATA_DEVICE Bits widened(Halves words) { return Bits(_mm512_cvtepu16_epi32(__m256i(words))); }
STRATA_DEVICE Bits look_up(Table table, Bits nibbles) {
  return Bits(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(__m128i(table)), __m512i(nibbles)));
}

STRATA_DEVICE Floats repeated_half(const uint8_t* source) { return from_halves(Halves{} + load<uint16_t>(source)); }
STRATA_DEVICE Floats load_halves(const uint16_t* source, int count) {
  return from_halves(Halves(_mm256_maskz_loadu_epi16(count < kLanes ? 0xFF : 0xFFFF, source)));
}

STRATA_DEVICE Vector<uint32_t, 8> concatenated(Vector<uint32_t, 4> low, Vector<uint32_t, 4> high) {
  return Vector<uint32_t, 8>(_mm256_set_m128i(__m128i(high), __m128i(low)));
}
STRATA_DEVICE Bits concatenated(Vector<uint32_t, 8> low, Vector<uint32_t, 8> high) {
  return Bits(_mm512_inserti64x4(_mm512_castsi256_si512(__m256i(low)), __m256i(high), 1));
}

template <class Address>
STRATA_DEVICE Bits load_segments(Address address) {
  __m512i all = _mm512_castsi128_si512(load<__m128i>(address(0)));
  all = _mm512_inserti32x4(all, load<__m128i>(address(1)), 1);
  all = _mm512_inserti32x4(all, load<__m128i>(address(2)), 2);
  return Bits(_mm512_inserti32x4(all, load<__m128i>(address(3)), 3));
}

STRATA_DEVICE Bits interleave_words(Bits a, Bits b, bool upper) {
  return Bits(upper ? _mm512_unpackhi_epi16(__m512i(a), __m512i(b)) : _mm512_unpacklo_epi16(__m512i(a), __m512i(b)));
}

STRATA_DEVICE Halves half_of(Bits words, bool upper) {
  return Halves(upper ? _mm512_extracti64x4_epi64(__m512i(words), 1) : _mm512_castsi512_si256(__m512i(words)));
}

// VNNI needs one side unsigned, so signed codes are biased by 128, which is then subtracted exactly.
template <int CodeBits>
STRATA_DEVICE Floats dot_bytes(const Bits (&codes)[4], const Bits (&x)[4], Floats x_sums) {
  constexpr bool kSigned = CodeBits == kSignedCodes;
  Bits dots{};
  for (int i = 0; i < 4; ++i) {
    const Bits raised = kSigned ? codes[i] ^ 0x80808080 : codes[i];
    dots = Bits(_mm512_dpbusd_epi32(__m512i(dots), __m512i(raised), __m512i(x[i])));
  }
  return kSigned ? multiply_add(repeated(-128), x_sums, to_floats(dots)) : to_floats(dots);
}

template <int Entries>
STRATA_DEVICE __m512i search_halves(const uint16_t* table, __m512i indices) {
  if constexpr (Entries == 64)
    return _mm512_permutex2var_epi16(load<__m512i>(table), indices, load<__m512i>(table + 32));
  else
    return _mm512_mask_blend_epi16(_mm512_test_epi16_mask(indices, _mm512_set1_epi16(Entries / 2)),
                                   search_halves<Entries / 2>(table, indices),
                                   search_halves<Entries / 2>(table + Entries / 2, indices));
}

// Each half of each lane of `both` is an index, and gets its entry. The table has one spare, for wide loads to reach.
template <int Entries>
STRATA_DEVICE Bits look_up_halves(const uint16_t* table, Bits both) {
  if constexpr (Entries <= 1024) return Bits(search_halves<Entries>(table, __m512i(both)));  // as measured on Zen 5
  const auto gather = [&](Bits places) { return Bits(_mm512_i32gather_epi32(__m512i(places), table, 2)); };
  return (gather(both & 0xFFFF) & 0xFFFF) | gather(both >> 16) << 16;
}

}  // namespace strata

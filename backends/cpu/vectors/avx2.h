// The operations of portable.h for AVX2, with or without AVX-VNNI.
#pragma once

#include "vectors/types.h"

namespace strata {

STRATA_DEVICE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
STRATA_DEVICE Floats from_halves(Halves bits) { return _mm256_cvtph_ps(__m128i(bits)); }
STRATA_DEVICE Bits load_signed_bytes(const uint8_t* source) {
  return Bits(_mm256_cvtepi8_epi32(_mm_loadu_si64(source)));
}
STRATA_DEVICE Bits widened(Halves words) { return Bits(_mm256_cvtepu16_epi32(__m128i(words))); }
STRATA_DEVICE Bits look_up(Table table, Bits nibbles) {
  return Bits(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(table)), __m256i(nibbles)));
}

STRATA_DEVICE Floats repeated_half(const uint8_t* source) { return from_halves(Halves{} + load<uint16_t>(source)); }
STRATA_DEVICE Floats load_halves(const uint16_t* source, int) { return from_halves(load<Halves>(source)); }

STRATA_DEVICE Bits concatenated(Vector<uint32_t, 4> low, Vector<uint32_t, 4> high) {
  return Bits(_mm256_set_m128i(__m128i(high), __m128i(low)));
}

template <class Address>
STRATA_DEVICE Bits load_segments(Address address) {
  return Bits(_mm256_set_m128i(load<__m128i>(address(1)), load<__m128i>(address(0))));
}

STRATA_DEVICE Bits interleave_words(Bits a, Bits b, bool upper) {
  return Bits(upper ? _mm256_unpackhi_epi16(__m256i(a), __m256i(b)) : _mm256_unpacklo_epi16(__m256i(a), __m256i(b)));
}

// This is interleave_words for groups of Width lanes, where Width is 1 or 2.
template <int Width>
STRATA_DEVICE Bits interleave_lanes(Bits a, Bits b, bool upper) {
  const __m256i left = __m256i(a), right = __m256i(b);
  if constexpr (Width == 1)
    return Bits(upper ? _mm256_unpackhi_epi32(left, right) : _mm256_unpacklo_epi32(left, right));
  return Bits(upper ? _mm256_unpackhi_epi64(left, right) : _mm256_unpacklo_epi64(left, right));
}

STRATA_DEVICE Halves half_of(Bits words, bool upper) {
  return Halves(upper ? _mm256_extracti128_si256(__m256i(words), 1) : _mm256_castsi256_si128(__m256i(words)));
}

template <int CodeBits>
STRATA_DEVICE Floats dot_bytes(const Bits (&codes)[4], const Bits (&x)[4], [[maybe_unused]] Floats x_sums) {
  constexpr bool kSigned = CodeBits == kSignedCodes;
  Bits dots{};
#ifdef __AVXVNNI__
  for (int i = 0; i < 4; ++i) {
    const Bits raised = kSigned ? codes[i] ^ 0x80808080 : codes[i];  // biased as in avx512.h
    dots = Bits(_mm256_dpbusd_avx_epi32(__m256i(dots), __m256i(raised), __m256i(x[i])));
  }
  if (kSigned) return multiply_add(repeated(-128), x_sums, to_floats(dots));
#else
  for (int first = 0; first < 4; first += kPairsInShort<CodeBits>) {
    __m256i pairs{};
    for (int i = first; i < first + kPairsInShort<CodeBits>; ++i) {
      const __m256i a = __m256i(codes[i]), b = __m256i(x[i]);
      pairs = _mm256_add_epi16(pairs, kSigned ? _mm256_maddubs_epi16(_mm256_abs_epi8(a), _mm256_sign_epi8(b, a))
                                              : _mm256_maddubs_epi16(a, b));
    }
    dots += Bits(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
  }
#endif
  return to_floats(dots);
}

// Does the same for codes that are magnitudes, with the signs of nonzero bytes. AtOnce pairs of products fit 16 bits.
template <int AtOnce>
STRATA_DEVICE Floats dot_magnitudes(const Bits (&magnitudes)[4], const Bits (&signs)[4], const Bits (&x)[4]) {
  Bits signed_x[4];
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) signed_x[i] = Bits(_mm256_sign_epi8(__m256i(x[i]), __m256i(signs[i])));
  return dot_bytes<AtOnce == 4 ? 5 : 6>(magnitudes, signed_x, Floats{});
}

}  // namespace strata

// SIMD vectors of 32-bit lanes. Kernels are written once over the compiler's generic vectors. The few operations that
// those cannot express are here, for AVX-512 with VNNI, for AVX2, and for any other CPU.
#pragma once

#include <utility>

#include "primitives.h"

#if defined(STRATA_AVX2) && defined(__AVX512VNNI__) && defined(__AVX512BW__) && defined(__AVX512VL__)
#define STRATA_AVX512
#elif defined(STRATA_AVX2)
#define STRATA_ONLY_AVX2
#endif

namespace strata {

#ifdef STRATA_AVX512
constexpr int kLanes = 16;
#else
constexpr int kLanes = 8;
#endif

template <class T, int Count>
using Vector [[gnu::vector_size(sizeof(T) * Count)]] = T;

using Floats = Vector<float, kLanes>;
using Ints = Vector<int32_t, kLanes>;
using Bits = Vector<uint32_t, kLanes>;
using Halves = Vector<uint16_t, kLanes>;
using Bytes = Vector<uint8_t, 4 * kLanes>;
using Shorts = Vector<int16_t, 2 * kLanes>;
using Table = Vector<uint64_t, 2>;  // of 16 bytes, for look_up

template <uint32_t... Lane>
constexpr Bits counting(std::integer_sequence<uint32_t, Lane...>) {
  return Bits{Lane...};
}
// Each lane's own index. It is a compile-time constant, so shuffles and shifts can be written as formulae of the lane.
constexpr Bits kLane = counting(std::make_integer_sequence<uint32_t, kLanes>());

STRATA_DEVICE Floats repeated(float value) { return value - Floats{}; }
STRATA_DEVICE Floats to_floats(Bits integers) { return __builtin_convertvector(Ints(integers), Floats); }

#if defined(STRATA_AVX512)
STRATA_DEVICE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }
STRATA_DEVICE Floats from_halves(Halves bits) { return _mm512_cvtph_ps(__m256i(bits)); }
STRATA_DEVICE Bits load_signed_bytes(const uint8_t* source) {
  return Bits(_mm512_cvtepi8_epi32(load<__m128i>(source)));
}
STRATA_DEVICE Bits widened(Halves words) { return Bits(_mm512_cvtepu16_epi32(__m256i(words))); }
STRATA_DEVICE Bits look_up(Table table, Bits nibbles) {
  return Bits(_mm512_shuffle_epi8(_mm512_broadcast_i32x4(__m128i(table)), __m512i(nibbles)));
}
#elif defined(STRATA_AVX2)
STRATA_DEVICE Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }
STRATA_DEVICE Floats from_halves(Halves bits) { return _mm256_cvtph_ps(__m128i(bits)); }
STRATA_DEVICE Bits load_signed_bytes(const uint8_t* source) {
  return Bits(_mm256_cvtepi8_epi32(_mm_loadu_si64(source)));
}
STRATA_DEVICE Bits widened(Halves words) { return Bits(_mm256_cvtepu16_epi32(__m128i(words))); }
STRATA_DEVICE Bits look_up(Table table, Bits nibbles) {
  return Bits(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(table)), __m256i(nibbles)));
}
#else
STRATA_DEVICE Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }
STRATA_DEVICE Floats from_halves(Halves bits) {
  Floats values;
  for (int i = 0; i < kLanes; ++i) values[i] = from_half(bits[i]);
  return values;
}
STRATA_DEVICE Bits load_signed_bytes(const uint8_t* source) {
  return __builtin_convertvector(load<Vector<int8_t, kLanes> >(source), Bits);
}
STRATA_DEVICE Bits widened(Halves words) { return __builtin_convertvector(words, Bits); }
STRATA_DEVICE Bits look_up(Table table, Bits nibbles) {
  using Part = Vector<uint8_t, 16>;
  Part parts[sizeof nibbles / 16];
  store(parts, nibbles);
  for (Part& part : parts) part = __builtin_shuffle(Part(table), part);
  return load<Bits>(parts);
}
#endif

// Each byte of `which` names one of its own lane's four.
STRATA_DEVICE Bits pick_in_lanes(Bits bytes, uint32_t which) {
  return Bits(__builtin_shuffle(Bytes(bytes), Bytes(0x04040404 * kLane + which)));
}

STRATA_DEVICE Floats repeated_half(const uint8_t* source) {
#ifdef STRATA_AVX2
  return from_halves(Halves{} + load<uint16_t>(source));
#else
  return repeated(from_half(load<uint16_t>(source)));
#endif
}

// `count` is a multiple of 8. Lanes from there on are zero, and their memory is not touched.
STRATA_DEVICE Floats load_halves(const uint16_t* source, [[maybe_unused]] int count) {
#ifdef STRATA_AVX512
  return from_halves(Halves(_mm256_maskz_loadu_epi16(count < kLanes ? 0xFF : 0xFFFF, source)));
#else
  return from_halves(load<Halves>(source));
#endif
}

// Loads a vector from runs of RunBytes that lie `stride` apart.
template <int RunBytes, int Bytes = sizeof(Bits)>
STRATA_DEVICE Vector<uint32_t, Bytes / 4> load_runs(const uint8_t* source, int stride) {
  using Result = Vector<uint32_t, Bytes / 4>;
  if constexpr (RunBytes == Bytes) {
    return load<Result>(source);
  } else {
    const auto low = load_runs<RunBytes, Bytes / 2>(source, stride);
    const auto high = load_runs<RunBytes, Bytes / 2>(source + Bytes / 2 / RunBytes * stride, stride);
#ifdef STRATA_AVX512
    if constexpr (Bytes == 64)
      return Result(_mm512_inserti64x4(_mm512_castsi256_si512(__m256i(low)), __m256i(high), 1));
#endif
#ifdef STRATA_AVX2
    if constexpr (Bytes == 32) return Result(_mm256_set_m128i(__m128i(high), __m128i(low)));
#endif
    const decltype(low) both[] = {low, high};
    return load<Result>(both);
  }
}

// Loads each 16-byte segment of a vector from `address(segment)`.
template <class Address>
STRATA_DEVICE Bits load_segments(Address address) {
#if defined(STRATA_AVX512)
  __m512i all = _mm512_castsi128_si512(load<__m128i>(address(0)));
  all = _mm512_inserti32x4(all, load<__m128i>(address(1)), 1);
  all = _mm512_inserti32x4(all, load<__m128i>(address(2)), 2);
  return Bits(_mm512_inserti32x4(all, load<__m128i>(address(3)), 3));
#elif defined(STRATA_AVX2)
  return Bits(_mm256_set_m128i(load<__m128i>(address(1)), load<__m128i>(address(0))));
#else
  const Table both[] = {load<Table>(address(0)), load<Table>(address(1))};
  return load<Bits>(both);
#endif
}

// In each 16-byte segment, this alternates the 16-bit words of the lower or the upper halves of `a` and `b`.
STRATA_DEVICE Bits interleave_words(Bits a, Bits b, bool upper) {
#if defined(STRATA_AVX512)
  return Bits(upper ? _mm512_unpackhi_epi16(__m512i(a), __m512i(b)) : _mm512_unpacklo_epi16(__m512i(a), __m512i(b)));
#elif defined(STRATA_AVX2)
  return Bits(upper ? _mm256_unpackhi_epi16(__m256i(a), __m256i(b)) : _mm256_unpacklo_epi16(__m256i(a), __m256i(b)));
#else
  constexpr Halves kLower{0, 8, 1, 9, 2, 10, 3, 11};
  Halves left[2], right[2];
  store(left, a), store(right, b);
  for (int i = 0; i < 2; ++i) left[i] = __builtin_shuffle(left[i], right[i], upper ? kLower + 4 : kLower);
  return load<Bits>(left);
#endif
}

STRATA_DEVICE Halves half_of(Bits words, bool upper) {
#if defined(STRATA_AVX512)
  return Halves(upper ? _mm512_extracti64x4_epi64(__m512i(words), 1) : _mm512_castsi512_si256(__m512i(words)));
#elif defined(STRATA_AVX2)
  return Halves(upper ? _mm256_extracti128_si256(__m256i(words), 1) : _mm256_castsi256_si128(__m256i(words)));
#else
  return load<Halves>(reinterpret_cast<const uint8_t*>(&words) + upper * sizeof(Halves));
#endif
}

// Loads four bytes from each of Count addresses that lie `stride` apart.
template <int Count = kLanes / 2>
STRATA_DEVICE Halves load_words(const uint8_t* source, int stride) {
  Vector<uint32_t, kLanes / 2> words{};
#pragma GCC unroll 8
  for (int i = 0; i < Count; ++i) words[i] = load<uint32_t>(source + i * stride);
  return Halves(words);
}

// Loads, for each lane, field `which` of an array of Count fields of Width bits.
template <int Count, int Width>
STRATA_DEVICE Bits load_fields(const uint8_t* source, Bits which) {
  constexpr int kBytes = Count * Width / 8;
  Bits words;
  if constexpr (kBytes == 4)
    words = Bits{} + load<uint32_t>(source);
  else if constexpr (kBytes == 8)
    words = __builtin_shuffle(Bits(Vector<uint64_t, kLanes / 2>{} + load<uint64_t>(source)), which * Width / 32);
  else
    words = __builtin_shuffle(load_runs<kBytes>(source, 0), which * Width / 32);
  return words >> which * Width % 32 & ~0u >> (32 - Width);
}

#ifdef STRATA_AVX512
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
#endif

constexpr int kSignedCodes = 8;  // as a number of bits: codes with fewer are unsigned

// Returns, in each lane, the dot product of 16 codes with 16 signed bytes from -127 up, whose sum is in `x_sums`.
template <int CodeBits>
STRATA_DEVICE Floats dot_bytes(const Bits (&codes)[4], const Bits (&x)[4], [[maybe_unused]] Floats x_sums) {
  constexpr bool kSigned = CodeBits == kSignedCodes;
  [[maybe_unused]] constexpr int kAtOnce = CodeBits > 6 ? 1 : CodeBits == 6 ? 2 : 4;  // pairs that fit 16 bits
  Bits dots{};
#if defined(STRATA_AVX512) || (defined(STRATA_AVX2) && defined(__AVXVNNI__))
  // VNNI needs one side unsigned, so signed codes are biased by 128, which is then subtracted exactly.
  for (int i = 0; i < 4; ++i) {
    const Bits raised = kSigned ? codes[i] ^ 0x80808080 : codes[i];
#ifdef STRATA_AVX512
    dots = Bits(_mm512_dpbusd_epi32(__m512i(dots), __m512i(raised), __m512i(x[i])));
#else
    dots = Bits(_mm256_dpbusd_avx_epi32(__m256i(dots), __m256i(raised), __m256i(x[i])));
#endif
  }
  if (kSigned) return multiply_add(repeated(-128), x_sums, to_floats(dots));
#elif defined(STRATA_AVX2)
  for (int first = 0; first < 4; first += kAtOnce) {
    __m256i pairs{};
    for (int i = first; i < first + kAtOnce; ++i) {
      const __m256i a = __m256i(codes[i]), b = __m256i(x[i]);
      pairs = _mm256_add_epi16(pairs, kSigned ? _mm256_maddubs_epi16(_mm256_abs_epi8(a), _mm256_sign_epi8(b, a))
                                              : _mm256_maddubs_epi16(a, b));
    }
    dots += Bits(_mm256_madd_epi16(pairs, _mm256_set1_epi16(1)));
  }
#else
  for (int first = 0; first < 4; first += kAtOnce) {
    Shorts pairs{};
    for (int i = first; i < first + kAtOnce; ++i) {
      const Shorts a = Shorts(codes[i]), b = Shorts(x[i]);
      pairs += (a << 8 >> 8) * (b << 8 >> 8) + (a >> 8) * (b >> 8);
    }
    dots += Bits((Ints(pairs) << 16 >> 16) + (Ints(pairs) >> 16));
  }
#endif
  return to_floats(dots);
}

#ifdef STRATA_ONLY_AVX2
// Does the same for codes that are magnitudes, with the signs of nonzero bytes. AtOnce pairs of products fit 16 bits.
template <int AtOnce>
STRATA_DEVICE Floats dot_magnitudes(const Bits (&magnitudes)[4], const Bits (&signs)[4], const Bits (&x)[4]) {
  Bits signed_x[4];
#pragma GCC unroll 4
  for (int i = 0; i < 4; ++i) signed_x[i] = Bits(_mm256_sign_epi8(__m256i(x[i]), __m256i(signs[i])));
  return dot_bytes<AtOnce == 4 ? 5 : 6>(magnitudes, signed_x, Floats{});
}
#endif

template <int Count = kLanes>
STRATA_DEVICE float sum_lanes(Vector<float, Count> values) {
  if constexpr (Count == 4) {
    values += __builtin_shuffle(values, Vector<int, 4>{2, 3, 2, 3});
    return values[0] + values[1];
  } else {
    Vector<float, Count / 2> halves[2];
    store(halves, values);
    return sum_lanes<Count / 2>(halves[0] + halves[1]);
  }
}

STRATA_DEVICE Floats larger(Floats a, Floats b) { return a > b ? a : b; }

STRATA_DEVICE float max_lanes(Floats values) {
#pragma GCC unroll 4
  for (int step = kLanes / 2; step > 0; step /= 2) values = larger(values, __builtin_shuffle(values, kLane ^ step));
  return values[0];
}

}  // namespace strata

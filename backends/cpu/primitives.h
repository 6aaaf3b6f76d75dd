// The CPU's scalar primitives, for the code that it shares with GPUs: common/quants and common/portable.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__)
#define STRATA_AVX2
#include <immintrin.h>
#endif

#define STRATA_DEVICE inline __attribute__((always_inline))
#define STRATA_TABLE constexpr

namespace strata {

// Neither load nor store assumes any alignment.
template <class T>
STRATA_DEVICE T load(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof value);
  return value;
}
template <class T>
STRATA_DEVICE void store(void* target, T value) {
  std::memcpy(target, &value, sizeof value);
}

STRATA_DEVICE uint8_t* global_pointer(uint64_t address) { return reinterpret_cast<uint8_t*>(address); }

STRATA_DEVICE float from_bits(uint32_t bits) { return load<float>(&bits); }
STRATA_DEVICE uint32_t to_bits(float value) { return load<uint32_t>(&value); }

STRATA_DEVICE uint32_t funnel_right(uint32_t low, uint32_t high, int bits) {
  return (uint64_t(high) << 32 | low) >> bits;
}
STRATA_DEVICE int count_ones(uint32_t bits) { return __builtin_popcount(bits); }

STRATA_DEVICE uint32_t pick_bytes(uint32_t low, uint32_t high, uint32_t nibbles) {
  const uint64_t bytes = uint64_t(high) << 32 | low;
  uint32_t picked = 0;
  for (int i = 0; i < 4; ++i) picked |= uint32_t(bytes >> (nibbles >> 4 * i & 7) * 8 & 0xFF) << 8 * i;
  return picked;
}

#ifdef STRATA_AVX2
STRATA_DEVICE float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
STRATA_DEVICE float from_half(uint32_t bits) { return _cvtsh_ss(uint16_t(bits)); }
STRATA_DEVICE uint16_t to_half(float value) { return _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT); }
#elif defined(__aarch64__) && defined(__ARM_FEATURE_DOTPROD)
#define STRATA_NEON
STRATA_DEVICE float multiply_add(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
STRATA_DEVICE float from_half(uint32_t bits) { return load<__fp16>(&bits); }
STRATA_DEVICE uint16_t to_half(float value) {
  const __fp16 half = value;
  return load<uint16_t>(&half);
}
#else
STRATA_DEVICE float multiply_add(float a, float b, float c) { return a * b + c; }

STRATA_DEVICE float from_half(uint32_t bits) {
  const uint32_t magnitude = bits & 0x7FFF, exponent_shift = (magnitude >= 0x7C00 ? 255 - 31 : 127 - 15) << 23;
  const uint32_t wide = magnitude < 0x400 ? to_bits(int(magnitude) * 0x1p-24f) : (magnitude << 13) + exponent_shift;
  return from_bits(wide | (bits & 0x8000) << 16);
}

STRATA_DEVICE uint16_t to_half(float value) {
  const uint32_t sign = to_bits(value) >> 16 & 0x8000, magnitude = to_bits(value) & 0x7FFFFFFF;
  if (!(std::fabs(value) < 65520)) return sign | (std::isnan(value) ? 0x7E00 : 0x7C00);
  if (std::fabs(value) < 0x1p-14f) return sign | int(std::nearbyint(std::fabs(value) * 0x1p24f));
  return sign | (magnitude - ((127 - 15) << 23) + 0xFFF + (magnitude >> 13 & 1)) >> 13;  // ties go to even
}
#endif

STRATA_DEVICE float logarithm(float x) { return std::log(x); }
STRATA_DEVICE float square_root(float x) { return std::sqrt(x); }

// Adding this to a small float leaves the nearest integer in the low bits of the sum.
constexpr float kRounder = 0x1.8p23f;

STRATA_DEVICE int round_to_int(float x) { return int(to_bits(x + kRounder) - to_bits(kRounder)); }

// Computes exp(x) as 2ⁿ times a series in the remainder. Unlike libm's, it can be vectorised. The clamps give 0 and
// infinity.
STRATA_DEVICE float exponential(float x) {
  constexpr float kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  x = x < -88 ? -88 : x;
  x = x > 89 ? 89 : x;
  const int n = round_to_int(x * kLog2E);
  const float rest = multiply_add(float(n), -kLn2Low, multiply_add(float(n), -kLn2High, x));
  constexpr float kCoefficients[] = {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1, 1};
  float series = 1.f / 5040;
#pragma GCC unroll 7
  for (const float coefficient : kCoefficients) series = multiply_add(series, rest, coefficient);
  return series * from_bits((uint32_t(n) + 127) << 23);
}

}  // namespace strata

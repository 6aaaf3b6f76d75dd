// SIMD vectors of 32-bit lanes. Kernels are written once over the compiler's generic vectors. The few operations that
// those cannot express have a file for each instruction set in vectors/, and portable.h says what each one does.
#pragma once

#include <algorithm>

#include "vectors/types.h"

#if defined(STRATA_AVX512)
#include "vectors/avx512.h"
#elif defined(STRATA_AVX2)
#include "vectors/avx2.h"
#elif defined(STRATA_NEON)
#include "vectors/neon.h"
#else
#include "vectors/portable.h"
#endif

namespace strata {

// Each byte of `which` names one of its own lane's four.
STRATA_DEVICE Bits pick_in_lanes(Bits bytes, uint32_t which) {
  return Bits(__builtin_shuffle(Bytes(bytes), Bytes(0x04040404 * kLane + which)));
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
    return concatenated(low, high);
  }
}

// Loads vector `index` of the bytes that such runs make up together. A run may be longer than a vector.
template <int RunBytes>
STRATA_DEVICE Bits load_runs(const uint8_t* source, int stride, int index) {
  constexpr int kBytes = sizeof(Bits);
  const int at = index * kBytes;
  return load_runs<std::min(RunBytes, kBytes)>(source + at / RunBytes * stride + at % RunBytes, stride);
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

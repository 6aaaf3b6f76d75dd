// Chooses the instruction set, and names the vectors of its width.
#pragma once

#include <utility>

#include "primitives.h"

#if defined(STRATA_AVX2) && defined(__AVX512VNNI__) && defined(__AVX512BW__) && defined(__AVX512VL__)
#define STRATA_AVX512
#elif defined(STRATA_AVX2)
#define STRATA_ONLY_AVX2
#endif

namespace strata {

#if defined(STRATA_AVX512)
constexpr int kLanes = 16;
#elif defined(STRATA_NEON)
constexpr int kLanes = 4;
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

constexpr int kSignedCodes = 8;  // as a number of bits: codes with fewer are unsigned

// How many pairs of products of such codes with signed bytes can be summed in 16 bits.
template <int CodeBits>
constexpr int kPairsInShort = CodeBits > 6    ? 1
                              : CodeBits == 6 ? 2
                                              : 4;

}  // namespace strata

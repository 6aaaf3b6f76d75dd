// An Octet is eight consecutive weights, for kernels that keep their activations in float whatever the weights' type.
#pragma once

#include <type_traits>

#include "quants/all.h"

namespace strata {

template <class Type>
constexpr bool kHasOctets = kIsFloat<Type> || std::is_same_v<Type, Q8_0>;

// `first` is a multiple of 8, and so is the row's length.
template <class Type>
struct Octet {
  Words<2 * Type::kBytes> words;

  static STRATA_DEVICE Octet load(const uint8_t* row, int first) {
    return {*reinterpret_cast<const Words<2 * Type::kBytes>*>(row + first * Type::kBytes)};
  }
  STRATA_DEVICE float operator[](int i) const {
    return Type::value(words[i * Type::kBytes / 4] >> i * Type::kBytes % 4 * 8);
  }
};

template <>
struct Octet<Q8_0> {
  uint32_t pairs[4], scale;

  static STRATA_DEVICE Octet load(const uint8_t* row, int first) {
    const auto* block = reinterpret_cast<const uint16_t*>(row + first / Q8_0::kWeights * Q8_0::kBytes);
    const uint16_t* codes = block + 1 + first % Q8_0::kWeights / 2;
    return {{codes[0], codes[1], codes[2], codes[3]}, block[0]};
  }
  STRATA_DEVICE float operator[](int i) const { return from_half(scale) * float(int8_t(pairs[i / 2] >> i % 2 * 8)); }
};

}  // namespace strata

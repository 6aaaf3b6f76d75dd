// Unquantised types. Their "block" is one weight, and they take unquantised activations.
#pragma once

#include "quants/unit.h"

namespace strata {

template <class Storage>
struct FloatType {
  using Stored = Storage;
  static constexpr int kWeights = 1, kBytes = sizeof(Storage);
};

// value() ignores any bits above the type's own.
struct F32 : FloatType<uint32_t> {
  static STRATA_DEVICE float value(uint32_t bits) { return from_bits(bits); }
};
struct F16 : FloatType<uint16_t> {
  static STRATA_DEVICE float value(uint32_t bits) { return from_half(bits); }
};
struct BF16 : FloatType<uint16_t> {
  static STRATA_DEVICE float value(uint32_t bits) { return from_bits(bits << 16); }
};

template <class Type>
STRATA_DEVICE float float_weight(const uint8_t* row, int64_t i) {
  return Type::value(reinterpret_cast<const typename Type::Stored*>(row)[i]);
}

}  // namespace strata

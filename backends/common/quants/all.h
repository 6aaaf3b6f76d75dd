// Every weight type, under the name that GGUF gives it.
#pragma once

#include "quants/floats.h"
#include "quants/i_quants.h"
#include "quants/k_quants.h"
#include "quants/levels.h"
#include "quants/linear.h"

namespace strata {

template <class Type>
constexpr bool kIsFloat = Type::kWeights == 1;

template <class Type>
constexpr int row_bytes(int columns) {
  return columns / Type::kWeights * Type::kBytes;
}

template <class Type>
constexpr uint32_t kUnitsInBlock = Type::kWeights / kUnitWeights;

// Returns the byte offset of the GGUF block that holds a unit.
template <class Type>
constexpr int unit_bytes(uint32_t units) {
  return units / kUnitsInBlock<Type> * Type::kBytes;
}

template <class Type>
constexpr int kBlockAlignment = Type::kBytes % 16 ? Type::kBytes & -Type::kBytes : 16;

// Blocks in shared memory need this many extra bytes: for their misalignment, and for the word that decoders overread.
template <class Type>
constexpr int kStagingSlack = kBlockAlignment<Type> == 16 ? 0 : 15 + 4;

// Decodes weights [32 * index, 32 * index + 32) of consecutive blocks.
template <class Type>
STRATA_DEVICE Unit decode_unit(const uint8_t* blocks, uint32_t index) {
  constexpr uint32_t kUnits = kUnitsInBlock<Type>;
  return Type::decode(ExactBlock{blocks + size_t(index / kUnits) * Type::kBytes}, index % kUnits);
}

}  // namespace strata

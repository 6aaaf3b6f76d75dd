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

// Where the block that holds a unit starts.
template <class Type>
constexpr int unit_bytes(uint32_t units) {
  return units / kUnitsInBlock<Type> * Type::kBytes;
}

template <class Type>
constexpr int kBlockAlignment = Type::kBytes % 16 ? Type::kBytes & -Type::kBytes : 16;

// The room that staged blocks need beyond their own: their misalignment, and the decoders' spare word.
template <class Type>
constexpr int kStagingSlack = kBlockAlignment<Type> == 16 ? 0 : 15 + 4;

// Weights [32 * index, 32 * index + 32) of a run of blocks.
template <class Type>
STRATA_DEVICE Unit decode_unit(const uint8_t* blocks, uint32_t index) {
  constexpr uint32_t kUnits = kUnitsInBlock<Type>;
  return Type::decode(ExactBlock{blocks + size_t(index / kUnits) * Type::kBytes}, index % kUnits);
}

}  // namespace strata

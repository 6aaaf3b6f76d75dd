// Turns bfloat16 weights that lanes have decoded, a unit each, into operands of matrix products. This goes through
// shared memory. A vendor's tile.h may specialise it to stay in registers.
#pragma once

#include "gpu/basics.h"
#include "quants/unit.h"

namespace strata {

constexpr int kStepUnits = 4;  // the units of a row that a quantised GEMM takes at a time
// A tile has 16 rows of kStepUnits. A lane decodes number lane + i * kSubgroup of them, for each i below this.
constexpr int kLaneUnits = 16 * kStepUnits / kSubgroup;

struct BfloatUnit {
  Words<4> octets[4];
};

template <class Tile>
struct UnitOperands {
  // This is one step's columns of a token or a row, in shared memory, padded to avoid bank conflicts.
  struct alignas(16) Line {
    uint16_t units[kStepUnits][kUnitWeights], padding[8];
  };
  struct Scratch {
    Line rows[16];
  };
  struct Weights {
    typename Tile::Operand parts[2 * kStepUnits];
  };

  // The result is valid until the scratch is used again.
  static STRATA_DEVICE Weights weights(Item item, const BfloatUnit (&units)[kLaneUnits], Scratch& scratch) {
    item.subgroup_barrier();
#pragma unroll
    for (int i = 0; i < kLaneUnits; ++i) {
      const uint32_t number = uint32_t(item.thread()) % kSubgroup + i * kSubgroup;
#pragma unroll
      for (int octet = 0; octet < 4; ++octet)
        as<Words<4>>(scratch.rows[number / kStepUnits].units[number % kStepUnits] + 8 * octet) = units[i].octets[octet];
    }
    item.subgroup_barrier();
    Weights weights;
#pragma unroll
    for (int i = 0; i < 2 * kStepUnits; ++i) weights.parts[i] = tokens(item, scratch.rows, i);
    return weights;
  }

  // Returns the right operand, of 16 tokens, that goes with one of the weights' parts.
  static STRATA_DEVICE typename Tile::Operand tokens(Item item, const Line* lines, int part) {
    return Tile::load(item, &lines->units[part / 2][part % 2 * 16], sizeof(Line) / 2);
  }
};

}  // namespace strata

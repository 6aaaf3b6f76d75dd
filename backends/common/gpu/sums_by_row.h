// A view of a tile's accumulators by rows, which a softmax needs. Vendors spread accumulators over lanes in different
// ways, and SYCL does not say how, so this one goes through shared memory. A vendor's tile.h may specialise it to stay
// in registers.
#pragma once

#include "gpu/basics.h"

namespace strata {

// A whole warp makes each call, with a Scratch of its own in shared memory.
template <class Tile>
struct SumsByRow {
  // A lane has kColumns of each of kRows rows, kAdjacent at a time. kRowLanes neighbouring lanes share a row.
  static constexpr int kRows = 1, kRowLanes = kSubgroup / 16, kColumns = 16 / kRowLanes, kAdjacent = 4;
  struct Values {
    float at[kRows][kColumns];
  };
  // Rows are padded by 16 bytes to avoid bank conflicts.
  union alignas(16) Scratch {
    float sums[16][16 + 4];
    uint16_t halves[16][16 + 8];
    float factors[16];
  };

  static STRATA_DEVICE int row(Item item, int) { return uint32_t(item.thread()) % kSubgroup / kRowLanes; }
  static STRATA_DEVICE int first_column(Item item) { return uint32_t(item.thread()) % kRowLanes * kColumns; }
  static constexpr int column_offset(int i) { return i; }  // from the lane's first

  static STRATA_DEVICE Values read(Item item, typename Tile::Sums& sums, Scratch& scratch) {
    item.subgroup_barrier();
    Tile::for_each(item, sums, [&](float sum, int row, int column) { scratch.sums[row][column] = sum; });
    item.subgroup_barrier();
    Values values;
#pragma unroll
    for (int i = 0; i < kColumns; ++i) values.at[0][i] = scratch.sums[row(item, 0)][first_column(item) + i];
    return values;
  }

  // Returns the values in float16, as a left operand that is valid until the scratch is used again.
  static STRATA_DEVICE typename Tile::Operand as_operand(Item item, const Values& values, Scratch& scratch) {
    item.subgroup_barrier();
#pragma unroll
    for (int i = 0; i < kColumns; i += 2)
      as<uint32_t>(&scratch.halves[row(item, 0)][first_column(item) + i]) =
          to_halves(values.at[0][i], values.at[0][i + 1]);
    item.subgroup_barrier();
    return Tile::load(item, scratch.halves[0], 16 + 8);
  }

  // Multiplies each row of tiles that lie side by side by its factor.
  template <int Count>
  static STRATA_DEVICE void scale(Item item, typename Tile::Sums (&tiles)[Count], const float (&factors)[kRows],
                                  Scratch& scratch) {
    item.subgroup_barrier();
    if (first_column(item) == 0) scratch.factors[row(item, 0)] = factors[0];
    item.subgroup_barrier();
#pragma unroll
    for (auto& tile : tiles) Tile::for_each(item, tile, [&](float& sum, int row, int) { sum *= scratch.factors[row]; });
  }
};

}  // namespace strata

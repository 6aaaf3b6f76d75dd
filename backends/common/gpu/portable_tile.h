// Products of 16 x 16 tiles with plain arithmetic, for devices without matrix cores. It is also the definition of
// what each vendor's tile.h provides.
//
// A whole sub-group makes each call. Tiles lie in local memory with rows on 16-byte boundaries, `stride` elements
// apart, and must stay unchanged until the multiplication that uses them.
#pragma once

#include "primitives.h"

namespace strata {

// `Bfloat` chooses bfloat16 elements, or else float16. Sums are float32.
template <bool Bfloat>
struct PortableTiles {
  static constexpr int kOwned = 16 * 16 / kSubgroup;

  struct Operand {
    const uint16_t* elements;
    int line_stride, depth_stride;

    STRATA_DEVICE float at(int line, int depth) const {
      // By words: a compiler that makes a sub-group a processor's vector can gather those, and cannot gather halves.
      const uint32_t index = line * line_stride + depth * depth_stride;
      const uint32_t bits = reinterpret_cast<const uint32_t*>(elements)[index / 2] >> index % 2 * 16;
      return Bfloat ? from_bits(bits << 16) : from_half(bits);
    }
  };
  struct Sums {
    float owned[kOwned];
  };

  // [line][depth]
  static STRATA_DEVICE Operand load(Item, const uint16_t* tile, int stride) { return {tile, stride, 1}; }
  // The same, but only for the right of a multiplication, which may make it faster.
  static STRATA_DEVICE Operand load_right(Item item, const uint16_t* tile, int stride) {
    return load(item, tile, stride);
  }
  // [depth][line]; only for the right of a multiplication.
  static STRATA_DEVICE Operand load_transposed(Item, const uint16_t* tile, int stride) { return {tile, 1, stride}; }

  // Calls visit(sum, row, column) for each sum that this lane owns.
  template <class Visit>
  static STRATA_DEVICE void for_each(Item item, Sums& sums, Visit visit) {
    const int lane = item.thread() % kSubgroup;
#pragma unroll
    for (int i = 0; i < kOwned; ++i) visit(sums.owned[i], i * (kSubgroup / 16) + lane / 16, lane % 16);
  }

  // sums[row][column] += left's line `row` · right's line `column`
  static STRATA_DEVICE void multiply(Item item, Sums& sums, const Operand& left, const Operand& right) {
#pragma unroll 1
    for (int depth = 0; depth < 16; ++depth)
      for_each(item, sums, [&](float& sum, int row, int column) {
        sum = multiply_add(left.at(row, depth), right.at(column, depth), sum);
      });
  }
};

// Two bfloat16s, the first in the low half.
STRATA_DEVICE uint32_t round_to_bfloats(float low, float high) {
  const auto rounded = [](float x) { return x != x ? 0x7FC0 : (to_bits(x) + 0x7FFF + (to_bits(x) >> 16 & 1)) >> 16; };
  return rounded(low) | rounded(high) << 16;
}

}  // namespace strata

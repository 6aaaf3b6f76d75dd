// Matrix multiply-accumulate (MMA) of 16 x 16 tiles in plain arithmetic, for GPUs without matrix cores. It also defines
// the interface of each vendor's tile.h.
//
// A whole warp makes each call. Tiles lie in shared memory with rows on 16-byte boundaries, `stride` elements apart,
// and must stay unchanged until the multiplication that uses them.
#pragma once

#include "primitives.h"

namespace strata {

// `Bfloat` chooses bfloat16 elements, or else float16. The accumulators, `Sums`, are float32.
template <bool Bfloat>
struct PortableTiles {
  static constexpr int kOwned = 16 * 16 / kSubgroup;

  struct Operand {
    const uint16_t* elements;
    int line_stride, depth_stride;

    STRATA_DEVICE float at(int line, int depth) const {
      // This loads 32 bits: a compiler that maps a warp to a CPU's vector can gather those, but not 16-bit elements.
      const uint32_t index = line * line_stride + depth * depth_stride;
      const uint32_t bits = reinterpret_cast<const uint32_t*>(elements)[index / 2] >> index % 2 * 16;
      return Bfloat ? from_bits(bits << 16) : from_half(bits);
    }
  };
  struct Sums {
    float owned[kOwned];
  };

  // Loads a tile stored as [line][depth], where depth is the K dimension.
  static STRATA_DEVICE Operand load(Item, const uint16_t* tile, int stride) { return {tile, stride, 1}; }
  // Loads the same layout for use only as the right operand, which may be faster.
  static STRATA_DEVICE Operand load_right(Item item, const uint16_t* tile, int stride) {
    return load(item, tile, stride);
  }
  // Loads a tile stored as [depth][line], for use only as the right operand.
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

// The product of two int8 tiles of 16 lines by 32 depths. Strides are in bytes.
struct PortableInt8Tiles {
  static constexpr int kOwned = 16 * 16 / kSubgroup;
  static constexpr bool kTakesHalves = true;  // whether `multiply` can take 16 of the depths

  struct Operand {
    const uint32_t* words;
    int stride;
  };

  static STRATA_DEVICE Operand load(Item, const void* tile, int stride) {
    return {static_cast<const uint32_t*>(tile), stride / 4};
  }
  static STRATA_DEVICE Operand load_right(Item item, const void* tile, int stride) { return load(item, tile, stride); }

  // Calls visit(i, row, column) for each of this lane's dot products.
  template <class Visit>
  static STRATA_DEVICE void for_each(Item item, Visit visit) {
    const int lane = item.thread() % kSubgroup;
#pragma unroll
    for (int i = 0; i < kOwned; ++i) visit(i, i * (kSubgroup / 16) + lane / 16, lane % 16);
  }

  // dots[i] = start + left's line `row` · right's line `column`, over depths [16 * First, 16 * Last)
  template <int First, int Last>
  static STRATA_DEVICE void multiply(Item item, int (&dots)[kOwned], int start, Operand left, Operand right) {
    for (int& dot : dots) dot = start;
#pragma unroll 1
    for (int word = 4 * First; word < 4 * Last; ++word)
      for_each(item, [&](int i, int row, int column) {
        dots[i] = dot4(left.words[row * left.stride + word], right.words[column * right.stride + word], dots[i]);
      });
  }
};

// Rounds two floats to bfloat16, and packs the first in the low half.
STRATA_DEVICE uint32_t round_to_bfloats(float low, float high) {
  const auto rounded = [](float x) { return x != x ? 0x7FC0 : (to_bits(x) + 0x7FFF + (to_bits(x) >> 16 & 1)) >> 16; };
  return rounded(low) | rounded(high) << 16;
}

}  // namespace strata

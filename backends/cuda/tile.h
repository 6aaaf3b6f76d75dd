// MMA of 16 x 16 tiles on the tensor cores, from sm_75. gpu/portable_tile.h specifies each call.
#pragma once

#include <type_traits>

#include "gpu/portable_tile.h"
#include "gpu/sums_by_row.h"
#include "gpu/unit_operands.h"

namespace strata {

template <bool Bfloat>
struct TensorTiles {
  // An operand is four 8 x 8 quarters: lines 0-7 and then 8-15 of the first eight depths, and the same of the last
  // eight.
  struct Operand {
    uint32_t quarters[4];
  };
  struct Sums {
    float halves[2][4];  // columns 0-7 and 8-15
  };

  // For ldmatrix, each lane gives the address of one row of one quarter.
  static STRATA_DEVICE uint32_t lane_address(Item item, const uint16_t* tile, int stride) {
    const uint32_t lane = uint32_t(item.thread()) % 32;
    return __cvta_generic_to_shared(tile + lane % 16 * stride + lane / 16 * 8);
  }

  static STRATA_DEVICE Operand load(Item item, const uint16_t* tile, int stride) {
    Operand x;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.quarters[0]), "=r"(x.quarters[1]), "=r"(x.quarters[2]), "=r"(x.quarters[3])
                 : "r"(lane_address(item, tile, stride))
                 : "memory");
    return x;
  }

  // An mma takes a right side's quarters 0 and 2, or 1 and 3, in neighbouring registers. This order needs no moves.
  static STRATA_DEVICE Operand load_right(Item item, const uint16_t* tile, int stride) {
    const uint32_t lane = uint32_t(item.thread()) % 32;
    const uint32_t address = __cvta_generic_to_shared(tile + (lane % 8 + lane / 16 * 8) * stride + (lane & 8));
    Operand x;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.quarters[0]), "=r"(x.quarters[2]), "=r"(x.quarters[1]), "=r"(x.quarters[3])
                 : "r"(address)
                 : "memory");
    return x;
  }

  static STRATA_DEVICE Operand load_transposed(Item item, const uint16_t* tile, int stride) {
    Operand x;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(x.quarters[0]), "=r"(x.quarters[2]), "=r"(x.quarters[1]), "=r"(x.quarters[3])
                 : "r"(lane_address(item, tile, stride))
                 : "memory");
    return x;
  }

  template <class Visit>
  static STRATA_DEVICE void for_each(Item item, Sums& sums, Visit visit) {
    const int lane = uint32_t(item.thread()) % 32;
#pragma unroll
    for (int i = 0; i < 8; ++i)
      visit(sums.halves[i / 4][i % 4], lane / 4 + i % 4 / 2 * 8, i / 4 * 8 + lane % 4 * 2 + i % 2);
  }

#define STRATA_MMA(type)                                                                            \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                        \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                        \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])                                      \
      : "r"(left.quarters[0]), "r"(left.quarters[1]), "r"(left.quarters[2]), "r"(left.quarters[3]), \
        "r"(right.quarters[half]), "r"(right.quarters[2 + half]))

  static STRATA_DEVICE void multiply(Item, Sums& sums, const Operand& left, const Operand& right) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* const sum = sums.halves[half];
#if __CUDA_ARCH__ >= 800
      if constexpr (Bfloat)
        STRATA_MMA("bf16");
      else
        STRATA_MMA("f16");
#else
#pragma unroll
      for (int depth = 0; depth < 4; depth += 2)  // Turing takes eight depths at a time
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])
            : "r"(left.quarters[depth]), "r"(left.quarters[depth + 1]), "r"(right.quarters[depth + half]));
#endif
    }
  }
#undef STRATA_MMA
};

// A lane's accumulators are the very elements that it would hold of a left operand, so scores never leave registers.
template <>
struct SumsByRow<TensorTiles<false>> {
  using Tile = TensorTiles<false>;
  static constexpr int kRows = 2, kRowLanes = 4, kColumns = 4, kAdjacent = 2;
  struct Values {
    float at[kRows][kColumns];
  };
  struct Scratch {};

  static STRATA_DEVICE int row(Item item, int i) { return uint32_t(item.thread()) % 32 / 4 + 8 * i; }
  static STRATA_DEVICE int first_column(Item item) { return uint32_t(item.thread()) % 4 * 2; }
  static constexpr int column_offset(int i) { return i / 2 * 8 + i % 2; }

  static STRATA_DEVICE Values read(Item, const Tile::Sums& sums, Scratch&) {
    Values values;
#pragma unroll
    for (int i = 0; i < 8; ++i) values.at[i % 4 / 2][i / 4 * 2 + i % 2] = sums.halves[i / 4][i % 4];
    return values;
  }

  static STRATA_DEVICE Tile::Operand as_operand(Item, const Values& values, Scratch&) {
    Tile::Operand x;
#pragma unroll
    for (int i = 0; i < 4; ++i) x.quarters[i] = to_halves(values.at[i % 2][i / 2 * 2], values.at[i % 2][i / 2 * 2 + 1]);
    return x;
  }

  template <int Count>
  static STRATA_DEVICE void scale(Item, Tile::Sums (&tiles)[Count], const float (&factors)[kRows], Scratch&) {
#pragma unroll
    for (Tile::Sums& tile : tiles)
#pragma unroll
      for (int i = 0; i < 8; ++i) tile.halves[i / 4][i % 4] *= factors[i % 4 / 2];
  }
};

// A product does not depend on which column is which depth, as long as both operands agree. So the four lanes that
// share a line each supply a unit of their own, four columns to a part, and decoded weights never leave registers.
template <>
struct UnitOperands<TensorTiles<true>> {
  using Operand = TensorTiles<true>::Operand;
  struct alignas(16) Line {
    uint16_t units[kStepUnits][kUnitWeights + 8];
  };
  struct Scratch {};
  struct Weights {
    Operand parts[2 * kStepUnits];
  };

  // `upper` is from one of lines 0-7, and `lower` from the eighth after it.
  static STRATA_DEVICE Operand part_of(const Words<4>& upper, const Words<4>& lower, int half) {
    return {{upper[2 * half], lower[2 * half], upper[2 * half + 1], lower[2 * half + 1]}};
  }

  static STRATA_DEVICE Weights weights(Item, const BfloatUnit (&units)[2], Scratch&) {
    Weights weights;
#pragma unroll
    for (int i = 0; i < 2 * kStepUnits; ++i)
      weights.parts[i] = part_of(units[0].octets[i / 2], units[1].octets[i / 2], i % 2);
    return weights;
  }

  static STRATA_DEVICE Operand tokens(Item item, const Line* lines, int part) {
    const uint32_t lane = uint32_t(item.thread()) % 32;
    const auto octet = [&](int line) { return as<Words<4>>(lines[lane / 4 + line].units[lane % 4] + part / 2 * 8); };
    return part_of(octet(0), octet(8), part % 2);
  }
};

// ldmatrix moves pairs of int8 as it does 16-bit elements, and to the lanes where an integer mma wants them.
struct TensorInt8Tiles {
  using Pairs = TensorTiles<false>;
  using Operand = Pairs::Operand;
  static constexpr bool kTakesHalves = true;

  static STRATA_DEVICE Operand load(Item item, const void* tile, int stride) {
    return Pairs::load(item, &as<uint16_t>(tile), stride / 2);
  }
  static STRATA_DEVICE Operand load_right(Item item, const void* tile, int stride) {
    return Pairs::load_right(item, &as<uint16_t>(tile), stride / 2);
  }

  template <class Visit>
  static STRATA_DEVICE void for_each(Item item, Visit visit) {
    Pairs::Sums unused;
    int i = 0;
    Pairs::for_each(item, unused, [&](float&, int row, int column) { visit(i++, row, column); });
  }

  template <int First, int Last>
  static STRATA_DEVICE void multiply(Item, int (&dots)[8], int start, const Operand& left, const Operand& right) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      int* const d = dots + 4 * half;
      const uint32_t *const a = left.quarters, *const b = right.quarters + half;
      d[0] = d[1] = d[2] = d[3] = start;
#if __CUDA_ARCH__ >= 800
      if constexpr (Last - First == 2)
        asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, "
            "%2, %3};"
            : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
            : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[2]));
      else
        asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
            : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])
            : "r"(a[2 * First]), "r"(a[2 * First + 1]), "r"(b[2 * First]));
#else
#pragma unroll
      for (int i = 2 * First; i < 2 * Last; ++i)  // Turing takes one quarter of each operand at a time
        asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0, %1}, {%2}, {%3}, {%0, %1};"
            : "+r"(d[i % 2 * 2]), "+r"(d[i % 2 * 2 + 1])
            : "r"(a[i]), "r"(b[i / 2 * 2]));
#endif
    }
  }
};

// Turing's tensor cores have no bfloat16. Volta, which CUDA 12 still builds for, has no ldmatrix.
template <bool Bfloat>
using Tiles = std::conditional_t<kArchitecture >= (Bfloat ? 800 : 750), TensorTiles<Bfloat>, PortableTiles<Bfloat>>;
using Int8Tiles = std::conditional_t<kArchitecture >= 750, TensorInt8Tiles, PortableInt8Tiles>;

#if __CUDA_ARCH__ >= 800
STRATA_DEVICE uint32_t to_bfloats(float low, float high) {
  uint32_t pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
#else
STRATA_DEVICE uint32_t to_bfloats(float low, float high) { return round_to_bfloats(low, high); }
#endif

}  // namespace strata

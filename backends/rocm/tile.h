// MMA of 16 x 16 tiles on RDNA 3 and 4's WMMA, in waves of 32. gpu/portable_tile.h specifies each call.
#pragma once

#include <type_traits>

#include "gpu/portable_tile.h"

namespace strata {

#if (defined(__GFX11__) || defined(__GFX12__)) && STRATA_WAVE == 32
// Lane n holds line n % 16 of an operand, and column n % 16 of the sums. On gfx11 both halves of the wave hold all
// 16 depths, and own alternate rows of the sums; on gfx12 each half holds eight depths, and owns eight adjacent rows.
template <bool Bfloat>
struct Tiles {
#ifdef __GFX11__
  static constexpr int kDepths = 16;
#else
  static constexpr int kDepths = 8;
#endif
  using Element = std::conditional_t<Bfloat, short, _Float16>;
  typedef Element Operand __attribute__((ext_vector_type(kDepths), aligned(16)));
  typedef float Floats __attribute__((ext_vector_type(8)));
  struct Sums {
    Floats owned;
  };

  static STRATA_DEVICE int line(Item item) { return item.thread() % 16; }
  static STRATA_DEVICE int half(Item item) { return item.thread() / 16 % 2; }
  static STRATA_DEVICE int first_depth(Item item) { return half(item) * (16 - kDepths); }

  static STRATA_DEVICE Operand load(Item item, const uint16_t* tile, int stride) {
    return *reinterpret_cast<const Operand*>(tile + line(item) * stride + first_depth(item));
  }
  static STRATA_DEVICE Operand load_right(Item item, const uint16_t* tile, int stride) {
    return load(item, tile, stride);
  }

  static STRATA_DEVICE Operand load_transposed(Item item, const uint16_t* tile, int stride) {
    __builtin_amdgcn_sched_barrier(0);  // or the compiler would load so many tiles ahead that it spilt registers
    Operand x;
#pragma unroll
    for (int i = 0; i < kDepths; ++i)
      x[i] = __builtin_bit_cast(Element, tile[(first_depth(item) + i) * stride + line(item)]);
    return x;
  }

  template <class Visit>
  static STRATA_DEVICE void for_each(Item item, Sums& sums, Visit visit) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      float sum = sums.owned[i];
      visit(sum, kDepths == 16 ? 2 * i + half(item) : i + 8 * half(item), line(item));
      sums.owned[i] = sum;
    }
  }

  static STRATA_DEVICE void multiply(Item, Sums& sums, Operand left, Operand right) {
#ifdef __GFX11__
    if constexpr (Bfloat)
      sums.owned = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32(left, right, sums.owned);
    else
      sums.owned = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(left, right, sums.owned);
#else
    if constexpr (Bfloat)
      sums.owned = __builtin_amdgcn_wmma_f32_16x16x16_bf16_w32_gfx12(left, right, sums.owned);
    else
      sums.owned = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(left, right, sums.owned);
#endif
  }
};

// Lanes hold int8 operands and their dot products as they hold those of 16 bits.
struct Int8Tiles {
  using Layout = Tiles<false>;
  static constexpr bool kTakesHalves = true;
  typedef int Half __attribute__((ext_vector_type(Layout::kDepths / 4)));
  typedef int Ints __attribute__((ext_vector_type(8)));
  struct Operand {
    Half halves[2];
  };

  static STRATA_DEVICE Operand load(Item item, const void* tile, int stride) {
    const uint8_t* const line =
        static_cast<const uint8_t*>(tile) + Layout::line(item) * stride + Layout::first_depth(item);
    return {{*reinterpret_cast<const Half*>(line), *reinterpret_cast<const Half*>(line + 16)}};
  }
  static STRATA_DEVICE Operand load_right(Item item, const void* tile, int stride) { return load(item, tile, stride); }

  template <class Visit>
  static STRATA_DEVICE void for_each(Item item, Visit visit) {
    Layout::Sums unused{};
    int i = 0;
    Layout::for_each(item, unused, [&](float&, int row, int column) { visit(i++, row, column); });
  }

  template <int First, int Last>
  static STRATA_DEVICE void multiply(Item, int (&dots)[8], int start, const Operand& left, const Operand& right) {
    Ints sums = start;
#pragma unroll
    for (int i = First; i < Last; ++i)
#ifdef __GFX11__
      sums = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32(true, left.halves[i], true, right.halves[i], sums, false);
#else
      sums = __builtin_amdgcn_wmma_i32_16x16x16_iu8_w32_gfx12(true, left.halves[i], true, right.halves[i], sums, false);
#endif
#pragma unroll
    for (int i = 0; i < 8; ++i) dots[i] = sums[i];
  }
};
#else
using Int8Tiles = PortableInt8Tiles;
template <bool Bfloat>
using Tiles = PortableTiles<Bfloat>;
#endif

STRATA_DEVICE uint32_t to_bfloats(float low, float high) { return round_to_bfloats(low, high); }

}  // namespace strata

// MMA of 16 x 16 tiles on Xe2's matrix engines (XMX), through joint_matrix. gpu/portable_tile.h specifies each call.
//
// Xe-HPG has matrix engines too, but its compiler takes joint_matrix only in sub-groups of 8, and the kernels need 16.
#pragma once

#include <type_traits>

#include "gpu/portable_tile.h"

namespace strata {

#ifdef STRATA_XMX
namespace xmx = sycl::ext::oneapi::experimental::matrix;

// The one shape that the engines have for both elements is 8 rows by 16 columns by 16 depths, so a tile is two halves.
template <bool Bfloat>
struct Tiles {
  using Element = std::conditional_t<Bfloat, sycl::ext::oneapi::bfloat16, sycl::half>;
  static constexpr int kHalfRows = 8;

  // A joint_matrix cannot be copied, and its type says which operand of an MMA it is. So an Operand here is only an
  // address, which `multiply` loads from. `Right` is its layout as a right operand, of depths by columns.
  template <xmx::layout Right>
  struct Place {
    const uint16_t* elements;
    int stride;

    STRATA_DEVICE auto from_line(int line) const {
      return sycl::address_space_cast<sycl::access::address_space::local_space, sycl::access::decorated::no>(
          reinterpret_cast<const Element*>(elements + line * stride));
    }
  };
  using Operand = Place<xmx::layout::col_major>;

  // Arrays of structs of joint_matrix crash the GPU's compiler, so sums rest in plain floats, in the order in which
  // joint_matrix_apply visits them. The compiler keeps both in the same registers.
  using Half = xmx::joint_matrix<sycl::sub_group, float, xmx::use::accumulator, kHalfRows, 16>;
  struct Sums {
    float halves[2][kHalfRows * 16 / kSubgroup];
  };

  static STRATA_DEVICE Operand load(Item, const uint16_t* tile, int stride) { return {tile, stride}; }
  static STRATA_DEVICE Operand load_right(Item, const uint16_t* tile, int stride) { return {tile, stride}; }
  static STRATA_DEVICE Place<xmx::layout::row_major> load_transposed(Item, const uint16_t* tile, int stride) {
    return {tile, stride};
  }

  template <class Visit>
  static STRATA_DEVICE void for_each(Item item, Sums& sums, Visit visit) {
    const sycl::sub_group group = item.item.get_sub_group();
    Half shape;
    xmx::joint_matrix_fill(group, shape, 0.0f);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float* sum = sums.halves[half];
      sycl::ext::intel::experimental::matrix::joint_matrix_apply(group, shape, [&](float, size_t row, size_t column) {
        visit(*sum++, half * kHalfRows + int(row), int(column));
      });
    }
  }

  template <xmx::layout Right>
  static STRATA_DEVICE void multiply(Item item, Sums& sums, const Operand& left, const Place<Right>& right) {
    const sycl::sub_group group = item.item.get_sub_group();
    xmx::joint_matrix<sycl::sub_group, Element, xmx::use::b, 16, 16, Right> columns;
    xmx::joint_matrix_load(group, columns, right.from_line(0), right.stride);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      xmx::joint_matrix<sycl::sub_group, Element, xmx::use::a, kHalfRows, 16, xmx::layout::row_major> rows;
      xmx::joint_matrix_load(group, rows, left.from_line(half * kHalfRows), left.stride);
      Half product;
      float *from = sums.halves[half], *to = from;
      xmx::joint_matrix_fill(group, product, 0.0f);
      xmx::joint_matrix_apply(group, product, [&](float& sum) { sum = *from++; });
      xmx::joint_matrix_mad(group, product, rows, columns, product);
      xmx::joint_matrix_apply(group, product, [&](float sum) { *to++ = sum; });
    }
  }
};

// In int8 the engines' one shape is 8 rows by 16 columns by 32 depths.
struct Int8Tiles {
  static constexpr bool kTakesHalves = false;
  static constexpr int kHalfRows = 8, kOwned = 16 * 16 / kSubgroup;
  using Half = xmx::joint_matrix<sycl::sub_group, int, xmx::use::accumulator, kHalfRows, 16>;
  struct Operand {
    const int8_t* elements;
    int stride;

    STRATA_DEVICE auto from_line(int line) const {
      return sycl::address_space_cast<sycl::access::address_space::local_space, sycl::access::decorated::no>(
          elements + line * stride);
    }
  };

  static STRATA_DEVICE Operand load(Item, const void* tile, int stride) {
    return {static_cast<const int8_t*>(tile), stride};
  }
  static STRATA_DEVICE Operand load_right(Item item, const void* tile, int stride) { return load(item, tile, stride); }

  template <class Visit>
  static STRATA_DEVICE void for_each(Item item, Visit visit) {
    const sycl::sub_group group = item.item.get_sub_group();
    Half shape;
    xmx::joint_matrix_fill(group, shape, 0);
    int i = 0;
#pragma unroll
    for (int half = 0; half < 2; ++half)
      sycl::ext::intel::experimental::matrix::joint_matrix_apply(
          group, shape, [&](int, size_t row, size_t column) { visit(i++, half * kHalfRows + int(row), int(column)); });
  }

  template <int First, int Last>
  static STRATA_DEVICE void multiply(Item item, int (&dots)[kOwned], int start, Operand left, Operand right) {
    static_assert(First == 0 && Last == 2);
    const sycl::sub_group group = item.item.get_sub_group();
    xmx::joint_matrix<sycl::sub_group, int8_t, xmx::use::b, 32, 16, xmx::layout::col_major> columns;
    xmx::joint_matrix_load(group, columns, right.from_line(0), right.stride);
    int* dot = dots;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      xmx::joint_matrix<sycl::sub_group, int8_t, xmx::use::a, kHalfRows, 32, xmx::layout::row_major> rows;
      xmx::joint_matrix_load(group, rows, left.from_line(half * kHalfRows), left.stride);
      Half product;
      xmx::joint_matrix_fill(group, product, start);
      xmx::joint_matrix_mad(group, product, rows, columns, product);
      xmx::joint_matrix_apply(group, product, [&](int sum) { *dot++ = sum; });
    }
  }
};
#else
using Int8Tiles = PortableInt8Tiles;
template <bool Bfloat>
using Tiles = PortableTiles<Bfloat>;
#endif

STRATA_DEVICE uint32_t to_bfloats(float low, float high) { return round_to_bfloats(low, high); }

}  // namespace strata

// What tile.h uses of joint_matrix, in plain arithmetic, as sycl_ext_oneapi_matrix and sycl_ext_intel_matrix define it.
// The compiler reads this first, so that a device with no matrix engines can run the tile.
#pragma once

#include <sycl/sycl.hpp>

namespace sycl::ext::oneapi::experimental::matrix {

template <class Group, class T, use Use, int Rows, int Columns, layout Layout = layout::dynamic>
struct StandIn {
  static constexpr int kDepth = sizeof(T) == 1 ? 32 : 16;
  static_assert(Rows == (Use == use::b ? kDepth : 8) && Columns == (Use == use::a ? kDepth : 16),
                "Xe2 has no such shape");
  const T* memory;  // of a factor
  size_t stride;
  std::conditional_t<std::is_integral_v<T>, int, float> owned[Rows];  // of sums

  float at(int row, int column) const {
    const size_t index = Layout == layout::row_major ? row * stride + column : column * stride + row;
    if constexpr (sizeof(T) == 1) return memory[index];
    // Not by bfloat16's own conversion, whose library crashes the runtime's persistent cache.
    const uint16_t bits = reinterpret_cast<const uint16_t*>(memory)[index];
    return std::is_same_v<T, half> ? float(bit_cast<half>(bits)) : bit_cast<float>(uint32_t(bits) << 16);
  }
  // The extension does not say which lane owns what, so this is an order that no code could expect.
  static int row(sub_group group, int i) { return (3 * i + group.get_local_linear_id()) % Rows; }
  static int column(sub_group group, int) { return 5 * group.get_local_linear_id() % Columns; }
};

template <class Matrix, class Pointer>
void stand_in_load(sub_group, Matrix& matrix, Pointer source, size_t stride) {
  matrix.memory = source.get(), matrix.stride = stride;
}

template <class Sums, class Visit>
void stand_in_apply(sub_group, Sums& sums, Visit visit) {
  for (auto& sum : sums.owned) visit(sum);
}

template <class Sums, class Value>
void stand_in_fill(sub_group, Sums& sums, Value value) {
  for (auto& sum : sums.owned) sum = value;
}

template <class Sums, class A, class B>
void stand_in_mad(sub_group group, Sums& d, const A& a, const B& b, const Sums& c) {
  for (int i = 0; i < 8; ++i) {
    auto sum = c.owned[i];
    for (int k = 0; k < A::kDepth; ++k)
      sum += decltype(sum)(a.at(Sums::row(group, i), k) * b.at(k, Sums::column(group, i)));
    d.owned[i] = sum;
  }
}

}  // namespace sycl::ext::oneapi::experimental::matrix

namespace sycl::ext::intel::experimental::matrix {

template <class Sums, class Visit>
void stand_in_apply(sub_group group, Sums& sums, Visit visit) {
  for (int i = 0; i < 8; ++i) visit(sums.owned[i], Sums::row(group, i), Sums::column(group, i));
}

}  // namespace sycl::ext::intel::experimental::matrix

#define joint_matrix StandIn
#define joint_matrix_load stand_in_load
#define joint_matrix_apply stand_in_apply
#define joint_matrix_fill stand_in_fill
#define joint_matrix_mad stand_in_mad

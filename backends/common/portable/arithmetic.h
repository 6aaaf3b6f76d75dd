// Minimum, maximum and rounding up, for both host and device code.
#pragma once

#include <cstdint>

namespace strata {

template <class T>
constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
constexpr T greater(T a, T b) {
  return a < b ? b : a;
}
constexpr int divide_up(int count, int size) { return (count + size - 1) / size; }
constexpr int round_up(int count, int size) { return divide_up(count, size) * size; }

// A GPU takes tens of instructions to divide, so the host finds a reciprocal. It is exact while dividend × divisor <
// 2⁴⁰.
struct Divisor {
  static constexpr int kBits = 40;
  int value;
  uint64_t reciprocal = (uint64_t(1) << kBits) / value + 1;

  constexpr int quotient(uint32_t dividend) const { return dividend * reciprocal >> kBits; }
  constexpr int remainder(uint32_t dividend) const { return dividend - quotient(dividend) * value; }
};

}  // namespace strata

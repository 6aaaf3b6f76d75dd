// RoPE's cosines and sines. A table of every position would take 128 MiB for 262,144 of them, so an angle is the sum of
// two: that of a multiple of kRopePositions, and that of the remainder.
#pragma once

#include "operations.h"
#include "portable/arithmetic.h"
#include "primitives.h"

namespace strata {

struct alignas(8) CosSin {
  float cosine, sine;

  // Rotates the pair (a, b) by this angle, in place.
  STRATA_DEVICE void rotate(float& a, float& b) const {
    const float rotated = multiply_add(a, cosine, -b * sine);
    b = multiply_add(a, sine, b * cosine), a = rotated;
  }
};

// One position's rows of the tables that ops::Rope describes.
class RopeRow {
 public:
  STRATA_DEVICE RopeRow(const float* fine, const float* coarse, int pairs, uint32_t position)
      : fine_(row(fine, pairs, coarse ? position % ops::kRopePositions : position)),
        coarse_(coarse ? row(coarse, pairs, position / ops::kRopePositions) : nullptr) {}

  STRATA_DEVICE CosSin operator[](int pair) const {
    const CosSin a = fine_[pair];
    if (!coarse_) return a;
    const CosSin b = coarse_[pair];
    return {multiply_add(a.cosine, b.cosine, -a.sine * b.sine), multiply_add(a.sine, b.cosine, a.cosine * b.sine)};
  }

 private:
  static STRATA_DEVICE const CosSin* row(const float* table, int pairs, uint32_t index) {
    return reinterpret_cast<const CosSin*>(table) + size_t(index) * pairs;
  }

  const CosSin *fine_, *coarse_;
};

}  // namespace strata

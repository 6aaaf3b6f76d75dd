// Attention over a part of the context gives a partial softmax. These merge into the whole one.
//
// Scores are multiplied by log2(e) beforehand, so that their exponentials are powers of two.
#pragma once

#include "gpu/basics.h"

namespace strata {

// A Merge combines two partial softmaxes, given the maximum score of each. One that has seen nothing has kLowestFloat
// and zeros, and changes no bit of the other.
struct Merge {
  float top, earlier_weight, later_weight;

  STRATA_DEVICE Merge(float earlier_top, float later_top)
      : top(greater(earlier_top, later_top)),
        earlier_weight(power_of_two(earlier_top - top)),
        later_weight(power_of_two(later_top - top)) {}

  STRATA_DEVICE float operator()(float earlier, float later) const {
    return multiply_add(later_weight, later, earlier_weight * earlier);
  }
};

// Four of a head's weighted values, with the maximum score and the softmax's sum.
struct PartialSoftmax {
  Quad values{};
  float top = kLowestFloat, total = 0;

  STRATA_DEVICE void add(const PartialSoftmax& later) {
    const Merge merge(top, later.top);
    top = merge.top, total = merge(total, later.total);
#pragma unroll
    for (int i = 0; i < 4; ++i) values.at[i] = merge(values.at[i], later.values.at[i]);
  }
};

// Merges values [at, at + 4) of a head's partial results [first, last), with the loads of `AtOnce` in flight together.
// In memory, a partial result is `size` weighted values, then a Quad with the maximum score and the softmax's sum.
template <int AtOnce>
STRATA_DEVICE PartialSoftmax merge_partials(const float* partials, int size, int at, int first, int last) {
  PartialSoftmax merged;
  for (; first < last; first += AtOnce) {
    PartialSoftmax loaded[AtOnce];
#pragma unroll
    for (int i = 0; i < AtOnce; ++i) {
      if (first + i >= last) continue;
      const float* const partial = partials + (first + i) * (size + 4);
      const Quad weights = as<Quad>(partial + size);
      loaded[i] = {as<Quad>(partial + at), weights.at[0], weights.at[1]};
    }
#pragma unroll
    for (const PartialSoftmax& softmax : loaded) merged.add(softmax);
  }
  return merged;
}

}  // namespace strata

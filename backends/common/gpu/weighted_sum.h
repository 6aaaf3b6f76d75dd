// The MoE's weighted sum of a token's expert outputs. It is taken in the order of the token's top-k, whichever groups
// or waves computed them, which is why the expert cache cannot change a bit of the result.
#pragma once

#include "gpu/basics.h"
#include "portable/activation_functions.h"

namespace strata {

// Returns elements [first, first + 4) of a token's sum.
STRATA_DEVICE Quad weighted_sum(const ops::WeightedSum& moe_sum, int token, int first, int width) {
  Quad sum{};
  const size_t base = size_t(token) * moe_sum.count;
  if (moe_sum.experts || moe_sum.biases || width % 4) {
    for (size_t term = base; term < base + moe_sum.count; ++term) {
      const int expert = moe_sum.experts ? moe_sum.experts[term] : 0;
      if (expert < 0) continue;
      Quad value = load_quad(moe_sum.values + term * width, first, width);
      if (moe_sum.biases) add_scaled(value, 1, load_quad(moe_sum.biases + size_t(expert) * width, first, width));
      add_scaled(sum, moe_sum.weights ? moe_sum.weights[term] : 1, value);
    }
  } else {
    // This sum is on every layer's critical path, so its loads issue together, with no branch between them.
    constexpr int kInFlight = 8;
    for (int done = 0; done < moe_sum.count; done += kInFlight) {
      Quad values[kInFlight];
      float weights[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const size_t term = base + lesser(done + i, moe_sum.count - 1);
        values[i] = as<Quad>(moe_sum.values + term * width + first);
        weights[i] = moe_sum.weights ? moe_sum.weights[term] : 1;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        if (done + i < moe_sum.count) add_scaled(sum, weights[i], values[i]);
    }
  }
  if (moe_sum.shared)
    add_scaled(sum, moe_sum.shared_gates ? sigmoid(moe_sum.shared_gates[token]) : 1,
               load_quad(moe_sum.shared + size_t(token) * width, first, width));
  return scaled(moe_sum.scale, sum);
}

}  // namespace strata

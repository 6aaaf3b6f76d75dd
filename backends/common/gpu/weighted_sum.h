// The weighted sum of a token's expert outputs. It is taken in the order of the token's choices, whichever groups
// or waves computed them, which is why the cache cannot change a bit of the answer.
#pragma once

#include "gpu/basics.h"
#include "portable/activation_functions.h"

namespace strata {

// Elements [first, first + 4) of a token's sum.
STRATA_DEVICE Quad sum_terms(const ops::WeightedSum& terms, int token, int first, int width) {
  Quad sum{};
  const size_t base = size_t(token) * terms.count;
  if (terms.experts || terms.biases || width % 4) {
    for (size_t term = base; term < base + terms.count; ++term) {
      const int expert = terms.experts ? terms.experts[term] : 0;
      if (expert < 0) continue;
      Quad value = load_quad(terms.values + term * width, first, width);
      if (terms.biases) add_scaled(value, 1, load_quad(terms.biases + size_t(expert) * width, first, width));
      add_scaled(sum, terms.weights ? terms.weights[term] : 1, value);
    }
  } else {
    // Every layer of a model waits for this sum, so its loads go out together, with no branch between them.
    constexpr int kInFlight = 8;
    for (int done = 0; done < terms.count; done += kInFlight) {
      Quad values[kInFlight];
      float weights[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const size_t term = base + lesser(done + i, terms.count - 1);
        values[i] = as<Quad>(terms.values + term * width + first);
        weights[i] = terms.weights ? terms.weights[term] : 1;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        if (done + i < terms.count) add_scaled(sum, weights[i], values[i]);
    }
  }
  if (terms.shared)
    add_scaled(sum, sigmoid(terms.shared_gates[token]), load_quad(terms.shared + size_t(token) * width, first, width));
  return scaled(terms.scale, sum);
}

}  // namespace strata

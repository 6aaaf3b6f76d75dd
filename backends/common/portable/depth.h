// Attention residuals and the gates of a looped model, with a task for each token.
#pragma once

#include "portable/activation_functions.h"
#include "portable/arithmetic.h"

namespace strata {

constexpr int task_count(const ops::DepthAttention& op) { return op.tokens; }

// The loops over the states are unrolled, because a GPU would copy an array that it indexes at run time to memory.
template <class Threads>
STRATA_DEVICE void perform(const ops::DepthAttention& op, Threads threads, size_t token) {
  const size_t first = token * op.width;
  float scores[ops::kMaxDepthStates] = {}, factors[ops::kMaxDepthStates] = {}, top = 0, total = 0;
#pragma unroll
  for (int s = 0; s < ops::kMaxDepthStates; ++s) {
    if (s >= op.count) continue;
    float squares = 0, product = 0;
    for (int i = threads.lane(); i < op.width; i += Threads::kLanes) {
      const float x = op.states[s][first + i];
      squares = multiply_add(x, x, squares), product = multiply_add(x, op.query[i], product);
    }
    factors[s] = 1 / square_root(threads.sum(squares) / float(op.width) + op.epsilon);
    scores[s] = threads.sum(product) * factors[s] / square_root(float(op.width));
    top = s ? greater(top, scores[s]) : scores[s];
  }
#pragma unroll
  for (int s = 0; s < ops::kMaxDepthStates; ++s) {
    const float weight = s < op.count ? exponential(scores[s] - top) : 0;
    total += weight, factors[s] *= weight;
  }
  for (int i = threads.lane(); i < op.width; i += Threads::kLanes) {
    float sum = 0;
#pragma unroll
    for (int s = 0; s < ops::kMaxDepthStates; ++s)
      if (s < op.count) sum = multiply_add(factors[s], op.states[s][first + i], sum);
    op.out[first + i] = sum / total;
  }
}

constexpr int task_count(const ops::GatedBlend& op) { return op.tokens; }

template <class Threads>
STRATA_DEVICE void perform(const ops::GatedBlend& op, Threads threads, size_t token) {
  const float *const forget = op.gates + token * 2 * op.width, *const gain = forget + op.width;
  const float *const x = op.x + token * op.width, *const message = op.message + token * op.width;
  float* __restrict const out = op.out + token * op.width;
  for (int i = threads.lane(); i < op.width; i += Threads::kLanes)
    out[i] = multiply_add(hyperbolic_tangent(gain[i]), message[i], (1 - hyperbolic_tangent(forget[i])) * x[i]);
}

}  // namespace strata

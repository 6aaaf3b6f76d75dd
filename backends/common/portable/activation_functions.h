// Activation functions: sigmoid, SiLU, softplus, and the experts' gated ones (SwiGLU, GeGLU) that ops::Activation
// lists.
#pragma once

#include "operations.h"
#include "primitives.h"

namespace strata {

STRATA_DEVICE float sigmoid(float x) { return 1 / (1 + exponential(-x)); }

STRATA_DEVICE float silu(float x) { return x * sigmoid(x); }
STRATA_DEVICE float softplus(float x) { return x > 20 ? x : logarithm(1 + exponential(x)); }
STRATA_DEVICE float hyperbolic_tangent(float x) { return 2 * sigmoid(2 * x) - 1; }
STRATA_DEVICE float soft_cap(float x, float cap) { return cap * hyperbolic_tangent(x / cap); }

STRATA_DEVICE float situ(float gate, float up, float gate_cap, float up_cap) {
  return soft_cap(gate, gate_cap) * sigmoid(gate) * soft_cap(up, up_cap);
}

// This leaves SiTU out, so that the kernels of other models do not pay for it.
STRATA_DEVICE float activate(ops::Activation kind, float gate, float up, float limit) {
  if (kind == ops::kClampedSwiglu || kind == ops::kOpenaiSwiglu) {
    gate = gate > limit ? limit : gate;
    up = up > limit ? limit : up < -limit ? -limit : up;
  }
  if (kind == ops::kOpenaiSwiglu) return gate * sigmoid(1.702f * gate) * (up + 1);
  // (1 + tanh z) / 2 is sigmoid(2z), and the first constant is 2 * sqrt(2 / pi).
  if (kind == ops::kGeglu) return gate * sigmoid(1.5957691f * gate * (1 + 0.044715f * gate * gate)) * up;
  return silu(gate) * up;
}

}  // namespace strata

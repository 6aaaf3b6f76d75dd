// The inputs of the gated delta rule (Gated DeltaNet) for one head and token: query, key, value, gates, beta and decay.
#pragma once

#include "portable/activation_functions.h"
#include "portable/batch.h"

namespace strata {

struct DeltaInputs {
  const float *query, *key, *value, *gates;

  STRATA_DEVICE DeltaInputs(const ops::DeltaRule& op, size_t token, int head)
      : query(op.qkv + (token * (2 * op.key_heads + op.heads) + head % op.key_heads) * op.size),
        key(query + op.key_heads * op.size),
        value(op.qkv + (token * (2 * op.key_heads + op.heads) + 2 * op.key_heads + head) * op.size),
        gates(op.gates + token * op.gate_stride + head * op.size) {}
};

STRATA_DEVICE float beta_of(const ops::DeltaRule& op, size_t token, int head) {
  return sigmoid(op.controls[2 * token * op.heads + head]);
}

STRATA_DEVICE float log_decay_of(const ops::DeltaRule& op, size_t token, int head) {
  return op.rates[head] * softplus(op.controls[(2 * token + 1) * op.heads + head] + op.biases[head]);
}

STRATA_DEVICE float gate_of(const ops::DeltaRule& op, float gate) { return sigmoid(gate) * (op.by_sigmoid ? 1 : gate); }

}  // namespace strata

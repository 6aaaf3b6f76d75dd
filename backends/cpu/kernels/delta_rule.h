// The gated delta rule (Gated DeltaNet) and its causal conv1d. A thread takes a head, whose state is [keys, values], so
// that every loop runs along a row.
#pragma once

#include "kernels/rows.h"
#include "portable/delta_rule.h"

namespace strata {

inline void causal_conv(Queue& queue, const ops::CausalConv& op) {
  const int reach = (op.taps - 1) * op.dilation;
  for_each_item(
      queue, divide_up(op.width, op.head_size), op.tokens * op.taps * op.head_size * sizeof(float), [&](int head) {
        const int first = head * op.head_size, size = std::min(op.head_size, op.width - first);
        const auto input = [&](int64_t token) {
          return first + (token < 0 ? op.history + (reach + token) * op.width : op.source + token * op.stride);
        };
        for (int token = -reach; token < 0 && *op.position == 0; ++token) std::fill_n(input(token), size, 0.0f);
        for (int64_t token = 0; token < op.tokens; ++token) {
          float sums[ops::kMaxDeltaSize] = {}, *const out = op.out + token * op.width + first;
          for (int tap = 0; tap < op.taps; ++tap) {
            const float *const weights = op.weights + tap * op.width + first, *const x = input(token - reach +
                                                                                               tap * op.dilation);
            for (int i = 0; i < size; ++i) sums[i] = multiply_add(weights[i], x[i], sums[i]);
          }
          for (int i = 0; i < size; ++i) sums[i] = silu(sums[i]);
          const float scale = head < op.unit_heads ? inverse_norm(sums, size, 1e-6f / size) / square_root(size) : 1;
          for (int i = 0; i < size; ++i) out[i] = scale * sums[i];
        }
        for (int token = -reach; token < 0; ++token) std::copy_n(input(op.tokens + token), size, input(token));
      });
}

inline void delta_rule_token(const ops::DeltaRule& op, int64_t token, int head, float* __restrict state) {
  const int size = op.size;
  const DeltaInputs inputs(op, token, head);
  const float decay = exponential(log_decay_of(op, token, head)), beta = beta_of(op, token, head);
  float change[ops::kMaxDeltaSize] = {}, out[ops::kMaxDeltaSize] = {};
  for (int k = 0; k < size; ++k)
    for (int v = 0; v < size; ++v) change[v] = multiply_add(inputs.key[k], state[k * size + v], change[v]);
  for (int v = 0; v < size; ++v) change[v] = beta * (inputs.value[v] - decay * change[v]);
  for (int k = 0; k < size; ++k) {
    const float key = inputs.key[k], query = inputs.query[k];
    float* const row = state + k * size;
    for (int v = 0; v < size; ++v) {
      row[v] = multiply_add(key, change[v], decay * row[v]);
      out[v] = multiply_add(query, row[v], out[v]);
    }
  }
  const float scale = 1 / square_root(float(size));
  for (int v = 0; v < size; ++v) out[v] *= scale;
  const float inverse = inverse_norm(out, size, op.epsilon);
  float* const gated = values_row(op.out, token) + head * size;
  for (int v = 0; v < size; ++v) gated[v] = out[v] * inverse * op.norm_weight[v] * gate_of(op, inputs.gates[v]);
}

inline void delta_rule(Queue& queue, const ops::DeltaRule& op) {
  const int64_t elements = op.size * op.size;
  for_each_item(queue, op.heads, op.tokens * elements * sizeof(float), [&](int head) {
    float* const state = op.state + head * elements;
    if (*op.position == 0) std::fill_n(state, elements, 0.0f);
    for (int token = 0; token < op.tokens; ++token) delta_rule_token(op, token, head, state);
  });
  for_each_item(queue, op.tokens, op.out.width * sizeof(float), [&](int token) { finish_row(op.out, token); });
}

}  // namespace strata

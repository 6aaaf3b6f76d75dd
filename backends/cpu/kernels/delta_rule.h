// The gated delta rule (Gated DeltaNet) and its causal conv1d. A thread takes a head, whose state is [keys, values], so
// that every loop runs along a row.
#pragma once

#include "kernels/rows.h"
#include "portable/delta_rule.h"

namespace strata {

// Calls `visit` with each sequence's segment.
template <class Op, class Visit>
void for_each_segment(const Op& op, Visit visit) {
  for (int row = 0; row < possible_starts(op.batch, op.tokens); ++row)
    if (const ops::Segment segment = segment_of(op.batch, row, op.tokens); starts_at(segment, row)) visit(segment);
}

inline void convolve_segment(Queue& queue, const ops::CausalConv& op, const ops::Segment& segment) {
  const int reach = (op.taps - 1) * op.dilation, tokens = segment.last - segment.first;
  float* const history = state_of(op.history, op.batch, segment);
  for_each_item(
      queue, divide_up(op.width, op.head_size), tokens * op.taps * op.head_size * sizeof(float), [&](int head) {
        const int first = head * op.head_size, size = std::min(op.head_size, op.width - first);
        const auto input = [&](int64_t token) {
          return first +
                 (token < 0 ? history + (reach + token) * op.width : op.source + (segment.first + token) * op.stride);
        };
        for (int token = -reach; token < 0 && segment.position == 0; ++token) std::fill_n(input(token), size, 0.0f);
        for (int64_t token = 0; token < tokens; ++token) {
          float sums[ops::kMaxDeltaSize] = {}, *const out = op.out + (segment.first + token) * op.width + first;
          for (int tap = 0; tap < op.taps; ++tap) {
            const float *const weights = op.weights + tap * op.width + first, *const x = input(token - reach +
                                                                                               tap * op.dilation);
            for (int i = 0; i < size; ++i) sums[i] = multiply_add(weights[i], x[i], sums[i]);
          }
          for (int i = 0; i < size; ++i) sums[i] = silu(sums[i]);
          const float scale = head < op.unit_heads ? inverse_norm(sums, size, 1e-6f / size) / square_root(size) : 1;
          for (int i = 0; i < size; ++i) out[i] = scale * sums[i];
        }
        for (int token = -reach; token < 0; ++token) std::copy_n(input(tokens + token), size, input(token));
      });
}

inline void causal_conv(Queue& queue, const ops::CausalConv& op) {
  for_each_segment(op, [&](const ops::Segment& segment) { convolve_segment(queue, op, segment); });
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
    for_each_segment(op, [&](const ops::Segment& segment) {
      float* const state = state_of(op.state, op.batch, segment) + head * elements;
      if (segment.position == 0) std::fill_n(state, elements, 0.0f);
      for (int token = segment.first; token < segment.last; ++token) delta_rule_token(op, token, head, state);
    });
  });
  for_each_item(queue, op.tokens, op.out.width * sizeof(float), [&](int token) { finish_row(op.out, token); });
}

}  // namespace strata

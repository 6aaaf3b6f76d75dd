// The operations on rows of floats: RMSNorm, gated activations and the MoE's weighted sum. One thread takes a row.
#pragma once

#include "kernels/activations.h"
#include "portable/activation_functions.h"
#include "portable/wave.h"
#include "vectors.h"

namespace strata {

// Returns RMSNorm's factor, 1 / sqrt(mean(row²) + epsilon).
inline float inverse_norm(const float* row, int width, float epsilon) {
  Floats squares{};
  int i = 0;
  for (; i + kLanes <= width; i += kLanes)
    squares = multiply_add(load<Floats>(row + i), load<Floats>(row + i), squares);
  float total = sum_lanes(squares);
  for (; i < width; ++i) total = multiply_add(row[i], row[i], total);
  return 1 / std::sqrt(total / float(width) + epsilon);
}

// The sum is taken in the order of the token's top-k, whichever groups or waves computed the experts.
inline void weighted_sum(const ops::WeightedSum& moe_sum, int64_t token, int width, float* __restrict sum) {
  std::fill_n(sum, width, 0.0f);
  for (int64_t term = token * moe_sum.count; term < (token + 1) * moe_sum.count; ++term) {
    const int64_t expert = moe_sum.experts ? moe_sum.experts[term] : 0;
    if (expert < 0) continue;
    const float* const values = moe_sum.values + term * width;
    const float* const biases = moe_sum.biases ? moe_sum.biases + expert * width : nullptr;
    const float weight = moe_sum.weights ? moe_sum.weights[term] : 1;
    for (int i = 0; i < width; ++i) sum[i] = multiply_add(weight, biases ? values[i] + biases[i] : values[i], sum[i]);
  }
  if (moe_sum.shared) {
    const float weight = moe_sum.shared_gates ? sigmoid(moe_sum.shared_gates[token]) : 1;
    for (int i = 0; i < width; ++i) sum[i] = multiply_add(weight, moe_sum.shared[token * width + i], sum[i]);
  }
  for (int i = 0; i < width; ++i) sum[i] *= moe_sum.scale;
}

inline void combine(Queue& queue, const ops::Combine& op) {
  for_each_item(queue, op.tokens, sizeof(float) * op.width * (op.sum.count + 1),
                [&](int64_t token) { weighted_sum(op.sum, token, op.width, op.out + token * op.width); });
}

inline void rms_norm(Queue& queue, const ops::RmsNorm& op) {
  const int width = op.out.width;
  for_each_item(queue, op.tokens, sizeof(float) * width * (op.sum.count + 4), [&op, width](int64_t token) {
    const float* const source = op.source + token * width;
    float* const out = values_row(op.out, token);
    weighted_sum(op.sum, token, width, out);
    for (int i = 0; i < width; ++i) out[i] += source[i];
    if (op.residual) std::copy_n(out, width, op.residual + token * width);
    const float inverse = inverse_norm(out, width, op.epsilon);
    for (int i = 0; i < width; ++i) out[i] = out[i] * op.norm_weight[i] * inverse;
    finish_row(op.out, token);
  });
}

// With the function known at compile time, the loops are vectorised.
template <ops::Activation Kind>
void apply(const ops::Activate& op, const float* source, int64_t expert, float* __restrict out) {
  const int width = op.out.width;
  const float *const gate = source, *const up = source + width, limit = op.limit, up_limit = op.up_limit;
  const float* const biases = op.biases ? op.biases + expert * 2 * width : nullptr;
  const auto scale = [&](int part) { return op.scales ? op.scales[3 * expert + part] : 1; };
  const float of_gate = scale(0), of_up = scale(1), of_down = scale(2);
  const auto result = [=](float g, float u) __attribute__((always_inline)) {
    return of_down * (Kind == ops::kSitu ? situ(g, u, limit, up_limit) : activate(Kind, g, u, limit));
  };
  if (biases)
    for (int i = 0; i < width; ++i) out[i] = result(of_gate * gate[i] + biases[i], of_up * up[i] + biases[width + i]);
  else if (op.scales || Kind == ops::kSitu)
    for (int i = 0; i < width; ++i) out[i] = result(of_gate * gate[i], of_up * up[i]);
  else
    for (int i = 0; i < width; ++i) out[i] = activate(Kind, gate[i], up[i], limit);
}

inline void activate_row(const ops::Activate& op, int64_t row, float* out) {
  const int64_t width = op.out.width, expert = op.experts ? op.experts[row] : 0;
  const auto with = [&](auto function) { function(op, op.source + row * 2 * width, expert, out); };
  switch (op.activation) {
    case ops::kNone:
      return void(std::copy_n(op.source + row * width, width, out));
    case ops::kSwiglu:
      return with(apply<ops::kSwiglu>);
    case ops::kGeglu:
      return with(apply<ops::kGeglu>);
    case ops::kClampedSwiglu:
      return with(apply<ops::kClampedSwiglu>);
    case ops::kOpenaiSwiglu:
      return with(apply<ops::kOpenaiSwiglu>);
    case ops::kSitu:
      return with(apply<ops::kSitu>);
  }
}

inline void activate_rows(Queue& queue, const ops::Activate& op) {
  for_each_item(queue, op.rows, 8 * sizeof(float) * op.out.width, [&](int64_t row) {
    if (op.experts && !is_in(op.wave, op.experts[row])) return;
    activate_row(op, row, values_row(op.out, row));
    finish_row(op.out, row);
  });
}

}  // namespace strata

// The portable kernels on the residual streams of hyper-connections, for any number of tokens.
#pragma once

#include "portable/activation_functions.h"
#include "portable/arithmetic.h"
#include "portable/batch.h"

namespace strata {

constexpr int task_count(const ops::HyperActivate& op) { return op.hyper.tokens; }

template <class Threads>
STRATA_DEVICE void perform(const ops::HyperActivate& op, Threads threads, size_t token) {
  const int rank = op.hyper.rank, count = op.hyper.count, width = rank + (op.injection ? count : 0);
  for (int i = threads.lane(); i < width; i += Threads::kLanes) {
    float sum = 0;
    for (int slice = 0; slice < op.slices; ++slice)
      sum += op.hyper.partials[(token * op.slices + slice) * op.stride + i];
    const float mean = sum / float(count);
    if (i < rank)
      op.out[token * rank + i] = silu(mean);
    else
      op.injection[token * count + i - rank] = 2 * sigmoid(mean);
  }
}

constexpr int task_count(const ops::MtpNorms& op) { return op.hyper.tokens * op.hyper.count; }

template <class Threads>
STRATA_DEVICE void perform(const ops::MtpNorms& op, Threads threads, int task) {
  const int hidden = op.hyper.hidden, count = op.hyper.count, token = task / count, stream = task % count;
  const auto rms_norm = [&](const float* x, const float* norm_weight, float* out) {
    float squares = 0;
    for (int i = threads.lane(); x && i < hidden; i += Threads::kLanes) squares = multiply_add(x[i], x[i], squares);
    const float inverse = 1 / square_root(threads.sum(squares) / float(hidden) + op.epsilon);
    for (int i = threads.lane(); i < hidden; i += Threads::kLanes) out[i] = x ? x[i] * inverse * norm_weight[i] : 0;
  };
  const ops::Segment segment = segment_of(op.batch, token, op.hyper.tokens);
  const float* before = segment.position ? state_of(op.before, op.batch, segment) + stream * hidden : nullptr;
  if (token > segment.first) before = op.state + size_t(task - count) * hidden;
  float* const out = op.out + size_t(task) * 2 * hidden;
  rms_norm(op.embedded + size_t(token) * hidden, op.embedding_norm, out);
  rms_norm(before, op.state_norm + stream * hidden, out + hidden);
}

constexpr int task_count(const ops::NgramGate& op) { return op.hyper.tokens * op.hyper.count; }

template <class Threads>
STRATA_DEVICE void perform(const ops::NgramGate& op, Threads threads, int task) {
  const int hidden = op.hyper.hidden, count = op.hyper.count, stream = task % count;
  const float* const keys = op.recalled + size_t(task / count) * (count + 1) * hidden;
  const float *const key = keys + stream * hidden, *const value = keys + count * hidden;
  float* const state = op.state + size_t(task) * hidden;

  float dot = 0, key_squares = 0, state_squares = 0, value_squares = 0;
  for (int i = threads.lane(); i < hidden; i += Threads::kLanes) {
    dot = multiply_add(key[i] * op.key_norm[stream * hidden + i], state[i] * op.state_norm[stream * hidden + i], dot);
    key_squares = multiply_add(key[i], key[i], key_squares);
    state_squares = multiply_add(state[i], state[i], state_squares);
    value_squares = multiply_add(value[i], value[i], value_squares);
  }
  const auto inverse_norm = [&](float squares) { return 1 / square_root(threads.sum(squares) / hidden + op.epsilon); };
  float match = threads.sum(dot) / square_root(float(hidden));
  match *= inverse_norm(key_squares);
  match *= inverse_norm(state_squares);
  const float root = square_root(greater(greater(match, -match), 1e-6f));
  const float gate = sigmoid(match < 0 ? -root : root), inverse = inverse_norm(gate * gate * value_squares);

  for (int i = threads.lane(); i < hidden; i += Threads::kLanes) {
    const float term = gate * value[i];
    state[i] += term;
    op.hyper.normalised[size_t(task) * hidden + i] = term * inverse * op.output_norm[stream * hidden + i];
  }
}

}  // namespace strata

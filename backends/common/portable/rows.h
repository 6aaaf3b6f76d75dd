// Plain operations on rows of floats, with a task for each row.
#pragma once

#include "operations.h"
#include "primitives.h"

namespace strata {

constexpr int task_count(const ops::Add& op) { return op.tokens; }

template <class Threads>
STRATA_DEVICE void perform(const ops::Add& op, Threads threads, size_t token) {
  const size_t first = token * op.width;
  for (int i = threads.lane(); i < op.width; i += Threads::kLanes)
    op.out[first + i] = op.a[first + i] + op.b[first + i];
}

constexpr int task_count(const ops::Gather& op) { return op.count; }

template <class Threads>
STRATA_DEVICE void perform(const ops::Gather& op, Threads threads, size_t row) {
  const float* __restrict const source = op.source + size_t(op.rows[row]) * op.source_stride;
  float* __restrict const out = op.out + row * op.width;
  for (int i = threads.lane(); i < op.width; i += Threads::kLanes) out[i] = source[i];
}

constexpr int task_count(const ops::Transpose& op) { return op.tokens; }

template <class Threads>
STRATA_DEVICE void perform(const ops::Transpose& op, Threads threads, size_t token) {
  const int width = op.outer * op.inner * op.size;
  const float* __restrict const source = op.source + token * op.source_stride;
  float* __restrict const out = op.out + token * width;
  for (int i = threads.lane(); i < width; i += Threads::kLanes) {
    const int vector = i / op.size;
    out[i] = source[(vector % op.outer * op.inner + vector / op.outer) * op.size + i % op.size];
  }
}

// A token has two tasks: its queries, and its keys.
constexpr int task_count(const ops::QkNorm& op) { return 2 * op.tokens; }

template <class Threads>
STRATA_DEVICE void perform(const ops::QkNorm& op, Threads threads, size_t task) {
  const int first = task % 2 ? op.query_width : 0, width = task % 2 ? op.key_width : op.query_width;
  float* const values = op.qkv + task / 2 * op.stride + first;
  float squares = 0;
  for (int i = threads.lane(); i < width; i += Threads::kLanes) squares = multiply_add(values[i], values[i], squares);
  const float factor = 1 / square_root(threads.sum(squares) / float(width) + op.epsilon);
  for (int i = threads.lane(); i < width; i += Threads::kLanes) values[i] *= factor * op.norm_weights[first + i];
}

}  // namespace strata

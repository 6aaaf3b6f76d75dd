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

}  // namespace strata

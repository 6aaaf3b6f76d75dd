// Finds the sequence that a row of a step belongs to. ops::Batch describes the table.
#pragma once

#include "operations.h"
#include "primitives.h"

namespace strata {

// `rows` is the number of rows in the step.
STRATA_DEVICE ops::Segment segment_of(const ops::Batch& batch, int row, int rows) {
  const ops::Segment given = reinterpret_cast<const ops::Segment*>(batch.segments)[batch.is_mixed ? row : 0];
  return {given.position, given.slot, batch.is_mixed ? given.first : 0, batch.is_mixed ? given.last : rows};
}

// The same, for an operation on the rows from `first_token` on, of which `token` is one.
template <class Op>
STRATA_DEVICE ops::Segment segment_of(const Op& op, int token) {
  return segment_of(op.batch, op.first_token + token, op.first_token + op.tokens);
}

constexpr int position_of(const ops::Segment& segment, int row) { return segment.position + row - segment.first; }

// Work that is done once for each sequence falls to its first row. An empty segment leaves its sequence out.
constexpr bool starts_at(const ops::Segment& segment, int row) { return row == segment.first && row < segment.last; }

// Returns the number of rows at which a segment may start.
constexpr int possible_starts(const ops::Batch& batch, int rows) { return batch.is_mixed ? rows : 1; }

// Returns a sequence's own recurrent state, given that of slot 0.
constexpr float* state_of(float* state, const ops::Batch& batch, const ops::Segment& segment) {
  return state + int64_t(segment.slot) * batch.state_stride;
}

constexpr int task_count(const ops::StoreLastRows& op) { return possible_starts(op.batch, op.tokens); }

template <class Threads>
STRATA_DEVICE void perform(const ops::StoreLastRows& op, Threads threads, int row) {
  const ops::Segment segment = segment_of(op.batch, row, op.tokens);
  if (!starts_at(segment, row)) return;
  const float* __restrict const source = op.source + size_t(segment.last - 1) * op.width;
  float* __restrict const state = state_of(op.state, op.batch, segment);
  for (int i = threads.lane(); i < op.width; i += Threads::kLanes) state[i] = source[i];
}

constexpr int task_count(const ops::CopyPages& op) { return op.count; }

template <class Threads>
STRATA_DEVICE void perform(const ops::CopyPages& op, Threads threads, int page) {
  struct alignas(16) Piece {
    uint64_t low, high;
  };
  const auto* __restrict const source = reinterpret_cast<const Piece*>(global_pointer(op.addresses[2 * page]));
  auto* __restrict const target = reinterpret_cast<Piece*>(global_pointer(op.addresses[2 * page + 1]));
  for (int i = threads.lane(); i < op.page_bytes / 16; i += Threads::kLanes) target[i] = source[i];
}

}  // namespace strata

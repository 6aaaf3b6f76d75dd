// Sparse attention's indexer: it pools small keys by groups of positions, and keeps the groups that score best.
#pragma once

#include "portable/arithmetic.h"
#include "portable/attention_mask.h"
#include "portable/kv_pages.h"
#include "portable/rope_table.h"

namespace strata {

// Applies RMSNorm and RoPE to one head. `out` may be the memory that `load` reads.
template <class Threads, class Load>
STRATA_DEVICE void norm_and_rope(const ops::IndexTokens& op, Threads threads, Load load, const float* norm_weight,
                                 int position, float* out) {
  const int size = op.index.size, pairs = op.rotated / 2;
  float squares = 0;
  for (int i = threads.lane(); i < size; i += Threads::kLanes) squares = multiply_add(load(i), load(i), squares);
  const float inverse = 1 / square_root(threads.sum(squares) / float(size) + op.epsilon);
  const auto normalised = [&](int i) { return load(i) * inverse * norm_weight[i]; };

  const RopeRow cos_sin(op.cos_sin, op.coarse_cos_sin, pairs, position);
  for (int i = threads.lane(); i < pairs; i += Threads::kLanes) {
    float a = normalised(i), b = normalised(pairs + i);
    cos_sin[i].rotate(a, b);
    out[i] = a, out[pairs + i] = b;
  }
  for (int i = op.rotated + threads.lane(); i < size; i += Threads::kLanes) out[i] = normalised(i);
}

constexpr int task_count(const ops::IndexTokens& op) { return op.tokens * (op.index.heads + 1); }

template <class Threads>
STRATA_DEVICE void perform(const ops::IndexTokens& op, Threads threads, int task) {
  const ops::Index& index = op.index;
  const int size = index.size, token = task / (index.heads + 1);
  const ops::Segment segment = segment_of(op.batch, token, op.tokens);
  const int position = position_of(segment, token), slot = segment.slot;
  float* const row = op.projected + size_t(task) * size;
  if (task % (index.heads + 1) < index.heads)
    return norm_and_rope(op, threads, [&](int i) { return row[i]; }, op.query_norm, position, row);

  uint16_t* const key = index_key(index, slot, position);
  for (int i = threads.lane(); i < size; i += Threads::kLanes) key[i] = to_half(row[i]);
  if ((position + 1) % index.group_size) return;
  // This step's keys may not be stored yet, so they are rounded again here.
  const int first = position + 1 - index.group_size;
  const auto mean = [&](int i) {
    float sum = 0;
    for (int at = first; at <= position; ++at)
      sum += from_half(at < segment.position ? index_key(index, slot, at)[i]
                                             : to_half(row[(at - position) * (index.heads + 1) * size + i]));
    return sum / float(index.group_size);
  };
  norm_and_rope(op, threads, mean, op.key_norm, first, pooled_key(index, slot, first / index.group_size));
}

constexpr int task_count(const ops::SelectGroups& op) { return op.scored.tokens; }

// Top-k by radix select. Scores are not negative, so their bits sort as they do, and the threshold is found bit by bit.
// Then each lane takes a range of groups, to list them in order. Counts are floats, which hold them exactly.
template <class Threads>
STRATA_DEVICE void perform(const ops::SelectGroups& select, Threads threads, int token) {
  const ops::ScoreGroups& op = select.scored;
  const int most = op.selection.most,
            groups = groups_to_select_from(op.selection, position_of(segment_of(op, token), op.first_token + token));
  if (!groups) return;
  const float* const scores = op.scores + size_t(token) * groups_of(op.index);
  const auto count_from = [&](uint32_t least, int first, int last, int step) {
    int count = 0;
    for (int group = first; group < last; group += step) count += to_bits(scores[group]) >= least;
    return float(count);
  };

  uint32_t least = 0;
  for (uint32_t bit = 1u << 30; bit; bit /= 2) {
    const int count = threads.sum(count_from(least | bit, threads.lane(), groups, Threads::kLanes));
    if (count >= most) least |= bit;
    if (count == most) break;
  }
  const int run = divide_up(groups, Threads::kLanes), first = threads.lane() * run, last = lesser(first + run, groups);
  const float above = count_from(least + 1, first, last, 1);
  const int ties_kept = most - int(threads.sum(above));
  int ties = threads.prefix_sum(count_from(least, first, last, 1) - above);
  int place = int(threads.prefix_sum(above)) + lesser(ties, ties_kept);

  int32_t* const kept = op.selection.groups + token * (most + 1);
  for (int group = first; group < last; ++group)
    if (const uint32_t bits = to_bits(scores[group]); bits > least || (bits == least && ties++ < ties_kept))
      kept[place++] = group;
  if (threads.lane() == 0) kept[most] = groups;
}

}  // namespace strata

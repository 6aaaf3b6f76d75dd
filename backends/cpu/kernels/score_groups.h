// The indexer's scores, by which sparse attention selects groups of positions.
#pragma once

#include "kernels/parallel_for.h"
#include "portable/attention_mask.h"
#include "portable/kv_pages.h"

namespace strata {

inline void score_groups(Queue& queue, const ops::ScoreGroups& op) {
  constexpr int kInTask = 128;
  const int size = op.index.size;
  const auto groups_for = [&](int token) {
    return groups_to_select_from(op.selection, position_of(segment_of(op, token), op.first_token + token));
  };
  int most_groups = 0;
  for (int token = 0; token < op.tokens; ++token) most_groups = std::max(most_groups, groups_for(token));
  for_each_item(queue, op.tokens * divide_up(most_groups, kInTask), kInTask * size * sizeof(float), [&](int task) {
    const int64_t token = task % op.tokens, first = task / op.tokens * kInTask;
    const float* const queries = op.projected + (op.first_token + token) * (op.index.heads + 1) * size;
    const int slot = segment_of(op, token).slot, last = std::min<int>(first + kInTask, groups_for(token));
    for (int64_t group = first; group < last; ++group) {
      const float* const key = pooled_key(op.index, slot, group);
      float score = 0;
      for (int head = 0; head < op.index.heads; ++head) {
        float sums[8] = {}, dot = 0;  // the compiler keeps the sums in one vector
        for (int at = 0; at < size; at += 8)
          for (int i = 0; i < 8; ++i) sums[i] = multiply_add(queries[head * size + at + i], key[at + i], sums[i]);
        for (const float sum : sums) dot += sum;
        score += dot > 0 ? dot : 0;
      }
      op.scores[token * groups_of(op.index) + group] = score;
    }
  });
}

}  // namespace strata

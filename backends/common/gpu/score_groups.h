// The scores of sparse attention's indexer. Eight lanes hold one group's pooled key in registers, and loop over a few
// queries of one sequence's tokens.
#pragma once

#include "gpu/basics.h"
#include "portable/attention_mask.h"
#include "portable/kv_pages.h"

namespace strata {

struct ScoreGroupsKernel {
  static constexpr int kLanes = 8, kGroups = 32, kMaxThreads = kLanes * kGroups, kTokens = 16;
  static constexpr int kLaneQuads = ops::kMaxNarrowHeadSize / 4 / kLanes;
  // A graph's grid is fixed, so it is sized to fill a GPU and not by the context's limit. Blocks loop over the groups.
  static constexpr int kBlocks = 1024;
  ops::ScoreGroups op;
  int blocks_x;

  STRATA_DEVICE void operator()(Item item) const {
    const int start = item.block_y() * (op.batch.is_mixed ? 1 : kTokens);
    const ops::Segment segment = segment_of(op, start);
    const int end = lesser(start + kTokens, segment.last - op.first_token);
    const int most_groups = groups_to_select_from(op.selection, position_of(segment, op.first_token + end - 1));
    item.await_previous_kernel();
    if (op.batch.is_mixed && !starts_at(segment, start)) return;
    for (int first = item.block_x() * kGroups; first < most_groups; first += blocks_x * kGroups)
      score_group(item, segment.slot, first + item.thread() / kLanes, most_groups, start, end);
  }

  // Scores a group for tokens [start, end). Lanes past the last group repeat it, since a warp shuffles together.
  STRATA_DEVICE void score_group(Item item, int slot, int group, int most_groups, int start, int end) const {
    const int size = op.index.size, lane = item.thread() % kLanes;
    Quad key[kLaneQuads];
    const float* const pooled = pooled_key(op.index, slot, lesser(group, most_groups - 1));
#pragma unroll
    for (int i = 0; i < kLaneQuads; ++i) key[i] = load_quad(pooled, 4 * (lane + i * kLanes), size);

    for (int token = start; token < end; ++token) {
      const float* query = op.projected + size_t(op.first_token + token) * (op.index.heads + 1) * size;
      float score = 0;
#pragma unroll 4
      for (int head = 0; head < op.index.heads; ++head, query += size) {
        Quad sums{};
#pragma unroll
        for (int i = 0; i < kLaneQuads; ++i) {
          if (4 * (lane + i * kLanes) >= size) continue;
          const Quad q = as<Quad>(query + 4 * (lane + i * kLanes));
#pragma unroll
          for (int j = 0; j < 4; ++j) sums.at[j] = multiply_add(q.at[j], key[i].at[j], sums.at[j]);
        }
        const float dot = sum_lanes(item, (sums.at[0] + sums.at[1]) + (sums.at[2] + sums.at[3]), kLanes);
        score += dot > 0 ? dot : 0;
      }
      if (lane == 0 && group < most_groups) op.scores[size_t(token) * groups_of(op.index) + group] = score;
    }
  }

  static void enqueue(Queue& queue, const ops::ScoreGroups& op) {
    const int runs = divide_up(op.tokens, kTokens), blocks_y = op.batch.is_mixed ? op.tokens : runs;
    const int blocks_x = lesser(divide_up(groups_of(op.index), kGroups), divide_up(kBlocks, greater(runs, 1)));
    launch(queue, {blocks_x, blocks_y, kMaxThreads}, ScoreGroupsKernel{op, blocks_x});
  }
};

}  // namespace strata

// Compressed attention and its indexer, for prefill and decode alike.
#pragma once

#include "kernels/online_softmax.h"
#include "kernels/rows.h"
#include "portable/attention_mask.h"
#include "portable/compressed_rows.h"
#include "portable/sort_key.h"

namespace strata {

// Returns a tile of the rows from `first`, of which there are `count` in all. The last is repeated to fill it.
template <class Address>
KvTile<false> tile_of_rows(int size, int first, int count, Address address) {
  const uint8_t* rows[kKvTile];
  for (int p = 0; p < kKvTile; ++p) rows[p] = global_pointer(address(std::min(first + p, count - 1)));
  return {size, rows};
}

inline void attend_to_rows(const ops::CompressedAttention& op, int64_t token, Range heads) {
  const SeenRows rows(op, token);
  const TailRotation<kRowSize> rotate(op.rope, rows.position);
  const int count = heads.last - heads.first;
  const int64_t first_element = (token * op.heads + heads.first) * kRowSize;
  float head[kRowSize + 2];

  OnlineSoftmax softmax(count, kRowSize, kRowSize);
  for (int q = 0; q < count; ++q) {
    std::copy_n(op.queries + first_element + q * kRowSize, kRowSize, head);
    const float inverse = inverse_norm(head, kRowSize, op.epsilon);
    for (int at = kRowSize - 2 * op.rope.pairs; at < kRowSize; at += 2) rotate(at, head[at], head[at + 1]);
    softmax.start(q, head, kRowQueryScale * inverse);
  }
  Range seen[OnlineSoftmax::kMostQueries];
  for (int first = 0; first < rows.count; first += kKvTile) {
    const KvTile<false> tile = tile_of_rows(kRowSize, first, rows.count, [&](int i) { return rows.address(i); });
    std::fill_n(seen, count, Range{0, std::min(kKvTile, rows.count - first)});
    softmax.add(tile, tile, seen[0], seen, [](int, float*) {});
  }
  for (int q = 0; q < count; ++q) {
    softmax.write(q, head);
    const float total = head[kRowSize + 1] + exponential(op.sinks[heads.first + q] - head[kRowSize] * kLogOf2);
    for (int at = kRowSize - 2 * op.rope.pairs; at < kRowSize; at += 2) rotate(at, head[at], head[at + 1], -1);
    float* const out = op.out.values + first_element + q * kRowSize;
    for (int i = 0; i < kRowSize; ++i) out[i] = head[i] / total;
  }
}

// A task takes some heads of one token. More of them convert each tile fewer times, but must not leave threads idle.
inline void compressed_attention(Queue& queue, const ops::CompressedAttention& op) {
  const int wanted = std::min(divide_up(queue.host_threads.size(), op.tokens), divide_up(op.heads, 4));
  const int parts = std::max(wanted, divide_up(op.heads, OnlineSoftmax::kMostQueries));
  const int64_t task_bytes = int64_t(SeenRows(op, op.tokens - 1).count) * op.heads / parts * kRowSize;
  for_each_item(queue, op.tokens * parts, task_bytes, [&](int task) {
    const int part = task % parts;
    attend_to_rows(op, task / parts, {op.heads * part / parts, op.heads * (part + 1) / parts});
  });
  for_each_item(queue, int64_t(op.tokens) * op.heads * kRowSize / op.out.width, 2 * sizeof(float) * op.out.width,
                [&](int64_t row) { finish_row(op.out, row); });
}

inline void score_rows(const ops::SelectRows& op, int64_t token, Range rows) {
  const ops::Segment segment = segment_of(op.batch, token, op.tokens);
  const TailRotation<kIndexerSize> rotate(op.rope, position_of(segment, token));
  alignas(kCacheLine) float queries[ops::kMaxIndexerHeads][kIndexerSize], keys[kIndexerSize][kKvTile];
  alignas(kCacheLine) float dots[ops::kMaxIndexerHeads][kKvTile];
  for (int head = 0; head < op.heads; ++head) {
    float* const query = queries[head];
    std::copy_n(op.queries + (token * op.heads + head) * kIndexerSize, kIndexerSize, query);
    for (int at = kIndexerSize - 2 * op.rope.pairs; at < kIndexerSize; at += 2) rotate(at, query[at], query[at + 1]);
  }
  for (int first = rows.first; first < rows.last; first += kKvTile) {
    const KvTile<false> tile =
        tile_of_rows(kIndexerSize, first, rows.last, [&](int row) { return row_address(op.keys, segment.slot, row); });
    const FloatMatrix transposed{keys[0], kKvTile};
    for (int p = 0; p < kKvTile; p += tile.kTransposed) tile.transpose(p, transposed);
    float_gemm<false>({queries[0], kIndexerSize}, transposed, {dots[0], kKvTile}, op.heads, {0, kIndexerSize},
                      kKvTile / kLanes);
    float sums[kKvTile] = {};
    for (int head = 0; head < op.heads; ++head) {
      const float weight = op.head_weights[token * op.weights_stride + head];
      for (int p = 0; p < kKvTile; ++p) sums[p] = multiply_add(weight, greater(dots[head][p], 0.0f), sums[p]);
    }
    uint32_t* const scores = scores_of(op, token) + first;
    for (int p = 0; p < std::min(kKvTile, rows.last - first); ++p) scores[p] = sort_key(sums[p]);
  }
}

inline void keep_best_rows(const ops::SelectRows& op, int64_t token, int count) {
  const uint32_t* const scores = scores_of(op, token);
  std::vector<uint32_t> ranked(scores, scores + count);
  const auto last_kept = ranked.begin() + op.selection.most - 1;
  std::nth_element(ranked.begin(), last_kept, ranked.end(), std::greater());
  int ties = std::count(ranked.begin(), last_kept + 1, *last_kept);
  int32_t* kept = op.selection.rows + token * op.selection.most;
  for (int row = 0; row < count; ++row)
    if (scores[row] > *last_kept || (scores[row] == *last_kept && ties-- > 0)) *kept++ = row;
}

inline void select_rows(Queue& queue, const ops::SelectRows& op) {
  constexpr int kInTask = 4 * kKvTile;
  for (int first = 0; first < op.tokens; first += op.at_once) {
    const int tokens = std::min(op.at_once, op.tokens - first);
    int most_rows = 0;
    for (int i = 0; i < tokens; ++i) most_rows = std::max(most_rows, rows_to_select_from(op, first + i));
    for_each_item(queue, tokens * divide_up(most_rows, kInTask), kInTask * op.heads * kIndexerSize / 4, [&](int task) {
      const int token = first + task % tokens, start = task / tokens * kInTask;
      const Range rows{start, std::min(start + kInTask, rows_to_select_from(op, token))};
      if (!rows.is_empty()) score_rows(op, token, rows);
    });
    for_each_item(queue, tokens, 64 * most_rows, [&](int i) {
      if (const int count = rows_to_select_from(op, first + i)) keep_best_rows(op, first + i, count);
    });
  }
}

}  // namespace strata

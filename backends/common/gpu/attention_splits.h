// Attention cuts a token's context into splits, so that a few tokens can fill a GPU. Each split gives a partial
// softmax, and a second kernel merges them. The splits depend only on the token's own position and are merged in a
// fixed order, so its result is the same in any decode batch or prefill chunk.
#pragma once

#include "gpu/activations.h"
#include "gpu/partial_softmax.h"
#include "portable/activation_functions.h"
#include "portable/attention_mask.h"
#include "portable/kv_pages.h"

namespace strata {

struct SplitRule {
  int most, least_span;
};
// Prefill has more queries to fill the GPU with, and each split costs it a write of all their partial results.
constexpr SplitRule kDecodeRule{ops::kAttentionSplits, ops::kPageTokens}, kPrefillRule{ops::kPrefillSplits, 256};

// An index is a position, or with sparse attention a place in the list of selected positions.
struct Splits {
  int begin, end;          // the indices that the token attends to
  int span, first, count;  // split i has those of the `span` indices from (first + i) * span

  // A sliding window starts anywhere in its first split, so it keeps one spare.
  STRATA_DEVICE Splits(const ops::DecodeAttention& op, const AttentionMask& mask, SplitRule rule)
      : begin(mask.groups ? 0 : mask.first),
        end(begin + mask.length),
        span(greater(rule.least_span, round_up(divide_up(mask.length, rule.most - !!op.window), ops::kPageTokens))),
        first(begin / span),
        count(divide_up(end, span) - first) {}

  STRATA_DEVICE int begin_of(int split) const { return greater(begin, (first + split) * span); }
  STRATA_DEVICE int end_of(int split) const { return lesser(end, (first + split + 1) * span); }
};

// A query has room for `slots` partial results of `size` values, and this returns its first.
STRATA_DEVICE float* partials_of(const ops::DecodeAttention& op, int token, int head, int slots, int size) {
  return op.scratch + (size_t(token) * op.heads + head) * slots * (size + 4);
}

// `Parts` threads share each quad of the output. Each merges a range of the splits, and the first merges their results.
template <int Parts>
struct MergeSplitsKernel {
  static constexpr int kMaxThreads = 128, kQuads = kMaxThreads / Parts;
  static constexpr int kAtOnce = 4;  // splits whose loads are in flight together
  ops::DecodeAttention op;
  SplitRule rule;
  int slots;  // 1 if the splits have been merged already

  STRATA_DEVICE Quad normalised(const PartialSoftmax& softmax, int row, int quad) const {
    const float total = with_sink(op, row, 4 * quad / value_size(op.kv), softmax.top * kLogOf2, softmax.total);
    Quad result = scaled(1 / total, softmax.values);
    if (!op.gates) return result;
    const Quad gates = as<Quad>(op.gates + size_t(row) * op.out.width + 4 * quad);
#pragma unroll
    for (int i = 0; i < 4; ++i) result.at[i] *= sigmoid(gates.at[i]);
    return result;
  }

  STRATA_DEVICE void operator()(Item item) const {
    const int token = item.block_y(), row = op.first_token + token;
    const int part = item.thread() / kQuads, quad = item.block_x() * kQuads + item.thread() % kQuads;
    const bool exists = 4 * quad < op.out.width;
    const int count =
        exists ? lesser(slots, Splits(op, AttentionMask(op, segment_of(op, token), token), rule).count) : 0;
    const int share = rule.most / Parts, size = value_size(op.kv);
    const float* const partials = partials_of(op, token, 4 * quad / size, slots, size);
    item.await_previous_kernel();

    PartialSoftmax merged =
        merge_partials<kAtOnce>(partials, size, 4 * quad % size, part * share, lesser(count, (part + 1) * share));
    if constexpr (Parts > 1) {
      PartialSoftmax* const parts = &as<PartialSoftmax>(item.local_memory());
      parts[item.thread()] = merged;
      item.barrier();
      if (item.thread() >= kSubgroup) return;
#pragma unroll
      for (int i = 1; i < Parts; ++i) merged.add(parts[i * kQuads + item.thread() % kQuads]);
    }
    const bool is_stored = part == 0 && quad < blocks_of(op.out) * kQuadsInBlock;
    store_activations(item, op.out, row, quad, exists ? normalised(merged, row, quad) : Quad{}, is_stored);
  }

  static void enqueue(Queue& queue, const ops::DecodeAttention& op, SplitRule rule, int slots) {
    const int blocks = divide_up(blocks_of(op.out) * kQuadsInBlock, kQuads);
    launch(queue, {blocks, op.tokens, kMaxThreads, Parts > 1 ? kMaxThreads * int(sizeof(PartialSoftmax)) : 0},
           MergeSplitsKernel{op, rule, slots});
  }
};

// Decode has few outputs and many splits, so a block takes only one quantisation block of the output.
inline void merge_decode_splits(Queue& queue, const ops::DecodeAttention& op) {
  MergeSplitsKernel<128 / kQuadsInBlock>::enqueue(queue, op, kDecodeRule, kDecodeRule.most);
}

}  // namespace strata

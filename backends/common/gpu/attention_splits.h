// Attention cuts a token's context into splits, so that a few tokens can fill a GPU. Each split gives a partial
// softmax, and a second kernel merges them. The splits depend only on the token's own position and are merged in a
// fixed order, so its result is the same in any decode batch or prefill chunk.
//
// Scores are multiplied by log2(e) beforehand, so that their exponentials are powers of two.
#pragma once

#include "gpu/activations.h"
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

// A partial result is `size` weighted values, then a Quad with the maximum score and the softmax's sum. A query
// has room for `slots` of them, and this returns its first.
STRATA_DEVICE float* partials_of(const ops::DecodeAttention& op, int token, int head, int slots, int size) {
  return op.scratch + (size_t(token) * op.heads + head) * slots * (size + 4);
}

// A Merge combines two partial softmaxes, given the maximum score of each. One that has seen nothing has kLowestFloat
// and zeros, and changes no bit of the other.
struct Merge {
  float top, earlier_weight, later_weight;

  STRATA_DEVICE Merge(float earlier_top, float later_top)
      : top(greater(earlier_top, later_top)),
        earlier_weight(power_of_two(earlier_top - top)),
        later_weight(power_of_two(later_top - top)) {}

  STRATA_DEVICE float operator()(float earlier, float later) const {
    return multiply_add(later_weight, later, earlier_weight * earlier);
  }
};

// `Parts` threads share each quad of the output. Each merges a range of the splits, and the first merges their results.
template <int Parts>
struct MergeSplitsKernel {
  static constexpr int kMaxThreads = 128, kQuads = kMaxThreads / Parts;
  static constexpr int kAtOnce = 4;  // splits whose loads are in flight together
  ops::DecodeAttention op;
  SplitRule rule;
  int slots;  // 1 if the splits have been merged already

  struct Softmax {
    Quad values{};
    float top = kLowestFloat, total = 0;

    STRATA_DEVICE void add(const Softmax& later) {
      const Merge merge(top, later.top);
      top = merge.top, total = merge(total, later.total);
#pragma unroll
      for (int i = 0; i < 4; ++i) values.at[i] = merge(values.at[i], later.values.at[i]);
    }
  };

  // Check the machine code after a change here. With this loop in a function that compressed attention shared, nvcc
  // saved registers by issuing the loads one after another, and the kernel took 4.2 µs in place of 2.8.
  STRATA_DEVICE Softmax merge_range(int token, int quad, int first, int last) const {
    const int size = value_size(op.kv);
    const float* const partials = partials_of(op, token, 4 * quad / size, slots, size);
    Softmax merged;
    for (; first < last; first += kAtOnce) {
      Softmax loaded[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        if (first + i >= last) continue;
        const float* const partial = partials + (first + i) * (size + 4);
        const Quad weights = as<Quad>(partial + size);
        loaded[i] = {as<Quad>(partial + 4 * quad % size), weights.at[0], weights.at[1]};
      }
#pragma unroll
      for (const Softmax& softmax : loaded) merged.add(softmax);
    }
    return merged;
  }

  STRATA_DEVICE Quad normalised(const Softmax& softmax, int row, int quad) const {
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
    const int share = rule.most / Parts;
    item.await_previous_kernel();

    Softmax merged = merge_range(token, quad, part * share, lesser(count, (part + 1) * share));
    if constexpr (Parts > 1) {
      Softmax* const parts = &as<Softmax>(item.local_memory());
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
    launch(queue, {blocks, op.tokens, kMaxThreads, Parts > 1 ? kMaxThreads * int(sizeof(Softmax)) : 0},
           MergeSplitsKernel{op, rule, slots});
  }
};

// Decode has few outputs and many splits, so a block takes only one quantisation block of the output.
inline void merge_decode_splits(Queue& queue, const ops::DecodeAttention& op) {
  MergeSplitsKernel<128 / kQuadsInBlock>::enqueue(queue, op, kDecodeRule, kDecodeRule.most);
}

}  // namespace strata

// The first kernel of sampling. A block takes 4,096 logits of one row through shared memory, applies the mask and the
// penalties there, and leaves a summary of each group for gpu/sample_token.h.
#pragma once

#include "gpu/basics.h"
#include "portable/sort_key.h"

namespace strata {

// A Rank orders tokens by logit, with NaN first and ties going to the lower id. No token has rank 0.
using Rank = uint64_t;

STRATA_DEVICE uint32_t logit_key(float logit) { return logit != logit ? ~0u : sort_key(logit); }
STRATA_DEVICE Rank rank_of(float logit, int token) { return Rank(logit_key(logit)) << 32 | ~uint32_t(token); }
STRATA_DEVICE int token_of(Rank rank) { return int(~uint32_t(rank)); }
STRATA_DEVICE float logit_of(Rank rank) { return from_sort_key(uint32_t(rank >> 32)); }

STRATA_DEVICE Rank max_ranks(Item item, Rank rank) {
  const uint32_t key = max_words(item, uint32_t(rank >> 32), kSubgroup);
  return Rank(key) << 32 | max_words(item, uint32_t(rank >> 32) == key ? uint32_t(rank) : 0, kSubgroup);
}

STRATA_DEVICE float minus_infinity() { return from_bits(0xFF800000); }

STRATA_DEVICE float token_weight(float logit, float best, float temperature) {
  return logit == minus_infinity() ? 0 : exponential((logit - best) / temperature);
}

struct alignas(16) LogitSummary {
  Rank best;
  float weight;  // of all of the group's tokens, relative to its best
};
static_assert(sizeof(LogitSummary) == 4 * ops::kLogitSummaryWords);

constexpr int logit_groups(int vocabulary) { return divide_up(vocabulary, ops::kLogitGroup); }

// Copies a block's SamplingRow to the head of shared memory, so that it crosses PCIe once and not for each warp.
STRATA_DEVICE const ops::SamplingRow& stage_sampling_row(Item item, const ops::Distribution& distribution, int index) {
  constexpr int kWords = sizeof(ops::SamplingRow) / 4;
  uint32_t* const local = &as<uint32_t>(item.local_memory());
  if (item.thread() < kWords) local[item.thread()] = (&as<uint32_t>(distribution.rows))[index * kWords + item.thread()];
  item.await_previous_kernel();
  item.barrier();
  return as<ops::SamplingRow>(local);
}

struct AdjustLogitsKernel {
  static constexpr int kMaxThreads = 512, kTokens = 4096;
  ops::AdjustLogits op;

  STRATA_DEVICE void operator()(Item item) const {
    const int vocabulary = op.out.vocabulary, first = kTokens * item.block_x();
    const int count = lesser(kTokens, vocabulary - first);
    const size_t index = item.block_y(), lists = index * vocabulary;
    const ops::SamplingRow& row = stage_sampling_row(item, op.out, index);
    float* const logits = &as<float>(item.local_memory() + sizeof(row));

    const float* const source = op.source + size_t(row.row) * vocabulary + first;
#pragma unroll
    for (int i = 0; i < kTokens / kMaxThreads; ++i)
      if (const int at = i * kMaxThreads + item.thread(); at < count) logits[at] = source[at];
    item.barrier();

    for (int i = item.thread(); i < row.repeated; i += kMaxThreads)
      if (const int at = op.repeated[lists + i] - first; at >= 0 && at < count)
        logits[at] = logits[at] > 0 ? logits[at] / row.repeat_penalty : logits[at] * row.repeat_penalty;
    item.barrier();

    for (int i = item.thread(); i < row.biased; i += kMaxThreads)
      if (const int at = op.biased[lists + i] - first; at >= 0 && at < count) logits[at] += op.biases[lists + i];
    item.barrier();

    if (const int at = 32 * item.thread(); row.has_mask && at < count) {
      const uint32_t allowed = op.masks[index * divide_up(vocabulary, 32) + (first + at) / 32];
      for (int bit = 0; bit < 32; ++bit)
        if (!(allowed >> bit & 1)) logits[at + bit] = minus_infinity();
    }
    item.barrier();

    // A warp stores and summarises a group.
    const int lane = item.thread() % kSubgroup;
    LogitSummary* const summaries = &as<LogitSummary>(op.out.summaries) + index * logit_groups(vocabulary);
    for (int start = ops::kLogitGroup * item.subgroup(); start < count;
         start += ops::kLogitGroup * (kMaxThreads / kSubgroup)) {
      const int stop = lesser(start + ops::kLogitGroup, count);
      Rank best = 0;
      for (int at = start + lane; at < stop; at += kSubgroup) {
        op.out.logits[lists + first + at] = logits[at];
        best = greater(best, rank_of(logits[at], first + at));
      }
      best = max_ranks(item, best);
      float weight = 0;
      for (int at = start + lane; at < stop && row.temperature > 0; at += kSubgroup)
        weight += token_weight(logits[at], logit_of(best), row.temperature);
      weight = sum_lanes(item, weight);
      if (lane == 0) summaries[(first + start) / ops::kLogitGroup] = {best, weight};
    }
  }

  static void enqueue(Queue& queue, const ops::AdjustLogits& op) {
    const int blocks = divide_up(op.out.vocabulary, kTokens), bytes = sizeof(ops::SamplingRow) + 4 * kTokens;
    launch(queue, {blocks, op.out.count, kMaxThreads, bytes}, AdjustLogitsKernel{op});
  }
};

}  // namespace strata

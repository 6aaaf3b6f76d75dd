// Compressed attention's indexer: one kernel scores a token's rows on matrix cores, and another keeps the best.
#pragma once

#include "gpu/activations.h"
#include "gpu/sums_by_row.h"
#include "portable/compressed_rows.h"
#include "portable/sort_key.h"

namespace strata {

// A block holds one token's queries, and each of its warps multiplies them by 16 keys at a time.
template <class Tile>
struct ScoreRowsKernel {
  using ByRow = SumsByRow<Tile>;
  static constexpr int kWarps = 4, kMaxThreads = kWarps * kSubgroup, kRows = 16 * kWarps;
  static constexpr int kLine = kIndexerSize + 8;  // rows are padded by 16 bytes to avoid bank conflicts
  // A graph's grid is fixed, so it is sized to fill a GPU and not by the context's limit. Blocks loop over the rows.
  static constexpr int kBlocks = 2048, kMostTokenBlocks = 256;
  ops::SelectRows op;
  int first_token;

  struct Local {
    uint16_t queries[ops::kMaxIndexerHeads][kLine];
    uint16_t keys[kWarps][16][kLine];
    float head_weights[ops::kMaxIndexerHeads];
    typename ByRow::Scratch scratch[kWarps];
  };

  // Heads past the last repeat it, with a weight of zero.
  STRATA_DEVICE void load_queries(Item item, Local& local, int token, int position) const {
    const TailRotation<kIndexerSize> rotate(op.rope, position);
    const int heads = round_up(op.heads, 16);
#pragma unroll 4
    for (uint32_t index = 4 * item.thread(); index < uint32_t(heads * kIndexerSize); index += 4 * kMaxThreads) {
      const int head = index / kIndexerSize, at = index % kIndexerSize;
      Quad quad = as<Quad>(op.queries + (size_t(token) * op.heads + lesser(head, op.heads - 1)) * kIndexerSize + at);
      rotate(at, quad.at[0], quad.at[1]), rotate(at + 2, quad.at[2], quad.at[3]);
      as<Words<2>>(&local.queries[head][at]) = to_halves(quad);
    }
    if (const int head = item.thread(); head < heads)
      local.head_weights[head] = head < op.heads ? op.head_weights[size_t(token) * op.weights_stride + head] : 0;
  }

  // Scores the warp's keys, which are those of the rows from `first`.
  STRATA_DEVICE void score(Item item, Local& local, int first, int count, uint32_t* scores) const {
    typename Tile::Operand keys[kIndexerSize / 16];
#pragma unroll
    for (int i = 0; i < kIndexerSize / 16; ++i)
      keys[i] = Tile::load(item, &local.keys[item.subgroup()][0][16 * i], kLine);
    float sums[ByRow::kRows] = {};
    for (int head = 0; head < op.heads; head += 16) {
      typename Tile::Sums products{};
#pragma unroll
      for (int i = 0; i < kIndexerSize / 16; ++i)
        Tile::multiply(item, products, keys[i], Tile::load_right(item, &local.queries[head][16 * i], kLine));
      const auto dots = ByRow::read(item, products, local.scratch[item.subgroup()]);
#pragma unroll
      for (int c = 0; c < ByRow::kColumns; ++c) {
        const float weight = local.head_weights[head + ByRow::first_column(item) + ByRow::column_offset(c)];
#pragma unroll
        for (int r = 0; r < ByRow::kRows; ++r) sums[r] = multiply_add(weight, greater(dots.at[r][c], 0.0f), sums[r]);
      }
    }
#pragma unroll
    for (int r = 0; r < ByRow::kRows; ++r) {
      const float sum = sum_lanes(item, sums[r], ByRow::kRowLanes);
      if (const int row = first + ByRow::row(item, r); row < count && ByRow::first_column(item) == 0)
        scores[row] = sort_key(sum);
    }
  }

  STRATA_DEVICE void operator()(Item item) const {
    item.await_previous_kernel();
    const int token = first_token + item.block_x(), count = rows_to_select_from(op, token);
    if (item.block_y() * kRows >= count) return;
    Local& local = as<Local>(item.local_memory());
    const ops::Segment segment = segment_of(op.batch, token, op.tokens);
    load_queries(item, local, token, position_of(segment, token));
    item.barrier();

    constexpr int kRowLanes = kSubgroup / 16;  // copy one key
    const uint32_t lane = uint32_t(item.thread()) % kSubgroup, own = lane / kRowLanes;
    for (int start = item.block_y() * kRows; start < count; start += item.blocks_y() * kRows) {
      const int first = start + 16 * item.subgroup();
      const uint8_t* const key =
          global_pointer(row_address(op.keys, segment.slot, lesser<int>(first + own, count - 1)));
#pragma unroll
      for (int i = 0; i < kIndexerSize / 8; i += kRowLanes) {
        const int at = 8 * (i + lane % kRowLanes);
        item.stage(&local.keys[item.subgroup()][own][at], key + 2 * at);
      }
      item.await_staged();
      item.subgroup_barrier();
      score(item, local, first, count, scores_of(op, token));
      item.subgroup_barrier();
    }
  }

  static void enqueue(Queue& queue, const ops::SelectRows& op, int first_token, int tokens) {
    const int wanted = lesser(kMostTokenBlocks, divide_up(kBlocks, tokens));
    const int token_blocks = lesser(wanted, divide_up(op.keys.capacity / op.keys.ratio, kRows));
    launch(queue, {tokens, token_blocks, kMaxThreads, sizeof(Local)}, ScoreRowsKernel{op, first_token});
  }
};

// Top-k by radix select, with a block for each token. Three histograms find the least score that is kept. Then each
// thread takes a range of the rows, to list them in order.
struct KeepBestRowsKernel {
  static constexpr int kMaxThreads = 512, kDigitBits = 11, kBins = 1 << kDigitBits, kThreadBins = kBins / kMaxThreads;
  ops::SelectRows op;
  int first_token;

  struct Local {
    int bins[kBins];  // the highest digit's first
    int warp_sums[kMaxThreads / kSubgroup];
    int bin, wanted;
  };

  // Returns the sum of the values of the threads before this one.
  static STRATA_DEVICE int prefix_sum(Item item, Local& local, int value) {
    int before = 0;
#pragma unroll
    for (int mask = 1; mask < kSubgroup; mask *= 2) {
      const int other = item.shuffle_xor(value, mask);
      before += item.thread() & mask ? other : 0, value += other;
    }
    if (item.thread() % kSubgroup == 0) local.warp_sums[item.subgroup()] = value;
    item.barrier();
#pragma unroll
    for (int warp = 0; warp < kMaxThreads / kSubgroup; ++warp)
      before += warp < item.subgroup() ? local.warp_sums[warp] : 0;
    item.barrier();
    return before;
  }

  STRATA_DEVICE void operator()(Item item) const {
    item.await_previous_kernel();
    const int token = first_token + item.block_x(), count = rows_to_select_from(op, token);
    if (!count) return;
    Local& local = as<Local>(item.local_memory());
    const uint32_t* const scores = scores_of(op, token);
    int* const own_bins = local.bins + kThreadBins * item.thread();

    // Of the scores whose `known` bits are those of `least`, `wanted` are to be kept.
    uint32_t least = 0, known = 0;
    int wanted = op.selection.most;
    for (int pass = 1; pass <= divide_up(32, kDigitBits); ++pass) {
      const int shift = greater(32 - pass * kDigitBits, 0);
      for (int i = 0; i < kThreadBins; ++i) own_bins[i] = 0;
      item.barrier();
#pragma unroll 4
      for (int row = item.thread(); row < count; row += kMaxThreads)
        if (const uint32_t score = scores[row]; (score & known) == least)
          item.add_local(&local.bins[~score >> shift & (kBins - 1)], 1);
      item.barrier();
      int own = 0;
      for (int i = 0; i < kThreadBins; ++i) own += own_bins[i];
      int above = prefix_sum(item, local, own);
      for (int i = 0; i < kThreadBins; above += own_bins[i++])
        if (above < wanted && wanted <= above + own_bins[i])
          local.bin = kThreadBins * item.thread() + i, local.wanted = wanted - above;
      item.barrier();
      wanted = local.wanted, least |= uint32_t(kBins - 1 - local.bin) << shift, known = ~0u << shift;
    }

    const int run = divide_up(count, kMaxThreads), first = item.thread() * run, last = lesser(first + run, count);
    int above = 0, ties = 0;
    for (int row = first; row < last; ++row) above += scores[row] > least, ties += scores[row] == least;
    ties = prefix_sum(item, local, ties);
    int32_t* kept = op.selection.rows + size_t(token) * op.selection.most;
    kept += prefix_sum(item, local, above) + lesser(ties, wanted);
    for (int row = first; row < last; ++row)
      if (const uint32_t score = scores[row]; score > least || (score == least && ties++ < wanted)) *kept++ = row;
  }
};

inline void select_rows(Queue& queue, const ops::SelectRows& op) {
  const auto score =
      op.has_tiles ? ScoreRowsKernel<Tiles<false>>::enqueue : ScoreRowsKernel<PortableTiles<false>>::enqueue;
  for (int first = 0; first < op.tokens; first += op.at_once) {
    const int tokens = lesser(op.at_once, op.tokens - first);
    score(queue, op, first, tokens);
    launch(queue, {tokens, 1, KeepBestRowsKernel::kMaxThreads, sizeof(KeepBestRowsKernel::Local)},
           KeepBestRowsKernel{op, first});
  }
}

}  // namespace strata

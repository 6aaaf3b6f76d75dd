// Flash attention for prefill, on matrix cores, with an online softmax.
//
// A block takes up to 64 queries that share a KV head: the heads of one token, then of the next. A warp owns 16 of
// them. The KV cache is read in tiles that start at multiples of 32, and a tile that is fully masked for a query adds
// exactly zero. So a result does not depend on the prefill chunks, and sparse attention can skip the tiles that none of
// the block's tokens has selected.
#pragma once

#include "gpu/decode_attention.h"
#include "tile.h"

namespace strata {

template <int Size>
struct FlashAttentionKernel {
  using Tile = Tiles<false>;
  // The largest heads fit in shared memory only with fewer queries, and with one tile that holds keys and then values.
  static constexpr bool kSharesKvTile = Size > 128;
  static constexpr int kSubgroups = kSharesKvTile ? 3 : 4, kMaxThreads = kSubgroups * kSubgroup,
                       kQueries = 16 * kSubgroups;
  static constexpr int kPositions = 32, kRuns = Size / 8;
  static constexpr int kQueryLanes = kSubgroup / 16, kLanePositions = kPositions / kQueryLanes;
  // Rows are padded by 16 bytes to avoid bank conflicts.
  static constexpr int kLine = Size + 8, kScoreLine = kPositions + 4, kWeightLine = kPositions + 8;

  // The layout of accumulators over lanes differs by vendor, so a warp's scores reach its softmax through this buffer.
  union Exchange {
    float scores[16][kScoreLine];
    struct {
      uint16_t weights[16][kWeightLine];
      float factors[16];
    } softmax;
  };
  using Rows = uint16_t[kPositions][kLine];
  struct Local {
    uint16_t queries[kQueries][kLine];
    Rows kv[kSharesKvTile ? 1 : 2];  // keys, then values
    Exchange exchanges[kSubgroups];
  };

  ops::DecodeAttention op;
  int gqa_ratio;  // query heads per KV head
  int blocks;     // the grid's size along x

  STRATA_DEVICE void load_queries(Item item, Local& local, int first, int kv_head) const {
    for (int i = item.thread(); i < kQueries * Size / 4; i += kMaxThreads) {
      const int line = i / (Size / 4), at = i % (Size / 4) * 4, query = lesser(first + line, op.tokens * gqa_ratio - 1);
      const size_t token = op.first_token + query / gqa_ratio, head = kv_head * gqa_ratio + query % gqa_ratio;
      const Quad q = as<Quad>(op.qkv + (token * (op.heads + 2 * op.kv.kv_heads) + head) * Size + at);
      as<Words<2>>(&local.queries[line][at]) = to_halves(q);
    }
  }

  // Copies a KV tile to shared memory. Rows past the end are zeroed, as a weight of zero would not cancel a stale NaN.
  STRATA_DEVICE void stage_rows(Item item, bool is_value, Rows& rows, int start, int count) const {
    const KvRow first(op.kv, item.block_y(), is_value, start);
#pragma unroll 2
    for (uint32_t i = item.thread(); i < kPositions * kRuns; i += kMaxThreads) {
      uint16_t* const run = &rows[i / kRuns][i % kRuns * 8];
      if (int(i / kRuns) < count)
        stage_elements(item, first, op.kv.is_int8, 8 * i, run);
      else
        as<Words<4>>(run) = {};
    }
  }

  // Returns sparse attention's mask: a bit for each position of the tile at `start`. `token` counts from the
  // operation's first, whose position is `origin`.
  STRATA_DEVICE uint32_t selected(int origin, int token, int start) const {
    const int own = origin + token;
    if (!op.selection.masks || own + 1 < (op.selection.most + 1) * op.selection.group_size) return ~0u;
    return start > own ? 0 : op.selection.masks[size_t(token) * mask_words(op.kv.capacity) + start / 32];
  }

  STRATA_DEVICE void score(Item item, Local& local, Exchange& exchange) const {
    typename Tile::Sums scores[kPositions / 16] = {};
#pragma unroll 4
    for (int at = 0; at < Size; at += 16) {
      const auto queries = Tile::load(item, &local.queries[item.thread() / kSubgroup * 16][at], kLine);
#pragma unroll
      for (int i = 0; i < kPositions / 16; ++i)
        Tile::multiply(item, scores[i], queries, Tile::load_right(item, &local.kv[0][16 * i][at], kLine));
    }
#pragma unroll
    for (int i = 0; i < kPositions / 16; ++i)
      Tile::for_each(item, scores[i],
                     [&](float sum, int query, int key) { exchange.scores[query][16 * i + key] = sum; });
    item.subgroup_barrier();
  }

  // Turns a tile's scores into softmax weights, and leaves the factor that rescales the accumulators. `seen` is the
  // mask of this lane's query. Tiles before its first visible one get meaningless weights, but the first real score
  // gives a factor of zero, which wipes them.
  STRATA_DEVICE void online_softmax(Item item, Exchange& exchange, uint32_t seen, float& top, float& total) const {
    const int query = item.thread() % kSubgroup / kQueryLanes, first = item.thread() % kQueryLanes * kLanePositions;
    float scores[kLanePositions], new_top = top;
#pragma unroll
    for (int i = 0; i < kLanePositions; i += 4) {
      const Quad quad = as<Quad>(&exchange.scores[query][first + i]);
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        scores[i + j] = seen >> first >> (i + j) & 1 ? op.scale * quad.at[j] : kLowestFloat;
        new_top = greater(new_top, scores[i + j]);
      }
    }
    new_top = max_lanes(item, new_top, kQueryLanes);
    const float factor = exponential(top - new_top);
    top = new_top;
    total *= factor;
    item.subgroup_barrier();
#pragma unroll
    for (int i = 0; i < kLanePositions; i += 8) {
      Words<4> pairs;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const float low = exponential(scores[i + 2 * j] - top), high = exponential(scores[i + 2 * j + 1] - top);
        total += low + high;
        pairs.word[j] = to_halves(low, high);
      }
      as<Words<4>>(&exchange.softmax.weights[query][first + i]) = pairs;
    }
    if (first == 0) exchange.softmax.factors[query] = factor;
    item.subgroup_barrier();
  }

  STRATA_DEVICE void operator()(Item item) const {
    item.await_previous_kernel();
    Local& local = as<Local>(item.local_memory());
    const int subgroup = item.thread() / kSubgroup, lane = item.thread() % kSubgroup, kv_head = item.block_y();
    Exchange& exchange = local.exchanges[subgroup];
    // Under a causal mask the last queries have the most work, so their blocks start first.
    const int first = (blocks - 1 - item.block_x()) * kQueries, queries = op.tokens * gqa_ratio;
    const int origin = *op.position + op.first_token;
    const int first_token = first / gqa_ratio, last_token = lesser(first + kQueries - 1, queries - 1) / gqa_ratio;
    const int own_token = lesser(last_token, (first + 16 * subgroup + lane / kQueryLanes) / gqa_ratio);
    const int length = origin + last_token + 1, own_length = origin + own_token + 1;
    const int window = op.window ? op.window : length, earliest = greater(0, origin + first_token + 1 - window);
    Rows& values = local.kv[!kSharesKvTile];
    float* const factors = exchange.softmax.factors;
    load_queries(item, local, first, kv_head);

    typename Tile::Sums sums[Size / 16] = {};
    const int own_head = kv_head * gqa_ratio + (first + 16 * subgroup + lane / kQueryLanes) % gqa_ratio;
    float top = op.sinks ? op.sinks[own_head] : kLowestFloat, total = op.sinks && lane % kQueryLanes == 0;
    for (int start = earliest / kPositions * kPositions; start < length; start += kPositions) {
      uint32_t wanted = 0;
      for (int token = first_token; token <= last_token && !wanted; ++token) wanted = selected(origin, token, start);
      if (!wanted) continue;
      stage_rows(item, false, local.kv[0], start, length - start);
      if constexpr (!kSharesKvTile) stage_rows(item, true, values, start, length - start);
      const uint32_t seen =
          bits_between(own_length - window - start, own_length - start) & selected(origin, own_token, start);
      item.await_staged();
      item.barrier();
      score(item, local, exchange);
      if constexpr (kSharesKvTile) item.barrier(), stage_rows(item, true, values, start, length - start);
      online_softmax(item, exchange, seen, top, total);
#pragma unroll
      for (auto& tile : sums) Tile::for_each(item, tile, [&](float& sum, int q, int) { sum *= factors[q]; });
      if constexpr (kSharesKvTile) item.await_staged(), item.barrier();
#pragma unroll(kSharesKvTile ? 1 : 2)
      for (int key = 0; key < kPositions; key += 16) {
        const auto weights = Tile::load(item, &exchange.softmax.weights[0][key], kWeightLine);
#pragma unroll
        for (int i = 0; i < Size / 16; ++i)
          Tile::multiply(item, sums[i], weights, Tile::load_transposed(item, &values[key][16 * i], kLine));
      }
      item.barrier();
    }

    total = sum_lanes(item, total, kQueryLanes);
    if (lane % kQueryLanes == 0) factors[lane / kQueryLanes] = 1 / total;
    item.subgroup_barrier();
#pragma unroll
    for (auto& tile : sums) Tile::for_each(item, tile, [&](float& sum, int q, int) { sum *= factors[q]; });
    item.subgroup_barrier();
#pragma unroll
    for (int at = 0; at < Size; at += ops::kActivationBlock) {
#pragma unroll
      for (int i = 0; i < 2; ++i)
        Tile::for_each(item, sums[at / 16 + i], [&](float sum, int q, int c) { exchange.scores[q][16 * i + c] = sum; });
      item.subgroup_barrier();
#pragma unroll 1
      for (int i = lane; i < 16 * kQuadsInBlock; i += kSubgroup) {
        const int line = i / kQuadsInBlock, quad = i % kQuadsInBlock, query = first + 16 * subgroup + line;
        const int row = op.first_token + query / gqa_ratio;
        const int column = (kv_head * gqa_ratio + query % gqa_ratio) * Size + at + 4 * quad;
        Quad result = as<Quad>(&exchange.scores[line][4 * quad]);
        if (query < queries) result = gated(op, row, column, result);
        store_activations(item, op.out, row, column / 4, result, query < queries);
      }
      item.subgroup_barrier();
    }
  }

  static void enqueue(Queue& queue, const ops::DecodeAttention& op) {
    static_assert(sizeof(Local) <= kMaxLocalBytes);
    const int gqa_ratio = op.heads / op.kv.kv_heads, blocks = divide_up(op.tokens * gqa_ratio, kQueries);
    launch(queue, {blocks, op.kv.kv_heads, kMaxThreads, sizeof(Local)}, FlashAttentionKernel{op, gqa_ratio, blocks});
  }
};

inline void flash_attention(Queue& queue, const ops::FlashAttention& op) {
  if (op.attend.kv.head_size == 64) return FlashAttentionKernel<64>::enqueue(queue, op.attend);
  if (op.attend.kv.head_size == 128) return FlashAttentionKernel<128>::enqueue(queue, op.attend);
  FlashAttentionKernel<256>::enqueue(queue, op.attend);
}

}  // namespace strata

// Decode attention (flash decoding): a few tokens attend to a long KV cache, in two kernels. The first cuts the context
// into splits so that every SM has work, and the second merges the splits' partial softmaxes.
#pragma once

#include "gpu/kv_cache.h"
#include "portable/activation_functions.h"
#include "portable/attention_mask.h"

namespace strata {

constexpr int kTilePositions = 32;

// The splits depend only on a token's own position, so its result is the same in any decode batch or prefill chunk.
struct Splits {
  int length, span, count;

  STRATA_DEVICE explicit Splits(const AttentionMask& mask)
      : length(mask.length),
        span(divide_up(length, kTilePositions * ops::kAttentionSplits) * kTilePositions),
        count(divide_up(length, span)) {}
};

// A split's partial result is head_size weighted values, then a Quad with the maximum score and the softmax's sum.
STRATA_DEVICE float* partial(const ops::DecodeAttention& op, int token, int head, int split) {
  return op.scratch + ((size_t(token) * op.heads + head) * ops::kAttentionSplits + split) * (op.kv.head_size + 4);
}

STRATA_DEVICE Quad quad_of_halves(uint32_t low, uint32_t high) {
  return {{from_half(low), from_half(low >> 16), from_half(high), from_half(high >> 16)}};
}

STRATA_DEVICE Quad gated(const ops::DecodeAttention& op, int row, int column, Quad result) {
  if (!op.gates) return result;
  const Quad gates = as<Quad>(op.gates + size_t(row) * op.out.width + column);
#pragma unroll
  for (int i = 0; i < 4; ++i) result.at[i] *= sigmoid(gates.at[i]);
  return result;
}

struct MergeSplitsKernel {
  static constexpr int kParts = 16;  // threads that share the splits of one quad
  static constexpr int kMaxThreads = kParts * kQuadsInBlock;
  static constexpr int kPartSplits = ops::kAttentionSplits / kParts;
  ops::DecodeAttention op;

  struct Softmax {
    Quad values;
    float top, total;
  };

  template <int N, class Get>
  static STRATA_DEVICE Softmax merge(Get get) {
    Softmax merged{{}, kLowestFloat, 0};
#pragma unroll
    for (int i = 0; i < N; ++i) merged.top = greater(merged.top, get(i).top);
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float weight = exponential(get(i).top - merged.top);
      merged.total = multiply_add(weight, get(i).total, merged.total);
      add_scaled(merged.values, weight, get(i).values);
    }
    return merged;
  }

  // A thread block produces 32 values of the output, which is one quantisation block.
  STRATA_DEVICE void operator()(Item item) const {
    const int token = item.block_y(), size = op.kv.head_size;
    const int lane = item.thread() % kQuadsInBlock, part = item.thread() / kQuadsInBlock;
    const int quad = item.block_x() * kQuadsInBlock + lane, head = 4 * quad / size;
    const Splits splits(AttentionMask(op, token));
    item.await_previous_kernel();

    Softmax own[kPartSplits];
#pragma unroll
    for (int i = 0; i < kPartSplits; ++i) {
      const int split = part + i * kParts;
      const bool exists = split < splits.count && head < op.heads;
      const float* const source = exists ? partial(op, token, head, split) : op.scratch;
      const Quad values = as<Quad>(source + 4 * quad % size), weights = as<Quad>(source + size);
      own[i] = exists ? Softmax{values, weights.at[0], weights.at[1]} : Softmax{{}, kLowestFloat, 0};
    }
    Softmax* const parts = &as<Softmax>(item.local_memory());
    parts[item.thread()] = merge<kPartSplits>([&](int i) -> const Softmax& { return own[i]; });
    item.barrier();
    if (item.thread() >= kSubgroup) return;

    const Softmax all = merge<kParts>([&](int i) -> const Softmax& { return parts[i * kQuadsInBlock + lane]; });
    const int row = op.first_token + token;
    Quad result{};
    if (head < op.heads)
      result = gated(op, row, 4 * quad, scaled(1 / with_sink(op, head, all.top, all.total), all.values));
    store_activations(item, op.out, row, quad, result, part == 0);
  }
};

// A block takes one split for query heads that share a KV head (GQA), with a warp for each query head. Lanes are spread
// over the positions for Q·K, and over the head's elements for the weighted sum of V.
struct DecodeAttentionKernel {
  static constexpr int kMostHeads = 8;
  static constexpr int kMaxThreads = kMostHeads * kSubgroup;
  static constexpr int kLanePositions = divide_up(kTilePositions, kSubgroup);
  static constexpr int kLaneQuads = ops::kMaxHeadSize / 4 / kSubgroup;
  ops::DecodeAttention op;
  int block_heads;

  // Rows of keys are padded by 16 bytes, so that lanes reading down a column have no bank conflicts.
  static constexpr int key_row_bytes(int size) { return 2 * size + 16; }
  static constexpr int tile_bytes(int size) { return kTilePositions * (key_row_bytes(size) + 2 * size); }

  // Copies rows [first, last) of the KV tile that starts at `start` to shared memory.
  STRATA_DEVICE void stage_rows(Item item, const AttentionMask& mask, int kv_head, int start, int first,
                                int last) const {
    const int size = op.kv.head_size, runs = size / 8;
    uint8_t* const keys = item.local_memory();
    uint8_t* const values = keys + kTilePositions * key_row_bytes(size);
    for (int run = first * runs + item.thread(); run < last * runs; run += item.threads()) {
      const int row = run / runs;
      const int position = mask.position(start + row), at = run % runs * 8;
      stage_elements(item, KvRow(op.kv, kv_head, false, position), op.kv.is_int8, at, keys + 16 * (run + row));
      stage_elements(item, KvRow(op.kv, kv_head, true, position), op.kv.is_int8, at, values + 16 * run);
    }
  }

  STRATA_DEVICE float score(const float* query, const uint8_t* key) const {
    Quad sums{};
#pragma unroll 4
    for (int i = 0; i < op.kv.head_size; i += 8) {
      const auto run = as<Words<4>>(key + 2 * i);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const Quad k = quad_of_halves(run[2 * half], run[2 * half + 1]), q = as<Quad>(query + i + 4 * half);
#pragma unroll
        for (int j = 0; j < 4; ++j) sums.at[j] = multiply_add(q.at[j], k.at[j], sums.at[j]);
      }
    }
    return op.scale * ((sums.at[0] + sums.at[1]) + (sums.at[2] + sums.at[3]));
  }

  STRATA_DEVICE void operator()(Item item) const {
    const int size = op.kv.head_size, lane = item.thread() % kSubgroup, subgroup = item.thread() / kSubgroup;
    const int batches = op.heads / block_heads, token = item.block_y() / batches;
    const int head = item.block_y() % batches * block_heads + subgroup, kv_head = head / (op.heads / op.kv.kv_heads);
    const AttentionMask mask(op, token);
    const Splits splits(mask);
    const int cached = mask.groups ? 0 : *op.position - mask.first;  // positions that earlier steps stored
    const int begin = item.block_x() * splits.span, end = lesser(begin + splits.span, splits.length);
    if (begin >= end) return item.await_previous_kernel();

    const uint8_t* const keys = item.local_memory();
    const uint8_t* const values = keys + kTilePositions * key_row_bytes(size);
    float* const query = &as<float>(item.local_memory() + tile_bytes(size)) + subgroup * (size + kTilePositions);
    float* const weights = query + size;

    int staged = greater(0, lesser(lesser(cached, end) - begin, kTilePositions));
    stage_rows(item, mask, kv_head, begin, 0, staged);
    item.await_previous_kernel();
    const size_t query_row = size_t(op.first_token + token) * (op.heads + 2 * op.kv.kv_heads) + head;
    for (int i = 4 * lane; i < size; i += 4 * kSubgroup) item.stage(query + i, op.qkv + query_row * size + i);

    float top = kLowestFloat, total = 0;  // each lane sums its own positions
    Quad sums[kLaneQuads] = {};
    for (int start = begin; start < end; start += kTilePositions, staged = 0) {
      const int count = lesser(end - start, kTilePositions);
      if (start > begin) item.barrier();
      stage_rows(item, mask, kv_head, start, staged, count);
      item.await_staged();
      item.barrier();

      float scores[kLanePositions], new_top = top;
#pragma unroll
      for (int i = 0; i < kLanePositions; ++i) {
        const int row = lane + i * kSubgroup;
        scores[i] = row < count ? score(query, keys + row * key_row_bytes(size)) : kLowestFloat;
        new_top = greater(new_top, scores[i]);
      }
      new_top = max_lanes(item, new_top);
      const float rescale = exponential(top - new_top);
      top = new_top;
      total *= rescale;
#pragma unroll
      for (int i = 0; i < kLanePositions; ++i)
        if (const int row = lane + i * kSubgroup; row < count) total += weights[row] = exponential(scores[i] - top);
      item.subgroup_barrier();

#pragma unroll
      for (int i = 0; i < kLaneQuads; ++i) {
        const int first = 4 * (lane + i * kSubgroup);
        if (first >= size) break;
        sums[i] = scaled(rescale, sums[i]);
#pragma unroll 8
        for (int row = 0; row < count; ++row) {
          const auto run = as<Words<2>>(values + 2 * (row * size + first));
          add_scaled(sums[i], weights[row], quad_of_halves(run[0], run[1]));
        }
      }
    }

    total = sum_lanes(item, total);
    float* const result = partial(op, token, head, item.block_x());
#pragma unroll
    for (int i = 0; i < kLaneQuads; ++i)
      if (const int first = 4 * (lane + i * kSubgroup); first < size) as<Quad>(result + first) = sums[i];
    if (lane == 0) as<Quad>(result + size) = {{top, total, 0, 0}};
  }

  static void enqueue(Queue& queue, const ops::DecodeAttention& op) {
    const int size = op.kv.head_size;
    int heads = kMostHeads;
    while (op.heads / op.kv.kv_heads % heads) --heads;
    const int splits = lesser(divide_up(op.kv.capacity, kTilePositions), ops::kAttentionSplits);
    const int local_bytes = tile_bytes(size) + heads * (size + kTilePositions) * 4;
    launch(queue, {splits, op.tokens * op.heads / heads, heads * kSubgroup, local_bytes},
           DecodeAttentionKernel{op, heads});
    constexpr int kMergeThreads = MergeSplitsKernel::kMaxThreads;
    launch(queue, {blocks_of(op.out), op.tokens, kMergeThreads, kMergeThreads * sizeof(MergeSplitsKernel::Softmax)},
           MergeSplitsKernel{op});
  }
};

}  // namespace strata

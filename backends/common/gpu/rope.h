// RoPE, fused with the QKV biases, QK-norm and the write to the KV cache. A warp takes one head of one token, and a
// lane takes pairs of elements that rotate together.
#pragma once

#include "gpu/kv_cache.h"
#include "portable/batch.h"
#include "portable/rope_table.h"

namespace strata {

template <int MaxHeadSize>
struct RopeKernel {
  static constexpr int kMaxThreads = 128;
  static constexpr int kHeadsInBlock = kMaxThreads / kSubgroup;
  static constexpr int kLanePairs = MaxHeadSize / 2 / kSubgroup;
  ops::Rope op;

  struct Pair {
    float first, second;
  };

  STRATA_DEVICE void operator()(Item item) const {
    const ops::KvCache& kv = op.kv;
    const int size = kv.head_size, lane = item.thread() % kSubgroup, all_heads = op.heads + 2 * kv.kv_heads;
    const ops::Segment segment = segment_of(op.batch, item.block_y(), op.tokens);
    const int token = item.block_y(), position = position_of(segment, token);
    const int head = item.block_x() * kHeadsInBlock + item.thread() / kSubgroup;
    const bool is_query = head < op.heads, is_value = head >= op.heads + kv.kv_heads;
    const int pairs = head < all_heads ? size / 2 : 0;
    const int rotary_pairs = (size - op.unrotated) / 2;
    const float* const norm_weight = is_query ? op.query_norm : is_value ? nullptr : op.key_norm;

    // With partial RoPE, the other elements are paired too, and rotated by an angle of zero.
    const auto first_of = [&](int pair) {
      return op.interleaved ? 2 * pair : pair < rotary_pairs ? pair : pair + rotary_pairs;
    };
    const auto second_of = [&](int pair) {
      return first_of(pair) + (op.interleaved ? 1 : pair < rotary_pairs ? rotary_pairs : op.unrotated / 2);
    };
    const auto load = [&](const float* from, int pair) { return Pair{from[first_of(pair)], from[second_of(pair)]}; };

    const RopeRow angles(op.cos_sin, op.coarse_cos_sin, rotary_pairs, position);
    CosSin cos_sin[kLanePairs];
    Pair norm_weights[kLanePairs], x[kLanePairs];
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i) {
      const int pair = lane + i * kSubgroup;
      cos_sin[i] = pair < rotary_pairs && !is_value ? angles[pair] : CosSin{1, 0};
      norm_weights[i] = pair < pairs && norm_weight ? load(norm_weight, pair) : Pair{1, 1};
      x[i] = pair < pairs && op.biases ? load(op.biases + head * size, pair) : Pair{};
    }
    const bool is_stored = pairs && !is_query;
    const int kv_head = is_stored ? (head - op.heads) % kv.kv_heads : 0;
    const KvRow stored(kv, table_of(kv, segment.slot) + kv_head, is_value, position);
    item.await_previous_kernel();

    float* const row = op.qkv + (size_t(token) * all_heads + head) * size;
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i) {
      const int pair = lane + i * kSubgroup;
      const Pair given = pair < pairs ? load(row, pair) : Pair{};
      x[i] = {x[i].first + given.first, x[i].second + given.second};
    }
#pragma unroll
    for (const Pair& pair : x) squares += multiply_add(pair.first, pair.first, pair.second * pair.second);
    squares = sum_lanes(item, squares);
    const float inverse = norm_weight ? 1 / square_root(squares / float(size) + op.epsilon) : 1;

    float* const unrounded = &as<float>(item.local_memory()) + item.thread() / kSubgroup * size;
#pragma unroll
    for (int i = 0; i < kLanePairs; ++i) {
      if (lane + i * kSubgroup >= pairs) break;
      const int first = first_of(lane + i * kSubgroup), second = second_of(lane + i * kSubgroup);
      Pair rotated{x[i].first * inverse * norm_weights[i].first, x[i].second * inverse * norm_weights[i].second};
      cos_sin[i].rotate(rotated.first, rotated.second);
      if (is_query) {
        row[first] = rotated.first, row[second] = rotated.second;
      } else if (kv.is_int8) {
        unrounded[first] = rotated.first, unrounded[second] = rotated.second;
      } else {
        uint16_t* const halves = &as<uint16_t>(stored.elements);
        halves[first] = to_half(rotated.first), halves[second] = to_half(rotated.second);
      }
    }

    if (!kv.is_int8) return;
    item.subgroup_barrier();
    for (int first = 0; first < size; first += 4 * kSubgroup) {
      const int at = first + 4 * lane;
      const bool active = is_stored && at < size;
      store_codes(item, stored, at, active ? as<Quad>(unrounded + at) : Quad{}, active);
    }
  }

  static void enqueue(Queue& queue, const ops::Rope& op) {
    const int blocks = divide_up(op.heads + 2 * op.kv.kv_heads, kHeadsInBlock);
    launch(queue, {blocks, op.tokens, kMaxThreads, op.kv.is_int8 ? kHeadsInBlock * op.kv.head_size * 4 : 0},
           RopeKernel{op});
  }
};

inline void rope(Queue& queue, const ops::Rope& op) {
  if (op.kv.head_size > ops::kMaxNarrowHeadSize) return RopeKernel<ops::kMaxHeadSize>::enqueue(queue, op);
  RopeKernel<ops::kMaxNarrowHeadSize>::enqueue(queue, op);
}

}  // namespace strata

// RoPE, with the write to the KV cache.
#pragma once

#include "kernels/rows.h"
#include "portable/batch.h"
#include "portable/kv_pages.h"
#include "portable/rope_table.h"

namespace strata {

inline void rope_head(const ops::Rope& op, float* __restrict x, const float* norm_weight,
                      const CosSin* __restrict cos_sin) {
  const int size = op.kv.head_size, pairs = (size - op.unrotated) / 2;
  if (norm_weight) {
    const float inverse = inverse_norm(x, size, op.epsilon);
    for (int i = 0; i < size; ++i) x[i] = x[i] * inverse * norm_weight[i];
  }
  if (op.interleaved)
    for (int i = 0; i < pairs; ++i) cos_sin[i].rotate(x[2 * i], x[2 * i + 1]);
  else
    for (int i = 0; i < pairs; ++i) cos_sin[i].rotate(x[i], x[pairs + i]);
}

inline void store_head(const ops::KvCache& kv, KvRow row, const float* head) {
  if (!kv.is_int8) {
    for (int i = 0; i < kv.head_size; ++i) reinterpret_cast<uint16_t*>(row.elements)[i] = to_half(head[i]);
    return;
  }
  for (int first = 0; first < kv.head_size; first += ops::kActivationBlock) {
    const auto [scale, inverse] = block_scale(head + first);
    for (int i = first; i < first + ops::kActivationBlock; ++i) row.elements[i] = round_to_int(head[i] * inverse);
    row.scales[first / ops::kActivationBlock] = to_half(scale);
  }
}

inline void rope(Queue& queue, const ops::Rope& op) {
  const ops::KvCache& kv = op.kv;
  const int size = kv.head_size, width = (op.heads + 2 * kv.kv_heads) * size, pairs = (size - op.unrotated) / 2;
  for_each_item(queue, op.tokens, 4 * sizeof(float) * width, [&](int64_t token) {
    const ops::Segment segment = segment_of(op.batch, token, op.tokens);
    const uint32_t position = position_of(segment, token), table = table_of(kv, segment.slot);
    const RopeRow row(op.cos_sin, op.coarse_cos_sin, pairs, position);
    CosSin cos_sin[ops::kMaxHeadSize / 2];
    for (int pair = 0; pair < pairs; ++pair) cos_sin[pair] = row[pair];
    float* const queries = op.qkv + token * width;
    for (int i = 0; op.biases && i < width; ++i) queries[i] += op.biases[i];
    for (int head = 0; head < op.heads; ++head) rope_head(op, queries + head * size, op.query_norm, cos_sin);
    for (int64_t head = 0; head < kv.kv_heads; ++head) {
      const float *const given = queries + (op.heads + head) * size, *const value = given + kv.kv_heads * size;
      float key[ops::kMaxHeadSize];
      std::copy_n(given, size, key);
      rope_head(op, key, op.key_norm, cos_sin);
      store_head(kv, KvRow(kv, table + head, false, position), key);
      store_head(kv, KvRow(kv, table + head, true, position), value);
    }
  });
}

}  // namespace strata

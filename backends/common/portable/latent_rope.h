// RoPE for a latent KV cache, with the key's RMSNorm and its write to the cache.
#pragma once

#include "portable/batch.h"
#include "portable/kv_pages.h"
#include "portable/rope_table.h"

namespace strata {

// Quantises the block that starts at element `first` to int8. A NaN has the greatest bits, so it reaches the scale.
STRATA_DEVICE void store_int8_block(KvRow row, const float* key, int first) {
  uint32_t largest = 0;
  for (int i = first; i < first + ops::kActivationBlock; ++i) largest = greater(largest, to_bits(key[i]) & 0x7FFFFFFF);
  const float scale = from_bits(largest) * (1.0f / 127), inverse = scale > 1e-37f ? 1 / scale : 0;
  for (int i = first; i < first + ops::kActivationBlock; ++i) row.elements[i] = round_to_int(key[i] * inverse);
  row.scales[first / ops::kActivationBlock] = to_half(scale);
}

// A token has a task for each query, and one for its key.
constexpr int task_count(const ops::LatentRope& op) { return op.tokens * (op.heads + 1); }

template <class Threads>
STRATA_DEVICE void perform(const ops::LatentRope& op, Threads threads, int task) {
  const int token = task / (op.heads + 1), head = task % (op.heads + 1);
  const int size = op.kv.head_size, latent = op.kv.latent_size, pairs = (size - latent) / 2;
  const ops::Segment segment = segment_of(op.batch, token, op.tokens);
  const uint32_t position = position_of(segment, token);
  const RopeRow angles(op.cos_sin, op.coarse_cos_sin, pairs, position);
  if (head < op.heads) {
    const size_t row = token * op.heads + head;
    const float* const query = op.queries + row * (op.unrotated.width + 2 * pairs);
    const float* const tail = query + op.unrotated.width;
    float* const rotated = op.absorbed + row * size + latent;
    for (int i = threads.lane(); i < pairs; i += Threads::kLanes) {
      float a = tail[2 * i], b = tail[2 * i + 1];
      angles[i].rotate(a, b);
      rotated[2 * i] = a, rotated[2 * i + 1] = b;
    }
    return threads.write_row(op.unrotated, row, [query](int i) { return query[i]; });
  }

  const KvRow stored(op.kv, table_of(op.kv, segment.slot), false, position);
  float* const key = op.keys + size_t(token) * size;
  float squares = 0;
  for (int i = threads.lane(); i < latent; i += Threads::kLanes) squares = multiply_add(key[i], key[i], squares);
  const float inverse = 1 / square_root(threads.sum(squares) / float(latent) + op.epsilon);
  for (int i = 2 * threads.lane(); i < size; i += 2 * Threads::kLanes) {
    float pair[2] = {key[i], key[i + 1]};
    if (i < latent)
      pair[0] *= inverse * op.key_norm[i], pair[1] *= inverse * op.key_norm[i + 1];
    else
      angles[(i - latent) / 2].rotate(pair[0], pair[1]);
    if (op.kv.is_int8)
      key[i] = pair[0], key[i + 1] = pair[1];
    else
      for (int j = 0; j < 2; ++j) reinterpret_cast<uint16_t*>(stored.elements)[i + j] = to_half(pair[j]);
  }
  if (!op.kv.is_int8) return;
  threads.sum(0);  // as a barrier
  for (int block = threads.lane(); block < size / ops::kActivationBlock; block += Threads::kLanes)
    store_int8_block(stored, key, block * ops::kActivationBlock);
}

}  // namespace strata

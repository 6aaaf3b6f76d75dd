// RoPE with the write to the KV cache, decode attention, and the indexer's scores. A token's context is cut into splits
// by its position alone, so even one token can occupy many threads, and no bit depends on their number.
#pragma once

#include "kernels/rows.h"
#include "portable/attention_mask.h"

namespace strata {

inline void rope_head(const ops::Rope& op, float* __restrict x, const float* norm_weight,
                      const float* __restrict cos_sin) {
  const int size = op.kv.head_size, pairs = (size - op.unrotated) / 2;
  if (norm_weight) {
    const float inverse = inverse_norm(x, size, op.epsilon);
    for (int i = 0; i < size; ++i) x[i] = x[i] * inverse * norm_weight[i];
  }
  const auto rotate_pair = [cos_sin](int pair, float& first, float& second) {
    const float a = first, b = second, cosine = cos_sin[2 * pair], sine = cos_sin[2 * pair + 1];
    first = multiply_add(a, cosine, -b * sine), second = multiply_add(a, sine, b * cosine);
  };
  if (op.interleaved)
    for (int i = 0; i < pairs; ++i) rotate_pair(i, x[2 * i], x[2 * i + 1]);
  else
    for (int i = 0; i < pairs; ++i) rotate_pair(i, x[i], x[pairs + i]);
}

inline void store_head(const ops::KvTensor& stored, int64_t at, const float* head, int size) {
  if (!stored.scales) {
    for (int i = 0; i < size; ++i) reinterpret_cast<uint16_t*>(stored.elements)[at + i] = to_half(head[i]);
    return;
  }
  for (int first = 0; first < size; first += ops::kActivationBlock) {
    const auto [scale, inverse] = block_scale(head + first);
    for (int i = first; i < first + ops::kActivationBlock; ++i)
      stored.elements[at + i] = round_to_int(head[i] * inverse);
    stored.scales[(at + first) / ops::kActivationBlock] = to_half(scale);
  }
}

inline void rope(Queue& queue, const ops::Rope& op) {
  const ops::KvCache& kv = op.kv;
  const int size = kv.head_size, width = (op.heads + 2 * kv.kv_heads) * size;
  for_each_item(queue, op.tokens, 4 * sizeof(float) * width, [&](int64_t token) {
    const int64_t position = *op.position + token;
    const float* const cos_sin = op.cos_sin + position * (size - op.unrotated);
    float* const queries = op.qkv + token * width;
    for (int i = 0; op.biases && i < width; ++i) queries[i] += op.biases[i];
    for (int head = 0; head < op.heads; ++head) rope_head(op, queries + head * size, op.query_norm, cos_sin);
    for (int64_t head = 0; head < kv.kv_heads; ++head) {
      const float *const given = queries + (op.heads + head) * size, *const value = given + kv.kv_heads * size;
      float key[ops::kMaxHeadSize];
      std::copy_n(given, size, key);
      rope_head(op, key, op.key_norm, cos_sin);
      const int64_t at = (head * kv.capacity + position) * size;
      store_head(kv.keys, at, key, size);
      store_head(kv.values, at, value, size);
    }
  });
}

constexpr int kKvTile = 64;  // positions whose keys and values stay in L1 while they are used
constexpr int kLeastSplit = 4 * kKvTile;
constexpr float kNoScore = -3.4e38f;

constexpr int split_length(int context) {
  return kLeastSplit * divide_up(context, kLeastSplit * ops::kAttentionSplits);
}

// A split's partial result for one head is the weighted sum of its values, then its maximum score and the softmax's
// sum.
inline float* partial_of(const ops::DecodeAttention& op, int64_t token, int head, int split) {
  return op.scratch + ((token * op.heads + head) * ops::kAttentionSplits + split) * (op.kv.head_size + 4);
}

// A view of the KV cache: the keys or the values of consecutive positions.
template <bool HasScales>
struct HeadRows {
  static constexpr int kBytes = HasScales ? 1 : 2;
  const uint8_t* elements;
  const uint16_t* scales;

  static HeadRows from(const ops::KvTensor& stored, int64_t at) {
    return {stored.elements + at * kBytes, HasScales ? stored.scales + at / ops::kActivationBlock : nullptr};
  }

  // No more than `count` elements are read.
  STRATA_DEVICE Floats vector(uint32_t at, int count) const {
    if constexpr (!HasScales) return load_halves(reinterpret_cast<const uint16_t*>(elements) + at, count);
    const auto* const scale = reinterpret_cast<const uint8_t*>(scales + at / ops::kActivationBlock);
    const auto codes = Vector<int32_t, kLanes>(load_signed_bytes(elements + at));
    return __builtin_convertvector(codes, Floats) * repeated_half(scale);
  }
};

// The online softmax of `Heads` queries that share a KV head (GQA), whose keys and values are converted once for all.
template <int Heads, class Rows>
class Softmax {
 public:
  Softmax(const float* queries, int size, float scale) : size_(size), scale_(scale) {
    for (int h = 0; h < Heads; ++h) {
      queries_[h][(size - 1) / kLanes] = totals_[h] = Floats{};
      std::memcpy(queries_[h], queries + h * size, size * sizeof(float));
      std::fill_n(sums_[h], divide_up(size, kLanes), Floats{});
      greatest_[h] = kNoScore;
    }
  }

  // Adds a KV tile. Loops take several positions at a time; any past `count` reread the last one, and get no weight.
  void add(Rows keys, Rows values, int count) {
    for (int first = 0; first < count; first += kAtOnce) score(keys, values, first, count - 1);
    for (int h = 0; h < Heads; ++h) update_softmax(h, count);
    for (int v = 0; v * kLanes < size_; ++v) add_values(values, v, count);
  }

  void write(int h, float* partial) const {
    std::memcpy(partial, sums_[h], size_ * sizeof(float));
    partial[size_] = greatest_[h], partial[size_ + 1] = sum_lanes(totals_[h]);
  }

 private:
  static constexpr int kAtOnce = kLanes / Heads, kVectors = ops::kMaxHeadSize / kLanes;

  STRATA_DEVICE Floats vector_of(Rows rows, int position, int v) const {
    return rows.vector(position * size_ + v * kLanes, size_ - v * kLanes);
  }

  void score(Rows keys, Rows values, int first, int last) {
    Floats dots[kLanes] = {};  // [Heads, kAtOnce]
    for (int at = first * size_; at < (first + kAtOnce) * size_; at += kCacheLine / Rows::kBytes) {
      __builtin_prefetch(values.elements + at * Rows::kBytes);
      __builtin_prefetch(keys.elements + (at + kKvTile / 2 * size_) * Rows::kBytes);
    }
    for (int v = 0; v * kLanes < size_; ++v) {
#pragma GCC unroll 16
      for (int p = 0; p < kAtOnce; ++p) {
        const Floats key = vector_of(keys, std::min(first + p, last), v);
        for (int h = 0; h < Heads; ++h)
          dots[h * kAtOnce + p] = multiply_add(queries_[h][v], key, dots[h * kAtOnce + p]);
      }
    }
    float scores[Heads][kAtOnce];
    store(scores, scale_ * sum_each(dots));
    for (int h = 0; h < Heads; ++h) std::memcpy(weights_[h] + first, scores[h], sizeof scores[h]);
  }

  // Turns scores into weights, and rescales the accumulators if there is a new maximum.
  void update_softmax(int h, int count) {
    float* const weights = weights_[h];
    std::fill(weights + count, weights + kKvTile, -INFINITY);
    Floats tops = repeated(greatest_[h]);
    for (int p = 0; p < kKvTile; p += kLanes) tops = larger(tops, load<Floats>(weights + p));
    const float greatest = max_lanes(tops), shrink = exponential(greatest_[h] - greatest);
    greatest_[h] = greatest;
    for (int p = 0; p < kKvTile; ++p) weights[p] = exponential(weights[p] - greatest);
    totals_[h] *= shrink;
    for (int p = 0; p < kKvTile; p += kLanes) totals_[h] += load<Floats>(weights + p);
    for (int v = 0; v * kLanes < size_; ++v) sums_[h][v] *= shrink;
  }

  void add_values(Rows values, int v, int count) {
    constexpr int kChains = 8 / Heads;  // enough sums in flight to hide an addition's latency
    Floats sums[Heads][kChains] = {};
    for (int first = 0; first < count; first += kChains) {
#pragma GCC unroll 8
      for (int p = 0; p < kChains; ++p) {
        const Floats value = vector_of(values, std::min(first + p, count - 1), v);
        for (int h = 0; h < Heads; ++h) sums[h][p] = multiply_add(repeated(weights_[h][first + p]), value, sums[h][p]);
      }
    }
    for (int h = 0; h < Heads; ++h)
      for (const Floats& sum : sums[h]) sums_[h][v] += sum;
  }

  const int size_;
  const float scale_;
  Floats queries_[Heads][kVectors], sums_[Heads][kVectors], totals_[Heads];
  float weights_[Heads][kKvTile], greatest_[Heads];
};

// With sparse attention, a tile's positions are not consecutive, so they are gathered first.
template <int Heads, class Rows>
void add_kv_tile(Softmax<Heads, Rows>& softmax, const ops::KvCache& kv, int64_t kv_head, const AttentionMask& mask,
                 int first, int count) {
  const int size = kv.head_size, row_bytes = size * Rows::kBytes, row_scales = size / ops::kActivationBlock;
  const auto rows = [&](const ops::KvTensor& stored, int i) {
    return Rows::from(stored, (kv_head * kv.capacity + mask.position(first + i)) * size);
  };
  if (!mask.groups) return softmax.add(rows(kv.keys, 0), rows(kv.values, 0), count);
  alignas(kCacheLine) uint8_t elements[2][kKvTile * ops::kMaxHeadSize * Rows::kBytes];
  uint16_t scales[2][kKvTile * ops::kMaxHeadSize / ops::kActivationBlock];
  for (int i = 0; i < count; ++i) {
    for (const int which : {0, 1}) {
      const Rows row = rows(which ? kv.values : kv.keys, i);
      std::copy_n(row.elements, row_bytes, elements[which] + i * row_bytes);
      if (row.scales) std::copy_n(row.scales, row_scales, scales[which] + i * row_scales);
    }
  }
  softmax.add({elements[0], scales[0]}, {elements[1], scales[1]}, count);
}

template <int Heads, class Rows>
void attention_splits(Queue& queue, const ops::DecodeAttention& op) {
  const ops::KvCache& kv = op.kv;
  const int size = kv.head_size, head_groups = op.heads / Heads;
  int longest = 0;
  for (int token = 0; token < op.tokens; ++token) longest = std::max(longest, AttentionMask(op, token).length);
  const int splits = std::min(divide_up(longest, kLeastSplit), ops::kAttentionSplits);
  const int64_t split_bytes = int64_t(divide_up(longest, splits)) * size * sizeof(float) * Heads;

  // Tokens are innermost, so that a batch reads each split's keys and values from memory once.
  for_each_item(queue, int64_t(head_groups) * splits * op.tokens, split_bytes, [&](int64_t item) {
    const int token = item % op.tokens, split = item / op.tokens % splits, head = item / op.tokens / splits * Heads;
    const AttentionMask mask(op, token);
    const int context = mask.length, start = split * split_length(context);
    const int end = std::min(context, start + split_length(context));
    if (start >= end) return;
    const int64_t row = op.first_token + token, kv_head = head / (op.heads / kv.kv_heads);
    Softmax<Heads, Rows> softmax(op.qkv + (row * (op.heads + 2 * kv.kv_heads) + head) * size, size, op.scale);
    for (int first = start; first < end; first += kKvTile)
      add_kv_tile(softmax, kv, kv_head, mask, first, std::min(kKvTile, end - first));
    for (int h = 0; h < Heads; ++h) softmax.write(h, partial_of(op, token, head + h, split));
  });
}

inline void merge_splits(const ops::DecodeAttention& op, int token, int head, float* __restrict out) {
  const int size = op.kv.head_size, context = AttentionMask(op, token).length;
  const int splits = divide_up(context, split_length(context));
  float greatest = kNoScore, total = 0;
  for (int split = 0; split < splits; ++split) greatest = std::max(greatest, partial_of(op, token, head, split)[size]);
  std::fill_n(out, size, 0.0f);
  for (int split = 0; split < splits; ++split) {
    const float* const partial = partial_of(op, token, head, split);
    const float share = exponential(partial[size] - greatest);
    total = multiply_add(share, partial[size + 1], total);
    for (int i = 0; i < size; ++i) out[i] = multiply_add(share, partial[i], out[i]);
  }
  total = with_sink(op, head, greatest, total);
  for (int i = 0; i < size; ++i) out[i] /= total;
}

template <class Rows>
auto splits_for(int gqa_ratio) {
  return gqa_ratio % 4 == 0   ? attention_splits<4, Rows>
         : gqa_ratio % 2 == 0 ? attention_splits<2, Rows>
                              : attention_splits<1, Rows>;
}

inline void decode_attention(Queue& queue, const ops::DecodeAttention& op) {
  const int gqa_ratio = op.heads / op.kv.kv_heads;
  (op.kv.keys.scales ? splits_for<HeadRows<true>>(gqa_ratio) : splits_for<HeadRows<false>>(gqa_ratio))(queue, op);
  for_each_item(queue, op.tokens, 8 * sizeof(float) * op.out.width, [&](int token) {
    float* const out = values_row(op.out, op.first_token + token);
    for (int head = 0; head < op.heads; ++head) merge_splits(op, token, head, out + head * op.kv.head_size);
    const int64_t first = int64_t(op.first_token + token) * op.out.width;
    for (int i = 0; op.gates && i < op.out.width; ++i) out[i] *= sigmoid(op.gates[first + i]);
    finish_row(op.out, op.first_token + token);
  });
}

inline void score_groups(Queue& queue, const ops::ScoreGroups& op) {
  constexpr int kInTask = 128;
  const int size = op.index.size;
  const int most_groups = groups_to_select_from(op.selection, *op.position + op.first_token + op.tokens - 1);
  for_each_item(queue, op.tokens * divide_up(most_groups, kInTask), kInTask * size * sizeof(float), [&](int task) {
    const int64_t token = task % op.tokens, first = task / op.tokens * kInTask;
    const float* const queries = op.projected + (op.first_token + token) * (op.index.heads + 1) * size;
    for (int64_t group = first; group < std::min<int>(first + kInTask, most_groups); ++group) {
      const float* const key = op.index.pooled + group * size;
      float score = 0;
      for (int head = 0; head < op.index.heads; ++head) {
        float sums[8] = {}, dot = 0;  // the compiler keeps the sums in one vector
        for (int at = 0; at < size; at += 8)
          for (int i = 0; i < 8; ++i) sums[i] = multiply_add(queries[head * size + at + i], key[at + i], sums[i]);
        for (const float sum : sums) dot += sum;
        score += dot > 0 ? dot : 0;
      }
      op.scores[token * groups_of(op.index) + group] = score;
    }
  });
}

}  // namespace strata

// Compressed attention on matrix cores. A block takes some heads of one token, since each token has rows of its own.
//
// A head's 512 sums are too many for the registers of one warp, so the warps divide each tile of rows in two ways. For
// the scores, each takes 16 heads by 16 rows, or a part of their depth. For the values, each takes 64 columns of all
// the heads. Between those, the softmax goes through shared memory. The next tile is copied meanwhile.
//
// A prefill has enough tokens to fill a GPU. Decode cuts a token's rows into splits, by their number alone, and a
// second kernel merges them.
#pragma once

#include "gpu/activations.h"
#include "portable/attention_mask.h"
#include "portable/compressed_rows.h"

namespace strata {

struct RowSplits {
  static constexpr int kLeastSpan = 32;
  static constexpr int kPartial = kRowSize + 4;  // the weighted values, then the maximum score and the softmax's sum
  int span, count;

  constexpr RowSplits(int rows)
      : span(round_up(divide_up(rows, ops::kCompressedSplits), kLeastSpan)), count(divide_up(rows, span)) {}

  static STRATA_DEVICE float* partial(const ops::CompressedAttention& op, int token, int head, int split) {
    return op.scratch + ((size_t(token) * op.heads + head) * ops::kCompressedSplits + split) * kPartial;
  }
};

// Normalises four of a head's weighted values, rotates them back and stores them. The whole warp must call.
STRATA_DEVICE void store_attended(Item item, const ops::CompressedAttention& op, const TailRotation<kRowSize>& rotate,
                                  int token, int head, int at, Quad values, float top, float total) {
  const int own = lesser(head, op.heads - 1), row_heads = op.out.width / kRowSize;
  values = scaled(1 / (total + power_of_two(op.sinks[own] * kLog2OfE - top)), values);
  rotate(at, values.at[0], values.at[1], -1), rotate(at + 2, values.at[2], values.at[3], -1);
  store_activations(item, op.out, (token * op.heads + own) / row_heads, (own % row_heads * kRowSize + at) / 4, values,
                    head < op.heads);
}

// A block takes `Heads` heads, and `Rows` rows at a time.
template <class Tile, int Heads, int Rows>
struct CompressedAttentionKernel {
  static constexpr int kWarps = 8, kMaxThreads = kWarps * kSubgroup;
  static constexpr int kHeadTiles = Heads / 16, kRowTiles = Rows / 16, kDepthParts = kWarps / (kHeadTiles * kRowTiles);
  static constexpr int kWarpColumns = kRowSize / kWarps, kColumnTiles = kWarpColumns / 16;
  static constexpr int kHeadLanes = lesser(Rows, kMaxThreads / Heads);  // share a head's softmax
  static constexpr int kLine = kRowSize + 8;  // rows are padded by 16 bytes to avoid bank conflicts
  static constexpr int kListed = 16 * Heads;  // the rows whose addresses are looked up together
  ops::CompressedAttention op;

  struct Local {
    uint16_t queries[Heads][kLine];
    union {
      uint16_t rows[2][Rows][kLine];
      float results[16][kRowSize + 4];
    };
    float scores[kDepthParts][Heads][Rows + 4];
    uint16_t weights[Heads][Rows + 8];
    uint64_t addresses[kListed];
    float factors[Heads], tops[Heads], totals[Heads];
  };
  using Sums = typename Tile::Sums[kHeadTiles][kColumnTiles];

  // A warp takes a head. Those past the last repeat it.
  STRATA_DEVICE void load_queries(Item item, Local& local, int token, int first_head,
                                  const TailRotation<kRowSize>& rotate) const {
    constexpr int kQuads = kRowSize / 4 / kSubgroup;
    const int lane = item.thread() % kSubgroup;
#pragma unroll 2
    for (int round = 0; round < Heads / kWarps; ++round) {
      const int head = round * kWarps + item.subgroup();
      const float* const query =
          op.queries + (size_t(token) * op.heads + lesser(first_head + head, op.heads - 1)) * kRowSize;
      Quad quads[kQuads];
      float squares = 0;
#pragma unroll
      for (int i = 0; i < kQuads; ++i) quads[i] = as<Quad>(query + 4 * (lane + i * kSubgroup));
#pragma unroll
      for (int i = 0; i < 4 * kQuads; ++i)
        squares = multiply_add(quads[i / 4].at[i % 4], quads[i / 4].at[i % 4], squares);
      const float factor = kRowQueryScale / square_root(sum_lanes(item, squares) / kRowSize + op.epsilon);
#pragma unroll
      for (int i = 0; i < kQuads; ++i) {
        const int at = 4 * (lane + i * kSubgroup);
        Quad quad = scaled(factor, quads[i]);
        rotate(at, quad.at[0], quad.at[1]), rotate(at + 2, quad.at[2], quad.at[3]);
        as<Words<2>>(&local.queries[head][at]) = to_halves(quad);
      }
    }
  }

  // Starts to copy one tile of the listed rows.
  static STRATA_DEVICE void stage_tile(Item item, Local& local, int tile) {
    constexpr int kPieces = kRowSize / 8;
#pragma unroll
    for (int first = 0; first < Rows * kPieces; first += kMaxThreads) {
      const uint32_t row = (first + item.thread()) / kPieces, at = uint32_t(item.thread()) % kPieces * 8;
      item.stage(&local.rows[tile % 2][row][at], global_pointer(local.addresses[tile * Rows + row]) + 2 * at);
    }
  }

  static STRATA_DEVICE void score(Item item, Local& local, const uint16_t* rows) {
    constexpr int kDepth = kRowSize / kDepthParts;
    const uint32_t warp = item.subgroup(), part = warp / (kHeadTiles * kRowTiles);
    const uint32_t head = warp % kHeadTiles * 16, row = warp / kHeadTiles % kRowTiles * 16;
    const uint16_t *const queries = &local.queries[head][part * kDepth], *const keys =
                                                                             rows + row * kLine + part * kDepth;
    typename Tile::Sums products{};
#pragma unroll 8
    for (int at = 0; at < kDepth; at += 16)
      Tile::multiply(item, products, Tile::load(item, queries + at, kLine), Tile::load_right(item, keys + at, kLine));
    Tile::for_each(item, products, [&](float sum, int h, int r) { local.scores[part][head + h][row + r] = sum; });
  }

  // Turns the scores of the tile's first `count` rows into weights, and advances this thread's head's softmax.
  static STRATA_DEVICE void weigh(Item item, Local& local, int count, float& top, float& total) {
    constexpr int kOwned = Rows / kHeadLanes;
    const uint32_t head = uint32_t(item.thread()) / kHeadLanes % Heads, lane = uint32_t(item.thread()) % kHeadLanes;
    float scores[kOwned], highest = top, added = 0;
#pragma unroll
    for (int i = 0; i < kOwned; ++i) {
      const int row = lane + i * kHeadLanes;
      scores[i] = row < count ? 0 : -__builtin_huge_valf();
#pragma unroll
      for (int part = 0; part < kDepthParts; ++part) scores[i] += local.scores[part][head][row];
      highest = greater(highest, scores[i]);
    }
    highest = max_lanes(item, highest, kHeadLanes);
#pragma unroll
    for (float& score : scores) added += score = power_of_two(score - highest);
    const float factor = power_of_two(top - highest);
    top = highest, total = multiply_add(total, factor, sum_lanes(item, added, kHeadLanes));
    if (item.thread() >= Heads * kHeadLanes) return;
#pragma unroll
    for (int i = 0; i < kOwned; ++i) local.weights[head][lane + i * kHeadLanes] = to_half(scores[i]);
    if (lane == 0) local.factors[head] = factor, local.tops[head] = top, local.totals[head] = total;
  }

  static STRATA_DEVICE void add_values(Item item, Local& local, const uint16_t* rows, Sums& sums) {
#pragma unroll
    for (int h = 0; h < kHeadTiles; ++h)
#pragma unroll
      for (auto& tile : sums[h])
        Tile::for_each(item, tile, [&](float& sum, int head, int) { sum *= local.factors[16 * h + head]; });
#pragma unroll
    for (int row = 0; row < Rows; row += 16) {
      typename Tile::Operand weights[kHeadTiles];
#pragma unroll
      for (int h = 0; h < kHeadTiles; ++h) weights[h] = Tile::load(item, &local.weights[16 * h][row], Rows + 8);
#pragma unroll
      for (int c = 0; c < kColumnTiles; ++c) {
        const auto values =
            Tile::load_transposed(item, rows + row * kLine + item.subgroup() * kWarpColumns + 16 * c, kLine);
#pragma unroll
        for (int h = 0; h < kHeadTiles; ++h) Tile::multiply(item, sums[h][c], weights[h], values);
      }
    }
  }

  // The sums go through shared memory, 16 heads at a time, so that neighbouring lanes have neighbouring values.
  STRATA_DEVICE void store(Item item, Local& local, Sums& sums, int token, int first_head,
                           const TailRotation<kRowSize>& rotate) const {
#pragma unroll
    for (int h = 0; h < kHeadTiles; ++h) {
      item.barrier();
#pragma unroll
      for (int c = 0; c < kColumnTiles; ++c)
        Tile::for_each(item, sums[h][c], [&](float sum, int head, int column) {
          local.results[head][item.subgroup() * kWarpColumns + 16 * c + column] = sum;
        });
      item.barrier();
#pragma unroll 1
      for (int first = 0; first < 16 * kRowSize; first += 4 * kMaxThreads) {
        const uint32_t index = first + 4 * item.thread(), in_tile = index / kRowSize, at = index % kRowSize;
        const int head = first_head + 16 * h + in_tile;
        const Quad values = as<Quad>(&local.results[in_tile][at]);
        const float top = local.tops[16 * h + in_tile], total = local.totals[16 * h + in_tile];
        if (!op.scratch) {
          store_attended(item, op, rotate, token, head, at, values, top, total);
        } else if (head < op.heads) {
          float* const partial = RowSplits::partial(op, token, head, item.block_y());
          as<Quad>(partial + at) = values;
          if (at == 0) as<Quad>(partial + kRowSize) = {{top, total}};
        }
      }
    }
  }

  STRATA_DEVICE void operator()(Item item) const {
    Local& local = as<Local>(item.local_memory());
    const int token_blocks = divide_up(op.heads, Heads);
    // Later tokens have more rows, so their blocks start first.
    const int token = op.tokens - 1 - item.block_x() / token_blocks, first_head = item.block_x() % token_blocks * Heads;
    const SeenRows seen(op, token);
    const int span = op.scratch ? RowSplits(seen.count).span : seen.count;
    const int begin = item.block_y() * span, end = lesser(begin + span, seen.count);
    if (begin >= end) return;  // the first split's blocks keep the kernels in order

    const TailRotation<kRowSize> rotate(op.rope, seen.position);
    Sums sums = {};
    float top = kLowestFloat, total = 0;
    for (int first = begin; first < end; first += kListed) {
      // The last row is repeated to fill its tile, since a weight of zero would not cancel a stale NaN.
      const int tiles = divide_up(lesser(kListed, end - first), Rows);
      for (int i = item.thread(); i < tiles * Rows; i += kMaxThreads)
        local.addresses[i] = seen.address(lesser(first + i, end - 1));
      item.barrier();
      stage_tile(item, local, 0);
      if (first == begin) {
        item.await_previous_kernel();
        load_queries(item, local, token, first_head, rotate);
      }
      for (int tile = 0; tile < tiles; ++tile) {
        item.await_staged();
        item.barrier();
        if (tile + 1 < tiles) stage_tile(item, local, tile + 1);
        score(item, local, local.rows[tile % 2][0]);
        item.barrier();
        weigh(item, local, end - first - tile * Rows, top, total);
        item.barrier();
        add_values(item, local, local.rows[tile % 2][0], sums);
      }
    }
    store(item, local, sums, token, first_head, rotate);
  }

  static void enqueue(Queue& queue, const ops::CompressedAttention& op) {
    static_assert(sizeof(Local) <= kLargeLocalBytes);
    const int most_compressed =
        op.selection.rows ? op.selection.most : whole_rows(op.compressed, op.compressed.capacity);
    const int most_splits = divide_up(op.window_size + most_compressed, RowSplits::kLeastSpan);
    launch(queue,
           {op.tokens * divide_up(op.heads, Heads), op.scratch ? lesser(most_splits, ops::kCompressedSplits) : 1,
            kMaxThreads, sizeof(Local)},
           CompressedAttentionKernel{op});
  }
};

// A block takes one head of one token.
struct MergeRowSplitsKernel {
  static constexpr int kMaxThreads = kRowSize / 4, kAtOnce = 8;  // splits whose loads are in flight together
  ops::CompressedAttention op;

  STRATA_DEVICE void operator()(Item item) const {
    const int token = item.block_y(), head = item.block_x(), at = 4 * item.thread();
    const SeenRows seen(op, token);
    const int count = RowSplits(seen.count).count;
    item.await_previous_kernel();

    Quad sum{};
    float top = kLowestFloat, total = 0;
    for (int first = 0; first < count; first += kAtOnce) {
      Quad values[kAtOnce], softmaxes[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float* const partial = RowSplits::partial(op, token, head, lesser(first + i, count - 1));
        values[i] = as<Quad>(partial + at), softmaxes[i] = as<Quad>(partial + kRowSize);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const float highest = greater(top, softmaxes[i].at[0]), earlier = power_of_two(top - highest);
        const float later = first + i < count ? power_of_two(softmaxes[i].at[0] - highest) : 0;
        sum = scaled(earlier, sum);
        add_scaled(sum, later, values[i]);
        top = highest, total = multiply_add(later, softmaxes[i].at[1], earlier * total);
      }
    }
    store_attended(item, op, {op.rope, seen.position}, token, head, at, sum, top, total);
  }
};

template <int Heads, int Rows>
constexpr bool kCompressedTileFits =
    sizeof(typename CompressedAttentionKernel<Tiles<false>, Heads, Rows>::Local) <= kLargeLocalBytes;

inline void compressed_attention(Queue& queue, const ops::CompressedAttention& op) {
  // Decode wants many blocks, and prefill wants each row that it copies to serve many heads.
  constexpr int kPrefillHeads = kCompressedTileFits<64, 32> ? 64 : kCompressedTileFits<32, 16> ? 32 : 16;
  using Prefill = CompressedAttentionKernel<Tiles<false>, kPrefillHeads, kPrefillHeads == 64 ? 32 : 16>;
  using Decode = CompressedAttentionKernel<Tiles<false>, 16, kCompressedTileFits<16, 32> ? 32 : 16>;
  using Portable = CompressedAttentionKernel<PortableTiles<false>, 16, 16>;
  (!op.has_tiles ? Portable::enqueue : op.scratch ? Decode::enqueue : Prefill::enqueue)(queue, op);
  if (op.scratch) launch(queue, {op.heads, op.tokens, MergeRowSplitsKernel::kMaxThreads}, MergeRowSplitsKernel{op});
}

}  // namespace strata

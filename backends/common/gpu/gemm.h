// The part of a GEMM on matrix cores that all weight types share: which block takes which rows and tokens, which warp
// takes which of their tiles, and where the results go. With groups of tokens by expert, it is a grouped GEMM.
#pragma once

#include "gpu/gemv.h"
#include "tile.h"

namespace strata {

// A block's accumulators: 64 rows by `Tokens` tokens, in tiles of 16 x 16. The order of summation is the same for every
// `Tokens`.
template <int Tokens>
struct GemmAccumulators {
  using Tile = Tiles<true>;
  using Operand = typename Tile::Operand;
  static constexpr int kRows = 64, kSubgroups = 4, kThreads = kSubgroups * kSubgroup;
  // Each warp has two tiles of tokens, and as many of the rows as that leaves it.
  static constexpr int kTokenTiles = 2, kAcross = Tokens / 16 / kTokenTiles, kRowTiles = kAcross;
  static_assert(kRowTiles * kSubgroups / kAcross * 16 == kRows);

  // This table, in shared memory, says where each token's input and output rows start.
  struct Places {
    const uint8_t* inputs[Tokens];
    int64_t outputs[Tokens];
  };

  typename Tile::Sums sums[kTokenTiles][kRowTiles] = {};

  // Warps take the tiles of tokens round-robin, so that a small group still spreads over them.
  static STRATA_DEVICE int first_token(Item item, int tile) {
    return (tile * kAcross + uint32_t(item.thread()) / kSubgroup % kAcross) * 16;
  }
  static STRATA_DEVICE int first_row(Item item) {
    return kAcross == kSubgroups ? 0 : uint32_t(item.thread()) / kSubgroup / kAcross * kRowTiles * 16;
  }

  // Accumulates `Columns` columns. The row strides, WeightLine and TokenLine, are padded to avoid bank conflicts.
  template <int Columns, int WeightLine, int TokenLine>
  STRATA_DEVICE void add(Item item, const uint16_t* weights, const uint16_t* tokens, int count) {
    if (first_token(item, 0) >= count) return;
#pragma unroll
    for (int column = 0; column < Columns; column += 16) {
      Operand rows[kRowTiles];
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r)
        rows[r] = Tile::load_right(item, weights + (first_row(item) + 16 * r) * WeightLine + column, WeightLine);
#pragma unroll
      for (int t = 0; t < kTokenTiles; ++t) {
        if (t > 0 && first_token(item, t) >= count) continue;
        const Operand x = Tile::load(item, tokens + first_token(item, t) * TokenLine + column, TokenLine);
#pragma unroll
        for (int r = 0; r < kRowTiles; ++r) Tile::multiply(item, sums[t][r], x, rows[r]);
      }
    }
  }

  STRATA_DEVICE void store(Item item, float* out, const Places& places, int rows, int count) {
    out += first_row(item), rows -= first_row(item);
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t) {
      if (first_token(item, t) >= count) continue;
      // Finding each accumulator's token first lets one load of its output offset serve all the tiles of rows.
      float* targets[16 * 16 / kSubgroup];
      int owned = 0;
      Tile::for_each(item, sums[t][0], [&](float, int line, int row) {
        targets[owned++] = out + places.outputs[first_token(item, t) + line] + row;
      });
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r) {
        owned = 0;
        Tile::for_each(item, sums[t][r], [&](float sum, int line, int row) {
          if (first_token(item, t) + line < count && 16 * r + row < rows) targets[owned][16 * r] = sum;
          ++owned;
        });
      }
    }
  }
};

// A block's weight rows start `skew` bytes after a 16-byte boundary, and lie `stride` bytes apart.
struct TileRows {
  const uint8_t* boundary;
  int skew, stride, count;
};

// `Columns` is the main loop over K, for one kind of weight. It defines Sums, kMaxThreads, input_row and Local.
template <class Columns>
struct GemmKernel {
  using Sums = typename Columns::Sums;
  using Local = typename Columns::Local;
  static constexpr int kMaxThreads = Columns::kMaxThreads, kTokens = Columns::kTokens;
  static_assert(sizeof(Local) <= kMaxLocalBytes);

  ops::Gemv op;
  RowTiles tiles;
  int stride;  // bytes from row to row

  STRATA_DEVICE void operator()(Item item) const {
    item.await_previous_kernel();
    if (fetches_instead(item, op)) return;
    Local& local = as<Local>(item.local_memory());
    const RowTile tile = tiles.find(op, item.block_x() - op.fetch.blocks);
    const int batch = item.block_y();
    const int32_t* const group = op.groups.words ? op.groups.words + 1 + batch * op.groups.stride : nullptr;
    if (group && batch >= op.groups.words[0]) return;

    const int count = group ? group[1] : lesser(kTokens, op.tokens - batch * kTokens);
    for (int token = item.thread(); token < count; token += Sums::kThreads) {
      const int64_t output = group ? group[2 + token] : batch * kTokens + token;
      const int input = group ? int(output) / op.pairs_per_input : output;
      local.places.inputs[token] = &as<uint8_t>(Columns::input_row(op.input, input));
      local.places.outputs[token] = output * op.out_stride + tile.first_column + tile.first_row;
    }
    const int64_t start = (group ? group[0] : 0) * tile.matrix.slot_stride + int64_t(tile.first_row) * stride;
    const TileRows rows{tile.matrix.base + (start & ~15), int(start & 15), stride,
                        lesser(Sums::kRows, tile.matrix.rows - tile.first_row)};
    Sums sums;
    Columns::add_all(item, local, op.input, rows, count, sums);
    sums.store(item, op.out, local.places, rows.count, count);
  }

  static void enqueue(Queue& queue, const ops::Gemv& op, int stride) {
    const RowTiles tiles(op, Sums::kRows);
    const int batches = op.groups.words ? op.groups.limit : divide_up(op.tokens, kTokens);
    launch(queue, {op.fetch.blocks + tiles.count(), batches, Sums::kThreads, sizeof(Local)},
           GemmKernel{op, tiles, stride});
  }
};

template <template <class, int> class Columns, class Type>
void launch_gemm(Queue& queue, const ops::Gemm& op) {
  const int stride = row_bytes<Type>(op.gemv.input.width);
  if (op.is_short) return GemmKernel<Columns<Type, ops::kShortTileTokens>>::enqueue(queue, op.gemv, stride);
  GemmKernel<Columns<Type, ops::kTileTokens>>::enqueue(queue, op.gemv, stride);
}

}  // namespace strata

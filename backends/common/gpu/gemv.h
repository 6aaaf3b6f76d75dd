// The work split that all GEMV kernels share: which block takes which rows and tokens.
//
// Along the grid's x come first the blocks that fetch missed experts, then tiles of rows, matrix after matrix. Along y
// come the experts' groups of tokens (a grouped GEMV), or a dense GEMV's batches of tokens.
#pragma once

#include "gpu/activations.h"
#include "gpu/fetch.h"
#include "quants/all.h"

namespace strata {

struct RowTile {
  ops::Matrix matrix;
  int first_row;
  int first_column;  // of the matrix's outputs, in a row of op.out
};

class RowTiles {
 public:
  RowTiles(const ops::Gemv& op, int rows) : rows_(rows) {
    for (int i = 0, tiles = 0; i < 3; ++i) ends_[i] = tiles += divide_up(op.matrices[i].rows, rows);
  }
  int count() const { return ends_[2]; }

  STRATA_DEVICE RowTile find(const ops::Gemv& op, int index) const {
    RowTile tile{op.matrices[0], index * rows_, 0};
#pragma unroll
    for (int i = 1; i < 3; ++i) {
      if (index < ends_[i - 1]) break;
      tile = {op.matrices[i], (index - ends_[i - 1]) * rows_, tile.first_column + tile.matrix.rows};
    }
    return tile;
  }

 private:
  int rows_;
  int ends_[3];  // where each matrix's tiles end
};

STRATA_DEVICE bool fetches_instead(Item item, const ops::Gemv& op) {
  if (item.block_x() >= op.fetch.blocks) return false;
  if (item.block_y() == 0) fetch_misses(item, op.fetch, item.block_x());
  return true;
}

// A block's work: a tile of rows of one matrix, and up to Tokens inputs to multiply by it.
template <int Tokens>
struct GemvTile {
  const uint8_t* matrix;
  int rows;  // of the whole matrix; the last tile may reach beyond them
  int first_row;
  int first_column;
  int count;
  int input[Tokens];
  int output[Tokens];

  STRATA_DEVICE void store(const ops::Gemv& op, int token, int row, float value) const {
    if (row < rows) op.out[size_t(output[token]) * op.out_stride + first_column + row] = value;
  }
};

// `Body` multiplies one tile. It defines kTokens and tile_rows, and waits for the previous kernel as late as it can.
template <class Body>
struct GemvKernel {
  static constexpr int kMaxThreads = 256;
  static constexpr int kTokens = Body::kTokens;
  ops::Gemv op;
  Body rows;
  RowTiles tiles;
  int batches;
  Divisor pairs_per_input{op.pairs_per_input};

  STRATA_DEVICE void operator()(Item item) const {
    if (!op.prefetches || item.block_x() < op.fetch.blocks) item.await_previous_kernel();
    if (fetches_instead(item, op)) return;

    const auto [matrix, first_row, first_column] = tiles.find(op, item.block_x() - op.fetch.blocks);
    GemvTile<kTokens> tile{nullptr, matrix.rows, first_row, first_column};
    for (int batch = item.block_y(); batch < batches; batch += item.blocks_y()) {
      if (!take_batch(tile, matrix, batch)) break;
      rows(item, op, tile);
    }
    item.await_previous_kernel();
  }

  STRATA_DEVICE bool take_batch(GemvTile<kTokens>& tile, const ops::Matrix& matrix, int batch) const {
    if (!op.groups.words) {
      tile.matrix = matrix.base;
      tile.count = lesser(kTokens, op.tokens - batch * kTokens);
#pragma unroll
      for (int t = 0; t < kTokens; ++t) tile.input[t] = tile.output[t] = batch * kTokens + t;
      return true;
    }
    // The group is read before it is known to exist, so that the latencies of the two loads overlap.
    const int32_t* group = op.groups.words + 1 + batch * ops::kGroupWords;
    tile.matrix = matrix.base + group[0] * matrix.slot_stride;
    tile.count = group[1];
#pragma unroll
    for (int t = 0; t < kTokens; ++t) {
      tile.output[t] = group[2 + t];
      tile.input[t] = pairs_per_input.quotient(tile.output[t]);
    }
    return batch < op.groups.words[0];
  }
};

template <class Body>
void launch_gemv(Queue& queue, const ops::Gemv& op, const Body& rows, int local_bytes) {
  // In prefill, far fewer groups exist than the limit allows, so blocks loop over them rather than launch for nothing.
  constexpr int kMostBatchesAtOnce = 80;
  const RowTiles tiles(op, rows.tile_rows);
  const int batches = op.groups.words ? op.groups.limit : divide_up(op.tokens, Body::kTokens);
  launch(queue, {op.fetch.blocks + tiles.count(), lesser(batches, kMostBatchesAtOnce), op.threads, local_bytes},
         GemvKernel<Body>{op, rows, tiles, batches});
}

// Accumulators cost registers, so small batches get kernels of their own. All of them sum in the same order.
template <template <class, int> class Body, class Type>
void launch_gemv_for_batch(Queue& queue, const ops::Gemv& op) {
  const int tokens = op.groups.words ? op.groups.capacity : op.tokens;
  if (tokens == 1) return Body<Type, 1>::enqueue(queue, op);
  if (tokens == 2) return Body<Type, 2>::enqueue(queue, op);
  if (tokens <= 4) return Body<Type, 4>::enqueue(queue, op);
  Body<Type, ops::kMaxGemvTokens>::enqueue(queue, op);
}

}  // namespace strata

// The down and up GEMMs of hyper-connections, for prefill, on matrix cores.
//
// The streams are so wide that memory traffic would cost more than the arithmetic. So they are read as bfloat16, and
// the gates, which are as large, never leave the block that computes them.
#pragma once

#include "gpu/activations.h"
#include "gpu/hyper_gemv.h"
#include "tile.h"

namespace strata {

// A block's tile of 128 tokens by 128 rows. It is double-buffered: the next columns load while these are multiplied.
template <class Type>
struct HyperTile {
  using Tile = Tiles<true>;
  static constexpr int kSide = 128, kStep = 32, kRuns = kStep / 8;
  static constexpr int kLine = kStep + 8;                                         // the padding avoids bank conflicts
  static constexpr int kThreads = 8 * kSubgroup, kTokenTiles = 2, kRowTiles = 4;  // per warp
  static constexpr int kThreadLines = kSide * kRuns / kThreads;

  struct Step {
    uint16_t tokens[kSide][kLine], weights[kSide][kLine];
  };

  typename Tile::Sums sums[kTokenTiles][kRowTiles] = {};

  static STRATA_DEVICE int first_token(Item item) { return uint32_t(item.thread()) / kSubgroup % 4 * 16 * kTokenTiles; }
  static STRATA_DEVICE int first_row(Item item) { return uint32_t(item.thread()) / kSubgroup / 4 * 16 * kRowTiles; }

  template <class Stored>
  static STRATA_DEVICE void stage_weights(Item item, uint16_t* local, const uint8_t* row, int column) {
    if constexpr (std::is_same_v<Stored, BF16>) return item.stage(local, row + 2 * column);
    const auto octet = Octet<Stored>::load(row, column);
    Words<4> pairs;
#pragma unroll
    for (int i = 0; i < 4; ++i) pairs.word[i] = to_bfloats(octet[2 * i], octet[2 * i + 1]);
    as<Words<4>>(local) = pairs;
  }

  // Accumulates columns [first, last) of `input` for the block's tokens. `weights_of(i)` points to the tile's weight
  // row i, and `rows` of those exist. Those from `first_f32` on are F32.
  template <class Weights>
  STRATA_DEVICE void add(Item item, const ops::Activations& input, int tokens, Weights weights_of, int rows,
                         int first_f32, int first, int last) {
    Step* const steps = &as<Step>(item.local_memory());
    const int at = uint32_t(item.thread()) % kRuns * 8;
    const auto line = [&](int i) { return (uint32_t(item.thread()) + i * kThreads) / kRuns; };
    const uint16_t* inputs[kThreadLines];
    const uint8_t* weights[kThreadLines];
#pragma unroll
    for (int i = 0; i < kThreadLines; ++i) {
      inputs[i] = rounded_row(input, lesser<int>(item.block_y() * kSide + line(i), tokens - 1));
      weights[i] = weights_of(lesser<int>(line(i), rows - 1));
    }
    // The input's padding is zero, so any valid weights may multiply it.
    const auto stage = [&](int column) {
      Step& step = steps[column / kStep % 2];
#pragma unroll
      for (int i = 0; i < kThreadLines; ++i) {
        item.stage(&step.tokens[line(i)][at], inputs[i] + column + at);
        if (lesser<int>(line(i), rows - 1) < first_f32)
          stage_weights<Type>(item, &step.weights[line(i)][at], weights[i], lesser(column + at, last - 8));
        else if (int(line(i)) < rows)
          stage_weights<F32>(item, &step.weights[line(i)][at], weights[i], lesser(column + at, last - 8));
      }
    };

    stage(first);
#pragma unroll 1
    for (int column = first; column < last; column += kStep) {
      item.await_staged();
      item.barrier();
      if (column + kStep < last) stage(column + kStep);
      const Step& step = steps[column / kStep % 2];
#pragma unroll
      for (int depth = 0; depth < kStep; depth += 16) {
        typename Tile::Operand x[kTokenTiles];
#pragma unroll
        for (int t = 0; t < kTokenTiles; ++t)
          x[t] = Tile::load(item, &step.tokens[first_token(item) + 16 * t][depth], kLine);
#pragma unroll
        for (int r = 0; r < kRowTiles; ++r) {
          const auto row = Tile::load_right(item, &step.weights[first_row(item) + 16 * r][depth], kLine);
#pragma unroll
          for (int t = 0; t < kTokenTiles; ++t) Tile::multiply(item, sums[t][r], x[t], row);
        }
      }
    }
  }

  // Calls visit(sum, token, row), both counted from the block's first.
  template <class Visit>
  STRATA_DEVICE void for_each(Item item, Visit visit) {
#pragma unroll
    for (int t = 0; t < kTokenTiles; ++t)
#pragma unroll
      for (int r = 0; r < kRowTiles; ++r)
        Tile::for_each(item, sums[t][r], [&](float sum, int token, int row) {
          visit(sum, first_token(item) + 16 * t + token, first_row(item) + 16 * r + row);
        });
  }
};

template <class Type>
struct HyperDownGemmKernel {
  using Block = HyperTile<Type>;
  static constexpr int kMaxThreads = 512;  // more than are launched, to cap registers so that two blocks fit an SM
  ops::HyperDownGemm op;

  STRATA_DEVICE void operator()(Item item) const {
    item.await_previous_kernel();
    const ops::HyperState& hyper = op.hyper;
    const int slices = slices_of(hyper), slice = item.block_x() % slices, start = slice * ops::kHyperSlice;
    const int first = item.block_x() / slices * Block::kSide, rows = op.matrices[0].rows + op.matrices[1].rows - first;
    const size_t bytes = row_bytes<Type>(op.input.width), stride = hyper.rank + hyper.count;
    const auto weights_of = [&](int line) {
      const int row = first + line, beyond = row - op.matrices[0].rows;
      return beyond < 0 ? op.matrices[0].base + row * bytes
                        : op.matrices[1].base + beyond * (op.is_second_f32 ? row_bytes<F32>(op.input.width) : bytes);
    };
    Block block;
    block.add(item, op.input, hyper.tokens, weights_of, rows, op.is_second_f32 ? op.matrices[0].rows - first : rows,
              start, lesser(start + ops::kHyperSlice, op.input.width));

    const int tokens = hyper.tokens - item.block_y() * Block::kSide, token_stride = slices * stride;
    float* const out = hyper.partials + (size_t(item.block_y()) * Block::kSide * slices + slice) * stride + first;
    block.for_each(item, [&](float sum, int token, int row) {
      if (token < tokens && row < rows) out[token * token_stride + row] = sum;
    });
  }

  static void enqueue(Queue& queue, const ops::HyperDownGemm& op) {
    const int blocks = divide_up(op.matrices[0].rows + op.matrices[1].rows, Block::kSide) * slices_of(op.hyper);
    launch(queue, {blocks, divide_up(op.hyper.tokens, Block::kSide), Block::kThreads, 2 * sizeof(typename Block::Step)},
           HyperDownGemmKernel{op});
  }
};

// The up GEMM. A block's rows are those of every stream for 32 elements, which is one quantisation block of the output.
template <class Type>
struct HyperUpGemmKernel {
  using Block = HyperTile<Type>;
  static constexpr int kMaxThreads = 512, kElements = ops::kActivationBlock;
  using Gates = uint16_t[Block::kSide][Block::kSide + 8];
  static_assert(ops::kTileStreams * kElements == Block::kSide && sizeof(Gates) <= 2 * sizeof(typename Block::Step));
  ops::HyperUpGemm op;

  STRATA_DEVICE void operator()(Item item) const {
    item.await_previous_kernel();
    const int count = op.hyper.count, hidden = op.hyper.hidden, rank = op.hyper.rank, tokens = op.hyper.tokens;
    const int first = item.block_x() * kElements, start = item.block_y() * Block::kSide;
    const auto weights_of = [&](int line) {
      return op.weights + size_t(line / kElements * hidden + first + line % kElements) * row_bytes<Type>(rank);
    };
    Block block;
    block.add(item, op.low, tokens, weights_of, count * kElements, INT32_MAX, 0, rank);
    item.barrier();
    Gates& gates = as<Gates>(item.local_memory());
    block.for_each(item, [&](float sum, int token, int row) { gates[token][row] = to_half(sum); });

    constexpr int kAtOnce = Block::kThreads / kQuadsInBlock, kPasses = Block::kSide / kAtOnce;
    const int own = item.thread() / kQuadsInBlock, at = item.thread() % kQuadsInBlock * 4;
    Words<2> normalised[kPasses][ops::kTileStreams];
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const uint16_t* const row = rounded_row(op.normalised, lesser(start + own + pass * kAtOnce, tokens - 1));
#pragma unroll
      for (int stream = 0; stream < ops::kTileStreams; ++stream)
        normalised[pass][stream] = stream < count ? as<Words<2>>(row + stream * hidden + first + at) : Words<2>{};
    }
    item.barrier();

#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int token = own + pass * kAtOnce;
      Quad sum{};
#pragma unroll
      for (int stream = 0; stream < ops::kTileStreams; ++stream) {
        const auto gate = as<Words<2>>(&gates[token][stream * kElements + at]);
#pragma unroll
        for (int i = 0; i < 4; ++i)
          sum.at[i] = multiply_add(sigmoid(from_half(gate[i / 2] >> i % 2 * 16)),
                                   BF16::value(normalised[pass][stream][i / 2] >> i % 2 * 16), sum.at[i]);
      }
      store_activations(item, op.out, start + token, (first + at) / 4, scaled(1 / float(count), sum),
                        start + token < tokens);
    }
  }

  static void enqueue(Queue& queue, const ops::HyperUpGemm& op) {
    const int blocks = op.hyper.hidden / kElements;
    launch(queue, {blocks, divide_up(op.hyper.tokens, Block::kSide), Block::kThreads, 2 * sizeof(typename Block::Step)},
           HyperUpGemmKernel{op});
  }
};

}  // namespace strata

// The down and up GEMVs of hyper-connections, for decode. Each thread loads all its weights before it waits for the
// previous kernel, so what remains is little more than the L2 latency of the small activations.
#pragma once

#include "gpu/basics.h"
#include "portable/activation_functions.h"
#include "quants/octet.h"

namespace strata {

constexpr int slices_of(const ops::HyperState& hyper) {
  return divide_up(hyper.count * hyper.hidden, ops::kHyperSlice);
}

template <class Type>
STRATA_DEVICE float add_octet(float sum, const Octet<Type>& weights, const float* x) {
  const Quad quads[2] = {as<Quad>(x), as<Quad>(x + 4)};
#pragma unroll
  for (int i = 0; i < 8; ++i) sum = multiply_add(weights[i], quads[i / 4].at[i % 4], sum);
  return sum;
}

// The down GEMV. A few hundred long rows would occupy only a few dozen blocks, so the columns are split too (split-K).
template <class Type, int Accumulators, bool Staged>
struct HyperDownKernel {
  static constexpr int kMaxThreads = 128, kLanes = 16, kRows = kMaxThreads / kLanes;
  static constexpr int kTileOctets = 5, kTileColumns = kTileOctets * kLanes * 8;
  static constexpr int kTiles = ops::kHyperSlice / kTileColumns;
  ops::HyperDown op;

  STRATA_DEVICE void operator()(Item item) const {
    const int rows = op.matrices[0].rows + op.matrices[1].rows, blocks = divide_up(rows, kRows);
    if (item.block_x() < blocks) return project(item, item.block_x());
    const ops::HyperDown floats{op.hyper, {op.float_matrix}, op.first + rows};
    HyperDownKernel<F32, Accumulators, Staged>{floats}.project(item, item.block_x() - blocks);
  }

  STRATA_DEVICE void project(Item item, int block) const {
    const ops::HyperState& hyper = op.hyper;
    const int columns = hyper.count * hyper.hidden, start = item.block_y() * ops::kHyperSlice;
    const int lane = item.thread() % kLanes, row = block * kRows + item.thread() / kLanes;
    const int rows = op.matrices[0].rows + op.matrices[1].rows, beyond = lesser(row, rows - 1) - op.matrices[0].rows;
    const uint8_t* const weights =
        beyond < 0 ? op.matrices[0].base + size_t(op.matrices[0].rows + beyond) * row_bytes<Type>(columns)
                   : op.matrices[1].base + size_t(beyond) * row_bytes<Type>(columns);

    Octet<Type> octets[kTiles * kTileOctets];
#pragma unroll
    for (int i = 0; i < kTiles * kTileOctets; ++i) {
      const int first = start + (i * kLanes + lane) * 8;
      octets[i] = first < columns ? Octet<Type>::load(weights, first) : Octet<Type>{};
    }
    item.await_previous_kernel();

    // Columns past the end have weights of zero, and read the last valid inputs.
    const auto input = [&](int token, int column) {
      return hyper.normalised + size_t(token) * columns + lesser(start + column, columns - 8 + column % 8);
    };
    const auto staged = [&](int tile, int token) {
      return &as<float>(item.local_memory()) + (tile % 2 * hyper.tokens + token) * kTileColumns;
    };
    const auto stage = [&](int tile) {
      for (int t = 0; t < hyper.tokens; ++t)
        for (int at = 4 * item.thread(); at < kTileColumns; at += 4 * kMaxThreads)
          item.stage(staged(tile, t) + at, input(t, tile * kTileColumns + at));
    };

    float sums[Accumulators] = {};
    if constexpr (Staged) stage(0);
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      if constexpr (Staged) {
        item.await_staged();
        item.barrier();
        if (tile + 1 < kTiles) stage(tile + 1);
      }
#pragma unroll
      for (int t = 0; t < Accumulators; ++t) {
        if (t > 0 && t >= hyper.tokens) break;
#pragma unroll
        for (int i = 0; i < kTileOctets; ++i) {
          const int at = (i * kLanes + lane) * 8;
          const float* x = Staged ? staged(tile, t) + at : input(t, tile * kTileColumns + at);
          sums[t] = add_octet(sums[t], octets[tile * kTileOctets + i], x);
        }
      }
    }

#pragma unroll
    for (int t = 0; t < Accumulators; ++t) {
      if (t >= hyper.tokens) break;
      const float sum = sum_lanes(item, sums[t], kLanes);
      const int partial = (t * item.blocks_y() + item.block_y()) * (hyper.rank + hyper.count) + op.first + row;
      if (lane == 0 && row < rows) hyper.partials[partial] = sum;
    }
  }

  static void enqueue(Queue& queue, const ops::HyperDown& op) {
    const int blocks =
        divide_up(op.matrices[0].rows + op.matrices[1].rows, kRows) + divide_up(op.float_matrix.rows, kRows);
    const int local_bytes = Staged ? 2 * op.hyper.tokens * kTileColumns * 4 : 0;
    launch(queue, {blocks, slices_of(op.hyper), kMaxThreads, local_bytes}, HyperDownKernel{op});
  }
};

// The up GEMV. A block holds every stream's row for a few elements, so it can take their mean by itself.
template <class Type>
struct HyperUpKernel {
  static constexpr int kLanes = 8, kElements = 8;  // threads per row, and rows per stream
  static constexpr int kMaxThreads = kLanes * kElements * ops::kMaxStreams;
  static constexpr int kEarlyOctets = 5;  // these cover a whole row of rank 320
  ops::HyperUp op;

  // Sums the split-K partials of column `i` of the down and inject GEMVs, and divides by the number of streams.
  STRATA_DEVICE float reduced(int token, int i) const {
    const int slices = slices_of(op.hyper), stride = op.hyper.rank + op.hyper.count;
    float sum = 0;
#pragma unroll 8
    for (int slice = 0; slice < slices; ++slice) sum += op.hyper.partials[(token * slices + slice) * stride + i];
    return sum / float(op.hyper.count);
  }

  STRATA_DEVICE void operator()(Item item) const {
    const ops::HyperState& hyper = op.hyper;
    const int rank = hyper.rank, block_rows = hyper.count * kElements;
    const int lane = item.thread() % kLanes, block_row = item.thread() / kLanes;
    const int row = block_row / kElements * hyper.hidden + item.block_x() * kElements + block_row % kElements;
    const uint8_t* const weights = op.weights + size_t(row) * row_bytes<Type>(rank);
    float* const low = &as<float>(item.local_memory());  // [tokens, rank]
    float* const gated = low + hyper.tokens * rank;      // [tokens, block_rows]

    Octet<Type> early[kEarlyOctets];
#pragma unroll
    for (int i = 0; i < kEarlyOctets; ++i) {
      const int first = (i * kLanes + lane) * 8;
      early[i] = first < rank ? Octet<Type>::load(weights, first) : Octet<Type>{};
    }
    item.await_previous_kernel();

    // A row has as many lanes as a batch can have tokens, and lane t finishes token t.
    const float own = hyper.normalised[size_t(lesser(lane, hyper.tokens - 1)) * hyper.count * hyper.hidden + row];
    for (int i = item.thread(); i < hyper.tokens * rank; i += item.threads()) {
      low[i] = silu(reduced(i / rank, i % rank));
    }
    item.barrier();

    for (int t = 0; t < hyper.tokens; ++t) {
      float sum = 0;
#pragma unroll
      for (int i = 0; i < kEarlyOctets; ++i)
        if (const int first = (i * kLanes + lane) * 8; first < rank)
          sum = add_octet(sum, early[i], low + t * rank + first);
      for (int first = (kEarlyOctets * kLanes + lane) * 8; first < rank; first += kLanes * 8)
        sum = add_octet(sum, Octet<Type>::load(weights, first), low + t * rank + first);
      sum = sum_lanes(item, sum, kLanes);
      if (lane == t) gated[t * block_rows + block_row] = sigmoid(sum) * own;
    }
    item.barrier();

    if (const int t = item.thread() / kElements, element = item.thread() % kElements; t < hyper.tokens) {
      float sum = 0;
      for (int stream = 0; stream < hyper.count; ++stream) sum += gated[t * block_rows + stream * kElements + element];
      op.out[size_t(t) * hyper.hidden + item.block_x() * kElements + element] = sum / float(hyper.count);
    }
    if (const int i = item.thread(); op.injection && item.block_x() == 0 && i < hyper.tokens * hyper.count)
      op.injection[i] = 2 * sigmoid(reduced(i / hyper.count, rank + i % hyper.count));
  }

  static void enqueue(Queue& queue, const ops::HyperUp& op) {
    const ops::HyperState& hyper = op.hyper;
    const int block_rows = hyper.count * kElements, local_bytes = hyper.tokens * (hyper.rank + block_rows) * 4;
    launch(queue, {hyper.hidden / kElements, 1, block_rows * kLanes, local_bytes}, HyperUpKernel{op});
  }
};

template <class Type>
void hyper_down(Queue& queue, const ops::HyperDown& op) {
  if (op.accumulators == 4)
    (op.staged ? HyperDownKernel<Type, 4, true>::enqueue : HyperDownKernel<Type, 4, false>::enqueue)(queue, op);
  else
    (op.staged ? HyperDownKernel<Type, 8, true>::enqueue : HyperDownKernel<Type, 8, false>::enqueue)(queue, op);
}

}  // namespace strata

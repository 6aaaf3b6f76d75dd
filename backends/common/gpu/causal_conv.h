// Depthwise causal conv1d along the tokens, followed by SiLU.
//
// A block takes one head for kMaxReach tokens of one sequence. So only the first tokens' block reads the conv state
// (`history`), and it may overwrite it. Eight lanes take a token.
#pragma once

#include "gpu/basics.h"
#include "portable/activation_functions.h"
#include "portable/batch.h"

namespace strata {

struct CausalConvKernel {
  static constexpr int kLanes = 8, kTokens = ops::kMaxReach, kMaxThreads = kLanes * kTokens;
  static constexpr int kRowQuads = ops::kMaxDeltaSize / 4, kLaneQuads = kRowQuads / kLanes;
  using Row = Quad[kRowQuads];
  ops::CausalConv op;

  STRATA_DEVICE void operator()(Item item) const {
    const int first = item.block_x() * op.head_size, quads = lesser(op.head_size, op.width - first) / 4;
    const int start = item.block_y() * (op.batch.is_mixed ? 1 : kTokens);
    const ops::Segment segment = segment_of(op.batch, start, op.tokens);
    if (op.batch.is_mixed && !starts_at(segment, start)) return item.await_previous_kernel();
    const int count = lesser(kTokens, segment.last - start);
    const int reach = (op.taps - 1) * op.dilation, history_rows = start == segment.first ? reach : 0;
    float* const history = state_of(op.history, op.batch, segment);
    Row* const weights = &as<Row>(item.local_memory());
    Row* const inputs = weights + op.taps;  // from token start - reach on

    const auto for_rows = [&](int begin, int end, auto visit) {
      for (int i = begin * kRowQuads + item.thread(); i < end * kRowQuads; i += kMaxThreads)
        if (i % kRowQuads < quads) visit(i / kRowQuads, i % kRowQuads);
    };
    const auto at = [&](float* rows, int64_t row, int stride, int quad) {
      return &as<Quad>(rows + row * stride + first + 4 * quad);
    };
    for_rows(0, op.taps, [&](int row, int q) { item.stage(&weights[row][q], at(op.weights, row, op.width, q)); });
    for_rows(0, history_rows, [&](int row, int q) {
      if (segment.position)
        item.stage(&inputs[row][q], at(history, row, op.width, q));
      else
        inputs[row][q] = {};
    });
    item.await_previous_kernel();
    for_rows(history_rows, reach + count,
             [&](int row, int q) { item.stage(&inputs[row][q], at(op.source, start - reach + row, op.stride, q)); });
    item.await_staged();
    item.barrier();

    const int token = item.thread() / kLanes, lane = item.thread() % kLanes;
    Quad values[kLaneQuads] = {};
    for (int tap = 0; tap < op.taps && token < count; ++tap) {
#pragma unroll
      for (int i = 0; i < kLaneQuads; ++i) {
        if (lane + i * kLanes >= quads) continue;
        const Quad weight = weights[tap][lane + i * kLanes], x = inputs[token + tap * op.dilation][lane + i * kLanes];
#pragma unroll
        for (int j = 0; j < 4; ++j) values[i].at[j] = multiply_add(weight.at[j], x.at[j], values[i].at[j]);
      }
    }
    float squares = 0;
#pragma unroll
    for (Quad& quad : values)
#pragma unroll
      for (float& value : quad.at) value = silu(value), squares = multiply_add(value, value, squares);
    squares = sum_lanes(item, squares, kLanes);
    const float scale = item.block_x() < op.unit_heads ? 1 / square_root(squares + 1e-6f) : 1;
#pragma unroll
    for (int i = 0; i < kLaneQuads; ++i) {
      if (token >= count || lane + i * kLanes >= quads) continue;
      Quad* const out = at(op.out, start + token, op.width, lane + i * kLanes);
      Quad sum{};
      add_scaled(sum, scale, values[i]);
      *out = sum;
    }

    for_rows(0, history_rows, [&](int row, int q) {
      Quad* const kept = at(history, row, op.width, q);
      if (segment.last == start + count)
        *kept = inputs[count + row][q];
      else
        *kept = *at(op.source, segment.last - reach + row, op.stride, q);
    });
  }

  static void enqueue(Queue& queue, const ops::CausalConv& op) {
    const int local_bytes = (op.taps + (op.taps - 1) * op.dilation + lesser(kTokens, op.tokens)) * sizeof(Row);
    const int runs = op.batch.is_mixed ? op.tokens : divide_up(op.tokens, kTokens);
    launch(queue, {divide_up(op.width, op.head_size), runs, kMaxThreads, local_bytes}, CausalConvKernel{op});
  }
};

}  // namespace strata

// The kernels of hyper-connections that read no matrix: the residual update fused with each stream's RMSNorm, and
// prefill's gated mean over the streams.
#pragma once

#include "gpu/activations.h"
#include "portable/activation_functions.h"

namespace strata {

struct HyperNormKernel {
  static constexpr int kMaxThreads = 512;
  static constexpr int kPartials = kMaxThreads / kSubgroup, kInFlight = 2;  // quads that a thread loads together
  ops::HyperNorm op;

  // Adds the last layer's output to one stream, and returns this thread's part of its sum of squares.
  STRATA_DEVICE float update_stream(Item item, size_t token, size_t row, Quad* weighted) const {
    const int quads = op.hyper.hidden / 4;
    Quad* const state = &as<Quad>(op.state) + row * quads;
    const float injection = op.output && op.injection ? op.injection[row] : 1;
    float squares = 0;
    for (int first = item.thread(); first < quads; first += kInFlight * item.threads()) {
      Quad values[kInFlight], outputs[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int quad = lesser(first + i * item.threads(), quads - 1);  // any past the end is dropped below
        values[i] = op.injection || !op.output ? state[quad] : Quad{};
        outputs[i] = op.output ? as<Quad>(op.output + 4 * (token * quads + quad)) : Quad{};
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int quad = first + i * item.threads();
        if (quad >= quads) continue;
        if (op.output) add_scaled(values[i], injection, outputs[i]), state[quad] = values[i];
        if (op.norm_weight) norm_first_pass(values[i], weighted[quad], squares);
      }
    }
    return squares;
  }

  STRATA_DEVICE void operator()(Item item) const {
    const int token = item.block_y(), hidden = op.hyper.hidden, quads = hidden / 4;
    Quad* const weighted = &as<Quad>(item.local_memory());  // [quads]; a thread touches only its own

    for (int stream = item.block_x(); stream < (op.split ? item.block_x() + 1 : op.hyper.count); ++stream) {
      const size_t row = size_t(token) * op.hyper.count + stream;
      for (int quad = item.thread(); op.norm_weight && quad < quads; quad += item.threads())
        item.stage(weighted + quad, op.norm_weight + stream * hidden + 4 * quad);
      item.await_previous_kernel();
      item.await_staged();
      const float own = sum_lanes(item, update_stream(item, token, row, weighted));
      if (!op.norm_weight) continue;

      float* const partials = &as<float>(weighted + quads) + stream * kPartials;
      if (item.thread() % kSubgroup == 0) partials[item.thread() / kSubgroup] = own;
      item.barrier();
      float squares = 0;
      for (int i = 0; i < item.threads() / kSubgroup; ++i) squares += partials[i];
      const float inverse = 1 / square_root(squares / float(hidden) + op.epsilon);
      for (int first = 0; first < quads; first += item.threads()) {
        const int quad = first + item.thread();
        const Quad normalised = quad < quads ? scaled(inverse, weighted[quad]) : Quad{};
        if (op.forms.width)
          store_activations(item, op.forms, token, stream * quads + quad, normalised, quad < quads);
        else if (quad < quads)
          as<Quad>(op.hyper.normalised + row * hidden + 4 * quad) = normalised;
      }
    }
  }

  static void enqueue(Queue& queue, const ops::HyperNorm& op) {
    const int threads = lesser(kMaxThreads, round_up(divide_up(op.hyper.hidden / 4, kInFlight), kSubgroup));
    const int local_bytes = (op.hyper.hidden + op.hyper.count * kPartials) * 4;
    launch(queue, {op.split ? op.hyper.count : 1, op.hyper.tokens, threads, local_bytes}, HyperNormKernel{op});
  }
};

struct HyperMeanKernel {
  static constexpr int kMaxThreads = 128;
  ops::HyperMean op;

  STRATA_DEVICE void operator()(Item item) const {
    item.await_previous_kernel();
    const int count = op.hyper.count, hidden = op.hyper.hidden, token = item.block_y();
    const int quad = item.block_x() * kMaxThreads + item.thread();
    Quad sum{};
#pragma unroll 4
    for (int stream = 0; stream < (4 * quad < hidden ? count : 0); ++stream) {
      const size_t at = (size_t(token) * count + stream) * hidden + 4 * quad;
      const Quad gates = as<Quad>(op.gates + at), values = as<Quad>(op.hyper.normalised + at);
#pragma unroll
      for (int i = 0; i < 4; ++i) sum.at[i] = multiply_add(sigmoid(gates.at[i]), values.at[i], sum.at[i]);
    }
    store_activations(item, op.out, token, quad, scaled(1 / float(count), sum),
                      quad < blocks_of(op.out) * kQuadsInBlock);
  }

  static void enqueue(Queue& queue, const ops::HyperMean& op) {
    launch(queue, {divide_up(blocks_of(op.out) * kQuadsInBlock, kMaxThreads), op.hyper.tokens, kMaxThreads},
           HyperMeanKernel{op});
  }
};

}  // namespace strata

// Fused residual add and RMSNorm. It adds the last layer's output (for an MoE, the weighted sum of its experts) to the
// residual stream, normalises, and quantises for the next GEMV or GEMM. One block takes a token.
#pragma once

#include "gpu/activations.h"
#include "gpu/weighted_sum.h"

namespace strata {

struct RmsNormKernel {
  static constexpr int kMaxThreads = 512;
  static constexpr int kPartials = kMaxThreads / kSubgroup;
  ops::RmsNorm op;

  STRATA_DEVICE void operator()(Item item) const {
    const int token = item.block_x(), width = op.out.width, quads = width / 4;
    Quad* const weighted = &as<Quad>(item.local_memory());  // [quads]; a thread touches only its own
    Quad* const residual = &as<Quad>(op.residual + size_t(token) * width);

    for (int quad = item.thread(); quad < quads; quad += kMaxThreads)
      item.stage(weighted + quad, op.norm_weight + 4 * quad);
    item.await_previous_kernel();
    item.await_staged();

    float squares = 0;
    for (int quad = item.thread(); quad < quads; quad += kMaxThreads) {
      Quad value = residual[quad];
      add_scaled(value, 1, weighted_sum(op.sum, token, 4 * quad, width));
      residual[quad] = value;
      norm_first_pass(value, weighted[quad], squares);
    }
    squares = sum_threads(item, squares, kMaxThreads, &as<float>(weighted + quads));
    const float inverse = 1 / square_root(squares / float(width) + op.epsilon);

    const int padded = blocks_of(op.out) * kQuadsInBlock;
    for (int first = 0; first < padded; first += kMaxThreads) {
      const int quad = first + item.thread();
      store_activations(item, op.out, token, quad, quad < quads ? scaled(inverse, weighted[quad]) : Quad{},
                        quad < padded);
    }
  }

  static void enqueue(Queue& queue, const ops::RmsNorm& op) {
    launch(queue, {op.tokens, 1, kMaxThreads, (op.out.width + kPartials) * 4}, RmsNormKernel{op});
  }
};

}  // namespace strata

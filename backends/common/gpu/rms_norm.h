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

  // Leaves the token times the norm's weights in shared memory, where a thread touches only its own quads. Returns the
  // sum of this thread's squares.
  STRATA_DEVICE float weigh(Item item, bool stores) const {
    const int token = item.block_x(), width = op.out.width, quads = width / 4;
    Quad* const weighted = &as<Quad>(item.local_memory());
    for (int quad = item.thread(); quad < quads; quad += kMaxThreads)
      item.stage(weighted + quad, op.norm_weight + 4 * quad);
    item.await_previous_kernel();

    float squares = 0;
    for (int quad = item.thread(); quad < quads; quad += kMaxThreads) {
      const size_t at = size_t(token) * width + 4 * quad;
      Quad value = as<Quad>(op.source + at);
      add_scaled(value, 1, weighted_sum(op.sum, token, 4 * quad, width));
      if (stores && op.residual) as<Quad>(op.residual + at) = value;
      item.await_staged();
      norm_first_pass(value, weighted[quad], squares);
    }
    return squares;
  }

  STRATA_DEVICE float inverse_norm(float squares) const {
    return 1 / square_root(squares / float(op.out.width) + op.epsilon);
  }

  STRATA_DEVICE void operator()(Item item) const {
    const int quads = op.out.width / 4, padded = blocks_of(op.out) * kQuadsInBlock;
    Quad* const weighted = &as<Quad>(item.local_memory());
    const float inverse = inverse_norm(sum_threads(item, weigh(item, true), kMaxThreads, &as<float>(weighted + quads)));
    for (int first = 0; first < padded; first += kMaxThreads) {
      const int quad = first + item.thread();
      store_activations(item, op.out, item.block_x(), quad, quad < quads ? scaled(inverse, weighted[quad]) : Quad{},
                        quad < padded);
    }
  }

  static void enqueue(Queue& queue, const ops::RmsNorm& op) {
    launch(queue, {op.tokens, 1, kMaxThreads, (op.out.width + kPartials) * 4}, RmsNormKernel{op});
  }
};

// The first row of blocks is the RMSNorm. Each of the others repeats its sums, and computes a few of the logits.
struct NormAndRouterKernel {
  static constexpr int kMaxThreads = RmsNormKernel::kMaxThreads, kPartials = RmsNormKernel::kPartials, kRows = 2;
  ops::NormAndRouter op;

  STRATA_DEVICE void operator()(Item item) const {
    const RmsNormKernel norm{op.norm};
    if (item.block_y() == 0) return norm(item);
    const int quads = op.norm.out.width / 4, first = (item.block_y() - 1) * kRows;
    const Quad* const weighted = &as<Quad>(item.local_memory());
    const auto weights = [&](int row, int quad) {
      return as<Quad>(op.router + 4 * (size_t(lesser(first + row, op.experts - 1)) * quads + lesser(quad, quads - 1)));
    };
    Quad rows[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) rows[r] = weights(r, item.thread());

    float sums[kRows + 1] = {};  // the logits, and then the squares
    sums[kRows] = norm.weigh(item, false);
    for (int quad = item.thread(); quad < quads; quad += kMaxThreads)
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        if (quad >= kMaxThreads) rows[r] = weights(r, quad);
#pragma unroll
        for (int i = 0; i < 4; ++i) sums[r] = multiply_add(rows[r].at[i], weighted[quad].at[i], sums[r]);
      }

    float* const partials = &as<float>(item.local_memory()) + 4 * quads;
#pragma unroll
    for (int i = 0; i <= kRows; ++i)
      if (const float sum = sum_lanes(item, sums[i]); item.thread() % kSubgroup == 0)
        partials[i * kPartials + item.thread() / kSubgroup] = sum;
    item.barrier();
    if (item.thread() >= lesser(kRows, op.experts - first)) return;
    float logit = 0, squares = 0;
#pragma unroll
    for (int i = 0; i < kPartials; ++i)
      logit += partials[item.thread() * kPartials + i], squares += partials[kRows * kPartials + i];
    op.logits[item.block_x() * op.experts + first + item.thread()] = logit * norm.inverse_norm(squares);
  }

  static void enqueue(Queue& queue, const ops::NormAndRouter& op) {
    const int local_bytes = (op.norm.out.width + (kRows + 1) * kPartials) * 4;
    launch(queue, {op.norm.tokens, 1 + divide_up(op.experts, kRows), kMaxThreads, local_bytes},
           NormAndRouterKernel{op});
  }
};

}  // namespace strata

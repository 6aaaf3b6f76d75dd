// Elementwise kernels: copy, gated activation, and the MoE's weighted sum. A thread takes a word, or four floats of a
// row.
#pragma once

#include "gpu/activations.h"
#include "gpu/weighted_sum.h"
#include "portable/activation_functions.h"
#include "portable/wave.h"

namespace strata {

struct CopyKernel {
  static constexpr int kMaxThreads = 256;
  ops::Copy op;

  STRATA_DEVICE void operator()(Item item) const {
    item.await_previous_kernel();
    const int word = item.block_x() * kMaxThreads + item.thread();
    if (word < op.words) op.target[word] = op.source[word];
  }

  static void enqueue(Queue& queue, const ops::Copy& op) {
    launch(queue, {divide_up(op.words, kMaxThreads), 1, kMaxThreads}, CopyKernel{op});
  }
};

// Scales and SiTU have an instantiation of their own, `IsGeneral`.
template <bool IsGeneral>
struct ActivateKernel {
  static constexpr int kMaxThreads = 128;
  ops::Activate op;

  STRATA_DEVICE Quad result(int row, int expert, int first) const {
    const int width = op.out.width;
    if (op.activation == ops::kNone) return load_quad(op.source + size_t(row) * width, first, width);
    const float* source = op.source + size_t(row) * 2 * width;
    Quad gate = load_quad(source, first, width), up = load_quad(source + width, first, width);
    const float* const scales = IsGeneral && op.scales ? op.scales + 3 * expert : nullptr;
    if (scales) gate = scaled(scales[0], gate), up = scaled(scales[1], up);
    if (op.biases) {
      const float* biases = op.biases + size_t(expert) * 2 * width;
      add_scaled(gate, 1, load_quad(biases, first, width));
      add_scaled(up, 1, load_quad(biases + width, first, width));
    }
#pragma unroll
    for (int i = 0; i < 4; ++i)
      gate.at[i] = IsGeneral && op.activation == ops::kSitu ? situ(gate.at[i], up.at[i], op.limit, op.up_limit)
                                                            : activate(op.activation, gate.at[i], up.at[i], op.limit);
    return scales ? scaled(scales[2], gate) : gate;
  }

  STRATA_DEVICE void operator()(Item item) const {
    const int quads = blocks_of(op.out) * kQuadsInBlock, index = item.block_x() * kMaxThreads + item.thread();
    const int row = index / quads, quad = index % quads;
    item.await_previous_kernel();
    const int expert = op.experts && row < op.rows ? op.experts[row] : 0;
    const bool wanted = row < op.rows && (!op.experts || is_in(op.wave, expert));
    store_activations(item, op.out, row, quad, wanted ? result(row, expert, 4 * quad) : Quad{}, wanted);
  }

  static void enqueue(Queue& queue, const ops::Activate& op) {
    const int quads = op.rows * blocks_of(op.out) * kQuadsInBlock;
    launch(queue, {divide_up(quads, kMaxThreads), 1, kMaxThreads}, ActivateKernel{op});
  }
};

inline void activate_rows(Queue& queue, const ops::Activate& op) {
  if (op.scales || op.activation == ops::kSitu) return ActivateKernel<true>::enqueue(queue, op);
  ActivateKernel<false>::enqueue(queue, op);
}

struct CombineKernel {
  static constexpr int kMaxThreads = 128;
  ops::Combine op;

  STRATA_DEVICE void operator()(Item item) const {
    const int quads = divide_up(op.width, 4), index = item.block_x() * kMaxThreads + item.thread();
    const int token = index / quads, first = index % quads * 4;
    item.await_previous_kernel();
    if (token >= op.tokens) return;
    const Quad sum = weighted_sum(op.sum, token, first, op.width);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      if (first + i < op.width) op.out[size_t(token) * op.width + first + i] = sum.at[i];
  }

  static void enqueue(Queue& queue, const ops::Combine& op) {
    launch(queue, {divide_up(op.tokens * divide_up(op.width, 4), kMaxThreads), 1, kMaxThreads}, CombineKernel{op});
  }
};

}  // namespace strata

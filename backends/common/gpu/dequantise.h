// Dequantises GGUF blocks to float32, for the few rows of an embedding that a step needs.
#pragma once

#include "gpu/basics.h"
#include "quants/all.h"

namespace strata {

template <class Type>
struct DequantiseKernel {
  static constexpr int kMaxThreads = 64;
  static constexpr int kShare = kIsFloat<Type> ? 1 : kUnitWeights;  // weights for each thread
  ops::Dequantise op;
  int shares;

  STRATA_DEVICE void operator()(Item item) const {
    item.await_previous_kernel();
    const int share = item.block_x() * kMaxThreads + item.thread();
    if (share >= shares) return;
    if constexpr (kIsFloat<Type>) {
      op.out[share] = op.scale * float_weight<Type>(op.blocks, share);
    } else {
      const Unit unit = decode_unit<Type>(op.blocks, share);
#pragma unroll
      for (int i = 0; i < kShare; ++i) op.out[size_t(share) * kShare + i] = op.scale * unit.weight(i);
    }
  }

  static void enqueue(Queue& queue, const ops::Dequantise& op) {
    const int shares = op.columns / kShare * op.rows;
    launch(queue, {divide_up(shares, kMaxThreads), 1, kMaxThreads}, DequantiseKernel{op, shares});
  }
};

}  // namespace strata

// The fallback GEMV, with nothing that a new device or compiler is likely to get wrong: a thread for each row, and no
// shuffles, shared memory or dot instructions. It is slow, and is used when the fast kernel fails the self-check.
#pragma once

#include "gpu/gemv.h"

namespace strata {

template <class Type>
struct PortableGemv {
  static constexpr int kTokens = ops::kMaxGemvTokens;
  int tile_rows;

  static STRATA_DEVICE float dot(const uint8_t* weights, const ops::Activations& input, int row) {
    float sum = 0;
    if constexpr (kIsFloat<Type>) {
      const float* x = values_row(input, row);
      for (int i = 0; i < input.width; ++i) sum = multiply_add(float_weight<Type>(weights, i), x[i], sum);
    } else {
      for (int block = 0; block < blocks_of(input); ++block) {
        const Unit unit = decode_unit<Type>(weights, block);
        const PackedBlock x = load_block(packed_row(input, row), blocks_of(input), block);
        float part = 0;
#pragma unroll
        for (int i = 0; i < kUnitWeights; ++i)
          part = multiply_add(unit.weight(i), float(int8_t(x.codes[i / 16][i / 4 % 4] >> i % 4 * 8)), part);
        sum = multiply_add(x.scales.scale, part, sum);
      }
    }
    return sum;
  }

  STRATA_DEVICE void operator()(Item item, const ops::Gemv& op, const GemvTile<kTokens>& tile) const {
    item.await_previous_kernel();
    const int row = tile.first_row + item.thread();
    if (row >= tile.rows) return;
    const uint8_t* weights = tile.matrix + int64_t(row) * row_bytes<Type>(op.input.width);
#pragma unroll 1
    for (int t = 0; t < tile.count; ++t) tile.store(op, t, row, dot(weights, op.input, tile.input[t]));
  }

  static void enqueue(Queue& queue, const ops::Gemv& op) { launch_gemv(queue, op, PortableGemv{op.threads}, 0); }
};

}  // namespace strata

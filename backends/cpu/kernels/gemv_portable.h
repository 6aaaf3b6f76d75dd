// The fallback GEMV, in scalar arithmetic. It is slow, and is used when the SIMD one fails the self-check.
#pragma once

#include "kernels/activations.h"
#include "kernels/gemv.h"

namespace strata {

template <class Type>
float portable_dot(const uint8_t* weights, const ops::Activations& input, int row) {
  float sum = 0;
  if constexpr (kIsFloat<Type>) {
    const float* const x = values_row(input, row);
    for (int i = 0; i < input.width; ++i) sum = multiply_add(float_weight<Type>(weights, i), x[i], sum);
  } else {
    for (int block = 0; block < blocks_of(input); ++block) {
      const Unit unit = decode_unit<Type>(weights, block);
      const SpanPlace span(input, row, block / kSpanBlocks);
      const int run = block % kSpanBlocks * 2;
      float part = 0;
      for (int i = 0; i < kUnitWeights; ++i)
        part = multiply_add(unit.weight(i), int8_t(span.at(i / 4 % 4, run + i / kRun) >> i % 4 * 8), part);
      sum = multiply_add(from_bits(span.at(kScalePlane, run)), part, sum);
    }
  }
  return sum;
}

template <class Type>
void multiply_portable(const ops::Activations& input, const Tile& tile) {
  for (int64_t row = 0; row < tile.rows; ++row)
    for (int t = 0; t < tile.tokens; ++t)
      tile.out[t][row] = portable_dot<Type>(tile.weights + row * row_bytes<Type>(input.width), input, tile.input[t]);
}

}  // namespace strata

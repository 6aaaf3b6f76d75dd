// A register-blocked float32 GEMM for operands that are in cache. Each result is one chain of multiply-adds in the
// order of k, so it has the same bits in a block of any shape.
#pragma once

#include "vectors.h"

namespace strata {

// A row-major matrix. As the right operand, or the result, its rows are whole vectors.
struct FloatMatrix {
  float* elements;
  int stride;

  STRATA_DEVICE float* row(int64_t index) const { return elements + index * stride; }
  STRATA_DEVICE FloatMatrix from_row(int first) const { return {row(first), stride}; }
  STRATA_DEVICE Floats vector(int64_t index, int v) const { return load<Floats>(row(index) + v * kLanes); }
  STRATA_DEVICE void prefetch(int64_t, int) const {}
};

// A block's sums, a row of B and an element of A must all fit in registers.
constexpr int kBlockRows = 6;
#if defined(STRATA_AVX512) || defined(STRATA_NEON)
constexpr int kBlockVectors = 4;
#elif defined(STRATA_AVX2)
constexpr int kBlockVectors = 2;
#else
constexpr int kBlockVectors = 1;
#endif

// A half-open range of indices.
struct Range {
  int first, last;

  bool is_empty() const { return first >= last; }
  bool operator==(Range other) const { return first == other.first && last == other.last; }
};

template <bool Accumulates, int Rows, int Vectors, class B>
STRATA_DEVICE void multiply_block(FloatMatrix a, const B& b, FloatMatrix c, Range depth, int first_vector) {
  Floats sums[Rows][Vectors];
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) sums[r][v] = Accumulates ? c.vector(r, first_vector + v) : Floats{};
#pragma GCC unroll 2
  for (int64_t k = depth.first; k < depth.last; ++k) {
    Floats right[Vectors];
    b.prefetch(k, first_vector);
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) right[v] = b.vector(k, first_vector + v);
#pragma GCC unroll 8
    for (int r = 0; r < Rows; ++r) {
      const Floats left = repeated(a.row(r)[k]);
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v) sums[r][v] = multiply_add(left, right[v], sums[r][v]);
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) store(c.row(r) + (first_vector + v) * kLanes, sums[r][v]);
}

// Fewer rows take wider blocks, to keep enough sums in flight.
template <bool Accumulates, int Rows, class B>
void multiply_strip(FloatMatrix a, const B& b, FloatMatrix c, Range depth, int vectors) {
  constexpr int kVectors = Rows > 2 ? kBlockVectors : 4;
  int v = 0;
  for (; v + kVectors <= vectors; v += kVectors) multiply_block<Accumulates, Rows, kVectors>(a, b, c, depth, v);
  for (; v < vectors; ++v) multiply_block<Accumulates, Rows, 1>(a, b, c, depth, v);
}

// Sets C[rows, vectors] to A[rows, depth] B[depth, vectors], or adds that to it. B has `vector` and `prefetch`.
template <bool Accumulates, int Rows = kBlockRows, class B>
void float_gemm(FloatMatrix a, const B& b, FloatMatrix c, int rows, Range depth, int vectors) {
  for (; rows >= Rows; rows -= Rows, a = a.from_row(Rows), c = c.from_row(Rows))
    multiply_strip<Accumulates, Rows>(a, b, c, depth, vectors);
  if constexpr (Rows > 1) float_gemm<Accumulates, Rows == 2 ? 1 : Rows - 2>(a, b, c, rows, depth, vectors);
}

}  // namespace strata

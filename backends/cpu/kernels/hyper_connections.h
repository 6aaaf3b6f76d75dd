// Hyper-connections. The CPU has one implementation of each, and ignores the fields that choose among a GPU's.
#pragma once

#include "kernels/activations.h"
#include "portable/activation_functions.h"
#include "quants/octet.h"

namespace strata {

inline void hyper_norm(Queue& queue, const ops::HyperNorm& op) {
  const int count = op.hyper.count, hidden = op.hyper.hidden;
  for_each_item(queue, op.hyper.tokens * count, hidden * sizeof(float), [&](int64_t row) {
    float* const state = op.state + row * hidden;
    const float* const output = op.output ? op.output + row / count * hidden : nullptr;
    for (int i = 0; op.output && i < hidden; ++i)
      state[i] = op.injection ? multiply_add(op.injection[row], output[i], state[i]) : output[i];
    if (!op.norm_weight) return;
    double squares = 0;
    for (int i = 0; i < hidden; ++i) squares += double(state[i]) * state[i];
    const float inverse = 1 / std::sqrt(squares / hidden + op.epsilon);
    for (int i = 0; i < hidden; ++i)
      op.hyper.normalised[row * hidden + i] = state[i] * op.norm_weight[row % count * hidden + i] * inverse;
  });
  if (op.forms.width)
    for_each_item(queue, op.hyper.tokens, op.forms.width * sizeof(float), [&](int t) { finish_row(op.forms, t); });
}

inline void hyper_mean(Queue& queue, const ops::HyperMean& op) {
  const int count = op.hyper.count, hidden = op.hyper.hidden;
  for_each_item(queue, op.hyper.tokens, 2 * count * hidden * sizeof(float), [&op, count, hidden](int64_t token) {
    float* __restrict const out = values_row(op.out, token);
    std::fill_n(out, hidden, 0.0f);
    for (int64_t at = token * count * hidden; at < (token + 1) * count * hidden; at += hidden)
      for (int i = 0; i < hidden; ++i)
        out[i] = multiply_add(sigmoid(op.gates[at + i]), op.hyper.normalised[at + i], out[i]);
    for (int i = 0; i < hidden; ++i) out[i] /= count;
    finish_row(op.out, token);
  });
}

// Returns the dot product of columns [first, last) of a row with `x`. The compiler keeps the eight sums in one vector.
template <class Type>
float dot_octets(const uint8_t* row, const float* x, int first, int last) {
  float sums[8] = {};
  for (; first < last; first += 8) {
    const auto weights = Octet<Type>::load(row, first);
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) sums[i] = multiply_add(weights[i], x[first + i], sums[i]);
  }
  return ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]));
}

template <class Type>
void hyper_down(Queue& queue, const ops::HyperDown& op) {
  const ops::HyperState& hyper = op.hyper;
  const int columns = hyper.count * hyper.hidden, slices = divide_up(columns, ops::kHyperSlice);
  const int bytes = row_bytes<Type>(columns), first_rows = op.matrices[0].rows;
  for_each_item(queue, first_rows + op.matrices[1].rows, bytes, [&](int64_t row) {
    const uint8_t* const weights =
        row < first_rows ? op.matrices[0].base + row * bytes : op.matrices[1].base + (row - first_rows) * bytes;
    for (int slice = 0; slice < slices; ++slice) {
      const int first = slice * ops::kHyperSlice, last = std::min(first + ops::kHyperSlice, columns);
      for (int t = 0; t < hyper.tokens; ++t)
        hyper.partials[(t * slices + slice) * (hyper.rank + hyper.count) + op.first + row] =
            dot_octets<Type>(weights, hyper.normalised + t * columns, first, last);
    }
  });
}

template <class Type>
void hyper_up(Queue& queue, const ops::HyperUp& op) {
  const ops::HyperState& hyper = op.hyper;
  const int count = hyper.count, hidden = hyper.hidden, rank = hyper.rank, bytes = row_bytes<Type>(rank);
  const int slices = divide_up(count * hidden, ops::kHyperSlice);
  float low[ops::kMaxGemvTokens][ops::kMaxRank];
  for (int t = 0; t < hyper.tokens; ++t) {
    for (int i = 0; i < rank + (op.injection ? count : 0); ++i) {
      float sum = 0;
      for (int slice = 0; slice < slices; ++slice) sum += hyper.partials[(t * slices + slice) * (rank + count) + i];
      sum /= count;
      if (i < rank)
        low[t][i] = silu(sum);
      else
        op.injection[t * count + i - rank] = 2 * sigmoid(sum);
    }
  }
  for_each_item(queue, hidden, count * bytes, [&](int64_t element) {
    for (int t = 0; t < hyper.tokens; ++t) {
      float sum = 0;
      for (int64_t row = element; row < count * hidden; row += hidden)
        sum += sigmoid(dot_octets<Type>(op.weights + row * bytes, low[t], 0, rank)) *
               hyper.normalised[t * count * hidden + row];
      op.out[t * hidden + element] = sum / count;
    }
  });
}

}  // namespace strata

// The work split that both GEMV implementations share: which thread takes which rows.
#pragma once

#include "kernels/fetch.h"
#include "kernels/parallel_for.h"
#include "operations.h"
#include "quants/all.h"

namespace strata {

// A tile is consecutive rows of one matrix, and a batch of inputs to multiply by them.
struct Tile {
  const uint8_t* weights;
  int rows;
  int tokens;
  int input[ops::kMaxGemvTokens];
  float* out[ops::kMaxGemvTokens];  // where each input's result for the first row goes
};

// Returns how many first rows of a group's matrix the GPU computes, when CPU offload splits that expert.
inline int kept_rows(const ops::Gemv& op, const int32_t* group, const ops::Matrix& matrix) {
  if (!op.cut || !op.cut[ops::kCutOff] || group[0] != op.cut[ops::kCutExpert]) return 0;
  return matrix.rows - matrix.rows / ops::kCuts * op.cut[ops::kCutOff];
}

inline const int32_t* group_of(const ops::Gemv& op, int64_t batch) {
  return op.groups.words ? op.groups.words + 1 + batch * ops::kGroupWords : nullptr;
}

// Multiplies rows [first, last) of the matrices, counted as the output's columns are, by one group or batch of tokens.
template <class Type, class Multiply>
void multiply_rows(const ops::Gemv& op, int batch, int first, int last, Multiply multiply) {
  const int32_t* const group = group_of(op, batch);
  int column = 0;
  for (const ops::Matrix& matrix : op.matrices) {
    const int start = std::max(first, column + kept_rows(op, group, matrix)),
              end = std::min(last, column + matrix.rows);
    if (start < end) {
      const int64_t slot = group ? group[0] : 0, row = start - column;
      Tile tile{matrix.base + slot * matrix.slot_stride + row * row_bytes<Type>(op.input.width), end - start,
                group ? group[1] : std::min(ops::kMaxGemvTokens, op.tokens - batch * ops::kMaxGemvTokens)};
      for (int t = 0; t < tile.tokens; ++t) {
        const int output = group ? group[2 + t] : batch * ops::kMaxGemvTokens + t;
        tile.input[t] = group ? output / op.pairs_per_input : output;
        tile.out[t] = op.out + int64_t(output) * op.out_stride + start;
      }
      multiply(op.input, tile);
    }
    column += matrix.rows;
  }
}

// The rows of all batches form one range, so that each thread streams through long runs of memory.
template <class Type, void (*Multiply)(const ops::Activations&, const Tile&)>
void gemv(Queue& queue, const ops::Gemv& op) {
  fetch_misses(queue, op.fetch);
  const int64_t batches = op.groups.words ? op.groups.words[0] : divide_up(op.tokens, ops::kMaxGemvTokens);
  const int64_t rows = op.matrices[0].rows + op.matrices[1].rows + op.matrices[2].rows;
  // The GPU's rows are left out of that range, or the threads that were given them would idle.
  std::vector<std::pair<int64_t, int>> gaps;  // where each starts, and its length
  int64_t length = batches * rows;
  for (int64_t batch = 0, start = 0; op.cut && batch < batches; ++batch)
    for (const ops::Matrix& matrix : op.matrices) {
      if (const int kept = kept_rows(op, group_of(op, batch), matrix)) gaps.emplace_back(start, kept), length -= kept;
      start += matrix.rows;
    }
  parallel_for(queue, length, row_bytes<Type>(op.input.width), [&](int64_t first, int64_t last) {
    for (const auto& [start, kept] : gaps) first += first > start ? kept : 0, last += last > start ? kept : 0;
    for (int64_t start; first < last; first = start + rows) {
      start = first - first % rows;
      multiply_rows<Type>(op, start / rows, first - start, std::min(last - start, rows), Multiply);
    }
  });
}

}  // namespace strata

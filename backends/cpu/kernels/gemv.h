// The work split that both GEMV implementations share: which thread takes which rows.
#pragma once

#include "kernels/fetch.h"
#include "kernels/parallel_for.h"
#include "operations.h"
#include "quants/all.h"

namespace strata {

constexpr int kMostTileTokens = 64;

// A tile is consecutive rows of one matrix, and a batch of inputs to multiply by them.
struct Tile {
  const uint8_t* weights;
  int rows;
  int tokens;
  int input[kMostTileTokens];
  float* out[kMostTileTokens];  // where each input's result for the first row goes
};

// Returns how many first rows of a group's matrix the GPU computes, when CPU offload splits that expert.
inline int kept_rows(const ops::Gemv& op, const int32_t* group, const ops::Matrix& matrix) {
  if (!op.cut || !op.cut[ops::kCutOff] || group[0] != op.cut[ops::kCutExpert]) return 0;
  return matrix.rows - matrix.rows / ops::kCuts * op.cut[ops::kCutOff];
}

inline const int32_t* group_of(const ops::Gemv& op, int64_t index) {
  return op.groups.words ? op.groups.words + 1 + index * ops::kGroupWords : nullptr;
}

// A batch is consecutive tokens, or else consecutive groups of one expert.
struct Batch {
  int first, count;
};

inline std::vector<Batch> batches_of(const ops::Gemv& op, int most_tokens) {
  const int total = op.groups.words ? op.groups.words[0] : op.tokens;
  const int most = op.groups.words ? most_tokens / ops::kMaxGemvTokens : most_tokens;
  std::vector<Batch> batches;
  batches.reserve(total);
  for (int first = 0, count; first < total; first += count) {
    const auto joins = [&](int next) { return !op.groups.words || group_of(op, next)[0] == group_of(op, first)[0]; };
    for (count = 1; count < most && first + count < total && joins(first + count);) ++count;
    batches.push_back({first, count});
  }
  return batches;
}

// Multiplies rows [first, last) of the matrices, counted as the output's columns are, by one batch.
template <class Type, class Multiply>
void multiply_rows(const ops::Gemv& op, Batch batch, int first, int last, Multiply multiply) {
  const int32_t* const group = group_of(op, batch.first);
  int column = 0;
  for (const ops::Matrix& matrix : op.matrices) {
    const int start = std::max(first, column + kept_rows(op, group, matrix)),
              end = std::min(last, column + matrix.rows);
    if (start < end) {
      const int64_t slot = group ? group[0] : 0, row = start - column;
      Tile tile;
      tile.weights = matrix.base + slot * matrix.slot_stride + row * row_bytes<Type>(op.input.width);
      tile.rows = end - start, tile.tokens = 0;
      for (int index = batch.first; index < batch.first + batch.count; ++index) {
        for (int i = 0; i < (group ? group_of(op, index)[1] : 1); ++i, ++tile.tokens) {
          const int output = group ? group_of(op, index)[2 + i] : index;
          tile.input[tile.tokens] = group ? output / op.pairs_per_input : output;
          tile.out[tile.tokens] = op.out + int64_t(output) * op.out_stride + start;
        }
      }
      multiply(op.input, tile);
    }
    column += matrix.rows;
  }
}

// The rows of all batches form one range, so that each thread streams through long runs of memory.
template <class Type, void (*Multiply)(const ops::Activations&, const Tile&), int MostTokens = ops::kMaxGemvTokens>
void gemv(Queue& queue, const ops::Gemv& op) {
  fetch_misses(queue, op.fetch);
  const std::vector<Batch> batches = batches_of(op, MostTokens);
  if (batches.empty()) return;
  const int64_t count = batches.size(), rows = op.matrices[0].rows + op.matrices[1].rows + op.matrices[2].rows;
  // The GPU's rows are left out of that range, or the threads that were given them would idle.
  std::vector<std::pair<int64_t, int>> gaps;  // where each starts, and its length
  int64_t length = count * rows;
  for (int64_t batch = 0, start = 0; op.cut && batch < count; ++batch)
    for (const ops::Matrix& matrix : op.matrices) {
      if (const int kept = kept_rows(op, group_of(op, batches[batch].first), matrix))
        gaps.emplace_back(start, kept), length -= kept;
      start += matrix.rows;
    }
  // A row costs about one read of its weights for each group, or for as many tokens as a group holds.
  const int64_t groups = op.groups.words ? op.groups.words[0] : divide_up(op.tokens, ops::kMaxGemvTokens);
  parallel_for(queue, length, row_bytes<Type>(op.input.width) * groups / count, [&](int64_t first, int64_t last) {
    for (const auto& [start, kept] : gaps) first += first > start ? kept : 0, last += last > start ? kept : 0;
    for (int64_t start; first < last; first = start + rows) {
      start = first - first % rows;
      multiply_rows<Type>(op, batches[start / rows], first - start, std::min(last - start, rows), Multiply);
    }
  });
}

}  // namespace strata

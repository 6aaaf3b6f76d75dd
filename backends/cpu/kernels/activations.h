// The layouts of activations for the CPU's GEMV: float32, and packed (quantised to int8 in blocks of 32).
//
// A packed row is cut into spans of 256 values, and a span into runs of 16, each of which has a SIMD lane to itself.
// Four dot instructions then finish a run in every lane, and scales are applied once, not after each instruction. A
// span is six planes with a word for each run: four of codes, one of scales and one of the sums of the codes. A row's
// last span may have fewer runs, and its planes are that much shorter.
#pragma once

#include "kernels/parallel_for.h"
#include "operations.h"
#include "primitives.h"

namespace strata {

constexpr int kRun = 16, kSpan = 256, kSpanRuns = kSpan / kRun, kSpanBlocks = kSpan / ops::kActivationBlock;
constexpr int kScalePlane = 4, kSumPlane = 5, kPlanes = 6;

struct PackedSpan {
  uint32_t planes[kPlanes][kSpanRuns];
};
static_assert(sizeof(PackedSpan) == kSpanBlocks * ops::kPackedBlockBytes);

constexpr int blocks_of(const ops::Activations& rows) { return divide_up(rows.width, ops::kActivationBlock); }

inline float* values_row(const ops::Activations& rows, int64_t row) {
  return rows.values + row * blocks_of(rows) * ops::kActivationBlock;
}

// The address and length of one span of a packed row.
struct SpanPlace {
  uint32_t* words;
  int runs;

  SpanPlace(const ops::Activations& rows, int64_t row, int span)
      : words(reinterpret_cast<uint32_t*>(rows.packed + row * blocks_of(rows) * ops::kPackedBlockBytes +
                                          span * sizeof(PackedSpan))),
        runs(std::min(kSpanRuns, 2 * blocks_of(rows) - span * kSpanRuns)) {}

  uint32_t& at(int plane, int run) const { return words[plane * runs + run]; }

  PackedSpan padded() const {
    PackedSpan span{};
    for (int plane = 0; plane < kPlanes; ++plane) std::copy_n(&at(plane, 0), runs, span.planes[plane]);
    return span;
  }
};

// Returns the scale of a block's int8 codes, and its inverse.
STRATA_DEVICE std::pair<float, float> block_scale(const float* values) {
  // Magnitudes are compared as integers, among which NaN is the greatest, so a NaN propagates to the scale.
  int32_t largest = 0;
#pragma GCC unroll 1
  for (int i = 0; i < ops::kActivationBlock; ++i) largest = std::max<int32_t>(largest, to_bits(values[i]) & 0x7FFFFFFF);
  const float scale = from_bits(largest) * (1.0f / 127);
  return {scale, scale > 1e-37f ? 1 / scale : 0};
}

inline void pack_block(const float* values, SpanPlace span, int first_run) {
  const auto [scale, inverse] = block_scale(values);
  for (int run = first_run; run < first_run + 2; ++run, values += kRun) {
    int8_t codes[kRun];
    uint32_t sum = 0;
#pragma GCC unroll 1
    for (int i = 0; i < kRun; ++i) {
      const int code = round_to_int(values[i] * inverse);
      codes[i] = int8_t(code), sum += code;
    }
    for (int plane = 0; plane < 4; ++plane) span.at(plane, run) = load<uint32_t>(codes + 4 * plane);
    span.at(kScalePlane, run) = to_bits(scale);
    span.at(kSumPlane, run) = to_bits(float(int(sum)));
  }
}

// Pads a row whose float values have been written, and quantises it.
inline void finish_row(const ops::Activations& rows, int64_t row) {
  float* const values = values_row(rows, row);
  const int blocks = blocks_of(rows);
  std::fill(values + rows.width, values + blocks * ops::kActivationBlock, 0.0f);
  for (int block = 0; block < blocks; ++block)
    pack_block(values + block * ops::kActivationBlock, {rows, row, block / kSpanBlocks}, block % kSpanBlocks * 2);
}

}  // namespace strata

// GEMV of quantised weights by a decode batch of int8 activations.
//
// A warp copies its rows' raw bytes to shared memory with aligned 16-byte loads, whatever the size of a GGUF block, so
// every type is loaded at full width and all of it is in flight at once. Each group of op.lanes threads then owns two
// of those rows, which halves the L1 bandwidth spent on activations, and each lane decodes whole units of 32 weights.
#pragma once

#include "gpu/gemv.h"

namespace strata {

template <class Type, int Tokens>
struct QuantisedGemv {
  static constexpr int kTokens = Tokens, kRows = 2;
  static constexpr int kMostSteps = 5;  // units that a lane stages at a time; longer rows go in several pieces
  static constexpr int kAlignment = kBlockAlignment<Type>;

  int tile_rows;
  int subgroup_rows;
  int lane_bits;  // log2 of op.lanes
  int units;      // in a row
  int stride;     // bytes from row to row in the matrix
  int piece;      // units of a row that are staged at a time; whole blocks
  int pitch;      // bytes from row to row in shared memory. Modulo 16 it is the stride, so alignments carry over.
  int room;       // a warp's bytes of shared memory

  // Copies bytes [begin, end), rounded outwards to 16, to shared memory. `source` and `local` are 16-byte aligned.
  static STRATA_DEVICE void stage_span(Item item, uint8_t* local, const uint8_t* source, int begin, int end) {
    constexpr int kStep = 16 * kSubgroup, kRound = 5 * kStep;
    const int first = (begin & ~15) + uint32_t(item.thread()) % kSubgroup * 16;
    local += first, source += first;
#pragma unroll 1
    for (int left = end - first; left > 0; left -= kRound, local += kRound, source += kRound) {
#pragma unroll
      for (int at = 0; at < kRound; at += kStep)
        if (at < left) item.stage(local + at, source + at);
    }
  }

  STRATA_DEVICE void operator()(Item item, const ops::Gemv& op, const GemvTile<Tokens>& tile) const {
    const uint32_t subgroup = uint32_t(item.thread()) / kSubgroup, lane = item.thread() & (op.lanes - 1);
    const int first_row = tile.first_row + subgroup * subgroup_rows;
    const int own_row = (uint32_t(item.thread()) % kSubgroup >> lane_bits) * kRows;  // within the warp's rows
    // Rows past the matrix are not loaded. Results computed from the stale bytes in their place are never stored.
    const int live_rows = lesser(subgroup_rows, tile.rows - first_row);
    uint8_t* const local = item.local_memory() + subgroup * room;
    float sums[kRows][Tokens] = {};

    for (int first = 0; first < units; first += piece) {
      const int count = lesser(piece, units - first);
      const int64_t start = int64_t(first_row) * stride + unit_bytes<Type>(first);
      const int skew = kAlignment == 16 ? 0 : start & 15;
      const uint8_t* const source = tile.matrix + (start - skew);
      if (count == units) {
        if (live_rows > 0) stage_span(item, local, source, skew, skew + live_rows * stride);
      } else {
#pragma unroll 1
        for (int r = 0; r < live_rows; ++r)
          stage_span(item, local, source + r * (stride - pitch), skew + r * pitch,
                     skew + r * pitch + unit_bytes<Type>(count));
      }
      item.await_previous_kernel();
      item.await_staged();
      item.subgroup_barrier();

#pragma unroll 1
      for (uint32_t unit = lane; unit < uint32_t(count); unit += op.lanes) {
        Unit weights[kRows];
#pragma unroll
        for (int r = 0; r < kRows; ++r) {
          const StagedBlock<kAlignment> block{local, skew + (own_row + r) * pitch + unit_bytes<Type>(unit)};
          weights[r] = Type::decode(block, unit % kUnitsInBlock<Type>);
        }
#pragma unroll
        for (int t = 0; t < Tokens; ++t) {
          if (t > 0 && t >= tile.count) break;
          const PackedBlock x = load_block(packed_row(op.input, tile.input[t]), units, first + unit);
#pragma unroll
          for (int r = 0; r < kRows; ++r) sums[r][t] = add_dot<Type>(sums[r][t], weights[r], x);
        }
      }
      item.subgroup_barrier();
    }

    // One shuffle leaves the first row with the even lanes and the second with the odd, which halves the shuffles.
    const bool odd = lane & 1;
#pragma unroll
    for (int t = 0; t < Tokens; ++t) {
      if (t > 0 && t >= tile.count) break;
      float sum =
          (odd ? sums[1][t] : sums[0][t]) + from_bits(item.shuffle_xor(to_bits(odd ? sums[0][t] : sums[1][t]), 1));
#pragma unroll
      for (int mask = 2; mask < kSubgroup; mask *= 2)
        if (mask < op.lanes) sum += from_bits(item.shuffle_xor(to_bits(sum), mask));
      if (lane < kRows) tile.store(op, t, first_row + own_row + lane, sum);
    }
  }

  static void enqueue(Queue& queue, const ops::Gemv& op) {
    const int units = op.input.width / kUnitWeights, stride = unit_bytes<Type>(units),
              subgroups = op.threads / kSubgroup;
    const int subgroup_rows = kSubgroup / op.lanes * kRows;
    QuantisedGemv rows{subgroups * subgroup_rows, subgroup_rows, __builtin_ctz(op.lanes), units, stride};
    int steps = kMostSteps;
    do {
      rows.piece = lesser(steps * op.lanes, units);
      // Pieces lie 16 bytes apart at least, or rounding one outwards would overwrite its neighbour.
      rows.pitch = rows.piece == units ? stride : round_up(unit_bytes<Type>(rows.piece) + 16, 16) + stride % 16;
      rows.room = round_up(subgroup_rows * rows.pitch + kStagingSlack<Type>, 16);
    } while (subgroups * rows.room > kMaxLocalBytes && --steps);
    launch_gemv(queue, op, rows, subgroups * rows.room);
  }
};

}  // namespace strata

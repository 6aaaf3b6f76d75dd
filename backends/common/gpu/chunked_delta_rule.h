// The gated delta rule in chunked form, for prefill, on matrix cores. A chunk is 32 tokens.
//
// Let S be the state before a chunk, and d(s, t) the decay from after token s to after token t. The tokens' updates, U,
// solve a triangular system, and the rest is matrix products:
//
//   U = T (V - d(start, t) K S)     where T inverts  u[t] / beta[t] + the sum over s < t of d(s, t) k[t]·k[s] u[s]
//   O = d(start, t) Q S + P U       where P[t][s] = d(s, t) q[t]·k[s] for s <= t
//   S' = d(start, end) S + Kᵀ d(s, end) U
//
// T and P do not depend on S, so one kernel computes them for all chunks in parallel, and a second scans the chunks.
// Operands are rounded to float16. The state itself stays in float32.
#pragma once

#include "gpu/delta_rule.h"
#include "tile.h"

namespace strata {

// The scratch that the first kernel leaves for the second, laid out as in shared memory. Rows are padded by 16 bytes to
// avoid bank conflicts. Tokens past the end, and elements past the head's size, are zero.
struct DeltaChunks {
  static constexpr int kChunk = ops::kDeltaRun, kSize = ops::kMaxDeltaSize, kLine = kSize + 8, kChunkLine = kChunk + 8;

  struct alignas(16) Vectors {
    uint16_t rows[kChunk][kLine];
  };
  struct Pair {
    Vectors queries, keys;
  };
  struct alignas(16) Mixing {
    uint16_t solver[kChunk][kChunkLine], scores[kChunk][kChunkLine];  // T and P
    float from_start[kChunk], to_end[kChunk];                         // decays
  };
  static_assert(sizeof(Pair) == ops::kDeltaKeyBytes && sizeof(Mixing) == ops::kDeltaHeadBytes);

  ops::DeltaRule op;
  uint8_t* scratch;

  STRATA_DEVICE uint8_t* of_chunk(size_t chunk) const {
    return scratch + chunk * (op.key_heads * sizeof(Pair) + op.heads * sizeof(Mixing));
  }
  STRATA_DEVICE Pair& pair(int chunk, int key_head) const {
    return as<Pair>(of_chunk(chunk) + key_head * sizeof(Pair));
  }
  STRATA_DEVICE Mixing& mixing(int chunk, int head) const {
    return as<Mixing>(of_chunk(chunk) + op.key_heads * sizeof(Pair) + head * sizeof(Mixing));
  }
};

// A block takes one chunk for the heads that share a key head. A thread takes one column of one head's T and P.
struct PrepareChunksKernel : DeltaChunks {
  using Tile = Tiles<false>;
  static constexpr int kMaxThreads = 128, kHeads = kMaxThreads / kChunk;

  struct Local {
    Pair pair;
    float dots[2][kChunk][kChunk + 4];  // Q Kᵀ, then K Kᵀ
    float betas[kHeads][kChunk], log_decays[kHeads][kChunk];
  };

  STRATA_DEVICE void round_vectors(Item item, Local& local, int chunk, int key_head) const {
    Pair& kept = pair(chunk, key_head);
#pragma unroll 4
    for (int i = item.thread(); i < kChunk * kSize / 4; i += kMaxThreads) {
      const int line = i / (kSize / 4), at = i % (kSize / 4) * 4, token = chunk * kChunk + line;
      const DeltaInputs inputs(op, token, key_head);
      const bool exists = token < op.tokens && at < op.size;
      const Quad query = exists ? as<Quad>(inputs.query + at) : Quad{},
                 key = exists ? as<Quad>(inputs.key + at) : Quad{};
      as<Words<2>>(&kept.queries.rows[line][at]) = as<Words<2>>(&local.pair.queries.rows[line][at]) = to_halves(query);
      as<Words<2>>(&kept.keys.rows[line][at]) = as<Words<2>>(&local.pair.keys.rows[line][at]) = to_halves(key);
    }
  }

  STRATA_DEVICE void take_dots(Item item, Local& local) const {
    for (int tile = item.thread() / kSubgroup; tile < 8; tile += kMaxThreads / kSubgroup) {
      const int which = tile / 4, row = tile / 2 % 2 * 16, column = tile % 2 * 16;
      const Vectors& left = which ? local.pair.keys : local.pair.queries;
      typename Tile::Sums sums = {};
      for (int at = 0; at < op.size; at += 16)
        Tile::multiply(item, sums, Tile::load(item, &left.rows[row][at], kLine),
                       Tile::load_right(item, &local.pair.keys.rows[column][at], kLine));
      Tile::for_each(item, sums, [&](float sum, int t, int s) { local.dots[which][row + t][column + s] = sum; });
    }
  }

  // The decays factor out of the system, so it is solved without them. Their logarithms are summed from the column's
  // own token on, since a difference of two long sums would lose the small ones.
  STRATA_DEVICE void solve(const Local& local, int own, int s, Mixing& out) const {
    float column[kChunk], before = 0, since = 0;
#pragma unroll
    for (int t = 0; t < kChunk; ++t) {
      float rest = t == s;
#pragma unroll
      for (int i = 0; i < t; ++i) rest = multiply_add(-local.dots[1][t][i], column[i], rest);
      column[t] = local.betas[own][t] * rest;
      before += t > s ? 0 : local.log_decays[own][t];
      since += t > s ? local.log_decays[own][t] : 0;
      const float decay = t < s ? 0 : exponential(since);
      out.solver[t][s] = to_half(decay * column[t]);
      out.scores[t][s] = to_half(decay * local.dots[0][t][s]);
    }
    out.from_start[s] = exponential(before), out.to_end[s] = exponential(since);
  }

  STRATA_DEVICE void operator()(Item item) const {
    item.await_previous_kernel();
    Local& local = as<Local>(item.local_memory());
    const int key_head = item.block_x(), chunk = item.block_y(), own = item.thread() / kChunk,
              s = item.thread() % kChunk;
    round_vectors(item, local, chunk, key_head);
    item.barrier();
    take_dots(item, local);
    for (int first = key_head; first < op.heads; first += kHeads * op.key_heads) {
      const int head = first + own * op.key_heads, token = chunk * kChunk + s;
      const bool exists = head < op.heads && token < op.tokens;
      local.betas[own][s] = exists ? beta_of(op, token, head) : 0;
      local.log_decays[own][s] = exists ? log_decay_of(op, token, head) : 0;
      item.barrier();
      if (head < op.heads) solve(local, own, s, mixing(chunk, head));
      item.barrier();
    }
  }
};

// A warp holds 16 value columns of a head's state in its accumulators. Everything is transposed, with those values as
// the rows, so that each result is the left operand of the next matrix product.
struct ScanChunksKernel : DeltaChunks {
  using Tile = Tiles<false>;
  using Sums = typename Tile::Sums;
  static constexpr int kSubgroups = 2, kMaxThreads = kSubgroups * kSubgroup, kColumns = 16 * kSubgroups;
  static constexpr int kChunkTiles = kChunk / 16, kOwned = 16 * 16 / kSubgroup;
  using Exchange = uint16_t[16][kLine];
  float* values;

  // The next chunk's inputs load during this one. Its queries can wait until this one's have been used.
  struct Local {
    Vectors keys[2], queries;
    Mixing mixings[2];
    Exchange exchanges[kSubgroups];
  };

  template <class T>
  static STRATA_DEVICE void stage(Item item, T& target, const T& source) {
    for (int i = item.thread(); i < int(sizeof(T) / 16); i += kMaxThreads)
      item.stage(&as<Words<4>>(&target) + i, &as<Words<4>>(&source) + i);
  }

  // sums[t] += the sum over s <= t of left[s] * lower[t][s]
  static STRATA_DEVICE void add_mixed(Item item, Sums (&sums)[kChunkTiles], const uint16_t* left,
                                      const uint16_t (&lower)[kChunk][kChunkLine]) {
#pragma unroll
    for (int s = 0; s < kChunkTiles; ++s) {
      const auto operand = Tile::load(item, left + 16 * s, kLine);
#pragma unroll
      for (int t = s; t < kChunkTiles; ++t)
        Tile::multiply(item, sums[t], operand, Tile::load_right(item, &lower[16 * t][16 * s], kChunkLine));
    }
  }

  template <int Count, class Visit>
  static STRATA_DEVICE void for_each(Item item, Sums (&sums)[Count], Visit visit) {
#pragma unroll
    for (int i = 0; i < Count; ++i)
      Tile::for_each(item, sums[i], [&](float& sum, int row, int column) { visit(sum, row, 16 * i + column); });
  }

  STRATA_DEVICE void operator()(Item item) const {
    item.await_previous_kernel();
    Local& local = as<Local>(item.local_memory());
    Exchange& exchange = local.exchanges[item.thread() / kSubgroup];
    const int head = item.block_y(), key_head = head % op.key_heads, chunks = divide_up(op.tokens, kChunk);
    const int first = item.block_x() * kColumns + item.thread() / kSubgroup * 16;
    const ops::Segment segment = segment_of(op.batch, 0, op.tokens);
    float* const stored = state_of(op.state, op.batch, segment) + size_t(head * op.size + first) * op.size;
    const float scale = 1 / square_root(float(op.size));
    const int input_stride = (2 * op.key_heads + op.heads) * op.size;
    const auto stage_keys = [&](int chunk) {
      stage(item, local.keys[chunk % 2], pair(chunk, key_head).keys);
      stage(item, local.mixings[chunk % 2], mixing(chunk, head));
    };
    stage_keys(0);
    stage(item, local.queries, pair(0, key_head).queries);

    Sums state[kSize / 16] = {};
    if (segment.position)
      for_each(item, state, [&](float& x, int v, int k) { x = k < op.size ? stored[uint32_t(v * op.size + k)] : 0; });

    for (int chunk = 0; chunk < chunks; ++chunk) {
      const int start = chunk * kChunk, count = op.tokens - start;
      const Vectors& keys = local.keys[chunk % 2];
      const Mixing& mixed = local.mixings[chunk % 2];
      Sums recalled[kChunkTiles] = {}, out[kChunkTiles] = {}, written[kChunkTiles] = {};
      const float* const inputs = DeltaInputs(op, start, head).value + first;
      float* const outputs = values + (size_t(start) * op.heads + head) * op.size + first;
      float given[kChunkTiles * kOwned];
      int owned = 0;
      for_each(item, recalled, [&](float&, int v, int t) {
        given[owned++] = inputs[uint32_t(lesser(t, count - 1) * input_stride + v)];
      });
      for_each(item, state, [&](float& x, int v, int k) { exchange[v][k] = to_half(x); });
      item.await_staged();
      item.barrier();
      if (chunk + 1 < chunks) stage_keys(chunk + 1);

#pragma unroll 4
      for (int k = 0; k < op.size; k += 16) {
        const auto left = Tile::load(item, &exchange[0][k], kLine);
#pragma unroll
        for (int t = 0; t < kChunkTiles; ++t) {
          Tile::multiply(item, recalled[t], left, Tile::load_right(item, &keys.rows[16 * t][k], kLine));
          Tile::multiply(item, out[t], left, Tile::load_right(item, &local.queries.rows[16 * t][k], kLine));
        }
      }
      item.barrier();
      if (chunk + 1 < chunks) stage(item, local.queries, pair(chunk + 1, key_head).queries);

      // The exchange buffer now holds three things side by side: what T multiplies, U, and U decayed to the chunk's
      // end.
      owned = 0;
      for_each(item, recalled, [&](float& x, int v, int t) {
        exchange[v][t] = to_half(multiply_add(-mixed.from_start[t], x, given[owned++]));
      });
      item.subgroup_barrier();
      add_mixed(item, written, exchange[0], mixed.solver);
      for_each(item, written, [&](float& x, int v, int t) {
        const float to_end = mixed.to_end[t];
        exchange[v][kChunk + t] = to_half(x), exchange[v][2 * kChunk + t] = to_half(x * to_end);
      });
      item.subgroup_barrier();

      for_each(item, out, [&](float& x, int, int t) { x *= mixed.from_start[t]; });
      add_mixed(item, out, exchange[0] + kChunk, mixed.scores);
      const float decay = mixed.from_start[kChunk - 1];
      for_each(item, state, [&](float& x, int, int) { x *= decay; });
#pragma unroll 1
      for (int t = 0; t < kChunk; t += 16) {
        const auto left = Tile::load(item, &exchange[0][2 * kChunk + t], kLine);
#pragma unroll
        for (int k = 0; k < kSize / 16; ++k)
          Tile::multiply(item, state[k], left, Tile::load_transposed(item, &keys.rows[t][16 * k], kLine));
      }
      for_each(item, out, [&](float& x, int v, int t) {
        if (t < count) outputs[uint32_t(t * op.heads * op.size + v)] = scale * x;
      });
      item.subgroup_barrier();
    }
    for_each(item, state, [&](float& x, int v, int k) {
      if (k < op.size) stored[uint32_t(v * op.size + k)] = x;
    });
  }
};

struct GateHeadsKernel {
  static constexpr int kMaxThreads = 128, kHeads = kMaxThreads / kQuadsInBlock;
  ops::DeltaRule op;
  const float* values;

  STRATA_DEVICE void operator()(Item item) const {
    item.await_previous_kernel();
    const int row = item.block_x() * kHeads + item.thread() / kQuadsInBlock, token = row / op.heads,
              head = row % op.heads;
    gate_head(item, op, token, head, &as<Quad>(values + size_t(row) * op.size),
              &as<Quad>(DeltaInputs(op, token, head).gates), &as<Quad>(op.norm_weight), token < op.tokens);
  }
};

inline void chunked_delta_rule(Queue& queue, const ops::ChunkedDeltaRule& chunked) {
  using Prepare = PrepareChunksKernel;
  using Scan = ScanChunksKernel;
  using Gate = GateHeadsKernel;
  static_assert(sizeof(Scan::Local) <= kMaxLocalBytes);
  const ops::DeltaRule& op = chunked.recur;
  const DeltaChunks chunks{op, chunked.scratch};
  launch(queue, {op.key_heads, divide_up(op.tokens, ops::kDeltaRun), Prepare::kMaxThreads, sizeof(Prepare::Local)},
         Prepare{chunks});
  launch(queue, {op.size / Scan::kColumns, op.heads, Scan::kMaxThreads, sizeof(Scan::Local)},
         Scan{chunks, chunked.values});
  launch(queue, {divide_up(op.tokens * op.heads, Gate::kHeads), 1, Gate::kMaxThreads}, Gate{op, chunked.values});
}

}  // namespace strata

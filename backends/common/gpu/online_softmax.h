// One warp's part of flash attention: its queries' scores for a KV tile, their online softmax, and the weighted values.
#pragma once

#include <type_traits>

#include "gpu/attention_splits.h"

namespace strata {

// A `query` here is a number below Shape::kWarpQueries. A whole warp makes each call.
template <class Shape>
class OnlineSoftmax {
  using Tile = typename Shape::Tile;
  using Rows = typename Shape::Rows;
  static constexpr int kTiles = Shape::kWarpTiles, kPositionTiles = Shape::kPositions / 16;
  static constexpr int kValueTiles = Shape::kValueSize / 16;

 public:
  // The scores of one KV tile.
  struct Scores {
    typename Rows::Values tiles[kTiles][kPositionTiles];
  };

  STRATA_DEVICE OnlineSoftmax(Item item, typename Rows::Scratch& scratch) : item_(item), scratch_(scratch) { clear(); }

  STRATA_DEVICE void clear() {
#pragma unroll
    for (int t = 0; t < kTiles; ++t) {
#pragma unroll
      for (auto& tile : sums_[t]) tile = {};
#pragma unroll
      for (int r = 0; r < Rows::kRows; ++r) top_[t][r] = kLowestFloat, total_[t][r] = 0;
    }
  }

  STRATA_DEVICE void score(Scores& scores, const uint16_t* queries, const uint16_t* keys) const {
    constexpr int kLine = Shape::kKeyLine;
    typename Tile::Sums products[kTiles][kPositionTiles] = {};
#pragma unroll
    for (int at = 0; at < Shape::kKeySize; at += 16) {
      typename Tile::Operand left[kTiles];
#pragma unroll
      for (int t = 0; t < kTiles; ++t) left[t] = Tile::load(item_, queries + 16 * t * kLine + at, kLine);
#pragma unroll
      for (int p = 0; p < kPositionTiles; ++p) {
        const auto right = Tile::load_right(item_, keys + 16 * p * kLine + at, kLine);
#pragma unroll
        for (int t = 0; t < kTiles; ++t) Tile::multiply(item_, products[t][p], left[t], right);
      }
    }
#pragma unroll
    for (int t = 0; t < kTiles; ++t)
#pragma unroll
      for (int p = 0; p < kPositionTiles; ++p) scores.tiles[t][p] = Rows::read(item_, products[t][p], scratch_);
  }

  // Hides all but the `width` positions of the tile that come before end_of(query). Their weights become exactly zero.
  template <class EndOf>
  STRATA_DEVICE void mask(Scores& scores, uint32_t width, EndOf end_of) const {
#pragma unroll
    for (int t = 0; t < kTiles; ++t)
#pragma unroll
      for (int r = 0; r < Rows::kRows; ++r) {
        const int last = end_of(16 * t + Rows::row(item_, r)) - 1;
        for_each_score(scores, t, r, [&](float& score, int position) {
          if (uint32_t(last - position) >= width) score = -__builtin_huge_valf();
        });
      }
  }

  STRATA_DEVICE void add(Scores& scores, const uint16_t* values) {
#pragma unroll
    for (int t = 0; t < kTiles; ++t) raise_top(scores, t);
#pragma unroll
    for (int p = 0; p < kPositionTiles; ++p) {
      static_assert(kTiles == 1 || std::is_empty_v<typename Rows::Scratch>, "the scratch holds one operand");
      typename Tile::Operand weights[kTiles];
#pragma unroll
      for (int t = 0; t < kTiles; ++t) weights[t] = exponentiate(scores.tiles[t][p], t);
#pragma unroll
      for (int v = 0; v < kValueTiles; ++v) {
        const auto right = Tile::load_transposed(item_, values + 16 * (p * Shape::kValueLine + v), Shape::kValueLine);
#pragma unroll
        for (int t = 0; t < kTiles; ++t) Tile::multiply(item_, sums_[t][v], weights[t], right);
      }
    }
  }

  // Writes each query's partial result to partial_of(query), unless that is null. With `merges`, the result of earlier
  // splits lies there, and this one is merged into it.
  template <class PartialOf>
  STRATA_DEVICE void store(bool merges, PartialOf partial_of) {
    struct alignas(4 * Rows::kAdjacent) Adjacent {
      float at[Rows::kAdjacent];
    };
#pragma unroll
    for (int t = 0; t < kTiles; ++t)
#pragma unroll
      for (int r = 0; r < Rows::kRows; ++r) {
        float* const partial = partial_of(16 * t + Rows::row(item_, r));
        const bool has_earlier = partial && merges;
        const Quad earlier = has_earlier ? as<Quad>(partial + Shape::kValueSize) : Quad{{kLowestFloat}};
        const Merge merge(earlier.at[0], top_[t][r]);
        const float total = merge(earlier.at[1], sum_lanes(item_, total_[t][r], Rows::kRowLanes));
        item_.subgroup_barrier();  // every lane of the row has read `earlier`
        if (partial && Rows::column(item_, 0) == 0) as<Quad>(partial + Shape::kValueSize) = {{merge.top, total}};

        Adjacent values[kValueTiles][Rows::kColumns / Rows::kAdjacent] = {};
        const auto for_each_place = [&](int v, auto visit) {
#pragma unroll
          for (int c = 0; c < Rows::kColumns; c += Rows::kAdjacent)
            visit(values[v][c / Rows::kAdjacent], as<Adjacent>(partial + 16 * v + Rows::column(item_, c)));
        };
        if (has_earlier)
#pragma unroll
          for (int v = 0; v < kValueTiles; ++v)
            for_each_place(v, [](Adjacent& value, Adjacent& place) { value = place; });
#pragma unroll
        for (int v = 0; v < kValueTiles; ++v) {
          const auto own = Rows::read(item_, sums_[t][v], scratch_);
#pragma unroll
          for (int c = 0; c < Rows::kColumns; ++c) {
            float& value = values[v][c / Rows::kAdjacent].at[c % Rows::kAdjacent];
            value = merge(value, own.at[r][c]);
          }
          if (partial) for_each_place(v, [](Adjacent& value, Adjacent& place) { place = value; });
        }
      }
  }

 private:
  template <class Visit>
  STRATA_DEVICE void for_each_score(Scores& scores, int t, int r, Visit visit) const {
#pragma unroll
    for (int p = 0; p < kPositionTiles; ++p)
#pragma unroll
      for (int c = 0; c < Rows::kColumns; ++c) visit(scores.tiles[t][p].at[r][c], 16 * p + Rows::column(item_, c));
  }

  // Raises each query's maximum to cover the new scores, and rescales what it has accumulated.
  STRATA_DEVICE void raise_top(Scores& scores, int t) {
    float factors[Rows::kRows];
#pragma unroll
    for (int r = 0; r < Rows::kRows; ++r) {
      float top = top_[t][r];
      for_each_score(scores, t, r, [&](float score, int) { top = __builtin_fmaxf(top, score); });
      top = max_lanes(item_, top, Rows::kRowLanes);
      factors[r] = power_of_two(top_[t][r] - top);
      top_[t][r] = top, total_[t][r] *= factors[r];
    }
    Rows::scale(item_, sums_[t], factors, scratch_);
  }

  STRATA_DEVICE typename Tile::Operand exponentiate(typename Rows::Values& scores, int t) {
#pragma unroll
    for (int r = 0; r < Rows::kRows; ++r)
#pragma unroll
      for (float& score : scores.at[r]) total_[t][r] += score = power_of_two(score - top_[t][r]);
    return Rows::as_operand(item_, scores, scratch_);
  }

  Item item_;
  typename Rows::Scratch& scratch_;
  typename Tile::Sums sums_[kTiles][kValueTiles];
  float top_[kTiles][Rows::kRows];
  float total_[kTiles][Rows::kRows];  // of this lane's positions
};

}  // namespace strata

// Where the rows of compressed attention lie, which of them a token sees, and the RoPE on their tails.
#pragma once

#include "portable/batch.h"
#include "portable/kv_pages.h"
#include "portable/rope_table.h"

namespace strata {

constexpr int kRowSize = ops::kCompressedHeadSize, kIndexerSize = ops::kIndexerHeadSize;
// The factor on a normalised query: 1 / sqrt(kRowSize), and log2(e) so that exponentials are powers of two.
constexpr float kRowQueryScale = 0.0441941738f * 1.44269504f;
static_assert(kRowSize == 512);

STRATA_DEVICE uint64_t row_address(const ops::PagedRows& rows, int slot, uint32_t row) {
  const uint32_t last = (row + 1) * rows.ratio - 1, in_page = last % ops::kPageTokens / rows.ratio;
  return rows.pages[last / ops::kPageTokens * rows.stride + table_of(rows, slot)] + 2 * in_page * rows.size;
}

// Returns the number of rows whose groups are whole at a position.
constexpr int whole_rows(const ops::PagedRows& rows, int position) {
  return rows.pages ? (position + 1) / rows.ratio : 0;
}

// A token's rows as one list: those of its window, and then the compressed ones.
class SeenRows {
 public:
  STRATA_DEVICE SeenRows(const ops::CompressedAttention& op, int token) : op_(op) {
    const ops::Segment segment = segment_of(op.batch, token, op.tokens);
    slot_ = segment.slot, position = position_of(segment, token), in_window_ = lesser(position + 1, op.window_size);
    const int whole = whole_rows(op.compressed, position);
    if (op.selection.rows && whole > op.selection.most)
      selected_ = op.selection.rows + size_t(token) * op.selection.most;
    count = in_window_ + (selected_ ? op.selection.most : whole);
  }

  STRATA_DEVICE uint64_t address(int index) const {
    if (index < in_window_) return row_address(op_.window, slot_, position + 1 - in_window_ + index);
    return row_address(op_.compressed, slot_, selected_ ? selected_[index - in_window_] : index - in_window_);
  }

  int position, count;

 private:
  const ops::CompressedAttention& op_;
  const int32_t* selected_ = nullptr;
  int slot_, in_window_;
};

// RoPE at one position, on heads of `Size`.
template <int Size>
class TailRotation {
 public:
  STRATA_DEVICE TailRotation(const ops::TailRope& rope, int position)
      : angles_(rope.cos_sin, rope.coarse_cos_sin, rope.pairs, position), first_(Size - 2 * rope.pairs) {}

  // Rotates the pair that starts at element `at` of a head, if that is in the tail. A `direction` of -1 undoes it.
  STRATA_DEVICE void operator()(int at, float& a, float& b, float direction = 1) const {
    if (at < first_) return;
    const auto [cosine, sine] = angles_[(at - first_) / 2];
    CosSin{cosine, direction * sine}.rotate(a, b);
  }

 private:
  RopeRow angles_;
  int first_;
};

// Returns how many rows a token must choose among, or 0 if it sees them all.
STRATA_DEVICE int rows_to_select_from(const ops::SelectRows& op, int token) {
  const int whole = whole_rows(op.keys, position_of(segment_of(op.batch, token, op.tokens), token));
  return whole > op.selection.most ? whole : 0;
}

// Returns a token's row of op.scores.
constexpr uint32_t* scores_of(const ops::SelectRows& op, int token) {
  return op.scores + size_t(token % op.at_once) * (op.keys.capacity / op.keys.ratio);
}

}  // namespace strata

// Copies a tile of keys or values to shared memory as float16, while the block computes with the tile before it.
#pragma once

#include "gpu/kv_cache.h"
#include "portable/attention_mask.h"

namespace strata {

// The part of one KV head's cache that a block reads, in the indices of Splits.
struct KvRange {
  const ops::KvCache& kv;
  AttentionMask mask;
  uint32_t column;  // as page_of takes it
  int end;

  // Returns the page of the tile at `start`. Sparse attention gathers its rows from many.
  STRATA_DEVICE uint8_t* page(int start) const {
    return start < end && !mask.groups ? page_of(kv, column, start) : nullptr;
  }
};

// The constructor starts the copy. It is complete after `finish`, Item::await_staged and a barrier. A device without
// asynchronous copies holds the tile in registers until `finish`, which hides the latency as well.
template <class Shape, bool IsValues>
class KvTileCopy {
  static constexpr int kSize = IsValues ? Shape::kValueSize : Shape::kKeySize;
  static constexpr int kElementBytes = Shape::kIsInt8 ? 1 : 2, kElements = 16 / kElementBytes;
  // A thread copies the same 16 bytes of every kRowsAtOnce'th row.
  static constexpr int kRowThreads = kSize / kElements, kRowsAtOnce = Shape::kThreads / kRowThreads;
  static constexpr int kRounds = divide_up(Shape::kPositions, kRowsAtOnce);
  using Row = uint16_t[kSize + 8];

 public:
  STRATA_DEVICE KvTileCopy(Item item, const KvRange& range, int start, uint8_t* page, Row* tile)
      : row_(uint32_t(item.thread()) / kRowThreads),
        column_(uint32_t(item.thread()) % kRowThreads * kElements),
        tile_(start < range.end && (kRowsAtOnce <= Shape::kPositions || row_ < Shape::kPositions) ? tile : nullptr) {
    const int rows = range.end - start - row_;  // from this thread's first
    if (tile_ && page) {
      const KvRow first(page, kSize, Shape::kIsInt8, IsValues, start + row_);
      const auto load_row = [&](int i) { load(item, i, first, i * kRowsAtOnce * kSize + column_); };
      if (start + Shape::kPositions <= range.end)  // the usual case, which is compiled without a check for each row
        load_rows(Shape::kPositions, load_row);
      else
        load_rows(rows, load_row);
    } else if (tile_ && Shape::kWarpTiles == 1) {
      load_rows(rows, [&](int i) {
        const int position = range.mask.position(start + row_ + i * kRowsAtOnce);
        uint8_t* const own_page = page_of(range.kv, range.column, position);
        load(item, i, KvRow(own_page, kSize, Shape::kIsInt8, IsValues, position), column_);
      });
    }
  }

  STRATA_DEVICE void finish() const {
    if (!tile_) return;
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      if constexpr (Shape::kIsInt8) {
        target(i)[0] = dequantise_codes(held_[i][0], held_[i][1], from_half(scales_[i]));
        target(i)[1] = dequantise_codes(held_[i][2], held_[i][3], from_half(scales_[i]));
      } else if constexpr (!Shape::kCopiesAsynchronously) {
        *target(i) = held_[i];
      }
    }
  }

 private:
  STRATA_DEVICE Words<4>* target(int i) const { return &as<Words<4>>(&tile_[row_ + i * kRowsAtOnce][column_]); }

  STRATA_DEVICE void load(Item item, int i, KvRow source, uint32_t at) {
    if constexpr (Shape::kCopiesAsynchronously)
      item.stage(target(i), source.elements + kElementBytes * at);
    else
      held_[i] = as<Words<4>>(source.elements + kElementBytes * at);
    if constexpr (Shape::kIsInt8) scales_[i] = source.scales[at / ops::kActivationBlock];
  }

  // Rows past the end are zeroed, since a weight of zero would not cancel a stale NaN.
  template <class LoadRow>
  STRATA_DEVICE void load_rows(int rows, LoadRow load_row) {
#pragma unroll
    for (int i = 0; i < kRounds; ++i) {
      if (i * kRowsAtOnce < rows)
        load_row(i);
      else
        (Shape::kCopiesAsynchronously ? *target(i) : held_[i]) = {}, scales_[i] = 0;
    }
  }

  uint32_t row_, column_;
  Row* tile_;  // null if this thread has nothing to copy
  Words<4> held_[kRounds];
  uint32_t scales_[kRounds];
};

}  // namespace strata

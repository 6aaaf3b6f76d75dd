// The sizes of a block of flash attention, which follow from the head's size and the device's shared memory.
#pragma once

#include "gpu/sums_by_row.h"
#include "tile.h"

namespace strata {

// A warp takes `WarpTiles` tiles of 16 queries. With two, each load of a key or a value feeds twice the arithmetic.
template <int KeySize, int ValueSize, bool IsInt8, int WarpTiles = 1>
struct FlashShape {
  using Tile = Tiles<false>;
  using Rows = SumsByRow<Tile>;
  static constexpr int kKeySize = KeySize, kValueSize = ValueSize, kWarpTiles = WarpTiles;
  static constexpr int kWarps = 4, kThreads = kWarps * kSubgroup;
  static constexpr int kWarpQueries = 16 * WarpTiles, kQueries = kWarps * kWarpQueries;
  // Rows are padded by 16 bytes to avoid bank conflicts.
  static constexpr int kKeyLine = KeySize + 8, kValueLine = ValueSize + 8;
  // The rest go through registers, where int8 is also converted.
  static constexpr bool kIsInt8 = IsInt8, kCopiesAsynchronously = kStagesAsynchronously && !IsInt8;

  static constexpr bool fits(int queries, int positions, int bytes) {
    return 2 * (queries * kKeyLine + positions * (kKeyLine + kValueLine)) + kWarps * sizeof(typename Rows::Scratch) <=
           size_t(bytes);
  }
  // Large tiles need two blocks to share an SM, so that one's softmax runs beside the other's matrix products.
  static constexpr bool kHasRoom = ValueSize <= 128 && kStagesAsynchronously && fits(128, 64, kLargeLocalBytes / 2);
  static constexpr bool kAllowsTwoTiles = kHasRoom && !IsInt8;
  // The positions in a KV tile decide how a result rounds, so they are the same for any WarpTiles.
  static constexpr int kPositions = kHasRoom ? 64 : fits(64, 32, kLargeLocalBytes) ? 32 : 16;

  struct Local {
    uint16_t queries[kQueries][kKeyLine];
    uint16_t keys[kPositions][kKeyLine];
    uint16_t values[kPositions][kValueLine];
    typename Rows::Scratch scratch[kWarps];
  };
};

}  // namespace strata

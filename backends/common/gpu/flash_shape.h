// The sizes of a block of flash attention, which follow from the head's size and the device's shared memory.
#pragma once

#include "gpu/sums_by_row.h"
#include "tile.h"

namespace strata {

// A warp takes `WarpTiles` tiles of 16 queries. With two, each load of a key or a value feeds twice the arithmetic;
// that shape is for dense attention only.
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

  static constexpr int local_bytes(int queries, int positions) {
    return 2 * (queries * kKeyLine + positions * (kKeyLine + kValueLine)) + kWarps * sizeof(typename Rows::Scratch);
  }
  // Two blocks share an SM where they can, so that one's softmax runs beside the other's matrix products.
  static constexpr int kHalfAnSm = kLargeLocalBytes / 2 - 1024;
  static constexpr bool kAllowsTwoTiles =
      kCopiesAsynchronously && ValueSize <= 128 && local_bytes(32 * kWarps, 64) <= kHalfAnSm;

  // The positions in a KV tile. They decide how a result rounds, so they are the same for any WarpTiles.
  static constexpr int kPositions = kStagesAsynchronously && ValueSize <= 128 && local_bytes(32 * kWarps, 64) <= kHalfAnSm ? 64
                                    : local_bytes(16 * kWarps, 32) <= kLargeLocalBytes ? 32 : 16;
  // The KV tiles in shared memory. A second keeps more bytes in flight, which is what decode is bound by.
  static constexpr int kDepth =
      kCopiesAsynchronously && WarpTiles == 1 && local_bytes(kQueries, 2 * kPositions) <= kHalfAnSm ? 2 : 1;

  struct Local {
    uint16_t queries[kQueries][kKeyLine];
    uint16_t keys[kDepth][kPositions][kKeyLine];
    uint16_t values[kDepth][kPositions][kValueLine];
    typename Rows::Scratch scratch[kWarps];
  };
};

}  // namespace strata

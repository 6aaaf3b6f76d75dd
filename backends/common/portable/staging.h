// Cuts missed experts into the pieces of the pinned staging buffer, ops::Staging. Host and device both number the
// pieces by miss, part and offset.
#pragma once

#include "operations.h"
#include "portable/arithmetic.h"

namespace strata {

constexpr int pieces_of(const ops::Part& part) { return divide_up(int(part.nbytes), ops::kStagingPiece); }
constexpr int pieces_per_miss(const ops::Misses& misses) {
  return pieces_of(misses.parts[0]) + pieces_of(misses.parts[1]) + pieces_of(misses.parts[2]);
}

struct StagedPiece {
  const uint8_t* source;  // in the file's mapping
  uint8_t* target;        // in the expert's slot
  int bytes;
};

constexpr StagedPiece piece_of(const ops::Part& part, const int32_t* miss, int piece) {
  const int64_t offset = int64_t(piece) * ops::kStagingPiece;
  return {part.source + miss[0] * part.source_stride + offset, part.slab + miss[1] * part.slot_stride + offset,
          int(lesser<int64_t>(part.nbytes - offset, ops::kStagingPiece))};
}

constexpr StagedPiece locate_piece(const ops::Misses& misses, int piece) {
  const int32_t* const miss = misses.words + 1 + 2 * (piece / pieces_per_miss(misses));
  const int within = piece % pieces_per_miss(misses), gate = pieces_of(misses.parts[0]),
            up = pieces_of(misses.parts[1]);
  if (within < gate) return piece_of(misses.parts[0], miss, within);
  if (within < gate + up) return piece_of(misses.parts[1], miss, within - gate);
  return piece_of(misses.parts[2], miss, within - gate - up);
}

}  // namespace strata

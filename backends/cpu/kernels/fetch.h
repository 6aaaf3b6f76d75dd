// Fetches missed experts into their cache slots, by a parallel memcpy.
#pragma once

#include "kernels/parallel_for.h"
#include "operations.h"

namespace strata {

inline void fetch_misses(Queue& queue, const ops::Misses& misses) {
  if (!misses.blocks) return;
  for (const ops::Part& part : misses.parts) {
    if (!part.nbytes) continue;
    parallel_for(queue, misses.words[0] * part.nbytes, 1, [&](int64_t first, int64_t last) {
      for (int64_t bytes; first < last; first += bytes) {
        const int32_t* const miss = misses.words + 1 + first / part.nbytes * 2;
        const int64_t at = first % part.nbytes;
        bytes = std::min(part.nbytes - at, last - first);
        std::memcpy(part.slab + miss[1] * part.slot_stride + at, part.source + miss[0] * part.source_stride + at,
                    bytes);
      }
    });
  }
}

}  // namespace strata

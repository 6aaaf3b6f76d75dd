// Tests whether an expert is in a wave: the subset of a layer's experts that one launch computes.
#pragma once

#include "operations.h"
#include "primitives.h"

namespace strata {

STRATA_DEVICE bool is_in(const ops::Wave& wave, int expert) {
  const int rank = wave.ranks && expert >= 0 ? wave.ranks[expert] : expert;
  return rank >= wave.first && rank < wave.last;
}

}  // namespace strata

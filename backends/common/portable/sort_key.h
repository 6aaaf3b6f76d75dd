// Floats as unsigned integers that sort the same way, for integer reductions and radix select.
#pragma once

#include "primitives.h"

namespace strata {

// The two zeros get one key. A NaN sorts beyond the infinity of its sign.
STRATA_DEVICE uint32_t sort_key(float value) {
  const uint32_t bits = value == 0 ? 0 : to_bits(value);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

STRATA_DEVICE float from_sort_key(uint32_t key) { return from_bits(key >> 31 ? key & 0x7FFFFFFF : ~key); }

}  // namespace strata

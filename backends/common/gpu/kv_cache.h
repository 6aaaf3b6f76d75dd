// Loads and stores of the KV cache. Kernels see float16, whether it is stored as float16 or as int8 with scales.
#pragma once

#include "gpu/activations.h"
#include "portable/kv_pages.h"

namespace strata {

// Returns eight int8 codes as float16. A code placed in the mantissa of 2^15 becomes a float without a conversion.
STRATA_DEVICE Words<4> dequantise_codes(uint32_t low, uint32_t high, float scale) {
  const float offset = -(32768 + 128) * scale;
  const auto value = [&](int i) {
    const uint32_t placed = pick_bytes((i < 4 ? low : high) ^ 0x80808080, 0x47000000, 0x7404 | i % 4 << 4);
    return multiply_add(from_bits(placed), scale, offset);
  };
  Words<4> halves;
#pragma unroll
  for (int i = 0; i < 4; ++i) halves.word[i] = to_halves(value(2 * i), value(2 * i + 1));
  return halves;
}

// Copies eight elements of a row, from index `at` on, to shared memory as float16.
STRATA_DEVICE void stage_elements(Item item, KvRow row, bool is_int8, int at, void* local) {
  if (!is_int8) return item.stage(local, row.elements + 2 * at);
  const auto codes = as<Words<2>>(row.elements + at);
  as<Words<4>>(local) = dequantise_codes(codes[0], codes[1], from_half(row.scales[at / ops::kActivationBlock]));
}

// Eight neighbouring lanes quantise one block to int8 and store it. The whole warp must call.
STRATA_DEVICE void store_codes(Item item, KvRow row, int at, const Quad& values, bool active) {
  const QuadCodes quad = quantise_quad(item, values);
  if (!active) return;
  as<uint32_t>(row.elements + at) = quad.codes;
  if (at % ops::kActivationBlock == 0) row.scales[at / ops::kActivationBlock] = to_half(quad.scale);
}

}  // namespace strata

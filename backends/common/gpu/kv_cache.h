// Loads and stores of the KV cache. Kernels see float16, whether it is stored as float16 or as int8 with scales.
#pragma once

#include "gpu/activations.h"

namespace strata {

// Copies eight elements of `stored`, from index `at` on, to shared memory as float16.
STRATA_DEVICE void stage_run(Item item, const ops::KvTensor& stored, size_t at, void* local) {
  if (!stored.scales) return item.stage(local, stored.elements + 2 * at);
  const auto codes = as<Words<2>>(stored.elements + at);
  const float scale = from_half(stored.scales[at / ops::kActivationBlock]);
  const auto value = [&](int i) { return scale * float(int8_t(codes[i / 4] >> i % 4 * 8)); };
  Words<4> run;
#pragma unroll
  for (int i = 0; i < 4; ++i) run.word[i] = to_halves(value(2 * i), value(2 * i + 1));
  as<Words<4>>(local) = run;
}

// Eight neighbouring lanes quantise one block to int8 and store it. The whole warp must call.
STRATA_DEVICE void store_codes(Item item, const ops::KvTensor& stored, size_t at, const Quad& values, bool active) {
  const QuadCodes quad = quantise_quad(item, values);
  if (!active) return;
  as<uint32_t>(stored.elements + at) = quad.codes;
  if (at % ops::kActivationBlock == 0) stored.scales[at / ops::kActivationBlock] = to_half(quad.scale);
}

}  // namespace strata

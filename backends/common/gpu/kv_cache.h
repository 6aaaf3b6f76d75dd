// Attention's memory, which kernels see as float16 whichever way it is stored.
#pragma once

#include "gpu/activations.h"

namespace strata {

// Brings the eight elements from `at` on, in `stored`, to local memory.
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

// Eight neighbouring lanes store one block in 8 bits. The whole sub-group must call.
STRATA_DEVICE void store_codes(Item item, const ops::KvTensor& stored, size_t at, const Quad& values, bool active) {
  const QuadCodes quad = quantise_quad(item, values);
  if (!active) return;
  as<uint32_t>(stored.elements + at) = quad.codes;
  if (at % ops::kActivationBlock == 0) stored.scales[at / ops::kActivationBlock] = to_half(quad.scale);
}

}  // namespace strata

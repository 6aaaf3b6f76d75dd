// The kernels of one weight type, which the builder names as STRATA_TYPE.
#include "host/library.h"
#include "kernels/gemm_simd.h"
#include "kernels/gemv_portable.h"
#include "kernels/hyper_connections.h"

namespace strata {

template <class Type>
void dequantise(Queue& queue, const ops::Dequantise& op) {
  for_each_item(queue, op.rows, op.columns * sizeof(float), [&](int64_t row) {
    const uint8_t* const blocks = op.blocks + row * row_bytes<Type>(op.columns);
    float* const out = op.out + row * op.columns;
    if constexpr (kIsFloat<Type>) {
      for (int i = 0; i < op.columns; ++i) out[i] = op.scale * float_weight<Type>(blocks, i);
    } else {
      for (int first = 0; first < op.columns; first += kUnitWeights) {
        const Unit unit = decode_unit<Type>(blocks, first / kUnitWeights);
        for (int i = 0; i < kUnitWeights; ++i) out[first + i] = op.scale * unit.weight(i);
      }
    }
  });
}

template <class Type>
void list_kernels(std::vector<Entry>& entries) {
  entries.push_back(entry<ops::Dequantise, dequantise<Type>>("host"));
  entries.push_back(entry<ops::Gemv, gemv<Type, multiply_simd<Type>, kSimdTokens<Type>>>("simd"));
  entries.push_back(entry<ops::Gemv, gemv<Type, multiply_portable<Type>>>("portable"));
  if constexpr (kHasOctets<Type>) {
    entries.push_back(entry<ops::HyperDown, hyper_down<Type>>("host"));
    entries.push_back(entry<ops::HyperUp, hyper_up<Type>>("host"));
  }
}

void list_entries(std::vector<Entry>& entries) { list_kernels<STRATA_TYPE>(entries); }

}  // namespace strata

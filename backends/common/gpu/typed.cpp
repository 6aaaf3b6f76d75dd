// The kernels of one weight type, which the builder names as STRATA_TYPE.
#include "gpu/dequantise.h"
#include "gpu/gemm_float.h"
#include "gpu/gemm_quantised.h"
#include "gpu/gemv_float.h"
#include "gpu/gemv_portable.h"
#include "gpu/gemv_quantised.h"
#include "gpu/hyper_gemm.h"
#include "gpu/hyper_gemv.h"
#include "host/library.h"

namespace strata {

template <class Type>
void list_kernels(std::vector<Entry>& entries) {
  entries.push_back(entry<ops::Dequantise, DequantiseKernel<Type>::enqueue>("shared"));
  if constexpr (kIsFloat<Type>) {
    entries.push_back(entry<ops::Gemv, launch_gemv_for_batch<FloatGemv, Type>>("subgroup"));
    entries.push_back(entry<ops::Gemm, launch_float_gemm<Type>>("shared"));
  } else {
    entries.push_back(entry<ops::Gemv, launch_gemv_for_batch<QuantisedGemv, Type>>("subgroup"));
    entries.push_back(entry<ops::Gemm, launch_quantised_gemm<Type>>("shared"));
  }
  entries.push_back(entry<ops::Gemv, PortableGemv<Type>::enqueue>("portable"));
  if constexpr (kHasOctets<Type>) {
    entries.push_back(entry<ops::HyperDown, hyper_down<Type>>("shared"));
    entries.push_back(entry<ops::HyperUp, HyperUpKernel<Type>::enqueue>("shared"));
  }
  if constexpr (std::is_same_v<Type, BF16> || std::is_same_v<Type, Q8_0>) {
    entries.push_back(entry<ops::HyperDownGemm, HyperDownGemmKernel<Type>::enqueue>("shared"));
    entries.push_back(entry<ops::HyperUpGemm, HyperUpGemmKernel<Type>::enqueue>("shared"));
  }
}

void list_entries(std::vector<Entry>& entries) { list_kernels<STRATA_TYPE>(entries); }

}  // namespace strata

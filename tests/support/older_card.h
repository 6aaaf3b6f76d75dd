// Comes before every source that older_card.py builds, and makes Hopper's runtime answer as an older card's does.
// It is given OLDER_CAPABILITY (75), OLDER_SM_KIB and OLDER_BLOCK_KIB (shared memory for an SM, and for a block).
#pragma once

#include <cuda_runtime_api.h>

inline cudaError_t older_card_attribute(int* value, cudaDeviceAttr attribute, int device) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor:
      return *value = OLDER_CAPABILITY / 10, cudaSuccess;
    case cudaDevAttrComputeCapabilityMinor:
      return *value = OLDER_CAPABILITY % 10, cudaSuccess;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor:
      return *value = OLDER_SM_KIB * 1024, cudaSuccess;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin:
      return *value = OLDER_BLOCK_KIB * 1024, cudaSuccess;
    default:
      return cudaDeviceGetAttribute(value, attribute, device);
  }
}
#define cudaDeviceGetAttribute older_card_attribute

#ifdef __CUDACC__
#include <cuda_runtime.h>

#define OLDER_EXPORT extern "C" __attribute__((visibility("default")))

// The carve-out is a percentage of Hopper's 228 KiB, which the driver rounds up to a size that it has: 64 and 100 are.
template <class Function>
cudaError_t older_card_carve_out(Function* function) {
  return cudaFuncSetAttribute(function, cudaFuncAttributePreferredSharedMemoryCarveout, OLDER_SM_KIB * 100 / 228);
}

static long older_card_count = 0;

// It is never inlined, so that a test can find its name in the library.
template <class Kernel>
__attribute__((noinline)) cudaError_t older_card_launch(const cudaLaunchConfig_t* config, void (*function)(Kernel),
                                                        const Kernel& kernel) {
  static const cudaError_t carved = older_card_carve_out(function);
  if (carved != cudaSuccess) return carved;
  if (config->dynamicSmemBytes > OLDER_BLOCK_KIB * 1024) return cudaErrorInvalidValue;
  for (unsigned i = 0; i < config->numAttrs; ++i)
    if (config->attrs[i].id == cudaLaunchAttributeProgrammaticStreamSerialization) return cudaErrorNotSupported;
  __atomic_add_fetch(&older_card_count, 1, __ATOMIC_RELAXED);
  return cudaLaunchKernelEx(config, function, kernel);
}
#define cudaLaunchKernelEx older_card_launch

static __device__ int older_card_seen;
static __global__ void older_card_witness() {
#ifdef __CUDA_ARCH__
  older_card_seen = __CUDA_ARCH__;
#endif
}

OLDER_EXPORT long older_card_launches() { return older_card_count; }

// Returns __CUDA_ARCH__ as this library's code has it on the GPU, or minus CUDA's error.
OLDER_EXPORT int older_card_architecture() {
  int seen = 0;
  older_card_witness<<<1, 1>>>();
  const cudaError_t status = cudaMemcpyFromSymbol(&seen, older_card_seen, sizeof seen);
  return status == cudaSuccess ? seen : -int(status);
}

// Returns how many blocks with that much shared memory an SM holds, by the runtime's own count.
OLDER_EXPORT int older_card_occupancy(int kib) {
  int blocks = 0;
  older_card_carve_out(older_card_witness);
  cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, older_card_witness, 128, kib * 1024);
  return blocks;
}
#endif

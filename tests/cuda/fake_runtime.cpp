// Runs the CUDA plugin's queue against a runtime that reports what a given machine does, and prints the outcome.
// usage: fake_runtime READ_ONLY_SUPPORTED USES_HOST_PAGE_TABLES INTEGRATED READ_ONLY_WORKS
#include <cstdio>
#include <cstdlib>

#include "queue.h"

static bool read_only_supported, host_page_tables, integrated, read_only_works;
static cudaError_t last_error = cudaSuccess;
static int attempts = 0;

extern "C" {
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) {
  *value = which == cudaDevAttrHostRegisterReadOnlySupported            ? read_only_supported
           : which == cudaDevAttrPageableMemoryAccessUsesHostPageTables ? host_page_tables
                                                                        : which == cudaDevAttrIntegrated && integrated;
  return cudaSuccess;
}

// As cuda_runtime_api.h describes it, for memory that the CPU has mapped read-only.
cudaError_t cudaHostRegister(void*, size_t, unsigned flags) {
  ++attempts;
  if (!(flags & cudaHostRegisterReadOnly)) return host_page_tables ? cudaSuccess : last_error = cudaErrorInvalidValue;
  return read_only_supported && read_only_works ? cudaSuccess : last_error = cudaErrorNotSupported;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { return *free = 52, *total = 121, cudaSuccess; }
cudaError_t cudaHostGetDevicePointer(void** mapped, void* memory, unsigned) { return *mapped = memory, cudaSuccess; }
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
const char* cudaGetErrorString(cudaError_t) { return "an error"; }
cudaError_t cudaHostUnregister(void*) { return cudaSuccess; }
cudaError_t cudaSetDevice(int) { return cudaSuccess; }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t*, unsigned) { return cudaSuccess; }
cudaError_t cudaStreamDestroy(cudaStream_t) { return cudaSuccess; }
cudaError_t cudaStreamWaitEvent(cudaStream_t, cudaEvent_t, unsigned) { return cudaSuccess; }
}

int main(int, char** arguments) {
  for (bool* flag : {&read_only_supported, &host_page_tables, &integrated, &read_only_works})
    *flag = atoi(*++arguments);
  strata::Queue queue(0, 1, false, false);
  const bool is_registered = queue.register_host(&attempts, 4);
  printf("%d %d %d %zu\n", is_registered, attempts, last_error, queue.free_bytes());
}

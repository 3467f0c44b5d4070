// The CUDA runtime's errors and launches. Kernels are counted and never run.
// A call that is missing here reaches the real runtime, which fails for want of a driver.
#define _GNU_SOURCE
#include <dlfcn.h>

#include "stand_in.h"

SUCCEEDS(cudaGetLastError)
SUCCEEDS(cudaPeekAtLastError)

const char *cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    default: return "the simulated CUDA runtime does not support this call";
  }
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *symbol, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status) {
  *function = dlsym(RTLD_DEFAULT, symbol);
  if (status)
    *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

SUCCEEDS(__cudaPushCallConfiguration)
SUCCEEDS(__cudaPopCallConfiguration)
CREATES(__cudaGetKernel)
LAUNCHES(__cudaLaunchKernel)
LAUNCHES(cudaLaunchKernel)
LAUNCHES(cudaLaunchKernelExC)
SUCCEEDS(cudaFuncSetAttribute)

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *function) {
  int architecture = 10 * device_attribute(cudaDevAttrComputeCapabilityMajor);
  *attributes = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = device_attribute(cudaDevAttrMaxThreadsPerBlock),
      .maxDynamicSharedSizeBytes = device_attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
      .numRegs = 32,
      .ptxVersion = architecture,
      .binaryVersion = architecture,
  };
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int *blocks, const void *function, int threads, size_t shared_bytes, unsigned flags) {
  *blocks = device_attribute(cudaDevAttrMaxThreadsPerMultiProcessor) / threads;
  return cudaSuccess;
}

// The one device, with the properties of an H100 SXM.
#include "stand_in.h"

atomic_size_t simulated_launches;

// Distinct, so that handles can be keys. Nothing reads through one.
void *new_handle(void) {
  static atomic_uintptr_t count;
  return (void *)(4096 * ++count);
}

static const struct cudaDeviceProp H100 = {
    .name = "NVIDIA H100",  // Inductor has a data sheet of this name, and so asks no nvidia-smi.
    .major = 9,
    .minor = 0,
    .totalGlobalMem = DEVICE_BYTES,
    .totalConstMem = 64 << 10,
    .l2CacheSize = 50 << 20,
    .memoryBusWidth = 5120,
    .multiProcessorCount = 132,
    .warpSize = 32,
    .maxThreadsPerBlock = 1024,
    .maxThreadsPerMultiProcessor = 2048,
    .maxBlocksPerMultiProcessor = 32,
    .maxThreadsDim = {1024, 1024, 64},
    .maxGridSize = {INT32_MAX, 65535, 65535},
    .regsPerBlock = 65536,
    .regsPerMultiprocessor = 65536,
    .sharedMemPerBlock = 48 << 10,
    .sharedMemPerBlockOptin = 227 << 10,
    .sharedMemPerMultiprocessor = 228 << 10,
    .textureAlignment = 512,
    .unifiedAddressing = 1,
    .cooperativeLaunch = 1,
    .clusterLaunch = 1,
};

// The runtime and the driver number their attributes alike.
int device_attribute(int attribute) {
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return H100.major;
    case cudaDevAttrComputeCapabilityMinor: return H100.minor;
    case cudaDevAttrL2CacheSize: return H100.l2CacheSize;
    case cudaDevAttrGlobalMemoryBusWidth: return H100.memoryBusWidth;
    case cudaDevAttrMultiProcessorCount: return H100.multiProcessorCount;
    case cudaDevAttrWarpSize: return H100.warpSize;
    case cudaDevAttrMaxThreadsPerBlock: return H100.maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return H100.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return H100.maxBlocksPerMultiProcessor;
    case cudaDevAttrMaxBlockDimX ... cudaDevAttrMaxBlockDimZ:
      return H100.maxThreadsDim[attribute - cudaDevAttrMaxBlockDimX];
    case cudaDevAttrMaxGridDimX ... cudaDevAttrMaxGridDimZ:
      return H100.maxGridSize[attribute - cudaDevAttrMaxGridDimX];
    case cudaDevAttrMaxRegistersPerBlock: return H100.regsPerBlock;
    case cudaDevAttrMaxRegistersPerMultiprocessor: return H100.regsPerMultiprocessor;
    case cudaDevAttrMaxSharedMemoryPerBlock: return H100.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return H100.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return H100.sharedMemPerMultiprocessor;
    case cudaDevAttrUnifiedAddressing: return H100.unifiedAddressing;
    case cudaDevAttrCooperativeLaunch: return H100.cooperativeLaunch;
    case cudaDevAttrClusterLaunch: return H100.clusterLaunch;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 2619000;
    default: return 0;
  }
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
  *properties = H100;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
  *value = device_attribute(attribute);
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) { *count = 1; return cudaSuccess; }
cudaError_t cudaGetDevice(int *device) { *device = 0; return cudaSuccess; }
cudaError_t cudaSetDevice(int device) { return device ? cudaErrorInvalidDevice : cudaSuccess; }
cudaError_t cudaDriverGetVersion(int *version) { *version = CUDA_VERSION; return cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int *version) { *version = CUDART_VERSION; return cudaSuccess; }

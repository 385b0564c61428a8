// What a GPU says of itself, through the runtime, the driver and NVML.
#include <cstdio>
#include <cstring>

#include "devices.h"

namespace {

const int kKib = 1024;
const int kNvmlSuccess = 0;
const int kNvmlInvalidArgument = 2;

cudaDeviceProp properties_of_model() {
  const Model& model = settings().model;
  cudaDeviceProp gpu = {};
  std::strcpy(gpu.name, model.name);
  gpu.major = model.major;
  gpu.minor = model.minor;
  gpu.totalGlobalMem = model.memory_mib * kKib * kKib;
  gpu.multiProcessorCount = model.processors;
  gpu.maxThreadsPerMultiProcessor = model.threads_per_processor;
  gpu.maxBlocksPerMultiProcessor = model.threads_per_processor / 64;
  gpu.sharedMemPerBlockOptin = model.shared_kib * kKib;
  gpu.sharedMemPerMultiprocessor = (model.shared_kib + 1) * kKib;

  gpu.sharedMemPerBlock = 48 * kKib;
  gpu.warpSize = 32;
  gpu.regsPerBlock = 64 * kKib;
  gpu.regsPerMultiprocessor = 64 * kKib;
  gpu.maxThreadsPerBlock = 1024;
  gpu.maxThreadsDim[0] = 1024;
  gpu.maxThreadsDim[1] = 1024;
  gpu.maxThreadsDim[2] = 64;
  gpu.maxGridSize[0] = 2147483647;
  gpu.maxGridSize[1] = 65535;
  gpu.maxGridSize[2] = 65535;
  gpu.l2CacheSize = 50 * kKib * kKib;
  gpu.memoryBusWidth = 5120;
  gpu.unifiedAddressing = 1;
  gpu.cooperativeLaunch = 1;
  return gpu;
}

int attribute_of_model(cudaDeviceAttr attribute) {
  static const cudaDeviceProp gpu = properties_of_model();
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: return gpu.major;
    case cudaDevAttrComputeCapabilityMinor: return gpu.minor;
    case cudaDevAttrMultiProcessorCount: return gpu.multiProcessorCount;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return gpu.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return gpu.maxBlocksPerMultiProcessor;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return gpu.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return gpu.sharedMemPerMultiprocessor;
    case cudaDevAttrMaxSharedMemoryPerBlock: return gpu.sharedMemPerBlock;
    case cudaDevAttrWarpSize: return gpu.warpSize;
    case cudaDevAttrMaxRegistersPerBlock: return gpu.regsPerBlock;
    case cudaDevAttrMaxRegistersPerMultiprocessor: return gpu.regsPerMultiprocessor;
    case cudaDevAttrMaxThreadsPerBlock: return gpu.maxThreadsPerBlock;
    case cudaDevAttrMaxBlockDimX: return gpu.maxThreadsDim[0];
    case cudaDevAttrMaxBlockDimY: return gpu.maxThreadsDim[1];
    case cudaDevAttrMaxBlockDimZ: return gpu.maxThreadsDim[2];
    case cudaDevAttrMaxGridDimX: return gpu.maxGridSize[0];
    case cudaDevAttrMaxGridDimY: return gpu.maxGridSize[1];
    case cudaDevAttrMaxGridDimZ: return gpu.maxGridSize[2];
    case cudaDevAttrL2CacheSize: return gpu.l2CacheSize;
    case cudaDevAttrGlobalMemoryBusWidth: return gpu.memoryBusWidth;
    case cudaDevAttrUnifiedAddressing: return gpu.unifiedAddressing;
    case cudaDevAttrCooperativeLaunch: return gpu.cooperativeLaunch;
    case cudaDevAttrClockRate: return 1980000;  // kHz
    case cudaDevAttrMemoryClockRate: return 2619000;
    default: return 0;  // which says that the GPU lacks that feature
  }
}

}  // namespace

EXPORT cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int device) {
  if (cudaError_t error = start_runtime()) return error;
  *properties = properties_of_model();
  properties->pciBusID = gpu_of(device);  // by which a test can tell the GPUs apart
  properties->uuid.bytes[0] = gpu_of(device);
  return cudaSuccess;
}

EXPORT cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  *value = attribute_of_model(attribute);
  return start_runtime();
}

EXPORT CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  *value = attribute_of_model(cudaDeviceAttr(attribute));
  return CUDA_SUCCESS;
}

EXPORT cudaError_t cudaDeviceCanAccessPeer(int* can_access, int, int) {
  *can_access = 0;
  return cudaSuccess;
}

// NVML starts no driver, and sees every GPU of the machine.

EXPORT int nvmlDeviceGetCount_v2(unsigned* gpus) {
  *gpus = settings().gpus;
  return kNvmlSuccess;
}

EXPORT int nvmlDeviceGetHandleByIndex_v2(unsigned gpu, size_t* handle) {
  *handle = gpu + 1;
  return int(gpu) < settings().gpus ? kNvmlSuccess : kNvmlInvalidArgument;
}

EXPORT int nvmlDeviceGetName(size_t, char* name, unsigned size) {
  std::snprintf(name, size, "%s", settings().model.name);
  return kNvmlSuccess;
}

struct NvmlMemory {
  size_t total;
  size_t free;
  size_t used;
};

EXPORT int nvmlDeviceGetMemoryInfo(size_t, NvmlMemory* memory) {
  size_t total = properties_of_model().totalGlobalMem;
  *memory = {total, total, 0};
  return kNvmlSuccess;
}

EXPORT int nvmlDeviceGetComputeRunningProcesses(size_t, unsigned* processes, void*) {
  *processes = 0;
  return kNvmlSuccess;
}

EXPORT int nvmlSystemGetCudaDriverVersion(int* version) { return cudaDriverGetVersion(version); }

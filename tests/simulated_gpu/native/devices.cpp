#include "devices.h"

#include <pthread.h>

#include <cstdlib>
#include <mutex>
#include <sstream>
#include <vector>

namespace {

const int kMostDevices = 64;

// A process that is forked once the driver has started cannot use it.
enum { kNotStarted, kStarted, kStartedByParent } driver_state = kNotStarted;
std::vector<int>& visible_gpus = *new std::vector<int>;
bool has_context[kMostDevices];
thread_local int selected_device = 0;
thread_local cudaError_t last_error = cudaSuccess;

// As in NVIDIA's driver, the list ends before its first entry that names no GPU.
void read_visible_gpus() {
  const char* variable = std::getenv("CUDA_VISIBLE_DEVICES");
  if (!variable) {
    for (int gpu = 0; gpu < settings().gpus; gpu++) visible_gpus.push_back(gpu);
    return;
  }
  std::istringstream entries(variable);
  int gpu;
  char comma;
  while (entries >> gpu && gpu >= 0 && gpu < settings().gpus) {
    visible_gpus.push_back(gpu);
    entries >> comma;
  }
}

// The driver and the runtime give these errors the same numbers.
cudaError_t start_driver() {
  static std::once_flag once;
  std::call_once(once, [] {
    read_visible_gpus();
    driver_state = kStarted;
    pthread_atfork(nullptr, nullptr, [] { driver_state = kStartedByParent; });
  });
  if (driver_state != kStarted) return cudaErrorInitializationError;
  return visible_gpus.empty() ? cudaErrorNoDevice : cudaSuccess;
}

CUcontext context_of(int device) { return reinterpret_cast<CUcontext>(&has_context[device]); }

}  // namespace

cudaError_t remember(cudaError_t error) {
  if (error != cudaSuccess) last_error = error;
  return error;
}

cudaError_t start_runtime() {
  // A runtime works with every driver of its own major version, or of a later one.
  bool driver_is_too_old = settings().driver_version / 1000 < WHEEL_CUDA_VERSION / 1000;
  return remember(driver_is_too_old ? cudaErrorInsufficientDriver : start_driver());
}

cudaError_t start_context() {
  if (cudaError_t error = start_runtime()) return error;
  has_context[selected_device] = true;
  return cudaSuccess;
}

int current_device() { return selected_device; }

int current_gpu() { return gpu_of(selected_device); }

int gpu_of(int device) { return visible_gpus.at(device); }

EXPORT cudaError_t cudaGetDeviceCount(int* devices) {
  cudaError_t error = start_runtime();
  *devices = error ? 0 : visible_gpus.size();
  return error;
}

EXPORT cudaError_t cudaGetDevice(int* device) {
  *device = selected_device;
  return start_runtime();
}

EXPORT cudaError_t cudaSetDevice(int device) {
  if (cudaError_t error = start_runtime()) return error;
  if (device < 0 || device >= int(visible_gpus.size())) return remember(cudaErrorInvalidDevice);
  selected_device = device;
  return start_context();
}

EXPORT cudaError_t cudaPeekAtLastError() { return last_error; }

EXPORT cudaError_t cudaGetLastError() {
  cudaError_t error = last_error;
  last_error = cudaSuccess;
  return error;
}

EXPORT const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorInvalidValue: return "invalid argument";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInitializationError: return "initialization error";
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    case cudaErrorInsufficientDriver:
      return "CUDA driver version is insufficient for CUDA runtime version";
    case cudaErrorNoDevice: return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    default: return "unknown error";
  }
}

EXPORT const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }

EXPORT cudaError_t cudaDriverGetVersion(int* version) {
  *version = settings().driver_version;
  return cudaSuccess;
}

EXPORT cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = WHEEL_CUDA_VERSION;
  return cudaSuccess;
}

EXPORT CUresult cuInit(unsigned) { return CUresult(start_driver()); }

EXPORT CUresult cuDriverGetVersion(int* version) { return CUresult(cudaDriverGetVersion(version)); }

EXPORT CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = cudaGetErrorString(cudaError_t(error));
  return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGetCount(int* devices) {
  if (driver_state != kStarted) return CUDA_ERROR_NOT_INITIALIZED;
  *devices = visible_gpus.size();
  return CUDA_SUCCESS;
}

EXPORT CUresult cuDeviceGet(CUdevice* device, int index) {
  *device = index;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuCtxGetDevice(CUdevice* device) { return cuDeviceGet(device, selected_device); }

EXPORT CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = has_context[selected_device] ? context_of(selected_device) : nullptr;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  has_context[device] = true;
  *context = context_of(device);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = driver_state == kStarted && has_context[device];
  return CUDA_SUCCESS;
}

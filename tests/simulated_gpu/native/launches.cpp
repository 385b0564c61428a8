// Kernels. A launch is checked against the GPU's limits and counted, and computes nothing.
#include <dlfcn.h>
#include <unistd.h>

#include "devices.h"

namespace {

const int kMostThreads = 1024;
const int kRegisters = 32;  // that every kernel claims to need
const unsigned kMostBlocksInYAndZ = 65535;

struct Configuration {
  dim3 grid;
  dim3 block;
  size_t shared_bytes;
  cudaStream_t stream;
};

thread_local Configuration pushed;
char any_handle;  // its address stands for every module and function

bool fits_the_gpu(dim3 grid, dim3 block, size_t shared_bytes) {
  size_t threads = size_t(block.x) * block.y * block.z;
  if (threads == 0 || threads > kMostThreads) return false;
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return false;
  if (grid.y > kMostBlocksInYAndZ || grid.z > kMostBlocksInYAndZ) return false;
  return shared_bytes <= size_t(settings().model.shared_kib) * 1024;
}

}  // namespace

// The generated stubs of cuBLAS's products call this too.
EXPORT void simulator_launch() {
  if (settings().has_values && !is_inside_operator()) {
    fail("A kernel was launched outside every operator that is simulated, so it has no values.");
  }
  count(kLaunches);
}

// What nvcc makes of `kernel<<<grid, block>>>(...)`.

EXPORT void* __cudaRegisterFatBinary(void*) { return &any_handle; }

EXPORT unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared_bytes,
                                            cudaStream_t stream) {
  pushed = {grid, block, shared_bytes, stream};
  return 0;
}

EXPORT cudaError_t __cudaPopCallConfiguration(dim3* grid, dim3* block, size_t* shared_bytes,
                                              cudaStream_t* stream) {
  *grid = pushed.grid;
  *block = pushed.block;
  *shared_bytes = pushed.shared_bytes;
  *stream = pushed.stream;
  return cudaSuccess;
}

EXPORT cudaError_t __cudaGetKernel(const void** kernel, const void* function) {
  *kernel = function;
  return cudaSuccess;
}

EXPORT cudaError_t cudaLaunchKernel(const void*, dim3 grid, dim3 block, void**, size_t shared_bytes,
                                    cudaStream_t) {
  if (!fits_the_gpu(grid, block, shared_bytes)) return remember(cudaErrorInvalidConfiguration);
  simulator_launch();
  return cudaSuccess;
}

EXPORT cudaError_t __cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                                      size_t shared_bytes, cudaStream_t stream) {
  return cudaLaunchKernel(kernel, grid, block, arguments, shared_bytes, stream);
}

EXPORT cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* launch, const void* kernel,
                                       void** arguments) {
  return cudaLaunchKernel(kernel, launch->gridDim, launch->blockDim, arguments,
                          launch->dynamicSmemBytes, launch->stream);
}

EXPORT cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  int architecture = settings().model.kernels;
  *attributes = {};
  attributes->maxThreadsPerBlock = kMostThreads;
  attributes->numRegs = kRegisters;
  attributes->ptxVersion = architecture;
  attributes->binaryVersion = architecture;
  return cudaSuccess;
}

EXPORT cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int,
                                                                 size_t) {
  *blocks = 2;
  return cudaSuccess;
}

EXPORT cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int* blocks, const void* kernel, int threads, size_t shared_bytes, unsigned) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, kernel, threads, shared_bytes);
}

// Kernels that are compiled at run time, as Triton's are, go through the driver.

EXPORT cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                                    unsigned long long,
                                                    cudaDriverEntryPointQueryResult* result) {
  static void* driver = dlopen("libcuda.so.1", RTLD_LAZY);
  *function = dlsym(driver, name);
  if (result) {
    *result = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  }
  return cudaSuccess;
}

EXPORT CUresult cuModuleLoadData(CUmodule* module, const void*) {
  *module = reinterpret_cast<CUmodule>(&any_handle);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuModuleLoad(CUmodule* module, const char* path) {
  if (access(path, R_OK) != 0) return CUDA_ERROR_FILE_NOT_FOUND;
  return cuModuleLoadData(module, nullptr);
}

EXPORT CUresult cuModuleGetFunction(CUfunction* function, CUmodule, const char*) {
  *function = reinterpret_cast<CUfunction>(&any_handle);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  *value = 0;
  if (attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = kMostThreads;
  if (attribute == CU_FUNC_ATTRIBUTE_NUM_REGS) *value = kRegisters;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuLaunchKernel(CUfunction, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                               unsigned block_x, unsigned block_y, unsigned block_z,
                               unsigned shared_bytes, CUstream, void**, void**) {
  dim3 grid(grid_x, grid_y, grid_z);
  dim3 block(block_x, block_y, block_z);
  if (!fits_the_gpu(grid, block, shared_bytes)) return CUDA_ERROR_INVALID_VALUE;
  simulator_launch();
  count(kCompiledLaunches);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuLaunchKernelEx(const CUlaunchConfig* launch, CUfunction function,
                                 void** arguments, void** extra) {
  return cuLaunchKernel(function, launch->gridDimX, launch->gridDimY, launch->gridDimZ,
                        launch->blockDimX, launch->blockDimY, launch->blockDimZ,
                        launch->sharedMemBytes, launch->hStream, arguments, extra);
}

// Device memory, which is the host's. Without values no page of it is touched, so it costs nothing.
#include <sys/mman.h>

#include <cstring>
#include <map>
#include <mutex>

#include "devices.h"
#include "order.h"

namespace {

const size_t kGranularity = 2 << 20;  // of the memory that expandable segments map
const int kUnsetByte = 0xff;          // NaN in every floating type, so that reading it shows
const int kReadWrite = PROT_READ | PROT_WRITE;
const int kLazyPages = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

struct Region {
  size_t size;
  cudaMemoryType type;
};

std::mutex& mutex = *new std::mutex;
std::map<const char*, Region>& regions = *new std::map<const char*, Region>;
size_t used_bytes = 0;

size_t capacity() { return size_t(settings().model.memory_mib) << 20; }

bool take_capacity(size_t size) {
  std::lock_guard lock(mutex);
  if (used_bytes + size > capacity()) return false;
  used_bytes += size;
  return true;
}

void return_capacity(size_t size) {
  std::lock_guard lock(mutex);
  used_bytes -= size;
}

void add_region(void* start, size_t size, cudaMemoryType type) {
  std::lock_guard lock(mutex);
  regions[static_cast<char*>(start)] = {size, type};
}

// Returns the region's size.
size_t remove_region(void* start) {
  std::lock_guard lock(mutex);
  return regions.extract(static_cast<char*>(start)).mapped().size;
}

void* map_region(size_t size, int protection, cudaMemoryType type) {
  if (size == 0) return nullptr;
  void* start = mmap(nullptr, size, protection, kLazyPages, -1, 0);
  if (start == MAP_FAILED) fail("The host refuses " + std::to_string(size) + " bytes of addresses.");
  add_region(start, size, type);
  return start;
}

cudaMemoryType type_of(const void* pointer) {
  std::lock_guard lock(mutex);
  const char* address = static_cast<const char*>(pointer);
  auto next = regions.upper_bound(address);
  if (next == regions.begin()) return cudaMemoryTypeUnregistered;
  const auto& [start, region] = *std::prev(next);
  return address < start + region.size ? region.type : cudaMemoryTypeUnregistered;
}

bool is_on_device(const void* pointer) { return type_of(pointer) == cudaMemoryTypeDevice; }

bool is_pageable(const void* pointer) { return type_of(pointer) == cudaMemoryTypeUnregistered; }

void mark_unset(void* start, size_t size) {
  if (settings().has_values) std::memset(start, kUnsetByte, size);
}

// An operator must leave its arguments as they were, since Python computes it afterwards.
bool may_write_to_device() { return settings().has_values && !is_inside_operator(); }

}  // namespace

EXPORT cudaError_t cudaMalloc(void** start, size_t size) {
  if (cudaError_t error = start_context()) return error;
  if (!take_capacity(size)) return remember(cudaErrorMemoryAllocation);
  *start = map_region(size, kReadWrite, cudaMemoryTypeDevice);
  mark_unset(*start, size);
  return cudaSuccess;
}

EXPORT cudaError_t cudaFree(void* start) {
  if (!start) return start_context();
  host_waits_for_all();
  size_t size = remove_region(start);
  munmap(start, size);
  return_capacity(size);
  return cudaSuccess;
}

EXPORT cudaError_t cudaHostAlloc(void** start, size_t size, unsigned) {
  *start = map_region(size, kReadWrite, cudaMemoryTypeHost);
  return start_context();
}

EXPORT cudaError_t cudaFreeHost(void* start) {
  if (start) munmap(start, remove_region(start));
  return cudaSuccess;
}

EXPORT cudaError_t cudaHostRegister(void* start, size_t size, unsigned) {
  add_region(start, size, cudaMemoryTypeHost);
  return start_context();
}

EXPORT cudaError_t cudaHostUnregister(void* start) {
  remove_region(start);
  return cudaSuccess;
}

EXPORT cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = capacity();
  *free = capacity() - used_bytes;
  return start_context();
}

EXPORT cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* pointer) {
  attributes->type = type_of(pointer);
  attributes->device = current_device();
  attributes->devicePointer = const_cast<void*>(pointer);
  attributes->hostPointer = const_cast<void*>(pointer);
  return start_runtime();
}

// Triton asks only for the address on the device, to refuse a tensor that is on the host.
EXPORT CUresult cuPointerGetAttribute(void* address, CUpointer_attribute, CUdeviceptr pointer) {
  *static_cast<CUdeviceptr*>(address) = pointer;
  bool is_known = type_of(reinterpret_cast<void*>(pointer)) != cudaMemoryTypeUnregistered;
  return is_known ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

EXPORT cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                                   cudaStream_t stream) {
  count(kLaunches);
  // CUDA has finished with pageable memory when the call returns, so no stream can race for it.
  if (!is_pageable(from)) note_access("a copy", from, size, Use::kRead, stream);
  if (!is_pageable(to)) note_access("a copy", to, size, Use::kWrite, stream);
  if (is_on_device(to)) {
    if (may_write_to_device()) std::memmove(to, from, size);
  } else if (settings().has_values || !is_on_device(from)) {
    std::memmove(to, from, size);
  } else {
    std::memset(to, 0, size);
  }
  return cudaSuccess;
}

EXPORT cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, size, kind, nullptr);
  return cudaStreamSynchronize(nullptr);
}

EXPORT cudaError_t cudaMemsetAsync(void* start, int byte, size_t size, cudaStream_t stream) {
  count(kLaunches);
  note_access("a memset", start, size, Use::kWrite, stream);
  if (may_write_to_device()) std::memset(start, byte, size);
  return cudaSuccess;
}

// Expandable segments reserve addresses, and map memory into them piece by piece.

EXPORT CUresult cuMemGetAllocationGranularity(size_t* granularity, const CUmemAllocationProp*,
                                              CUmemAllocationGranularity_flags) {
  *granularity = kGranularity;
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemAddressReserve(CUdeviceptr* start, size_t size, size_t, CUdeviceptr,
                                    unsigned long long) {
  *start = reinterpret_cast<CUdeviceptr>(map_region(size, PROT_NONE, cudaMemoryTypeDevice));
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemAddressFree(CUdeviceptr start, size_t) {
  return CUresult(cudaFreeHost(reinterpret_cast<void*>(start)));
}

EXPORT CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, size_t size,
                            const CUmemAllocationProp*, unsigned long long) {
  *handle = size;  // which is all that releasing it needs
  return take_capacity(size) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

EXPORT CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  return_capacity(handle);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemMap(CUdeviceptr start, size_t size, size_t, CUmemGenericAllocationHandle,
                         unsigned long long) {
  mprotect(reinterpret_cast<void*>(start), size, kReadWrite);
  mark_unset(reinterpret_cast<void*>(start), size);
  return CUDA_SUCCESS;
}

EXPORT CUresult cuMemUnmap(CUdeviceptr start, size_t size) {
  mmap(reinterpret_cast<void*>(start), size, PROT_NONE, kLazyPages | MAP_FIXED, -1, 0);
  return CUDA_SUCCESS;
}

// The calls of cuBLAS, cuDNN and NVRTC whose answers torch reads. Their other calls are stubs.
//
// The wheels have no headers for these libraries, so the constants are spelled out here.
#include <cstdint>
#include <cstring>

#include "common.h"

namespace {

const int kSuccess = 0;
const size_t kHeuristicResultBytes = 96;

// Of cudnnBackendDescriptorType_t.
const int kExecutionPlan = 5;

// Of cudnnBackendAttributeType_t.
const int kInteger = 3;
const int kNumericalNote = 11;
const int kDescriptor = 15;
const int kBehaviorNote = 19;
const int kInteger32 = 23;
const int kCharacter = 24;

// Of cudnnBackendAttributeName_t.
const int kHeuristicResults = 202;
const int kEngineOfConfiguration = 300;
const int kConfigurationOfPlan = 401;

// There is one engine for every graph. It has no notes, no knobs and no workspace.
int elements_of_attribute(int name, int type) {
  if (type == kDescriptor) {
    return name == kHeuristicResults || name == kEngineOfConfiguration ||
           name == kConfigurationOfPlan;
  }
  return type != kNumericalNote && type != kBehaviorNote && type != kCharacter;
}

int create_handle(void** handle) {
  *handle = new char;
  return kSuccess;
}

}  // namespace

EXPORT int cublasCreate_v2(void** handle) { return create_handle(handle); }

EXPORT int cublasLtCreate(void** handle) { return create_handle(handle); }

EXPORT size_t cublasLtGetVersion() { return WHEEL_CUDA_VERSION * 10; }

EXPORT int cublasLtMatmulAlgoGetHeuristic(void*, void*, void*, void*, void*, void*, void*, int,
                                          void* results, int* found) {
  std::memset(results, 0, kHeuristicResultBytes);
  *found = 1;
  return kSuccess;
}

EXPORT size_t cudnnGetVersion() { return WHEEL_CUDNN_VERSION; }

EXPORT size_t cudnnGetCudartVersion() { return WHEEL_CUDA_VERSION; }

EXPORT int cudnnGetProperty(int part, int* value) {
  const int parts[] = {WHEEL_CUDNN_VERSION / 10000, WHEEL_CUDNN_VERSION / 100 % 100,
                       WHEEL_CUDNN_VERSION % 100};
  *value = parts[part];
  return kSuccess;
}

EXPORT const char* cudnnGetErrorString(int) { return "simulated cuDNN error"; }

EXPORT void cudnnGetLastErrorString(char* text, size_t) { *text = '\0'; }

EXPORT int cudnnCreate(void** handle) { return create_handle(handle); }

EXPORT int cudnnGetStream(void*, cudaStream_t* stream) {
  *stream = nullptr;
  return kSuccess;
}

EXPORT int cudnnBackendCreateDescriptor(int type, void** descriptor) {
  if (type == kExecutionPlan) count(kCudnnPlans);
  return create_handle(descriptor);
}

EXPORT int cudnnBackendGetAttribute(void*, int name, int type, int64_t room, int64_t* elements,
                                    void* values) {
  if (elements) *elements = elements_of_attribute(name, type);
  if (!values || room == 0) return kSuccess;
  if (type == kInteger) *static_cast<int64_t*>(values) = 0;
  if (type == kInteger32) *static_cast<int32_t*>(values) = 0;
  return kSuccess;
}

// torch compiles its rarer operators when they are first used.

EXPORT int nvrtcVersion(int* major, int* minor) {
  *major = WHEEL_CUDA_VERSION / 1000;
  *minor = WHEEL_CUDA_VERSION % 1000 / 10;
  return kSuccess;
}

EXPORT int nvrtcGetCUBINSize(void*, size_t* size) {
  *size = 1;
  return kSuccess;
}

EXPORT int nvrtcGetPTXSize(void* program, size_t* size) { return nvrtcGetCUBINSize(program, size); }

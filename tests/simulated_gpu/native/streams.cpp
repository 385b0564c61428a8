// The runtime's streams and events.
#include <mutex>

#include "devices.h"
#include "order.h"

// The runtime's headers leave these two types for us to define.
struct CUstream_st {
  int priority;
};

struct CUevent_st {
  std::mutex mutex;  // NCCL's watchdog asks about events from a thread of its own
  Moment moment;
};

namespace {

// Nothing takes time here. A fixed figure makes an autotuner choose alike in every run.
const float kMillisecondsBetweenEvents = 10;

Moment recorded_by(cudaEvent_t event) {
  std::lock_guard lock(event->mutex);
  return event->moment;
}

}  // namespace

EXPORT cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int priority) {
  *stream = new CUstream_st{priority};
  return start_context();
}

EXPORT cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithPriority(stream, flags, 0);
}

EXPORT cudaError_t cudaStreamGetPriority(cudaStream_t stream, int* priority) {
  *priority = stream ? stream->priority : 0;
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  host_waits_for(moment_of(stream));
  return cudaSuccess;
}

EXPORT cudaError_t cudaDeviceSynchronize() {
  host_waits_for_all();
  return start_context();
}

EXPORT cudaError_t cudaStreamQuery(cudaStream_t stream) {
  return has_passed(moment_of(stream)) ? cudaSuccess : cudaErrorNotReady;
}

EXPORT cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  stream_waits_for(stream, recorded_by(event));
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

EXPORT cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                            unsigned long long*, cudaGraph_t*,
                                            const cudaGraphNode_t**, const cudaGraphEdgeData**,
                                            size_t*) {
  return cudaStreamIsCapturing(stream, status);
}

EXPORT cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  *event = new CUevent_st;
  return start_context();
}

EXPORT cudaError_t cudaEventCreate(cudaEvent_t* event) { return cudaEventCreateWithFlags(event, 0); }

EXPORT cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  std::lock_guard lock(event->mutex);
  event->moment = moment_of(stream);
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}

EXPORT cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  host_waits_for(recorded_by(event));
  return cudaSuccess;
}

EXPORT cudaError_t cudaEventQuery(cudaEvent_t event) {
  return has_passed(recorded_by(event)) ? cudaSuccess : cudaErrorNotReady;
}

EXPORT cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t, cudaEvent_t) {
  *milliseconds = kMillisecondsBetweenEvents;
  return cudaSuccess;
}

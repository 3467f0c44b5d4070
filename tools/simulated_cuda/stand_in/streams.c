// Streams and events. Nothing runs, so all is done at once, but a listener hears of each order.
#include "stand_in.h"

void (*simulated_listener)(int, const void *, const void *);
static atomic_size_t nanoseconds;

void tell(enum Call call, const void *stream, const void *event) {
  if (simulated_listener) simulated_listener(call, stream, event);
}

void take_seconds(double seconds) { nanoseconds += (size_t)(seconds * 1e9); }

cudaError_t cudaDeviceSynchronize(void) {
  tell(SYNC_DEVICE, NULL, NULL);
  return cudaSuccess;
}

// Streams

CREATES(cudaStreamCreate)
CREATES(cudaStreamCreateWithFlags)
CREATES(cudaStreamCreateWithPriority)
SUCCEEDS(cudaStreamDestroy)
SUCCEEDS(cudaStreamQuery)
SUCCEEDS(cudaThreadExchangeStreamCaptureMode)

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
                                     size_t *count) {
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  tell(SYNC_STREAM, stream, NULL);
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  tell(WAIT, stream, event);
  return cudaSuccess;
}

// Events. Each is the clock's reading when it was recorded.

cudaError_t cudaEventCreate(cudaEvent_t *event) {
  *event = calloc(1, sizeof(size_t));
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  return cudaEventCreate(event);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) { free(event); return cudaSuccess; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  *(size_t *)event = nanoseconds;
  tell(RECORD, stream, event);
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  return cudaEventRecord(event, stream);
}

// A query succeeds here at once, as it need not on a GPU, so it orders nothing.
SUCCEEDS(cudaEventQuery)

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  tell(SYNC_EVENT, NULL, event);
  return cudaSuccess;
}

// Callers divide by it, so it is a constant where the clock has stood still.
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  size_t passed = *(size_t *)end - *(size_t *)start;
  *milliseconds = passed ? passed / 1e6 : 1;
  return cudaSuccess;
}

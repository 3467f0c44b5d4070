// Device memory is address space of the host. A page costs nothing until it is touched.
#include <pthread.h>
#include <sys/mman.h>

#include "stand_in.h"

atomic_size_t simulated_reads;
// Short copies are real, since the compiler reads a graph's small constants back.
size_t simulated_copy_limit = 4096;

typedef struct Segment {
  char *start;
  size_t size;
  struct Segment *next;
} Segment;

static Segment *segments;
static size_t used;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static Segment **link_to(const char *pointer) {
  Segment **link = &segments;
  while (*link && !((*link)->start <= pointer && pointer < (*link)->start + (*link)->size))
    link = &(*link)->next;
  return link;
}

bool is_device_pointer(const void *pointer) {
  pthread_mutex_lock(&lock);
  bool found = *link_to(pointer);
  pthread_mutex_unlock(&lock);
  return found;
}

cudaError_t cudaMalloc(void **pointer, size_t size) {
  *pointer = NULL;
  if (!size) return cudaSuccess;
  pthread_mutex_lock(&lock);
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  char *start = MAP_FAILED;
  if (size <= DEVICE_BYTES - used) start = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (start != MAP_FAILED) {
    Segment *segment = malloc(sizeof *segment);
    *segment = (Segment){start, size, segments};
    segments = segment;
    used += size;
    *pointer = start;
  }
  pthread_mutex_unlock(&lock);
  return *pointer ? cudaSuccess : cudaErrorMemoryAllocation;
}

cudaError_t cudaFree(void *pointer) {
  pthread_mutex_lock(&lock);
  Segment **link = link_to(pointer), *segment = *link;
  bool valid = segment || !pointer;
  if (segment) {
    munmap(segment->start, segment->size);
    used -= segment->size;
    *link = segment->next;
    free(segment);
  }
  pthread_mutex_unlock(&lock);
  return valid ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
  *available = DEVICE_BYTES - used;
  *total = DEVICE_BYTES;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *out, const void *pointer) {
  *out = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
  if (is_device_pointer(pointer)) {
    out->type = cudaMemoryTypeDevice;
    out->devicePointer = (void *)pointer;
  }
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
  if (kind == cudaMemcpyDeviceToDevice) simulated_launches++;
  if (kind == cudaMemcpyDeviceToHost) simulated_reads++;
  if (size <= simulated_copy_limit || kind == cudaMemcpyHostToHost)
    memmove(to, from, size);
  else if (kind == cudaMemcpyDeviceToHost)
    memset(to, 0, size);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return cudaMemcpy(to, from, size, kind);
}

cudaError_t cudaMemset(void *to, int value, size_t size) {
  simulated_launches++;
  if (size <= simulated_copy_limit) memset(to, value, size);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) {
  return cudaMemset(to, value, size);
}

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned flags) {
  return posix_memalign(pointer, 4096, size) ? cudaErrorMemoryAllocation : cudaSuccess;
}

cudaError_t cudaFreeHost(void *pointer) { free(pointer); return cudaSuccess; }

SUCCEEDS(cudaHostRegister)
SUCCEEDS(cudaHostUnregister)

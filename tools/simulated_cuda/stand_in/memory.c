// Device memory and pinned memory are address space. A page costs nothing until it is touched.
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

typedef struct {
  Segment *segments;
  size_t used, capacity;
} Memory;

static Memory device = {.capacity = DEVICE_BYTES}, pinned = {.capacity = SIZE_MAX};
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static Segment **link_to(Memory *memory, const char *pointer) {
  Segment **link = &memory->segments;
  while (*link && !((*link)->start <= pointer && pointer < (*link)->start + (*link)->size))
    link = &(*link)->next;
  return link;
}

static bool has(Memory *memory, const void *pointer) {
  pthread_mutex_lock(&lock);
  bool found = *link_to(memory, pointer);
  pthread_mutex_unlock(&lock);
  return found;
}

static cudaError_t allocate(Memory *memory, void **pointer, size_t size) {
  *pointer = NULL;
  if (!size) return cudaSuccess;
  pthread_mutex_lock(&lock);
  int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  char *start = MAP_FAILED;
  if (size <= memory->capacity - memory->used)
    start = mmap(NULL, size, PROT_READ | PROT_WRITE, flags, -1, 0);
  if (start != MAP_FAILED) {
    Segment *segment = malloc(sizeof *segment);
    *segment = (Segment){start, size, memory->segments};
    memory->segments = segment;
    memory->used += size;
    *pointer = start;
  }
  pthread_mutex_unlock(&lock);
  return *pointer ? cudaSuccess : cudaErrorMemoryAllocation;
}

static cudaError_t release(Memory *memory, void *pointer) {
  pthread_mutex_lock(&lock);
  Segment **link = link_to(memory, pointer), *segment = *link;
  bool valid = segment || !pointer;
  if (segment) {
    munmap(segment->start, segment->size);
    memory->used -= segment->size;
    *link = segment->next;
    free(segment);
  }
  pthread_mutex_unlock(&lock);
  return valid ? cudaSuccess : cudaErrorInvalidValue;
}

bool is_device_pointer(const void *pointer) { return has(&device, pointer); }
size_t simulated_pinned_bytes(void) { return pinned.used; }

cudaError_t cudaMalloc(void **pointer, size_t size) { return allocate(&device, pointer, size); }
cudaError_t cudaFree(void *pointer) { return release(&device, pointer); }
cudaError_t cudaFreeHost(void *pointer) { return release(&pinned, pointer); }

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned flags) {
  return allocate(&pinned, pointer, size);
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
  *available = DEVICE_BYTES - device.used;
  *total = DEVICE_BYTES;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *out, const void *pointer) {
  *out = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
  if (is_device_pointer(pointer)) {
    out->type = cudaMemoryTypeDevice;
    out->devicePointer = (void *)pointer;
  } else if (has(&pinned, pointer)) {
    out->type = cudaMemoryTypeHost;
    out->hostPointer = (void *)pointer;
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
  bool is_to_host = kind == cudaMemcpyDeviceToHost;
  if (kind == cudaMemcpyDeviceToDevice || !has(&pinned, is_to_host ? to : from))
    return cudaMemcpy(to, from, size, kind);
  take_seconds(size / BUS_BYTES_A_SECOND);
  // Filling it with zeros would take the memory that is only simulated.
  return size <= simulated_copy_limit ? cudaMemcpy(to, from, size, kind) : cudaSuccess;
}

cudaError_t cudaMemset(void *to, int value, size_t size) {
  simulated_launches++;
  if (size <= simulated_copy_limit) memset(to, value, size);
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t stream) {
  return cudaMemset(to, value, size);
}

SUCCEEDS(cudaHostRegister)
SUCCEEDS(cudaHostUnregister)

// What the parts of the stand-in share. Together they make one library, named as the driver is.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define DEVICE_BYTES ((size_t)81079 << 20)

// Python reaches these through ctypes.
extern atomic_size_t simulated_launches;
extern atomic_size_t simulated_reads;  // Copies from the device to the host.
extern size_t simulated_copy_limit;    // Longer copies and fills leave memory untouched.

// What orders work across streams, as `ordering.py` is told of it.
enum Call { RECORD, WAIT, SYNC_EVENT, SYNC_STREAM, SYNC_DEVICE };
void tell(enum Call call, const void *stream, const void *event);

// The simulated clock moves only for copies over the bus and for half-precision matmuls.
#define BUS_BYTES_A_SECOND 25e9
#define MULTIPLICATIONS_A_SECOND 300e12
void take_seconds(double seconds);

int device_attribute(int attribute);
bool is_device_pointer(const void *pointer);
void *new_handle(void);

// Calls whose arguments do not matter. The assembler name avoids a clash with the prototype.
// Zero is success in every CUDA library.
#define STUB(name, body)              \
  int stub_##name() __asm__(#name);   \
  int stub_##name() { body; return 0; }
#define SUCCEEDS(name) STUB(name, )
#define LAUNCHES(name) STUB(name, simulated_launches++)

// Calls that write a handle through their first argument.
#define CREATES(name)                            \
  int stub_##name(void **handle) __asm__(#name); \
  int stub_##name(void **handle) { *handle = new_handle(); return 0; }

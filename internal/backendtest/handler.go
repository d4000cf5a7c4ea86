package backendtest

/*
#include <stddef.h>
#include <stdint.h>

// These are the leading fields of the structs of XLA's foreign function interface.
typedef struct { size_t size; void* extension; int major, minor; } version;
typedef struct { size_t size; version version; } metadata;
typedef struct { size_t size; int type; void* next; metadata* metadata; } extension;
typedef struct { size_t size; void* extension; int dtype; float* data; int64_t rank, *dims; } buffer;
typedef struct { size_t size; void* extension; int64_t count; int* types; buffer** items; } buffers;
typedef struct { size_t size; extension* extension; void *api, *context; int stage; buffers args, results; } frame;

static int calls;
static int call_count(void) { return __atomic_load_n(&calls, __ATOMIC_SEQ_CST); }

static void* matmul(frame* call) {
  enum { asks_for_metadata = 1 };
  if (call->extension && call->extension->type == asks_for_metadata) {
    call->extension->metadata->version.major = 0;
    call->extension->metadata->version.minor = 1;
    return NULL;
  }
  const buffer *x = call->args.items[0], *y = call->args.items[1];
  const int64_t inner = x->dims[1], columns = y->dims[1];
  for (int64_t i = 0; i < x->dims[0] * columns; i++) {
    float sum = 0;
    for (int64_t k = 0; k < inner; k++) sum += x->data[i / columns * inner + k] * y->data[k * columns + i % columns];
    call->results.items[0]->data[i] = sum;
  }
  __atomic_add_fetch(&calls, 1, __ATOMIC_SEQ_CST);
  return NULL;
}

static void* matmul_handler(void) { return matmul; }
*/
import "C"

import "unsafe"

// MatMulHandler returns a handler for a custom call that multiplies two float32 matrices.
func MatMulHandler() unsafe.Pointer { return C.matmul_handler() }

// MatMulCalls counts the matmuls that the handler has done.
func MatMulCalls() int { return int(C.call_count()) }

// Go cannot call a C function pointer, so every PJRT call goes through these functions.
#pragma once

#include <stdlib.h>
#include <string.h>

#include "include/pjrt_c_api.h"

// Our header is that of the CPU plugin, and other plugins are newer. A struct only ever grows at
// its end, where zero means that a new field is not used, and a plugin accepts one that is larger
// than it knows. So each is passed with this many zeros after it, and then suits any version.
enum { SPARE_BYTES = 256, MOST_ARGUMENT_BYTES = 512 };

static inline PJRT_Error* invoke_as_is(void* function, void* args) {
  return ((PJRT_Error * (*)(void*)) function)(args);
}

// Every struct of arguments begins with its own size.
static inline PJRT_Error* invoke(void* function, void* args) {
  size_t grown[(MOST_ARGUMENT_BYTES + SPARE_BYTES) / sizeof(size_t)];
  const size_t size = *(size_t*)args;
  if (size > MOST_ARGUMENT_BYTES) abort();
  memcpy(grown, args, size);
  memset((char*)grown + size, 0, SPARE_BYTES);
  grown[0] = size + SPARE_BYTES;
  PJRT_Error* error = invoke_as_is(function, grown);
  grown[0] = size;
  memcpy(args, grown, size);
  return error;
}

static inline void invoke_void(void* function, void* args) { ((void (*)(void*))function)(args); }

static inline PJRT_Error* make_error(PJRT_CallbackError* maker, PJRT_Error_Code code,
                                     const char* message, size_t size) {
  return (*maker)(code, message, size);
}

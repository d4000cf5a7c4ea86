// Go cannot call a C function pointer, so every PJRT call goes through these functions.
#pragma once

#include <stdlib.h>

#include "include/pjrt_c_api.h"

static inline PJRT_Error* invoke(void* function, void* args) {
  return ((PJRT_Error * (*)(void*)) function)(args);
}

static inline void invoke_void(void* function, void* args) { ((void (*)(void*))function)(args); }

static inline PJRT_Error* make_error(PJRT_CallbackError* maker, PJRT_Error_Code code,
                                     const char* message, size_t size) {
  return (*maker)(code, message, size);
}

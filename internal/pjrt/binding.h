// Go cannot call a C function pointer, so every PJRT call goes through these two functions.
#pragma once

#include <stdlib.h>

#include "include/pjrt_c_api.h"

static inline PJRT_Error* invoke(void* function, void* args) {
  return ((PJRT_Error * (*)(void*)) function)(args);
}

static inline void invoke_void(void* function, void* args) { ((void (*)(void*))function)(args); }

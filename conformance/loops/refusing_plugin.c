// The CPU plugin, which can be told to refuse some launches or compiles.
#include <dlfcn.h>
#include <stdatomic.h>

#include "pjrt_c_api.h"

// Each lets `after` calls pass, and then refuses `count` of them.
typedef struct {
  atomic_int after, count;
} refusals;

refusals launches, compiles;

static PJRT_Api api;
static const PJRT_Api* cpu;

static int refuses(refusals* some) {
  return some->count > 0 && some->after-- <= 0 && some->count-- > 0;
}

// Only the plugin can make one of its errors, and it makes one for arguments of no size.
static PJRT_Error* execute(PJRT_LoadedExecutable_Execute_Args* args) {
  PJRT_LoadedExecutable_Execute_Args none = {0};
  return cpu->PJRT_LoadedExecutable_Execute(refuses(&launches) ? &none : args);
}

static PJRT_Error* compile(PJRT_Client_Compile_Args* args) {
  PJRT_Client_Compile_Args none = {0};
  return cpu->PJRT_Client_Compile(refuses(&compiles) ? &none : args);
}

const PJRT_Api* GetPjrtApi(void) {
  cpu = ((const PJRT_Api* (*)(void))dlsym(dlopen(CPU_PLUGIN, RTLD_NOW), "GetPjrtApi"))();
  api = *cpu;
  api.PJRT_LoadedExecutable_Execute = execute;
  api.PJRT_Client_Compile = compile;
  return &api;
}

// The CPU plugin, with the two things that only other plugins do: it meets the other ranks of a job
// on the store, and it compiles for a topology. Its figures are the CPU compiler's, and no TPU's.
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "pjrt_c_api.h"

static PJRT_Api api;
static const PJRT_Api* cpu;
static PJRT_Client* compiler;

static PJRT_Error* not_found(PJRT_Error_Code code, const char* message, size_t size) {
  if (code != PJRT_Error_Code_NOT_FOUND) abort();
  return NULL;
}

static PJRT_Error* create_client(PJRT_Client_Create_Args* args) {
  if (args->kv_put_callback) {
    const char* rank = getenv("RANK");
    PJRT_CallbackError maker = not_found;
    PJRT_KeyValueTryGetCallback_Args absent = {
        .key = "none", .key_size = 4, .callback_error = &maker};
    PJRT_KeyValuePutCallback_Args put = {
        .key = rank, .key_size = 1, .value = rank, .value_size = 1};
    PJRT_KeyValueGetCallback_Args get = {
        .key = *rank == '0' ? "1" : "0", .key_size = 1, .timeout_in_ms = 60000};
    args->kv_try_get_callback(&absent);
    args->kv_put_callback(&put);
    args->kv_get_callback(&get);
    if (!absent.value)
      fprintf(stderr, "rank %s heard from %.*s\n", rank, (int)get.value_size, get.value);
    get.value_deleter_callback(get.value);
  }
  return cpu->PJRT_Client_Create(args);
}

static PJRT_Error* succeed(void* args) { return NULL; }

static PJRT_Error* compile(PJRT_Compile_Args* args) {
  PJRT_Client_Compile_Args loaded = {PJRT_Client_Compile_Args_STRUCT_SIZE,
                                     NULL,
                                     compiler,
                                     args->program,
                                     args->compile_options,
                                     args->compile_options_size};
  PJRT_Error* error = cpu->PJRT_Client_Compile(&loaded);
  if (error) return error;
  PJRT_LoadedExecutable_GetExecutable_Args inner = {
      PJRT_LoadedExecutable_GetExecutable_Args_STRUCT_SIZE, NULL, loaded.executable};
  error = cpu->PJRT_LoadedExecutable_GetExecutable(&inner);
  args->executable = inner.executable;
  return error;
}

static PJRT_Error* initialize(PJRT_Plugin_Initialize_Args* args) {
  PJRT_NamedValue devices = {
      PJRT_NamedValue_STRUCT_SIZE, NULL,           "cpu_device_count", 16, PJRT_NamedValue_kInt64,
      .int64_value = 32,           .value_size = 1};
  PJRT_Client_Create_Args create = {PJRT_Client_Create_Args_STRUCT_SIZE, NULL, &devices, 1};
  PJRT_Error* error = cpu->PJRT_Client_Create(&create);
  compiler = create.client;
  return error;
}

const PJRT_Api* GetPjrtApi(void) {
  cpu = ((const PJRT_Api* (*)(void))dlsym(dlopen(CPU_PLUGIN, RTLD_NOW), "GetPjrtApi"))();
  api = *cpu;
  api.PJRT_Plugin_Initialize = initialize;
  api.PJRT_Client_Create = create_client;
  api.PJRT_TopologyDescription_Create = (PJRT_TopologyDescription_Create*)succeed;
  api.PJRT_TopologyDescription_Destroy = (PJRT_TopologyDescription_Destroy*)succeed;
  api.PJRT_Compile = compile;
  return &api;
}

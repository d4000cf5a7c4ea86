// The parts of XLA's foreign function interface that the handler uses. The plugin's wheel has no
// header for it. Fields are only ever added at the end of these structs.
#pragma once

#include <cstddef>
#include <cstdint>

namespace ffi {

constexpr int kMetadataExtension = 1;
constexpr int kFloat32 = 11, kFloat64 = 12, kComplex64 = 15, kBFloat16 = 16, kComplex128 = 18;
constexpr int kResourceExhausted = 8, kInternal = 13;

struct Extension;
struct Error;
struct Future;

// Most structs begin with their own size, and a list of extensions.
template <typename Self>
struct Versioned {
  size_t size = sizeof(Self);
  Extension* extension = nullptr;
};

struct Version : Versioned<Version> {
  int major, minor;
};
struct Metadata {
  size_t size;
  Version version;
};
struct Extension {
  size_t size;
  int type;
  Extension* next;
  Metadata* metadata;
};

struct Buffer : Versioned<Buffer> {
  int dtype;
  char* data;
  int64_t rank;
  const int64_t* dims;
};
struct Buffers : Versioned<Buffers> {
  int64_t count;
  int* types;
  Buffer** items;
};

struct Name {
  const char* text;
  size_t length;
};
// Each of our attributes is an array of int64.
struct Array {
  int dtype;
  size_t count;
  const int64_t* items;
};
struct Attributes : Versioned<Attributes> {
  int64_t count;
  int* types;
  Name** names;
  Array** items;
};

struct NewError : Versioned<NewError> {
  const char* message;
  int code;
};
struct Schedule : Versioned<Schedule> {
  void* context;
  void (*task)(void*);
  void* argument;
};
struct NewFuture : Versioned<NewFuture> {
  Future* future;
};
struct SetAvailable : Versioned<SetAvailable> {
  Future* future;
};
struct SetError : Versioned<SetError> {
  Future* future;
  Error* error;
};
struct DestroyError : Versioned<DestroyError> {
  Error* error;
};

struct Api : Versioned<Api> {
  Version version;
  const void* internal;
  Error* (*new_error)(NewError*);
  void* error_message;
  void (*destroy_error)(DestroyError*);
  void* unused[8];
  Error* (*schedule)(Schedule*);
  void* count_threads;
  Error* (*new_future)(NewFuture*);
  Error* (*set_available)(SetAvailable*);
  Error* (*set_error)(SetError*);
};

struct Frame : Versioned<Frame> {
  const Api* api;
  void* context;
  int stage;
  Buffers arguments, results;
  Attributes attributes;
  // A handler that returns before its work has ended sets this.
  Future* future;
};

}  // namespace ffi

// The calls into oneDNN. It is opened at run time, so its C interface, version 3, is declared here.
#include "library.h"

#include <dlfcn.h>

#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <string>

#include "onednn.h"

namespace onednn {

struct Memory {
  int id;
  const void* layout;
  void* data;
};

namespace {

constexpr int kOutOfMemory = 1, kCPU = 1, kInOrder = 1, kCallersScratch = 1;
constexpr int kBFloat16 = 2, kFloat32 = 3, kAnyLayout = 1, kACB = 15, kACDB = 22, kACDEB = 33;
constexpr int kForTraining = 64, kDirect = 1, kLayoutOfArgument = 255;
constexpr int kAVX512WithBFloat16 = 0xe7;
constexpr int kSource = 1, kDestination = 17, kWeight = 33, kScratch = 80;
constexpr int kSourceGradient = 129, kDestinationGradient = 145, kWeightGradient = 161;
constexpr size_t kAlignment = 64;

using In = const void*;
using Out = void**;
using Dims = const int64_t*;
struct Binding {
  int id;
  void* memory;
};

#define FUNCTIONS(X)                                                                              \
  X(int, dnnl_engine_create, Out, int, size_t)                                                    \
  X(int, dnnl_stream_create, Out, In, unsigned)                                                   \
  X(int, dnnl_stream_destroy, void*)                                                              \
  X(int, dnnl_get_effective_cpu_isa)                                                              \
  X(int, dnnl_memory_desc_create_with_strides, Out, int, Dims, int, Dims)                         \
  X(int, dnnl_memory_desc_create_with_tag, Out, int, Dims, int, int)                              \
  X(int, dnnl_memory_desc_equal, In, In)                                                          \
  X(size_t, dnnl_memory_desc_get_size, In)                                                        \
  X(int, dnnl_memory_desc_destroy, void*)                                                         \
  X(int, dnnl_memory_create, Out, In, In, void*)                                                  \
  X(int, dnnl_memory_destroy, void*)                                                              \
  X(int, dnnl_primitive_attr_create, Out)                                                         \
  X(int, dnnl_primitive_attr_set_scratchpad_mode, void*, int)                                     \
  X(int, dnnl_reorder_primitive_desc_create, Out, In, In, In, In, In)                             \
  X(int, dnnl_matmul_primitive_desc_create, Out, In, In, In, In, In, In)                          \
  X(int, dnnl_convolution_forward_primitive_desc_create, Out, In, int, int, In, In, In, In, Dims, \
    Dims, Dims, Dims, In)                                                                         \
  X(int, dnnl_convolution_backward_data_primitive_desc_create, Out, In, int, In, In, In, Dims,    \
    Dims, Dims, Dims, In, In)                                                                     \
  X(int, dnnl_convolution_backward_weights_primitive_desc_create, Out, In, int, In, In, In, In,   \
    Dims, Dims, Dims, Dims, In, In)                                                               \
  X(In, dnnl_primitive_desc_query_md, In, int, int)                                               \
  X(int, dnnl_primitive_desc_destroy, void*)                                                      \
  X(int, dnnl_primitive_create, Out, In)                                                          \
  X(int, dnnl_primitive_execute, In, In, int, const Binding*)                                     \
  X(int, dnnl_primitive_destroy, void*)                                                           \
  X(int, dnnl_sgemm, char, char, int64_t, int64_t, int64_t, float, In, int64_t, In, int64_t,      \
    float, void*, int64_t)                                                                        \
  X(void, omp_set_num_threads, int)

#define DECLARE(result, name, ...) result (*name)(__VA_ARGS__);
FUNCTIONS(DECLARE)

void *engine, *options;

void check(int status) {
  if (status == kOutOfMemory) throw std::bad_alloc();
  if (status != 0) throw std::runtime_error("oneDNN gave the status " + std::to_string(status));
}

using Owned = std::unique_ptr<void, int (*)(void*)>;

template <typename Create, typename... Arguments>
Owned make(int (*destroy)(void*), Create create, Arguments... arguments) {
  void* object = nullptr;
  check(create(&object, arguments...));
  return {object, destroy};
}

// This also keeps the library to the calling thread, which OpenMP remembers for each thread. A
// primitive is built for the number of threads that it finds, so that too must come after this.
In enter_thread() {
  thread_local const Owned stream = [] {
    omp_set_num_threads(1);
    return make(dnnl_stream_destroy, dnnl_stream_create, engine, kInOrder);
  }();
  return stream.get();
}

size_t aligned_size(In layout) {
  return (dnnl_memory_desc_get_size(layout) + kAlignment - 1) / kAlignment * kAlignment;
}

std::array<int64_t, 2> matrix_strides(const Shape& s, int place, int64_t layout) {
  if (layout != ONEDNN_SPACED_COLUMNS) return {s.strides[place][0], s.strides[place][1]};
  return {1, s.sizes[place][0] + static_cast<int64_t>(kAlignment / sizeof(float))};
}

bool is_row_major(const Matrix& m) { return m.strides[1] == 1 || m.sizes[1] == 1; }

// The stride of a dimension of size one means nothing, but the library still judges it.
int64_t leading_stride(const Matrix& m) {
  const int outer = is_row_major(m) ? 0 : 1;
  return m.sizes[outer] == 1 ? m.sizes[1 - outer] : m.strides[outer];
}

Owned describe_array(const Shape& s, int place, int64_t layout) {
  constexpr int kChannelsLast[] = {kACB, kACDB, kACDEB};
  const Ints sizes = s.sizes[place];
  const int dtype = s.is_bfloat16 && place < 2 ? kBFloat16 : kFloat32;
  const auto describe = [&](auto create, auto how) {
    return make(dnnl_memory_desc_destroy, create, sizes.size(), sizes.data(), dtype, how);
  };
  switch (layout) {
    case ONEDNN_PREFERRED:
      return describe(dnnl_memory_desc_create_with_tag, kAnyLayout);
    case ONEDNN_CHANNELS_LAST:
      return describe(dnnl_memory_desc_create_with_tag, kChannelsLast[sizes.size() - 3]);
    case ONEDNN_SPACED_COLUMNS:
      return describe(dnnl_memory_desc_create_with_strides,
                      matrix_strides(s, place, layout).data());
    default:
      return describe(dnnl_memory_desc_create_with_strides, s.strides[place].data());
  }
}

Owned describe_operation(const Shape& s) {
  const Owned left = describe_array(s, 0, s.layouts[0]), right = describe_array(s, 1, s.layouts[1]);
  const Owned result = describe_array(s, 2, s.layouts[2]);
  const Dims strides = s.window_strides.data(), gaps = s.gaps.data();
  const Dims low = s.low.data(), high = s.high.data();
  const auto destroy = dnnl_primitive_desc_destroy;
  if (s.operation == ONEDNN_MATMUL) {
    return make(destroy, dnnl_matmul_primitive_desc_create, engine, left.get(), right.get(),
                nullptr, result.get(), options);
  }
  if (s.operation == ONEDNN_CONVOLUTION) {
    return make(destroy, dnnl_convolution_forward_primitive_desc_create, engine, kForTraining,
                kDirect, left.get(), right.get(), nullptr, result.get(), strides, gaps, low, high,
                options);
  }
  if (s.operation == ONEDNN_INPUT_GRADIENT) {
    return make(destroy, dnnl_convolution_backward_data_primitive_desc_create, engine, kDirect,
                result.get(), right.get(), left.get(), strides, gaps, low, high, nullptr, options);
  }
  return make(destroy, dnnl_convolution_backward_weights_primitive_desc_create, engine, kDirect,
              left.get(), result.get(), nullptr, right.get(), strides, gaps, low, high, nullptr,
              options);
}

}  // namespace

void multiply(const Matrix& left, const Matrix& right, const Matrix& result) {
  if (!is_row_major(result)) {
    return multiply(right.transposed(), left.transposed(), result.transposed());
  }
  enter_thread();
  check(dnnl_sgemm(is_row_major(left) ? 'N' : 'T', is_row_major(right) ? 'N' : 'T', left.sizes[0],
                   right.sizes[1], left.sizes[1], 1, left.data, leading_stride(left), right.data,
                   leading_stride(right), 0, result.data, leading_stride(result)));
}

Kernel::Kernel(const Shape& shape) {
  enter_thread();
  constexpr int kIds[][3] = {{kSource, kWeight, kDestination},
                             {kSource, kWeight, kDestination},
                             {kDestinationGradient, kWeight, kSourceGradient},
                             {kSource, kDestinationGradient, kWeightGradient}};
  if (shape.operation != ONEDNN_MATMUL || shape.is_bfloat16) {
    main_ = compile(describe_operation(shape));
  }
  for (int i = 0; i < 3; ++i) {
    Argument& a = arguments_[i];
    a.id = kIds[shape.operation][i];
    a.given = describe_array(shape, i, ONEDNN_IN_PLACE);
    if (main_.code) {
      a.wanted = dnnl_primitive_desc_query_md(main_.description.get(), kLayoutOfArgument, a.id);
    } else {
      a.chosen = describe_array(shape, i, shape.layouts[i]);
      a.wanted = a.chosen.get();
      a.matrix = {nullptr,
                  {shape.sizes[i][0], shape.sizes[i][1]},
                  matrix_strides(shape, i, shape.layouts[i])};
    }
    if (dnnl_memory_desc_equal(a.wanted, a.given.get())) continue;
    In from = a.given.get(), to = a.wanted;
    if (i == 2) std::swap(from, to);
    a.copy = compile(make(dnnl_primitive_desc_destroy, dnnl_reorder_primitive_desc_create, from,
                          engine, to, engine, options));
    a.offset = copy_bytes_;
    copy_bytes_ += aligned_size(a.wanted);
  }
}

Kernel::Primitive Kernel::compile(Handle description) {
  In scratch = dnnl_primitive_desc_query_md(description.get(), kLayoutOfArgument, kScratch);
  scratch_bytes_ = std::max(scratch_bytes_, aligned_size(scratch));
  return {description, make(dnnl_primitive_destroy, dnnl_primitive_create, description.get()),
          scratch};
}

void Kernel::execute(const Primitive& primitive, std::span<const Memory> memories,
                     char* scratch) const {
  struct Bindings {
    void add(const Memory& m) {
      items[count] = {m.id, nullptr};
      check(dnnl_memory_create(&items[count].memory, m.layout, engine, m.data));
      ++count;
    }
    ~Bindings() {
      while (count > 0) dnnl_memory_destroy(items[--count].memory);
    }
    Binding items[4];
    int count = 0;
  } bindings;
  for (const Memory& memory : memories) bindings.add(memory);
  if (aligned_size(primitive.scratch_layout)) {
    bindings.add({kScratch, primitive.scratch_layout, scratch});
  }
  check(
      dnnl_primitive_execute(primitive.code.get(), enter_thread(), bindings.count, bindings.items));
}

void Kernel::run(std::array<char*, 3> data) const {
  const size_t bytes = copy_bytes_ + scratch_bytes_;
  const std::unique_ptr<char, void (*)(void*)> space(
      bytes ? static_cast<char*>(std::aligned_alloc(kAlignment, bytes)) : nullptr, std::free);
  if (bytes && !space) throw std::bad_alloc();
  char* scratch = space.get() + copy_bytes_;

  Memory memories[3];
  for (int i = 0; i < 3; ++i) {
    const Argument& a = arguments_[i];
    memories[i] = {a.id, a.wanted, a.copy.code ? space.get() + a.offset : data[i]};
    if (a.copy.code && i < 2) {
      const Memory copy[] = {{kSource, a.given.get(), data[i]},
                             {kDestination, a.wanted, memories[i].data}};
      execute(a.copy, copy, scratch);
    }
  }
  const auto matrix = [&](int i) {
    return Matrix{static_cast<char*>(memories[i].data), arguments_[i].matrix.sizes,
                  arguments_[i].matrix.strides};
  };
  main_.code ? execute(main_, memories, scratch) : multiply(matrix(0), matrix(1), matrix(2));
  if (const Argument& a = arguments_[2]; a.copy.code) {
    const Memory copy[] = {{kSource, a.wanted, memories[2].data},
                           {kDestination, a.given.get(), data[2]}};
    execute(a.copy, copy, scratch);
  }
}

}  // namespace onednn

const char* onednn_open(const char* path) {
  using namespace onednn;
  void* library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
  if (!library) return dlerror();
#define FIND(result, name, ...)                                   \
  name = reinterpret_cast<decltype(name)>(dlsym(library, #name)); \
  if (!name) return "it has no function " #name;
  FUNCTIONS(FIND)
  // With scratch space of its own, a primitive could not run on two threads at once.
  const bool failed = dnnl_engine_create(&engine, kCPU, 0) ||
                      dnnl_primitive_attr_create(&options) ||
                      dnnl_primitive_attr_set_scratchpad_mode(options, kCallersScratch);
  return failed ? "it has no engine for this processor" : nullptr;
}

int onednn_has_bfloat16() {
  using namespace onednn;
  return (dnnl_get_effective_cpu_isa() & kAVX512WithBFloat16) == kAVX512WithBFloat16;
}

// What the shim's files share. The shim tells PyTorch what it can only be told in C++, and passes
// every decision to the Go core. Its files are compiled as one unit, since the headers dominate.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/core/stack.h>
#include <c10/util/FunctionRef.h>
#include <torch/library.h>

#include <limits>
#include <string>
#include <vector>

#include "abi.h"

// The compiler holds such a function to its declaration in abi.h, which makes it visible.
#define TORCHTPU_EXPORT extern "C"

namespace torchtpu {

using torch::jit::Stack;

constexpr auto kTPU = c10::DeviceType::PrivateUse1;

inline bool is_ours(const at::Tensor& tensor) {
  return tensor.defined() && tensor.device().type() == kTPU;
}

// Replaces each tensor in a value, or in a list that it holds, without changing the original list.
template <typename Function>
c10::IValue map_tensors(const c10::IValue& value, const Function& function) {
  if (value.isTensor()) return function(value.toTensor());
  if (!value.isList()) return value;
  auto list = value.toList().copy();
  for (size_t i = 0; i < list.size(); ++i) list.set(i, map_tensors(list.get(i), function));
  return list;
}

// core.cpp

// One request to the Go core, and then its reply.
class Exchange {
 public:
  Exchange(int64_t verb, c10::DeviceIndex device, int64_t op = 0);
  ~Exchange();
  Exchange(const Exchange&) = delete;
  Exchange& operator=(const Exchange&) = delete;

  Exchange& word(int64_t word) {
    words_.push_back(word);
    return *this;
  }
  // Adds a record for the caller to fill, before it adds anything else.
  int64_t* record(size_t words);
  Exchange& text(std::string_view text);
  Exchange& values(c10::ArrayRef<c10::IValue> values);
  // Returns the reply's status, or throws its error.
  int64_t send();
  // These two are send for a call and for an allocation, which may not need to enter Go.
  int64_t send_call(bool heeds_precision);
  int64_t allocate(int64_t bytes);

  bool has_reply() const { return cursor_ < raw.reply_count; }
  int64_t next() { return raw.reply[cursor_++]; }
  const int64_t* next_record(int64_t words);
  c10::IntArrayRef next_ints();
  std::string next_text();
  c10::IValue next_value(c10::ArrayRef<c10::IValue> arguments);

  tt_exchange raw{};

 private:
  void value(const c10::IValue& value);
  void tensor(const at::Tensor& tensor);
  bool defer(int64_t kind, int64_t epoch, int64_t storages, int64_t bytes, c10::IntArrayRef before);
  bool follow(const struct Prediction& prediction);

  c10::SmallVector<int64_t, 128> words_;
  c10::SmallVector<int64_t, 8 * TT_PLACE_WORDS> places_;
  // Whether each tensor is on the request's device, and within a storage that Go knows whole.
  bool is_placed_ = true;
  // The handles of the new storages, if the shim has answered, from the last to the first.
  c10::SmallVector<int64_t, 4> handles_;
  // Nearly every reply fits here.
  int64_t short_reply_[64];
  int64_t cursor_ = 0;
};

// The trace that this thread is recording into, or zero.
extern thread_local int64_t current_trace;
bool is_forked();
// The processor time of this thread, less what it took to find the line of each op for a report.
double script_seconds();
// Python's id for the line of the script that this thread is running.
int64_t call_site();
void start_runtime();

// backlog.cpp

void attach_backlog(int64_t* words, void (*watch)(int64_t));
void release_storage(int64_t handle) noexcept;
// Notes the line that has made a storage, if it is large, for the error of a lack of memory.
void note_origin(int64_t handle, size_t bytes);

// device.cpp

// Gives the index of the device that a name stands for.
c10::DeviceIndex resolve(c10::Device device);
// Waits for a device's work. It does not start the runtime.
void synchronize(c10::DeviceIndex device);

// pinned.cpp

c10::Allocator* pinned_allocator();
void register_pinned_allocator();
bool is_pinned(const void* data);
// Keeps a pinned block from being freed until the download with a ticket is done.
void hold_for_download(const void* block, int64_t ticket);
// Waits for any downloads into a block, and lets go of the blocks of all that are done.
void await_downloads(const void* into = nullptr);

// precision.cpp

tt_passes passes_asked_for();

// linear.cpp

// Whether no mode, subclass, transform or forward derivative is to see an op on these tensors.
// Those know only the parts of PyTorch's composites.
bool are_plain(c10::ArrayRef<at::Tensor> tensors);

// recurrent_layers.cpp

// Serves a call of lstm, gru, rnn_tanh or rnn_relu, or returns false.
bool run_as_loops(const c10::OperatorHandle& op, Stack* stack);

// sparse_matmul.cpp

void register_sparse_matmuls(torch::Library& library, bool is_compressed);

// profiler.cpp

// These tell a profiler that follows memory of a storage, which is known by its handle.
void report_allocation(void* handle, size_t bytes, c10::DeviceIndex device);
void report_release(void* handle);

// storage.cpp

c10::Allocator* allocator();
// Where a storage lies: in Go's storage with this handle, or in none if that is zero.
struct Location {
  int64_t handle, byte_offset;
  // Whether the storage is Go's own, and no wrapper of an address within that.
  bool is_own = false;
};
Location locate(const c10::Storage& storage);
c10::Storage adopt_storage(int64_t handle, size_t bytes, c10::DeviceIndex device);
void resize_storage(const c10::Storage& storage, size_t bytes);

// tensors.cpp

at::Tensor tensor_on(c10::Storage storage, at::ScalarType dtype, c10::IntArrayRef sizes,
                     c10::IntArrayRef strides, int64_t offset = 0);
void restride(const at::Tensor& tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides);
// A tensor with the layout of another, on a different storage.
at::Tensor moved_to(c10::Storage storage, const at::Tensor& tensor);

// parts.cpp

// Whether a tensor is strided itself, and not sparse or nested, which are made of strided parts.
inline bool is_whole(const at::Tensor& tensor) {
  return tensor.layout() == at::kStrided && !tensor.is_nested();
}
using PartFunction = c10::function_ref<at::Tensor(const at::Tensor&)>;
// Returns a tensor like the given one, made of what a function gives for each of its parts.
at::Tensor map_parts(const at::Tensor& tensor, PartFunction function);
// Makes a sparse tensor share the parts of another, and take its size.
void adopt_parts(const at::Tensor& sparse, const at::Tensor& from);
// Has the CPU kernel serve each op that has one for a layout, unless the library serves it already.
void fall_back_by_name(torch::Library& library, c10::DispatchKey on_cpu, c10::DispatchKey ours);
void fall_back_on_parts(const c10::OperatorHandle& op, Stack* stack);

template <c10::DispatchKey key>
void as_on_cpu(const c10::OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(key), stack);
}

// Registers the CPU's kernels for ops that reach the parts only through the dispatcher.
template <c10::DispatchKey key>
void borrow(torch::Library& library, c10::ArrayRef<const char*> names) {
  for (const char* name : names) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&as_on_cpu<key>>());
  }
}

// generator.cpp

const at::Generator& default_generator(c10::DeviceIndex device);
at::Generator new_generator(c10::DeviceIndex device);
tt_generator* state_of(const at::Generator& generator);
tt_generator* default_state(c10::DeviceIndex device);

// replay.cpp

bool is_capturing(c10::DeviceIndex device);
// Keeps a generator alive for as long as the graph that is being captured, if any.
void keep_for_capture(const at::Generator& generator);
void register_graphs();

// kernel.cpp, decompose.cpp and fallback.cpp

// What each call needs to know of its op, which is read from the schema once.
struct OpFacts {
  int64_t id;
  size_t argument_count;
  bool heeds_precision, returns_list, writes_list;
};

// One call of an op, whose arguments are on top of the stack.
struct Call : OpFacts {
  Call(const c10::OperatorHandle& op, Stack* stack);
  c10::ArrayRef<c10::IValue> arguments() const { return torch::jit::last(*stack, argument_count); }

  const c10::OperatorHandle& op;
  Stack* stack;
  c10::DeviceIndex device = -1;
  tt_generator* generator = nullptr;
};

void run_op(const c10::OperatorHandle& op, Stack* stack);
void trace_decomposition(const Call& call);
// What the CPU kernel is given in place of each tensor of ours.
struct StandIn {
  static constexpr int64_t kTrueSizes = std::numeric_limits<int64_t>::max();
  // A copy, or else zeros.
  bool has_data = false;
  // Zeros may be cut to this size in each dimension.
  int64_t longest = kTrueSizes;
};
// Runs the CPU kernel only for its errors and warnings.
void probe_cpu(const Call& call, StandIn stand_in);
void fall_back(const Call& call, const std::string& reason);

}  // namespace torchtpu

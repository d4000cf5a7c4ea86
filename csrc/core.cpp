// The connection to the Go core, and the encoding of what crosses it.
#include <ATen/Context.h>
#include <pthread.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>

#include <atomic>
#include <bit>
#include <cstdlib>
#include <exception>

#include "shim.h"

namespace torchtpu {

thread_local int64_t current_trace = 0;

namespace {

std::atomic<void (*)(tt_exchange*)> core_exchange;
// Go's threads do not survive a fork, so a child must never enter it.
bool forked = false;
// While a report is being collected, each request names the user's line.
std::atomic<int> open_reports;
thread_local double seconds_on_sites;
thread_local std::exception_ptr interruption;

double thread_seconds() {
  timespec time;
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

// The shim does not link Python. It reaches it through ops that the package registers.
Stack call_python(const char* name, Stack stack = {}) {
  c10::Dispatcher::singleton().findSchemaOrThrow(name, "").callBoxedForDispatchKey(
      c10::DispatchKey::CompositeExplicitAutograd, stack);
  return stack;
}

int poll_signals() {
  try {
    call_python("torchtpu::run_signal_handlers");
    return 0;
  } catch (...) {
    interruption = std::current_exception();
    return 1;
  }
}

[[noreturn]] void raise(int64_t kind, const std::string& message) {
  if (kind == TT_INTERRUPTED) std::rethrow_exception(std::exchange(interruption, nullptr));
  TORCH_CHECK_INDEX(kind != TT_INDEX_ERROR, message);
  TORCH_CHECK_VALUE(kind != TT_VALUE_ERROR, message);
  TORCH_CHECK_NOT_IMPLEMENTED(kind != TT_NOT_IMPLEMENTED, message);
  TORCH_CHECK_WITH(OutOfMemoryError, kind != TT_OUT_OF_MEMORY, message);
  TORCH_CHECK_LINALG(kind != TT_LINALG_ERROR, message);
  TORCH_CHECK_WITH(DistBackendError, kind != TT_DISTRIBUTED_ERROR, message);
  TORCH_CHECK(false, message);
}

// This is the word TT_PLACE_OF_PARAMETER.
int64_t views_parameter(const at::Tensor& tensor) {
  if (!tensor.unsafeGetTensorImpl()->autograd_meta()) return 0;
  const auto& base = tensor.is_view() ? tensor._base() : tensor;
  if (!base.requires_grad() || !base.is_leaf()) return 0;
  // The forward of an autograd.Function, such as a compiled graph's, has both of its modes off.
  const auto& modes = c10::AutogradState::get_tls_state();
  const bool in_function = !modes.get_fw_grad_mode() && !modes.get_inference_mode();
  if (!modes.get_grad_mode() && !in_function) return 1;
  return 1 + torch::autograd::impl::get_autograd_meta(base)->grad_accumulator_.use_count();
}

// A Python number is read in place, since item() passes through the dispatcher twice.
at::Scalar number_in(const at::Tensor& tensor) {
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    if (tensor.scalar_type() == at::kDouble) return *tensor.const_data_ptr<double>();
    if (tensor.scalar_type() == at::kLong) return *tensor.const_data_ptr<int64_t>();
  }
  return tensor.item();
}

}  // namespace

TORCHTPU_EXPORT void torchtpu_count_reports(int change) { open_reports += change; }

TORCHTPU_EXPORT int torchtpu_thread() {
  return static_cast<int>(at::RecordFunction::currentThreadId());
}

TORCHTPU_EXPORT void torchtpu_attach(void (*exchange)(tt_exchange*), void (*watch)(int64_t),
                                     int64_t* (*backlog)()) {
  pthread_atfork(nullptr, nullptr, [] { forked = true; });
  attach_backlog(backlog(), watch);
  core_exchange = exchange;
}

bool is_forked() { return forked; }

double script_seconds() { return thread_seconds() - seconds_on_sites; }

int64_t call_site() {
  const double before = thread_seconds();
  const int64_t site = call_python("torchtpu::call_site")[0].toInt();
  seconds_on_sites += thread_seconds() - before;
  return site;
}

void start_runtime() {
  // In a forked child, this raises.
  if (forked || !core_exchange) call_python("torchtpu::start");
}

Exchange::Exchange(int64_t verb, c10::DeviceIndex device, int64_t op) {
  start_runtime();
  if (open_reports && verb != TT_ALLOCATE && verb != TT_HAND_OVER) raw.site = call_site();
  raw.verb = verb;
  raw.op = op;
  raw.device = device;
  raw.trace = current_trace;
  raw.at_full_precision = at::NoTF32Guard::should_disable_tf32();
  raw.is_deterministic = at::globalContext().deterministicAlgorithms();
  raw.in_backward = torch::autograd::get_current_graph_task_id() >= 0;
  // A backward pass may run on a thread of autograd's. Its ops belong to the thread that built it.
  const bool may_be_autograds =
      raw.in_backward && c10::AutogradState::get_tls_state().get_multithreading_enabled();
  const auto node = may_be_autograds ? torch::autograd::get_current_node() : nullptr;
  raw.thread =
      static_cast<int64_t>(node ? node->thread_id() : at::RecordFunction::currentThreadId());
  raw.default_dtype = static_cast<int64_t>(c10::get_default_dtype_as_scalartype());
  raw.interrupted = poll_signals;
  raw.passes = passes_asked_for;
  raw.reply_capacity = std::ssize(short_reply_);
  raw.reply = short_reply_;
}

Exchange::~Exchange() {
  if (raw.reply != short_reply_) std::free(raw.reply);
  if (raw.warning) std::free(raw.warning);
}

int64_t Exchange::send() {
  raw.words = words_.data();
  raw.word_count = static_cast<int64_t>(words_.size());
  raw.places = places_.data();
  raw.place_words = static_cast<int64_t>(places_.size());
  core_exchange.load()(&raw);
  if (raw.status == TT_FAILED) {
    const int64_t kind = next();
    std::string message = next_text();
    if (has_reply()) call_python("torchtpu::undo", {next(), next() != 0});
    if (kind == TT_OUT_OF_MEMORY) {
      message += call_python("torchtpu::largest_tensors", {raw.device})[0].toStringRef();
    }
    raise(kind, message);
  }
  if (raw.warning) TORCH_WARN(static_cast<const char*>(raw.warning));
  return raw.status;
}

int64_t* Exchange::record(size_t words) {
  words_.append(words, 0);
  return words_.end() - words;
}

Exchange& Exchange::text(std::string_view text) {
  word(std::ssize(text));
  words_.append(text.begin(), text.end());
  return *this;
}

Exchange& Exchange::values(c10::ArrayRef<c10::IValue> values) {
  word(std::ssize(values));
  for (const auto& each : values) value(each);
  return *this;
}

void Exchange::value(const c10::IValue& value) {
  const auto bits = [](double number) { return std::bit_cast<int64_t>(number); };
  if (value.isTensor()) {
    tensor(value.toTensor());
  } else if (value.isInt()) {
    word(TT_INT).word(value.toInt());
  } else if (value.isNone() || value.isDevice() || value.isGenerator()) {
    word(TT_NONE);  // The request's header holds the device and the generator.
  } else if (value.isDouble()) {
    word(TT_FLOAT).word(bits(value.toDouble()));
  } else if (value.isBool()) {
    word(TT_BOOL).word(value.toBool());
  } else if (value.isComplexDouble()) {
    const auto number = value.toComplexDouble();
    word(TT_COMPLEX).word(bits(number.real())).word(bits(number.imag()));
  } else if (value.isString()) {
    word(TT_STRING).text(value.toStringView());
  } else if (value.isIntList() || value.isSymIntList() || value.isBoolList()) {
    word(TT_INTS).word(std::ssize(value.toListRef()));
    for (const auto& item : value.toListRef()) word(item.isBool() ? item.toBool() : item.toInt());
  } else if (value.isList()) {
    word(TT_LIST).values(value.toListRef());
  } else {
    word(TT_OPAQUE);
  }
}

void Exchange::tensor(const at::Tensor& tensor) {
  if (!tensor.defined()) {
    word(TT_NONE);
  } else if (tensor.layout() != at::kStrided) {
    word(TT_OPAQUE);
  } else if (is_ours(tensor)) {
    const auto& storage = tensor.storage();
    const auto [handle, byte_offset, is_own] = locate(storage);
    const int64_t element_size = tensor.element_size();
    int64_t offset = tensor.storage_offset();
    if (byte_offset != 0) {
      TORCH_CHECK(byte_offset % element_size == 0, "a tensor on tpu is not aligned");
      offset += byte_offset / element_size;
    }
    // Every op comes here for each tensor, so the words are grown once, and all are written below.
    const auto sizes = tensor.sizes(), strides = tensor.strides();
    const size_t rank = sizes.size(), start = word(TT_TENSOR).words_.size();
    words_.resize_for_overwrite(start + TT_VIEW_WORDS + 2 * (1 + rank));
    int64_t* view = &words_[start];
    view[TT_VIEW_DTYPE] = static_cast<int64_t>(tensor.scalar_type());
    view[TT_VIEW_ELEMENT_SIZE] = element_size;
    view[TT_VIEW_CONJ] = tensor.is_conj();
    view[TT_VIEW_NEG] = tensor.is_neg();
    int64_t *to_sizes = view + TT_VIEW_WORDS, *to_strides = to_sizes + 1 + rank;
    to_sizes[0] = to_strides[0] = static_cast<int64_t>(rank);
    int64_t end = offset + 1;
    for (size_t d = 0; d < rank; ++d) {
      to_sizes[1 + d] = sizes[d];
      to_strides[1 + d] = strides[d];
      end += (sizes[d] - 1) * strides[d];
    }
    is_placed_ &= is_own && storage.device().index() == raw.device &&
                  (std::cmp_less_equal(end * element_size, storage.nbytes()) || !tensor.numel());
    places_.resize_for_overwrite(places_.size() + TT_PLACE_WORDS);
    int64_t* place = places_.end() - TT_PLACE_WORDS;
    place[TT_PLACE_STORAGE] = handle;
    place[TT_PLACE_OFFSET] = offset;
    place[TT_PLACE_OF_PARAMETER] = views_parameter(tensor);
  } else if (tensor.is_cpu() && tensor.dim() == 0) {
    if (!tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
      word(TT_HOST_SCALAR).word(static_cast<int64_t>(tensor.scalar_type()));
    }
    value(number_in(tensor));
  } else {
    word(TT_FOREIGN).text(tensor.device().str());
  }
}

const int64_t* Exchange::next_record(int64_t words) {
  return raw.reply + std::exchange(cursor_, cursor_ + words);
}

c10::IntArrayRef Exchange::next_ints() {
  const int64_t count = next();
  return {next_record(count), static_cast<size_t>(count)};
}

std::string Exchange::next_text() {
  const auto bytes = next_ints();
  return {bytes.begin(), bytes.end()};
}

c10::IValue Exchange::next_value(c10::ArrayRef<c10::IValue> arguments) {
  switch (next()) {
    case TT_TENSOR: {
      const int64_t* result = next_record(TT_RESULT_WORDS);
      const int64_t handle = handles_.empty() ? result[TT_RESULT_STORAGE] : handles_.pop_back_val();
      auto storage =
          adopt_storage(handle, result[TT_RESULT_BYTES], static_cast<c10::DeviceIndex>(raw.device));
      const auto dtype = static_cast<at::ScalarType>(result[TT_RESULT_DTYPE]);
      const auto sizes = next_ints();
      return tensor_on(std::move(storage), dtype, sizes, next_ints());
    }
    case TT_ARGUMENT:
      return arguments[next()];
    case TT_INT:
      return next();
    case TT_BOOL:
      return next() != 0;
    default:
      return at::Tensor();
  }
}

}  // namespace torchtpu

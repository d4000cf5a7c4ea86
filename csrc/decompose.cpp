// Runs a PyTorch decomposition on stand-in tensors, so that Go can record it.
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/ScopeExit.h>

#include "shim.h"

namespace torchtpu {
namespace {

// Python reports a failure here and returns as usual, because C++ cannot clear its exceptions.
thread_local std::optional<std::string> trace_failure;

}  // namespace

TORCHTPU_EXPORT void torchtpu_fail_trace(const char* reason) { trace_failure = reason; }

void trace_decomposition(const Call& call) {
  Exchange begin(TT_BEGIN_TRACE, call.device, call.id);
  begin.values(call.arguments()).send();
  const int64_t outer_trace = std::exchange(current_trace, begin.next());
  const auto restore = c10::make_scope_exit([&] {
    current_trace = outer_trace;
    trace_failure.reset();
  });

  Stack stack;
  for (const auto& argument : call.arguments()) {
    stack.push_back(map_tensors(argument, [&](const at::Tensor& tensor) {
      return is_ours(tensor) ? begin.next_value({}).toTensor() : tensor;
    }));
  }
  // Go holds the stand-ins until the trace ends, whatever Python does with them.
  const Stack stand_ins = stack;
  const auto abandon = [&] {
    Exchange(TT_ABANDON_TRACE, call.device)
        .text(trace_failure.value_or("it was interrupted"))
        .send();
  };
  try {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    // The package's Python handler is the fallback of this key, which no tensor has.
    call.op.callBoxedForDispatchKey(c10::DispatchKey::PrivateUse3, stack);
  } catch (...) {
    abandon();
    throw;
  }
  if (trace_failure) return abandon();
  Exchange(TT_END_TRACE, call.device).values(stack).send();
}

}  // namespace torchtpu

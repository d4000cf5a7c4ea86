// Runs a PyTorch decomposition on stand-in tensors, so that Go can record it.
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/ScopeExit.h>

#include "shim.h"

namespace torchtpu {
namespace {

// Python reports a failure here and returns as usual, because C++ cannot clear its exceptions.
thread_local std::optional<std::string> trace_failure;

// The trace whose decomposition Python has been asked to run.
thread_local int64_t offered_trace = 0;

// A dispatch mode turns these off below itself. A trace serves calls under any mode or none, and
// its code may use vmap, or views such as conj.
const c10::DispatchKeySet kNeededInTraces{c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
                                          c10::DispatchKey::FuncTorchDynamicLayerBackMode,
                                          c10::DispatchKey::FuncTorchBatched,
                                          c10::DispatchKey::FuncTorchVmapMode,
                                          c10::DispatchKey::Conjugate,
                                          c10::DispatchKey::Negative};

}  // namespace

TORCHTPU_EXPORT void torchtpu_fail_trace(const char* reason) { trace_failure = reason; }

// Python enters and leaves a trace itself, so that it can run signal handlers outside it.
TORCHTPU_EXPORT int torchtpu_offered_trace() { return static_cast<int>(offered_trace); }
TORCHTPU_EXPORT int torchtpu_swap_trace(int trace) {
  return static_cast<int>(std::exchange(current_trace, trace));
}

void trace_decomposition(const Call& call) {
  Exchange begin(TT_BEGIN_TRACE, call.device, call.id);
  begin.values(call.arguments()).send();
  const int64_t trace = begin.next();
  const auto restore =
      c10::make_scope_exit([outer = current_trace, offered = std::exchange(offered_trace, trace),
                            failure = std::exchange(trace_failure, {})] {
        current_trace = outer;
        offered_trace = offered;
        trace_failure = failure;
      });

  Stack stack;
  for (const auto& argument : call.arguments()) {
    stack.push_back(map_tensors(argument, [&](const at::Tensor& tensor) {
      return is_ours(tensor) ? begin.next_value({}).toTensor() : tensor;
    }));
  }
  // Go holds the stand-ins until the trace ends, whatever Python does with them.
  const Stack stand_ins = stack;
  const auto abandon = [&](bool is_refusal) {
    Exchange end(TT_ABANDON_TRACE, call.device);
    end.raw.trace = trace;
    end.word(is_refusal).text(trace_failure.value_or("")).send();
  };
  try {
    const auto keys = c10::impl::tls_local_dispatch_key_set();
    const c10::impl::ForceDispatchKeyGuard in_trace(
        keys.included_, (keys.excluded_ - kNeededInTraces) | c10::autocast_dispatch_keyset);
    // The package's Python handler is the fallback of this key, which no tensor has.
    call.op.callBoxedForDispatchKey(c10::DispatchKey::PrivateUse3, stack);
  } catch (...) {
    abandon(/*is_refusal=*/false);
    throw;
  }
  if (trace_failure) return abandon(/*is_refusal=*/true);
  Exchange end(TT_END_TRACE, call.device);
  end.raw.trace = trace;
  end.values(stack).send();
}

}  // namespace torchtpu

// Runs a PyTorch decomposition on stand-in tensors, so that Go can record it.
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/ScopeExit.h>

#include "shim.h"

namespace torchtpu {
namespace {

// Python reports a failure here and returns as usual, because C++ cannot clear its exceptions.
enum Outcome { kTraced, kFailed, kNoDecomposition };
thread_local int outcome = kTraced;

}  // namespace

TORCHTPU_EXPORT void torchtpu_fail_trace(bool has_decomposition) {
  outcome = has_decomposition ? kFailed : kNoDecomposition;
}

void trace_decomposition(const Call& call) {
  Exchange begin(TT_BEGIN_TRACE, call.device, call.id);
  begin.values(call.arguments()).send();
  const int64_t outer_trace = std::exchange(current_trace, begin.next());
  const auto restore = c10::make_scope_exit([&] {
    current_trace = outer_trace;
    outcome = kTraced;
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
    Exchange(TT_ABANDON_TRACE, call.device).word(outcome == kNoDecomposition).send();
  };
  try {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    // The package's Python handler is the fallback of this key, which no tensor has.
    call.op.callBoxedForDispatchKey(c10::DispatchKey::PrivateUse3, stack);
  } catch (...) {
    abandon();
    throw;
  }
  if (outcome != kTraced) return abandon();
  Exchange(TT_END_TRACE, call.device).values(stack).send();
}

}  // namespace torchtpu

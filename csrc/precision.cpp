// Marks the calls that some of PyTorch's composite kernels make. Their matmuls are only a means to
// another op, so they keep full precision, but they arrive like a script's own.
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include "shim.h"

namespace torchtpu {
namespace {

template <c10::DispatchKey key>
void run_at_full_precision(const c10::OperatorHandle& op, Stack* stack) {
  const bool outer = std::exchange(at_full_precision, true);
  const auto restore = c10::make_scope_exit([outer] { at_full_precision = outer; });
  op.callBoxedForDispatchKey(key, *stack);
}

template <c10::DispatchKey key>
void keep_precision(torch::Library& library, const char* name) {
  library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_at_full_precision<key>>());
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  using enum c10::DispatchKey;
  keep_precision<CompositeExplicitAutograd>(library, "affine_grid_generator");
  keep_precision<CompositeExplicitAutograd>(library, "_euclidean_dist");
  keep_precision<CompositeExplicitAutogradNonFunctional>(library, "linalg_pinv.atol_rtol_tensor");
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  keep_precision<c10::DispatchKey::CompositeImplicitAutograd>(library,
                                                              "affine_grid_generator_backward");
}

}  // namespace torchtpu

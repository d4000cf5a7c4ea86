// Autocast, with CUDA's lists of ops. Boxed kernels build far faster than PyTorch's templates.
#include <ATen/autocast_mode.h>

#include <span>

#include "shim.h"

namespace torchtpu {
namespace {

enum class Policy { kLowPrecision, kFloat32, kFloat32Result, kWidest };

bool is_eligible(const at::Tensor& tensor) { return at::autocast::is_eligible(tensor, kTPU); }

template <Policy policy>
void autocast(const c10::OperatorHandle& op, Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::DispatchKey::AutocastPrivateUse1);
  const auto arguments = std::span(*stack).last(op.schema().arguments().size());
  auto dtype = policy == Policy::kFloat32 ? at::kFloat : at::autocast::get_autocast_dtype(kTPU);
  if (policy == Policy::kFloat32Result) {
    auto& asked = arguments[op.schema().argumentIndexWithName("dtype").value()];
    if (asked.isNone() && is_eligible(arguments[0].toTensor())) asked = at::kFloat;
    return op.callBoxed(stack);
  }
  for (const auto& argument : policy == Policy::kWidest ? arguments : arguments.first(0)) {
    map_tensors(argument, [&](const at::Tensor& tensor) {
      if (is_eligible(tensor) && tensor.scalar_type() != dtype) dtype = at::kFloat;
      return tensor;
    });
  }
  for (auto& argument : arguments) {
    argument = map_tensors(
        argument, [&](const at::Tensor& t) { return at::autocast::cached_cast(dtype, t, kTPU); });
  }
  op.callBoxed(stack);
}

template <Policy policy>
void register_autocast(torch::Library& library, const std::string& name,
                       const std::string& overload) {
  library.impl((overload.empty() ? name : name + "." + overload).c_str(),
               torch::CppFunction::makeFromBoxedFunction<&autocast<policy>>());
}

}  // namespace

TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFallthrough());
}

#define WITH_POLICY(policy, name, ...) \
  register_autocast<Policy::policy>(library, #name, #__VA_ARGS__);
#define LOW_PRECISION(...) WITH_POLICY(kLowPrecision, __VA_ARGS__)
#define FLOAT32(...) WITH_POLICY(kFloat32, __VA_ARGS__)
#define FLOAT32_RESULT(...) WITH_POLICY(kFloat32Result, __VA_ARGS__)
#define WIDEST(...) WITH_POLICY(kWidest, __VA_ARGS__)

TORCH_LIBRARY_IMPL(aten, AutocastPrivateUse1, library) {
  AT_FORALL_LOWER_PRECISION_FP(LOW_PRECISION)
  AT_FORALL_FP32(FLOAT32)
  AT_FORALL_FP32_SET_OPT_DTYPE(FLOAT32_RESULT)
  AT_FORALL_PROMOTE(WIDEST)
}

}  // namespace torchtpu

// Has a linear layer arrive whole when no gradient is wanted. PyTorch's composite makes three views
// around its matmul, each of which costs the host as much as the op does.
#include <ATen/ops/linear_compositeimplicitautograd_dispatch.h>
#include <c10/core/GradMode.h>

#include "shim.h"

namespace torchtpu {
namespace {

// Anything else, wrong shapes included, goes to the composite. So does a call that a mode, a
// subclass or a transform is to see, since those know the composite's parts.
bool is_served_whole(c10::DispatchKeySet keys, const at::Tensor& input, const at::Tensor& weight,
                     const at::Tensor& bias) {
  const auto is_plain = [&](const at::Tensor& tensor) {
    return !(tensor.requires_grad() && c10::GradMode::is_enabled()) &&
           !tensor._fw_grad(/*level=*/0).defined() && tensor.device() == input.device() &&
           tensor.dtype() == input.dtype() && tensor.numel() > 0;
  };
  const auto next_key = (keys & c10::after_ADInplaceOrView_keyset).highestPriorityTypeId();
  // With a bias and other strides, the composite rounds the product before it adds.
  return next_key == c10::DispatchKey::PrivateUse1 && is_plain(input) && is_plain(weight) &&
         input.is_floating_point() && input.dim() >= 2 && weight.dim() == 2 &&
         input.size(-1) == weight.size(1) &&
         (!bias.defined() || (is_plain(bias) && bias.dim() == 1 && bias.size(0) == weight.size(0) &&
                              input.is_contiguous()));
}

at::Tensor linear(c10::DispatchKeySet keys, const at::Tensor& input, const at::Tensor& weight,
                  const std::optional<at::Tensor>& bias) {
  if (!is_served_whole(keys, input, weight, bias.value_or(at::Tensor()))) {
    return at::compositeimplicitautograd::linear(input, weight, bias);
  }
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::linear", "");
  Stack stack;
  stack.reserve(3);
  torch::jit::push(stack, input, weight, bias);
  run_op(op, &stack);
  return std::move(stack[0]).toTensor();
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) { library.impl("linear", TORCH_FN(linear)); }

}  // namespace torchtpu

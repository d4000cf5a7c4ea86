// Has a linear layer arrive whole, forward and backward. PyTorch's composite flattens the input and
// makes three views around its matmul. Each of those costs the host as much as the op does, and
// flattening a padded batch would move all of it.
#include <ATen/autocast_mode.h>
#include <ATen/ops/linear_compositeimplicitautograd_dispatch.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/custom_function.h>

#include "shim.h"

namespace torchtpu {
namespace {

// Whether no mode, subclass or transform is to see an op. Those know only the composite's parts.
bool comes_straight_here(c10::DispatchKeySet keys) {
  return (keys & c10::after_ADInplaceOrView_keyset).highestPriorityTypeId() ==
         c10::DispatchKey::PrivateUse1;
}

// Anything else, wrong shapes included, goes to the composite.
bool is_served_whole(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias) {
  const auto is_plain = [&](const at::Tensor& tensor) {
    return !tensor._fw_grad(/*level=*/0).defined() && tensor.device() == input.device() &&
           tensor.dtype() == input.dtype() && tensor.numel() > 0;
  };
  // With a bias and other strides, the composite rounds the product before it adds.
  return is_plain(input) && is_plain(weight) && input.is_floating_point() && input.dim() >= 2 &&
         weight.dim() == 2 && input.size(-1) == weight.size(1) &&
         (!bias.defined() || (is_plain(bias) && bias.dim() == 1 && bias.size(0) == weight.size(0) &&
                              input.is_contiguous()));
}

template <typename... Arguments>
Stack run_whole(const c10::OperatorHandle& op, const Arguments&... arguments) {
  Stack stack;
  stack.reserve(sizeof...(arguments));
  torch::jit::push(stack, arguments...);
  run_op(op, &stack);
  return stack;
}

at::Tensor whole_linear(const at::Tensor& input, const at::Tensor& weight,
                        const std::optional<at::Tensor>& bias) {
  static const auto op = c10::Dispatcher::singleton().findSchemaOrThrow("aten::linear", "");
  return std::move(run_whole(op, input, weight, bias)[0]).toTensor();
}

}  // namespace

bool are_plain(c10::ArrayRef<at::Tensor> tensors) {
  const auto local = c10::impl::tls_local_dispatch_key_set();
  auto keys = local.included_;
  for (const auto& tensor : tensors) {
    if (tensor.defined() && tensor._fw_grad(/*level=*/0).defined()) return false;
    keys = keys | tensor.key_set();
  }
  // These are all that an ordinary tensor has above its backend.
  const auto usual =
      c10::autograd_dispatch_keyset | c10::autocast_dispatch_keyset |
      c10::DispatchKeySet({c10::DispatchKey::ADInplaceOrView, c10::DispatchKey::BackendSelect});
  return (keys - local.excluded_ - usual).highestPriorityTypeId() == c10::DispatchKey::PrivateUse1;
}

// Its name shows in a tensor's grad_fn.
struct Linear : torch::autograd::Function<Linear> {
  static constexpr bool is_traceable = true;

  // Like the composite, it keeps each operand only for the other's gradient.
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const std::optional<at::Tensor>& bias) {
    context->set_materialize_grads(false);
    context->save_for_backward({weight.requires_grad() ? input : at::Tensor(),
                                input.requires_grad() ? weight : at::Tensor()});
    if (bias) context->saved_data["has_bias"] = true;
    // By this, as in a Function of Python's, the op is known to belong to a forward pass.
    const c10::AutoFwGradMode mode(false);
    return whole_linear(input, weight, bias);
  }

  static std::vector<at::Tensor> backward(torch::autograd::AutogradContext* context,
                                          const std::vector<at::Tensor>& grads) {
    const at::Tensor& grad = grads[0];
    if (!grad.defined()) return std::vector<at::Tensor>(3);
    const auto saved = context->get_saved_variables();
    const at::Tensor &input = saved[0], &weight = saved[1];
    const std::array wanted{context->needs_input_grad(0), context->needs_input_grad(1),
                            !context->saved_data.empty() && context->needs_input_grad(2)};
    if (!c10::GradMode::is_enabled() && !at::autocast::is_autocast_enabled(kTPU) &&
        are_plain({grad, input, weight})) {
      static const auto op =
          c10::Dispatcher::singleton().findSchemaOrThrow("aten::linear_backward", "");
      const Stack results = run_whole(op, input, grad, weight, wanted);
      const auto result = [&](int i) { return wanted[i] ? results[i].toTensor() : at::Tensor(); };
      return {result(0), result(1), result(2)};
    }
    const at::Tensor rows = grad.reshape({-1, grad.size(-1)});
    return {wanted[0] ? grad.matmul(weight) : at::Tensor(),
            wanted[1] ? rows.t().mm(input.reshape({-1, input.size(-1)})) : at::Tensor(),
            wanted[2] ? rows.sum(0) : at::Tensor()};
  }
};

namespace {

at::Tensor linear(c10::DispatchKeySet keys, const at::Tensor& input, const at::Tensor& weight,
                  const std::optional<at::Tensor>& bias) {
  const at::Tensor added = bias.value_or(at::Tensor());
  if (!comes_straight_here(keys) || !is_served_whole(input, weight, added)) {
    return at::compositeimplicitautograd::linear(input, weight, bias);
  }
  if (c10::GradMode::is_enabled() &&
      (input.requires_grad() || weight.requires_grad() || added.requires_grad())) {
    return Linear::apply(input, weight, added.defined() ? bias : std::nullopt);
  }
  return whole_linear(input, weight, bias);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) { library.impl("linear", TORCH_FN(linear)); }

}  // namespace torchtpu

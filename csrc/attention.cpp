// Has scaled_dot_product_attention arrive whole, where a Go rule can take it.
#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice_native.h>
#include <c10/core/GradMode.h>

#include "shim.h"

namespace torchtpu {
namespace {

// Wrong shapes are not plain, so that PyTorch's composite of matmuls and a softmax words the error.
bool is_plain_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                        const std::optional<at::Tensor>& mask, double dropout, bool is_causal,
                        bool grouped) {
  const auto is_plain = [&](const at::Tensor& tensor) {
    return !tensor.is_nested() && tensor.dim() == 4 && tensor.sym_numel() > 0 &&
           tensor.is_floating_point() && tensor.sym_size(0) == query.sym_size(0) &&
           !tensor._fw_grad(/*level=*/0).defined();
  };
  return is_plain(query) && is_plain(key) && is_plain(value) && dropout >= 0 && dropout <= 1 &&
         key.sym_size(3) == query.sym_size(3) && key.sym_size(1) == value.sym_size(1) &&
         key.sym_size(2) == value.sym_size(2) &&
         (grouped ? query.sym_size(1) % key.sym_size(1) == 0
                  : query.sym_size(1) == key.sym_size(1)) &&
         (!mask || (!is_causal && !mask->_fw_grad(/*level=*/0).defined() &&
                    at::is_expandable_to(mask->sym_sizes(), {query.sym_size(0), query.sym_size(1),
                                                             query.sym_size(2), key.sym_size(2)})));
}

// Where the CPU would take its fused op, so do we, and PyTorch's transforms and tools then treat
// both devices alike. The CPU spells the other calls out. We fuse those too, unless a transform of
// torch.func is to see them.
int64_t choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const std::optional<at::Tensor>& mask, double dropout, bool is_causal,
                         std::optional<double> scale, bool grouped) {
  constexpr auto kMath = static_cast<int64_t>(at::SDPBackend::math);
  const auto& context = at::globalContext();
  const bool may_fuse = context.userEnabledOverrideableSDP() || context.userEnabledFlashSDP() ||
                        context.userEnabledMemEfficientSDP() || context.userEnabledCuDNNSDP();
  if (!may_fuse || !is_plain_attention(query, key, value, mask, dropout, is_causal, grouped)) {
    return kMath;
  }
  // With no composite to fall back on, the CPU's choice might raise.
  const int64_t on_cpu = context.userEnabledMathSDP()
                             ? at::native::_fused_sdp_choice_cpp(query, key, value, mask, dropout,
                                                                 is_causal, scale, grouped)
                             : kMath;
  const bool is_transformed =
      c10::impl::tls_is_dispatch_key_included(c10::DispatchKey::FuncTorchDynamicLayerBackMode);
  return on_cpu != kMath || is_transformed ? on_cpu
                                           : static_cast<int64_t>(at::SDPBackend::overrideable);
}

// A backward pass that is itself to be differentiated runs in parts, which Python spells out.
void attention_backward(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  if (c10::GradMode::is_enabled()) {
    return c10::Dispatcher::singleton()
        .findSchemaOrThrow("torchtpu::attention_backward_in_parts", "")
        .callBoxed(stack);
  }
  const at::AutoDispatchBelowADInplaceOrView below;
  op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("_fused_sdp_choice", TORCH_FN(choose_attention));
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl("_scaled_dot_product_fused_attention_overrideable_backward",
               torch::CppFunction::makeFromBoxedFunction<&attention_backward>());
}

}  // namespace torchtpu

namespace at::native {
REGISTER_PRIVATEUSE1_DISPATCH(_fused_sdp_choice_stub, &torchtpu::choose_attention)
}

// Has scaled_dot_product_attention arrive whole, where the Go rule can take it.
#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>

#include "shim.h"

namespace torchtpu {
namespace {

// Anything else, wrong shapes included, goes to PyTorch's composite of products and a softmax.
int64_t choose_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value,
                         const std::optional<at::Tensor>& mask, double dropout, bool is_causal,
                         std::optional<double>, bool grouped) {
  const auto is_plain = [&](const at::Tensor& tensor) {
    return !tensor.is_nested() && tensor.dim() == 4 && tensor.sym_numel() > 0 &&
           tensor.is_floating_point() && tensor.sym_size(0) == query.sym_size(0);
  };
  const bool whole =
      at::globalContext().userEnabledOverrideableSDP() && is_plain(query) && is_plain(key) &&
      is_plain(value) && dropout >= 0 && dropout <= 1 && key.sym_size(3) == query.sym_size(3) &&
      key.sym_size(1) == value.sym_size(1) && key.sym_size(2) == value.sym_size(2) &&
      (grouped ? query.sym_size(1) % key.sym_size(1) == 0 : query.sym_size(1) == key.sym_size(1)) &&
      (!mask || (!is_causal &&
                 at::is_expandable_to(mask->sym_sizes(), {query.sym_size(0), query.sym_size(1),
                                                          query.sym_size(2), key.sym_size(2)})));
  return static_cast<int64_t>(whole ? at::SDPBackend::overrideable : at::SDPBackend::math);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("_fused_sdp_choice", TORCH_FN(choose_attention));
}

}  // namespace torchtpu

namespace at::native {
REGISTER_PRIVATEUSE1_DISPATCH(_fused_sdp_choice_stub, &torchtpu::choose_attention)
}

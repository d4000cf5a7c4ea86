// Nested tensors, as far as nn.TransformerEncoder makes them from a padding mask in evaluation.
// Their buffer stays the padded batch, so that other lengths need no other programs.
#include <ATen/NestedTensorImpl.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/stack.h>

#include "shim.h"

namespace torchtpu {
namespace {

// `padded` is [batch, length, width], and `lengths` is on the CPU.
at::Tensor nested_over(const at::Tensor& padded, const at::Tensor& lengths) {
  const auto widths = at::full_like(lengths, padded.size(2));
  return at::detail::make_tensor<at::native::NestedTensorImpl>(
      padded.contiguous().view(-1), at::stack({lengths, widths}, 1),
      at::stack({widths, at::ones_like(lengths)}, 1),
      at::arange(padded.size(0), lengths.options()) * padded.size(1) * padded.size(2));
}

struct Unnested {
  explicit Unnested(const at::Tensor& nested) {
    const auto* parts = at::native::get_nested_tensor_impl(nested);
    lengths = parts->get_nested_sizes().select(1, 0);
    padded = parts->get_unsafe_storage_as_tensor().view({nested.size(0), -1, nested.size(2)});
    is_padding =
        (at::arange(padded.size(1), lengths.options()) >= lengths.unsqueeze(1)).to(padded.device());
  }
  at::Tensor padded, lengths, is_padding;
};

at::Tensor from_mask(const at::Tensor& padded, const at::Tensor& mask, bool checks) {
  TORCH_CHECK(padded.dim() == 3 && mask.sizes() == padded.sizes().slice(0, 2), "a mask of size ",
              mask.sizes(), " does not fit a batch of size ", padded.sizes());
  TORCH_CHECK(!checks || at::_nested_tensor_from_mask_left_aligned(padded, mask),
              "Mask must be left-aligned without gaps");
  return nested_over(padded, mask.cpu().sum(1));
}

void encoder_layer(const c10::OperatorHandle& op, Stack* stack) {
  auto& source = *(stack->end() - std::ssize(op.schema().arguments()));
  const Unnested batch(source.toTensor());
  source = batch.padded;
  torch::jit::drop(*stack, 2);
  constexpr int64_t kMasksKeys = 1;
  torch::jit::push(*stack, batch.is_padding, kMasksKeys);
  op.callBoxed(stack);
  stack->back() = nested_over(stack->back().toTensor(), batch.lengths);
}

at::Tensor to_padded(const at::Tensor& nested, double padding, at::OptionalIntArrayRef sizes) {
  const Unnested batch(nested);
  const int64_t length = sizes ? sizes->at(1) : batch.lengths.max().item<int64_t>();
  return batch.padded.masked_fill(batch.is_padding.unsqueeze(2), padding).narrow(1, 0, length);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("_nested_tensor_from_mask", TORCH_FN(from_mask));
}

TORCH_LIBRARY_IMPL(aten, NestedTensorPrivateUse1, library) {
  library.impl("_transformer_encoder_layer_fwd",
               torch::CppFunction::makeFromBoxedFunction<&encoder_layer>());
  library.impl("to_padded_tensor", TORCH_FN(to_padded));
}

}  // namespace torchtpu

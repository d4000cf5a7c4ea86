// Nested tensors of the strided layout. They can be held, copied, padded and given to
// nn.TransformerEncoder, and other ops on them fall back. The buffer of one that is made from a
// padding mask stays the padded batch, so that other lengths need no other programs.
#include <ATen/NestedTensorImpl.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/constant_pad_nd.h>
#include <ATen/ops/full_like.h>
#include <ATen/ops/ones_like.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

#include "shim.h"

namespace torchtpu {
namespace {

// PyTorch's kernels for these ops read only the sizes, or reach the buffer through the dispatcher.
// Autograd asks for the sizes where an exception would end the process.
constexpr const char* kForNested[] = {"_nested_tensor_size",
                                      "_nested_tensor_storage_offsets",
                                      "_nested_tensor_strides",
                                      "_to_copy",
                                      "alias",
                                      "clone",
                                      "copy_",
                                      "detach",
                                      "empty_like",
                                      "is_same_size",
                                      "select.int",
                                      "unbind.int",
                                      "values"};

at::Tensor lengths_of(const at::Tensor& nested) {
  return at::native::get_nested_sizes(nested).select(1, 0);
}

// `padded` is [batch, length, width], and `lengths` is on the CPU.
at::Tensor nested_over(const at::Tensor& padded, const at::Tensor& lengths) {
  const auto widths = at::full_like(lengths, padded.size(2));
  return at::detail::make_tensor<at::native::NestedTensorImpl>(
      padded.contiguous().view(-1), at::stack({lengths, widths}, 1),
      at::stack({widths, at::ones_like(lengths)}, 1),
      at::arange(padded.size(0), lengths.options()) * padded.size(1) * padded.size(2));
}

// Returns the batch that a nested tensor lies in, if nested_over could have made it.
std::optional<at::Tensor> batch_under(const at::Tensor& nested) {
  const auto* parts = at::native::get_nested_tensor_impl(nested);
  const auto buffer = parts->get_unsafe_storage_as_tensor();
  if (nested.dim() != 3 || !parts->opt_size(2) || nested.numel() == 0) return std::nullopt;
  const int64_t count = nested.size(0), width = nested.size(2);
  const int64_t length = buffer.numel() / (count * width);
  const auto &strides = parts->get_nested_strides(), &offsets = parts->get_storage_offsets();
  if (buffer.numel() != count * length * width ||
      !offsets.equal(at::arange(count, offsets.options()) * length * width) ||
      !strides.equal(at::tensor({width, int64_t{1}}, at::kLong).expand_as(strides)) ||
      lengths_of(nested).max().item<int64_t>() > length) {
    return std::nullopt;
  }
  return buffer.view({count, length, width});
}

at::Tensor padding_mask(const at::Tensor& batch, const at::Tensor& lengths) {
  return (at::arange(batch.size(1), lengths.options()) >= lengths.unsqueeze(1)).to(batch.device());
}

at::Tensor to_padded(const at::Tensor& nested, double padding, at::OptionalIntArrayRef sizes) {
  const auto batch = batch_under(nested);
  if (batch && (!sizes || *sizes == batch->sizes())) {
    const auto lengths = lengths_of(nested);
    return batch->masked_fill(padding_mask(*batch, lengths).unsqueeze(2), padding)
        .narrow(1, 0, sizes ? batch->size(1) : lengths.max().item<int64_t>());
  }
  // The CPU pads the elements' places in the buffer, and the device gathers from those places.
  const auto buffer = at::native::get_nested_tensor_impl(nested)->get_unsafe_storage_as_tensor();
  const auto places =
      map_parts(nested, [](const at::Tensor& part) { return at::arange(part.numel(), at::kLong); })
          .contiguous()
          .to_padded_tensor(static_cast<double>(buffer.numel()), sizes);
  return at::constant_pad_nd(buffer, {0, 1}, padding).take(places.to(buffer.device()));
}

at::Tensor from_mask(const at::Tensor& padded, const at::Tensor& mask, bool checks) {
  TORCH_CHECK(padded.dim() == 3 && mask.sizes() == padded.sizes().slice(0, 2), "a mask of size ",
              mask.sizes(), " does not fit a batch of size ", padded.sizes());
  TORCH_CHECK(!checks || at::_nested_tensor_from_mask_left_aligned(padded, mask),
              "Mask must be left-aligned without gaps");
  return nested_over(padded, mask.cpu().sum(1));
}

void encoder_layer(const c10::OperatorHandle& op, Stack* stack) {
  auto& source = *(stack->end() - std::ssize(op.schema().arguments()));
  const at::Tensor nested = source.toTensor();
  TORCH_CHECK(nested.dim() == 3, "a nested batch needs 3 dimensions, but has ", nested.dim());
  const auto batch = batch_under(nested);
  const auto padded = batch ? *batch : to_padded(nested, 0, std::nullopt);
  const auto lengths = lengths_of(nested);
  source = padded;
  torch::jit::drop(*stack, 2);
  constexpr int64_t kMasksKeys = 1;
  torch::jit::push(*stack, padding_mask(padded, lengths), kMasksKeys);
  op.callBoxed(stack);
  stack->back() = nested_over(stack->back().toTensor(), lengths);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("_nested_tensor_from_mask", TORCH_FN(from_mask));
  // These take their sizes as tensors on the CPU, which the usual way would refuse.
  for (const char* name : {"_nested_from_padded", "_nested_view_from_buffer"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&fall_back_on_parts>());
  }
}

TORCH_LIBRARY_IMPL(aten, NestedTensorPrivateUse1, library) {
  library.impl("_transformer_encoder_layer_fwd",
               torch::CppFunction::makeFromBoxedFunction<&encoder_layer>());
  library.impl("to_padded_tensor", TORCH_FN(to_padded));
  borrow<c10::DispatchKey::NestedTensorCPU>(library, kForNested);
  fall_back_by_name(library, c10::DispatchKey::NestedTensorCPU,
                    c10::DispatchKey::NestedTensorPrivateUse1);
}

}  // namespace torchtpu

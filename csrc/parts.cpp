// What sparse and nested tensors have in common: they are made of strided tensors, their parts.
#include <ATen/NestedTensorImpl.h>
#include <ATen/SparseCsrTensorImpl.h>
#include <ATen/SparseTensorImpl.h>
#include <ATen/ops/_sparse_compressed_tensor_unsafe.h>
#include <ATen/ops/_sparse_coo_tensor_with_dims_and_tensors.h>

#include "shim.h"

namespace torchtpu {
namespace {

at::SparseTensorImpl& coordinates_of(const at::Tensor& tensor) {
  return *static_cast<at::SparseTensorImpl*>(tensor.unsafeGetTensorImpl());
}

at::SparseCsrTensorImpl& compressed_of(const at::Tensor& tensor) {
  return *static_cast<at::SparseCsrTensorImpl*>(tensor.unsafeGetTensorImpl());
}

}  // namespace

at::Tensor map_parts(const at::Tensor& tensor, PartFunction function) {
  if (is_whole(tensor)) return function(tensor);
  if (tensor.is_nested()) {
    const auto* nested = at::native::get_nested_tensor_impl(tensor);
    return at::detail::make_tensor<at::native::NestedTensorImpl>(
        function(nested->get_unsafe_storage_as_tensor()), nested->get_nested_sizes(),
        nested->get_nested_strides(), nested->get_storage_offsets());
  }
  if (tensor.is_sparse()) {
    const auto& sparse = coordinates_of(tensor);
    const auto values = function(sparse.values());
    return at::_sparse_coo_tensor_with_dims_and_tensors(
        sparse.sparse_dim(), sparse.dense_dim(), tensor.sizes(), function(sparse.indices()), values,
        values.options().layout(at::kSparse), sparse.coalesced());
  }
  TORCH_CHECK_NOT_IMPLEMENTED(!tensor.is_mkldnn(), "tpu has no tensors of the mkldnn layout");
  const auto& sparse = compressed_of(tensor);
  const auto values = function(sparse.values());
  return at::_sparse_compressed_tensor_unsafe(
      function(sparse.compressed_indices()), function(sparse.plain_indices()), values,
      tensor.sizes(), values.options().layout(tensor.layout()));
}

void adopt_parts(const at::Tensor& sparse, const at::Tensor& from) {
  if (sparse.is_sparse()) {
    auto &ours = coordinates_of(sparse), &theirs = coordinates_of(from);
    ours.raw_resize_(theirs.sparse_dim(), theirs.dense_dim(), from.sizes());
    ours.set_indices_and_values_unsafe(theirs.indices(), theirs.values());
    ours.set_coalesced(theirs.coalesced());
  } else {
    const auto& theirs = compressed_of(from);
    compressed_of(sparse).set_member_tensors(theirs.compressed_indices(), theirs.plain_indices(),
                                             theirs.values(), from.sizes());
  }
}

void fall_back_on_parts(const c10::OperatorHandle& op, Stack* stack) {
  fall_back(Call(op, stack), "it works on a sparse or nested tensor");
}

// By name, since the composite kernels that are written for dense tensors outrank a fallback.
void fall_back_by_name(torch::Library& library, c10::DispatchKey on_cpu, c10::DispatchKey ours) {
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    const auto op = name.name.starts_with("aten::") ? dispatcher.findSchema(name) : std::nullopt;
    if (op && op->hasKernelForDispatchKey(on_cpu) && !op->hasKernelForDispatchKey(ours)) {
      library.impl(c10::toString(name).c_str(),
                   torch::CppFunction::makeFromBoxedFunction<&fall_back_on_parts>());
    }
  }
}

}  // namespace torchtpu

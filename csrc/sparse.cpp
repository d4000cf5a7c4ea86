// Sparse tensors, as far as sparse gradients need them. Their parts are dense tensors of ours.
#include <ATen/ops/_embedding_bag_backward_native.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/unique_dim.h>

#include "shim.h"

namespace torchtpu {
namespace {

// PyTorch's kernels for these ops work on the parts through the dispatcher, so they suit any
// device.
constexpr const char* kForAnyLayout[] = {"_nnz",
                                         "clone",
                                         "copy_",
                                         "dense_dim",
                                         "empty.memory_format",
                                         "empty_like",
                                         "resize_as_sparse_",
                                         "sparse_dim",
                                         "values",
                                         "zero_",
                                         "_to_dense"};
constexpr const char* kForCoordinates[] = {"_coalesced_",
                                           "_indices",
                                           "_sparse_coo_tensor_with_dims",
                                           "_sparse_coo_tensor_with_dims_and_tensors",
                                           "_values",
                                           "copy_sparse_to_sparse_",
                                           "indices",
                                           "is_coalesced",
                                           "sparse_resize_",
                                           "sparse_resize_and_clear_"};
constexpr const char* kForCompressed[] = {"ccol_indices", "col_indices", "crow_indices", "resize_",
                                          "row_indices"};

c10::List<std::optional<at::Tensor>> subscript_of(const at::Tensor& sparse) {
  c10::List<std::optional<at::Tensor>> indices;
  for (const auto& index : sparse._indices().unbind()) indices.push_back(index);
  return indices;
}

at::Tensor sparse_like(const at::Tensor& model, const at::Tensor& indices, const at::Tensor& values,
                       bool is_coalesced) {
  return at::_sparse_coo_tensor_unsafe(indices, values, model.sizes(),
                                       model.options().dtype(values.dtype()), is_coalesced);
}

// These serve dense tensors picked by coordinates, which is all that SparseAdam needs.
bool has_coordinates(const at::Tensor& tensor) {
  return tensor.is_sparse() && tensor.sparse_dim() > 0 && tensor._nnz() > 0;
}

void coalesce(const c10::OperatorHandle& op, Stack* stack) {
  const at::Tensor self = stack->back().toTensor();
  if (!has_coordinates(self)) return fall_back_on_parts(op, stack);
  const auto [indices, places, counts] = at::unique_dim(self._indices(), 1, true, true);
  auto sizes = self._values().sizes().vec();
  sizes[0] = indices.size(1);
  const auto values = self._values().new_zeros(sizes).index_add_(0, places, self._values());
  stack->back() = sparse_like(self, indices, values, true);
}

void sparse_mask(const c10::OperatorHandle& op, Stack* stack) {
  const at::Tensor self = torch::jit::peek(*stack, 0, 2).toTensor(),
                   mask = stack->back().toTensor();
  if (self.layout() != at::kStrided || !has_coordinates(mask) || self.sizes() != mask.sizes()) {
    return fall_back_on_parts(op, stack);
  }
  stack->pop_back();
  stack->back() = sparse_like(mask, mask._indices().clone(), self.index(subscript_of(mask)),
                              mask.is_coalesced());
}

// Coordinates may repeat, so a sum is a scatter into a dense tensor, or else a concatenation.
at::Tensor& add_in_place(at::Tensor& self, const at::Tensor& other, const at::Scalar& alpha) {
  TORCH_CHECK(other.is_sparse(), "add(sparse, dense) is not supported. Use add(dense, sparse).");
  TORCH_CHECK(self.sizes() == other.sizes(),
              "add: expected the sizes of 'self' and 'other' to match, but got ", self.sizes(),
              " and ", other.sizes());
  TORCH_CHECK(at::canCast(other.scalar_type(), self.scalar_type()), "Can't convert result type ",
              other.scalar_type(), " to output ", self.scalar_type());
  // The parts then stay the same tensors, as they do on the CPU.
  if (other._nnz() == 0) return self;
  const auto values = other._values().mul(alpha).to(self.scalar_type());
  if (self.is_sparse()) {
    const auto joined = self._nnz() == 0
                            ? std::pair(other._indices(), values)
                            : std::pair(at::cat({self._indices(), other._indices()}, 1),
                                        at::cat({self._values(), values}));
    return self.copy_(
        at::_sparse_coo_tensor_unsafe(joined.first, joined.second, self.sizes(), self.options()));
  }
  if (other.sparse_dim() == 0) return self.add_(values.sum(0));
  return self.index_put_(subscript_of(other), values, /*accumulate=*/true);
}

at::Tensor add(const at::Tensor& self, const at::Tensor& other, const at::Scalar& alpha) {
  auto sum =
      self.to(at::promote_types(self.scalar_type(), other.scalar_type()), false, /*copy=*/true);
  return add_in_place(sum, other, alpha);
}

// Repeated coordinates add up, so each of their values may be negated by itself.
at::Tensor neg(const at::Tensor& self) {
  return sparse_like(self, self._indices().clone(), self._values().neg(), self.is_coalesced());
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  // This only chooses between the dense gradient and the sparse one.
  library.impl("_embedding_bag_backward", TORCH_FN(at::native::_embedding_bag_backward_symint));
}

TORCH_LIBRARY_IMPL(aten, SparsePrivateUse1, library) {
  borrow<c10::DispatchKey::SparseCPU>(library, kForAnyLayout);
  borrow<c10::DispatchKey::SparseCPU>(library, kForCoordinates);
  library.impl("_coalesce", torch::CppFunction::makeFromBoxedFunction<&coalesce>());
  library.impl("sparse_mask", torch::CppFunction::makeFromBoxedFunction<&sparse_mask>());
  library.impl("neg", TORCH_FN(neg));
  library.impl("add.Tensor", TORCH_FN(add));
  library.impl("add_.Tensor", TORCH_FN(add_in_place));
  register_sparse_matmuls(library, /*is_compressed=*/false);
  fall_back_by_name(library, c10::DispatchKey::SparseCPU, c10::DispatchKey::SparsePrivateUse1);
}

TORCH_LIBRARY_IMPL(aten, SparseCsrPrivateUse1, library) {
  borrow<c10::DispatchKey::SparseCsrCPU>(library, kForAnyLayout);
  borrow<c10::DispatchKey::SparseCsrCPU>(library, kForCompressed);
  register_sparse_matmuls(library, /*is_compressed=*/true);
  fall_back_by_name(library, c10::DispatchKey::SparseCsrCPU,
                    c10::DispatchKey::SparseCsrPrivateUse1);
}

}  // namespace torchtpu

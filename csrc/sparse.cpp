// Sparse tensors, as far as sparse gradients need them. Their parts are dense tensors of ours.
#include <ATen/ops/_embedding_bag_backward_native.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/cat.h>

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

template <c10::DispatchKey key>
void as_on_cpu(const c10::OperatorHandle& op, Stack* stack) {
  op.redispatchBoxed(c10::DispatchKeySet(key), stack);
}

template <c10::DispatchKey key>
void borrow(torch::Library& library, c10::ArrayRef<const char*> names) {
  for (const char* name : names) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&as_on_cpu<key>>());
  }
}

void fall_back_sparse(const c10::OperatorHandle& op, Stack* stack) {
  fall_back(Call(op, stack), "it got a sparse tensor");
}

// By name, since the composite kernels that are written for dense tensors outrank a fallback.
void fall_back_by_name(torch::Library& library, c10::DispatchKey on_cpu, c10::DispatchKey ours) {
  auto& dispatcher = c10::Dispatcher::singleton();
  for (const auto& name : dispatcher.getAllOpNames()) {
    const auto op = name.name.starts_with("aten::") ? dispatcher.findSchema(name) : std::nullopt;
    if (op && op->hasKernelForDispatchKey(on_cpu) && !op->hasKernelForDispatchKey(ours)) {
      library.impl(c10::toString(name).c_str(),
                   torch::CppFunction::makeFromBoxedFunction<&fall_back_sparse>());
    }
  }
}

// Coordinates may repeat, so a sum is a scatter into a dense tensor, or else a concatenation.
at::Tensor& add_in_place(at::Tensor& self, const at::Tensor& other, const at::Scalar& alpha) {
  TORCH_CHECK(other.is_sparse(), "add(sparse, dense) is not supported. Use add(dense, sparse).");
  TORCH_CHECK(self.sizes() == other.sizes(),
              "add: expected the sizes of 'self' and 'other' to match, but got ", self.sizes(),
              " and ", other.sizes());
  TORCH_CHECK(at::canCast(other.scalar_type(), self.scalar_type()), "Can't convert result type ",
              other.scalar_type(), " to output ", self.scalar_type());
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
  c10::List<std::optional<at::Tensor>> indices;
  for (const auto& index : other._indices().unbind()) indices.push_back(index);
  return self.index_put_(indices, values, /*accumulate=*/true);
}

at::Tensor add(const at::Tensor& self, const at::Tensor& other, const at::Scalar& alpha) {
  auto sum =
      self.to(at::promote_types(self.scalar_type(), other.scalar_type()), false, /*copy=*/true);
  return add_in_place(sum, other, alpha);
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  // This only chooses between the dense gradient and the sparse one.
  library.impl("_embedding_bag_backward", TORCH_FN(at::native::_embedding_bag_backward_symint));
}

TORCH_LIBRARY_IMPL(aten, SparsePrivateUse1, library) {
  borrow<c10::DispatchKey::SparseCPU>(library, kForAnyLayout);
  borrow<c10::DispatchKey::SparseCPU>(library, kForCoordinates);
  library.impl("add.Tensor", TORCH_FN(add));
  library.impl("add_.Tensor", TORCH_FN(add_in_place));
  fall_back_by_name(library, c10::DispatchKey::SparseCPU, c10::DispatchKey::SparsePrivateUse1);
}

TORCH_LIBRARY_IMPL(aten, SparseCsrPrivateUse1, library) {
  borrow<c10::DispatchKey::SparseCsrCPU>(library, kForAnyLayout);
  borrow<c10::DispatchKey::SparseCsrCPU>(library, kForCompressed);
  fall_back_by_name(library, c10::DispatchKey::SparseCsrCPU,
                    c10::DispatchKey::SparseCsrPrivateUse1);
}

}  // namespace torchtpu

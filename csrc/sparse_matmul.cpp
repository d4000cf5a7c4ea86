// A sparse matrix times a dense one, as a gather and a scatter. PyTorch's derivatives are made of
// the ops that are here too.
#include <ATen/Functions.h>

#include "shim.h"

namespace torchtpu {
namespace {

bool is_sparse_matrix(const at::Tensor& tensor) {
  const auto layout = tensor.layout();
  return (layout == at::kSparse || layout == at::kSparseCsr || layout == at::kSparseCsc) &&
         is_ours(tensor) && tensor.dim() == 2 && tensor.dense_dim() == 0;
}

// Returns the index that each element has along the compressed dimension.
at::Tensor expanded(const at::Tensor& offsets, int64_t count) {
  const auto starts = offsets.slice(0, 1).to(at::kLong);
  const auto marks = starts.new_zeros({count + 1}).index_add_(0, starts, at::ones_like(starts));
  return marks.cumsum(0).narrow(0, 0, count);
}

struct Entries {
  at::Tensor rows, columns, values;
};

Entries entries_of(const at::Tensor& matrix) {
  if (matrix.is_sparse()) return {matrix._indices()[0], matrix._indices()[1], matrix._values()};
  if (matrix.layout() == at::kSparseCsr) {
    return {expanded(matrix.crow_indices(), matrix._nnz()), matrix.col_indices(), matrix.values()};
  }
  return {matrix.row_indices(), expanded(matrix.ccol_indices(), matrix._nnz()), matrix.values()};
}

// Returns an undefined tensor for any other pair, wrong ones included.
at::Tensor product(const at::Tensor& left, const at::Tensor& right) {
  const bool is_left = is_sparse_matrix(left);
  const auto &sparse = is_left ? left : right, &other = is_left ? right : left;
  if (!is_sparse_matrix(sparse) || other.layout() != at::kStrided || other.dim() != 2 ||
      other.device() != sparse.device() || other.dtype() != sparse.dtype() ||
      other.scalar_type() == at::kBool || left.size(1) != right.size(0)) {
    return {};
  }
  auto [rows, columns, values] = entries_of(sparse);
  if (!is_left) std::swap(rows, columns);
  const auto dense = is_left ? other : other.t();
  const auto terms = dense.index_select(0, columns).mul(values.unsqueeze(1));
  const auto sums =
      dense.new_zeros({sparse.size(!is_left), dense.size(1)}).index_add_(0, rows, terms);
  return is_left ? sums : sums.t().contiguous();
}

// Puts a result in the place of an op's arguments. If it is undefined, the CPU serves the call.
template <at::Tensor (*compute)(c10::ArrayRef<c10::IValue>)>
void served_if_defined(const c10::OperatorHandle& op, Stack* stack) {
  const size_t count = op.schema().arguments().size();
  at::Tensor result = compute(torch::jit::last(*stack, count));
  if (!result.defined()) return fall_back_on_parts(op, stack);
  torch::jit::drop(*stack, count);
  stack->emplace_back(std::move(result));
}

at::Tensor sparse_mm(c10::ArrayRef<c10::IValue> in) {
  return product(in[0].toTensor(), in[1].toTensor());
}

at::Tensor sparse_mv(c10::ArrayRef<c10::IValue> in) {
  const at::Tensor& vector = in[1].toTensor();
  if (vector.dim() != 1 || vector.layout() != at::kStrided) return {};
  const auto result = product(in[0].toTensor(), vector.unsqueeze(1));
  return result.defined() ? result.squeeze(1) : result;
}

// With a beta of zero, not even a NaN in `added` counts.
at::Tensor scaled_sum(const at::Tensor& added, const at::Tensor& x, c10::ArrayRef<c10::IValue> in) {
  const auto beta = in[3].toScalar(), alpha = in[4].toScalar();
  const auto scaled = alpha.equal(1) ? x : at::zeros_like(x).add_(x, alpha);
  return beta.equal(0) ? scaled : scaled.add_(added, beta);
}

at::Tensor sparse_addmm(c10::ArrayRef<c10::IValue> in) {
  const at::Tensor& added = in[0].toTensor();
  if (added.layout() != at::kStrided || added.dtype() != in[1].toTensor().dtype()) return {};
  const auto result = product(in[1].toTensor(), in[2].toTensor());
  return result.defined() ? scaled_sum(added, result, in) : result;
}

at::Tensor sampled_addmm(c10::ArrayRef<c10::IValue> in) {
  const at::Tensor &mask = in[0].toTensor(), &left = in[1].toTensor(), &right = in[2].toTensor();
  const auto fits = [&](const at::Tensor& x) {
    return x.layout() == at::kStrided && x.dim() == 2 && x.dtype() == mask.dtype() && is_ours(x);
  };
  if (!is_sparse_matrix(mask) || mask.layout() != at::kSparseCsr || !fits(left) || !fits(right) ||
      left.size(0) != mask.size(0) || right.size(1) != mask.size(1) ||
      left.size(1) != right.size(0)) {
    return {};
  }
  const auto [rows, columns, values] = entries_of(mask);
  const auto sums = left.index_select(0, rows).mul(right.t().index_select(0, columns)).sum(1);
  return at::_sparse_compressed_tensor_unsafe(
      mask.crow_indices().clone(), mask.col_indices().clone(), scaled_sum(values, sums, in),
      mask.sizes(), mask.options());
}

template <at::Tensor (*compute)(c10::ArrayRef<c10::IValue>)>
void serve(torch::Library& library, const char* name) {
  library.impl(name, torch::CppFunction::makeFromBoxedFunction<&served_if_defined<compute>>());
}

}  // namespace

void register_sparse_matmuls(torch::Library& library, bool is_compressed) {
  serve<sparse_mm>(library, "mm");
  serve<sparse_mv>(library, "mv");
  serve<sparse_addmm>(library, "addmm");
  if (is_compressed) serve<sampled_addmm>(library, "sparse_sampled_addmm");
}

}  // namespace torchtpu

// Copies between the host and a device.
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>

#include <numeric>

#include "shim.h"

namespace torchtpu {
namespace {

// Permutes a tensor into the memory order of another, so that a dense one crosses as it lies.
at::Tensor in_order_of(const at::Tensor& model, const at::Tensor& tensor) {
  if (model.is_contiguous()) return tensor;
  std::vector<int64_t> order(model.dim());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int64_t d) { return model.stride(d); });
  return tensor.permute(order);
}

// Returns the ticket of a copy that is not yet done, or zero.
int64_t transfer(int64_t verb, const at::Tensor& tensor, const void* data, bool non_blocking) {
  Exchange exchange(verb, tensor.device().index());
  exchange.raw.data = const_cast<void*>(data);
  exchange.values({tensor}).word(non_blocking).send();
  return exchange.has_reply() ? exchange.next() : 0;
}

const void* block_of(const at::Tensor& tensor) {
  return tensor.is_cpu() && tensor.has_storage() ? tensor.storage().data() : nullptr;
}

// `x.to("cpu", non_blocking=True)` pins its result too, but a script may read that at once. Python
// has never seen such a tensor.
bool is_pinned_by_script(const at::Tensor& tensor) {
  return tensor.unsafeGetTensorImpl()->pyobj_slot()->load_pyobj() && is_pinned(block_of(tensor));
}

void upload(const at::Tensor& target, const at::Tensor& source, bool non_blocking) {
  // On CUDA each replay would read pinned memory again, and a script may count on that.
  TORCH_CHECK(!is_capturing(target.device().index()) || !is_pinned(block_of(source)),
              "a copy from pinned memory cannot be part of a graph on tpu, since a replay would "
              "not read that memory again. Copy into a static tensor before each replay.");
  await_downloads(block_of(source));
  const auto host = in_order_of(target, source.to(at::kCPU, target.scalar_type()))
                        .resolve_conj()
                        .resolve_neg()
                        .contiguous();
  transfer(TT_UPLOAD, in_order_of(target, target), host.const_data_ptr(), non_blocking);
}

void download(const at::Tensor& target, const at::Tensor& source, bool non_blocking = false) {
  const bool direct = target.is_cpu() && target.dtype() == source.dtype() &&
                      target.sizes() == source.sizes() && target.is_non_overlapping_and_dense() &&
                      !target.is_conj() && !target.is_neg();
  const auto host = direct ? target : at::empty(source.sizes(), source.scalar_type());
  non_blocking = non_blocking && direct && is_pinned_by_script(target);
  // Downloads from one device run in order, but those from another may still write to the target.
  await_downloads(non_blocking ? nullptr : block_of(target));
  if (const int64_t ticket =
          transfer(TT_DOWNLOAD, in_order_of(host, source), host.mutable_data_ptr(), non_blocking)) {
    hold_for_download(block_of(target), ticket);
  }
  if (!direct) target.copy_(host);
}

void copy(const c10::OperatorHandle& op, Stack* stack) {
  const at::Tensor target = torch::jit::peek(*stack, 0, 3).toTensor();
  c10::IValue& argument = torch::jit::peek(*stack, 1, 3);
  at::Tensor source = argument.toTensor();
  if (target.device() == source.device()) return run_op(op, stack);

  const bool non_blocking = stack->back().toBool();
  if (!is_ours(target)) {
    download(target, source, non_blocking);
  } else if (source.sizes() == target.sizes()) {
    at::assert_no_internal_overlap(target);
    upload(target, source, non_blocking);
  } else {
    // A source that must be broadcast crosses at its own size.
    argument = source.to(target.device());
    return run_op(op, stack);
  }
  torch::jit::drop(*stack, 2);
}

// torch.compile turns copy_ into this op, which returns what it would have written.
void copy_anew(const c10::OperatorHandle& op, Stack* stack) {
  const auto& target = torch::jit::peek(*stack, 0, 3).toTensor();
  const auto& source = torch::jit::peek(*stack, 1, 3).toTensor();
  if (target.device() == source.device()) return run_op(op, stack);
  at::Tensor result = at::empty_like(target).copy_(source);
  torch::jit::drop(*stack, 3);
  stack->emplace_back(std::move(result));
}

at::Scalar item(const at::Tensor& tensor) {
  TORCH_CHECK(tensor.numel() > 0, "an empty tensor cannot be converted to Scalar");
  const auto host = at::empty({}, tensor.scalar_type());
  download(host, tensor.dim() == 0 ? tensor : tensor.as_strided({}, {}));
  return host.item();
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("copy_", torch::CppFunction::makeFromBoxedFunction<&copy>());
  library.impl("copy", torch::CppFunction::makeFromBoxedFunction<&copy_anew>());
  library.impl("_local_scalar_dense", TORCH_FN(item));
}

}  // namespace torchtpu

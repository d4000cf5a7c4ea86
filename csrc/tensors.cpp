// The ops that touch only a tensor's metadata: creation, views and resizing.
#include <ATen/EmptyTensor.h>
#include <ATen/native/Resize.h>
#include <ATen/native/TensorFactories.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/strides.h>

#include "shim.h"

namespace torchtpu {
namespace {

constexpr c10::DispatchKeySet kKeys(c10::DispatchKey::PrivateUse1);

template <typename T>
using Maybe = std::optional<T>;

// Deterministic mode fills memory that nothing has written. If the tensor is then overwritten, as
// most are, the fill is dropped unrun.
bool fills_new_memory() {
  const auto& settings = at::globalContext();
  return settings.deterministicAlgorithms() && settings.deterministicFillUninitializedMemory();
}

at::Tensor filled_if_asked(at::Tensor tensor) {
  if (!fills_new_memory() || tensor.numel() == 0) return tensor;
  if (tensor.scalar_type() != at::kUInt64) return at::native::fill_empty_deterministic_(tensor);
  // Numbers reach Go as signed words.
  tensor.view(at::kLong).fill_(-1);
  return tensor;
}

// The elements of a tensor's storage, from one of them on.
at::Tensor stored_from(const at::Tensor& tensor, int64_t first) {
  const auto count = static_cast<int64_t>(tensor.storage().nbytes() / tensor.itemsize());
  return tensor_on(tensor.storage(), tensor.scalar_type(), {count - first}, {1}, first);
}

at::Tensor empty(c10::IntArrayRef sizes, Maybe<at::ScalarType> dtype, Maybe<at::Layout>,
                 Maybe<at::Device> device, Maybe<bool> pinned, Maybe<at::MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  const c10::DeviceGuard guard(device.value_or(kTPU));
  return filled_if_asked(
      at::detail::empty_generic(sizes, allocator(), kKeys, c10::dtype_or_default(dtype), format));
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         Maybe<at::ScalarType> dtype, Maybe<at::Layout>, Maybe<at::Device> device,
                         Maybe<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  TORCH_CHECK(std::ranges::all_of(strides, [](int64_t stride) { return stride >= 0; }),
              "strides cannot be negative, but got ", strides);
  const c10::DeviceGuard guard(device.value_or(kTPU));
  return filled_if_asked(at::detail::empty_strided_generic(sizes, strides, allocator(), kKeys,
                                                           c10::dtype_or_default(dtype)));
}

const at::Tensor& resize(const at::Tensor& self, c10::IntArrayRef sizes,
                         Maybe<at::MemoryFormat> format) {
  TORCH_CHECK(format != at::MemoryFormat::Preserve, "Unsupported memory format", *format);
  const auto held = static_cast<int64_t>(self.storage().nbytes() / self.itemsize());
  if (self.sizes() != sizes) restride(self, sizes, c10::contiguous_strides(sizes));
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  if (fills_new_memory()) filled_if_asked(stored_from(self, held));
  return self;
}

// Every copy is recorded and not run, so this one is as lazy as any. It keeps the whole layout.
at::Tensor lazy_clone(const at::Tensor& self) {
  return moved_to(stored_from(self, 0).clone().storage(), self);
}

at::Tensor& set_storage(at::Tensor& self, at::Storage storage, int64_t offset,
                        c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  at::native::checkSetStorage(self, std::move(storage), offset, sizes, strides);
  self.unsafeGetTensorImpl()->set_storage_offset(offset);
  restride(self, sizes, strides.empty() ? c10::contiguous_strides(sizes) : c10::DimVector(strides));
  return self;
}

at::Tensor& set_nothing(at::Tensor& self) {
  return set_storage(self, empty({0}, {}, {}, self.device(), {}, {}).storage(), 0, {0}, {1});
}

// Without this, Module.to("tpu") replaces each parameter, which unties tied weights.
bool has_compatible_shallow_copy_type(const at::Tensor& self, const at::Tensor& from) {
  const auto is_plain = [](const at::Tensor& tensor) {
    return is_whole(tensor) && !tensor.is_quantized() && (is_ours(tensor) || tensor.is_cpu());
  };
  return (is_plain(self) && is_plain(from)) ||
         self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(from.key_set());
}

}  // namespace

at::Tensor tensor_on(c10::Storage storage, at::ScalarType dtype, c10::IntArrayRef sizes,
                     c10::IntArrayRef strides, int64_t offset) {
  const auto keys =
      storage.device_type() == kTPU ? kKeys : c10::DispatchKeySet(c10::DispatchKey::CPU);
  auto tensor = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), keys,
                                                         c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  return tensor;
}

at::Tensor moved_to(c10::Storage storage, const at::Tensor& tensor) {
  auto moved = tensor_on(std::move(storage), tensor.scalar_type(), tensor.sizes(), tensor.strides(),
                         tensor.storage_offset());
  moved._set_conj(tensor.is_conj());
  moved._set_neg(tensor.is_neg());
  return moved;
}

// Gives a tensor new sizes and strides, and grows its storage to hold them.
void restride(const at::Tensor& tensor, c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  at::detail::check_size_nonnegative(sizes);
  const size_t bytes =
      at::detail::computeStorageNbytes(sizes, strides, tensor.itemsize(), tensor.storage_offset());
  if (bytes > tensor.storage().nbytes()) resize_storage(tensor.storage(), bytes);
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  library.impl("empty.memory_format", TORCH_FN(empty));
  library.impl("empty_strided", TORCH_FN(empty_strided));
  library.impl("resize_", TORCH_FN(resize));
  library.impl("_lazy_clone", TORCH_FN(lazy_clone));
  library.impl("set_", TORCH_FN(set_nothing));
  library.impl("set_.source_Storage_storage_offset", TORCH_FN(set_storage));
  library.impl("_has_compatible_shallow_copy_type", TORCH_FN(has_compatible_shallow_copy_type));
  // Memory is reused only after the work of every stream.
  library.impl("record_stream", [](at::Tensor&, c10::Stream) {});
  // PyTorch's own kernels for these never touch the data.
  library.impl("set_.source_Storage", TORCH_FN(at::native::set_));
  library.impl("set_.source_Tensor", TORCH_FN(at::native::set_tensor_));
  library.impl("is_set_to", TORCH_FN(at::native::is_set_to));
  library.impl("as_strided", TORCH_FN(at::native::as_strided_tensorimpl));
  library.impl("view", TORCH_FN(at::native::view));
  library.impl("_reshape_alias", TORCH_FN(at::native::_reshape_alias));
  library.impl("unfold", TORCH_FN(at::native::unfold));
  library.impl("view_as_real", TORCH_FN(at::native::view_as_real));
  library.impl("view_as_complex", TORCH_FN(at::native::view_as_complex));
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl("_has_compatible_shallow_copy_type", TORCH_FN(has_compatible_shallow_copy_type));
}

}  // namespace torchtpu

// The ops that touch only a tensor's metadata: creation, views and resizing.
#include <ATen/EmptyTensor.h>
#include <ATen/native/Resize.h>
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

at::Tensor empty(c10::IntArrayRef sizes, Maybe<at::ScalarType> dtype, Maybe<at::Layout>,
                 Maybe<at::Device> device, Maybe<bool> pinned, Maybe<at::MemoryFormat> format) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  const c10::DeviceGuard guard(device.value_or(kTPU));
  return at::detail::empty_generic(sizes, allocator(), kKeys, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(c10::IntArrayRef sizes, c10::IntArrayRef strides,
                         Maybe<at::ScalarType> dtype, Maybe<at::Layout>, Maybe<at::Device> device,
                         Maybe<bool> pinned) {
  TORCH_CHECK(!pinned.value_or(false), "Only dense CPU tensors can be pinned");
  TORCH_CHECK(std::ranges::all_of(strides, [](int64_t stride) { return stride >= 0; }),
              "strides cannot be negative, but got ", strides);
  const c10::DeviceGuard guard(device.value_or(kTPU));
  return at::detail::empty_strided_generic(sizes, strides, allocator(), kKeys,
                                           c10::dtype_or_default(dtype));
}

const at::Tensor& resize(const at::Tensor& self, c10::IntArrayRef sizes,
                         Maybe<at::MemoryFormat> format) {
  TORCH_CHECK(format != at::MemoryFormat::Preserve, "Unsupported memory format", *format);
  if (self.sizes() != sizes) restride(self, sizes, c10::contiguous_strides(sizes));
  if (format) self.unsafeGetTensorImpl()->empty_tensor_restride(*format);
  return self;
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
    return tensor.layout() == at::kStrided && !tensor.is_quantized() && !tensor.is_nested() &&
           (is_ours(tensor) || tensor.is_cpu());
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

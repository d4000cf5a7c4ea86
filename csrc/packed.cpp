// Packs and pads sequences by one gather. PyTorch copies a slice for each distinct length, so that
// every batch would be a new program. Its own ops find the gather's indices, from an array of
// positions on the host, where the lengths are too.
#include <ATen/Functions.h>

#include "shim.h"

namespace torchtpu {
namespace {

std::tuple<at::Tensor, at::Tensor> pack(const at::Tensor& input, const at::Tensor& lengths,
                                        bool batch_first) {
  TORCH_CHECK(input.numel() > 0, "Cannot pack empty tensors.");
  const auto rows = input.flatten(0, 1);
  const auto positions = at::arange(rows.size(0), at::kLong).view({input.size(0), input.size(1)});
  const auto [taken, batch_sizes] = at::_pack_padded_sequence(positions, lengths, batch_first);
  return {rows.index_select(0, taken.to(input.device())), batch_sizes};
}

std::tuple<at::Tensor, at::Tensor> pad(const at::Tensor& data, const at::Tensor& batch_sizes,
                                       bool batch_first, const at::Scalar& value,
                                       int64_t total_length) {
  const int64_t count = data.size(0);
  const auto [taken, lengths] = at::_pad_packed_sequence(at::arange(count, at::kLong), batch_sizes,
                                                         false, count, total_length);
  auto sizes = data.sizes().vec();
  sizes[0] = 1;
  const auto padded = at::cat({data, data.new_full(sizes, value)}).index({taken.to(data.device())});
  return {batch_first ? padded.transpose(0, 1) : padded, lengths};
}

void register_packing(torch::Library& library) {
  library.impl("_pack_padded_sequence", TORCH_FN(pack));
  library.impl("_pad_packed_sequence", TORCH_FN(pad));
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) { register_packing(library); }
// Inference mode skips the key above.
TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) { register_packing(library); }

}  // namespace torchtpu

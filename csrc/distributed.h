// What the shim's files for torch.distributed share.
#pragma once

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "shim.h"

namespace torchtpu {

using Tensors = std::vector<at::Tensor>;
// The shim does not link Python, so stores and backends cross inside a group that an op can take.
using Carrier = c10::intrusive_ptr<c10d::ProcessGroup>;

// The tt_peers of a Gloo backend.
char* transfer_with(void* gloo, const tt_transfer* transfer);

}  // namespace torchtpu

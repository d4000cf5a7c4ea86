// Runs PyTorch's CPU kernel for an op: as the last tier, or only to have it raise its own error.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/MemoryOverlap.h>
#include <ATen/ops/zeros.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <chrono>
#include <vector>

#include "shim.h"

namespace torchtpu {
namespace {

at::Tensor bytes_of(const c10::Storage& storage) {
  return tensor_on(storage, at::kByte, {static_cast<int64_t>(storage.nbytes())}, {1});
}

at::Tensor moved_to(c10::Storage storage, const at::Tensor& tensor) {
  auto moved = tensor_on(std::move(storage), tensor.scalar_type(), tensor.sizes(), tensor.strides(),
                         tensor.storage_offset());
  moved._set_conj(tensor.is_conj());
  moved._set_neg(tensor.is_neg());
  return moved;
}

// The dispatch key of the CPU kernel for a call's layouts.
c10::DispatchKeySet kernel_key(const Call& call) {
  c10::DispatchKeySet keys(c10::DispatchKey::CPU);
  for (const auto& argument : call.arguments()) {
    map_tensors(argument, [&](const at::Tensor& tensor) {
      if (tensor.defined() && tensor.layout() != at::kStrided) {
        keys = keys.add(tensor.is_sparse() ? c10::DispatchKey::SparseCPU
                                           : c10::DispatchKey::SparseCsrCPU);
      }
      return tensor;
    });
  }
  return keys;
}

// A call's arguments on the CPU. Whole storages are mirrored, so strides and aliasing carry over.
class Mirror {
 public:
  Mirror(const Call& call, bool with_data) : call_(call), with_data_(with_data) {
    const auto& parameters = call.op.schema().arguments();
    for (size_t i = 0; i < parameters.size(); ++i) {
      const auto* alias = parameters[i].alias_info();
      // The schemas of batch normalisation do not declare that it updates its statistics.
      const bool written =
          (alias && alias->isWrite()) || parameters[i].name().starts_with("running_");
      stack_.push_back(argument_on_host(call.arguments()[i], parameters[i], written));
    }
  }

  void run() {
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    call_.op.redispatchBoxed(kernel_key(call_), &stack_);
  }

  void bring_back() {
    for (const auto& [ours, host, written] : tensors_) {
      if (!written) continue;
      if (!ours.has_storage()) {
        ours.resize_as_(host.to(ours.device()));
      } else if (ours.sizes() != host.sizes()) {
        restride(ours, host.sizes(), host.strides());
      }
      if (ours.has_storage() && at::has_internal_overlap(ours) == at::MemOverlap::Yes) {
        // A few kernels still write to an expanded tensor, which copy_ refuses.
        bytes_of(ours.storage()).copy_(bytes_of(host.storage()));
      } else {
        ours.copy_(host);
      }
    }
    torch::jit::drop(*call_.stack, call_.argument_count);
    for (const auto& result : stack_) {
      call_.stack->push_back(map_tensors(result, [this](const auto& t) { return on_device(t); }));
    }
  }

 private:
  struct Pair {
    at::Tensor ours, host;
    bool written;
  };

  c10::IValue argument_on_host(const c10::IValue& value, const c10::Argument& parameter,
                               bool written) {
    if (value.isDevice()) return c10::Device(at::kCPU);
    if (parameter.name() == "generator") {
      // The draws follow the device's generator, so that seeds and saved states hold here too.
      Exchange key(TT_DRAW_KEY, call_.device);
      tt_generator scratch{};
      key.raw.generator = with_data_ ? call_.generator : &scratch;
      key.send();
      return at::detail::createCPUGenerator(key.next());
    }
    return map_tensors(value, [&](const at::Tensor& tensor) {
      if (!is_ours(tensor)) return tensor;
      auto host =
          tensor.has_storage() ? moved_to(storage_on_host(tensor.storage()), tensor) : tensor.cpu();
      // Some kernels compute what their backward op needs only if a gradient is wanted.
      if (tensor.requires_grad()) host.unsafeGetTensorImpl()->set_requires_grad(true);
      tensors_.push_back({tensor, std::move(host), written});
      return tensors_.back().host;
    });
  }

  c10::Storage storage_on_host(const c10::Storage& storage) const {
    for (const auto& pair : tensors_) {
      if (pair.ours.has_storage() && pair.ours.storage().is_alias_of(storage))
        return pair.host.storage();
    }
    const auto bytes = bytes_of(storage);
    return (with_data_ ? bytes.cpu() : at::zeros(bytes.sizes(), at::kByte)).storage();
  }

  at::Tensor on_device(const at::Tensor& result) const {
    if (!result.defined()) return result;
    for (const auto& pair : tensors_) {
      if (pair.written && pair.host.is_same(result)) return pair.ours;
    }
    for (const auto& pair : tensors_) {
      if (result.has_storage() && pair.host.has_storage() && result.is_alias_of(pair.host))
        return moved_to(pair.ours.storage(), result);
    }
    return result.to(c10::Device(kTPU, call_.device));
  }

  const Call& call_;
  const bool with_data_;
  Stack stack_;
  std::vector<Pair> tensors_;
};

}  // namespace

void raise_as_cpu_would(const Call& call, bool with_data) {
  if (call.op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU)) {
    Mirror(call, with_data).run();
  }
}

void fall_back(const Call& call, const std::string& reason) {
  TORCH_CHECK_NOT_IMPLEMENTED(
      call.op.hasComputedKernelForDispatchKey(kernel_key(call).highestPriorityTypeId()),
      call.op.operator_name(), " cannot run on tpu (", reason, "), and has no CPU kernel");
  Exchange(TT_FALL_BACK, call.device, call.id).text(reason).send();
  const auto start = std::chrono::steady_clock::now();
  Mirror mirror(call, /*with_data=*/true);
  mirror.run();
  mirror.bring_back();
  const std::chrono::nanoseconds taken = std::chrono::steady_clock::now() - start;
  Exchange(TT_END_FALL_BACK, call.device, call.id).text(reason).word(taken.count()).send();
}

}  // namespace torchtpu

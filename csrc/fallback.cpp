// Runs PyTorch's CPU kernel for an op: as the last tier, or only for its errors and warnings.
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

void copy_back(const at::Tensor& ours, const at::Tensor& host) {
  if (at::has_internal_overlap(ours) == at::MemOverlap::Yes) {
    // A few kernels still write to an expanded tensor, which copy_ refuses.
    bytes_of(ours.storage()).copy_(bytes_of(host.storage()));
  } else {
    ours.copy_(host);
  }
}

// The dispatch key of the CPU kernel for a call's layouts.
c10::DispatchKeySet kernel_key(const Call& call) {
  c10::DispatchKeySet keys(c10::DispatchKey::CPU);
  for (const auto& argument : call.arguments()) {
    map_tensors(argument, [&](const at::Tensor& tensor) {
      if (tensor.defined() && !is_whole(tensor)) {
        keys = keys.add(tensor.is_nested()   ? c10::DispatchKey::NestedTensorCPU
                        : tensor.is_sparse() ? c10::DispatchKey::SparseCPU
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
  Mirror(const Call& call, StandIn stand_in) : call_(call), stand_in_(stand_in) {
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
      if (is_whole(ours)) {
        if (ours.sizes() != host.sizes()) restride(ours, host.sizes(), host.strides());
        copy_back(ours, host);
        continue;
      }
      // A kernel may write to a part where it lies, which its views must see, or replace it.
      const auto updated = map_parts(host, [this](const at::Tensor& part) {
        const auto alias = alias_on_device(part);
        if (alias.defined()) copy_back(alias, part);
        return alias.defined() ? alias : part.to(device());
      });
      if (!ours.is_nested()) adopt_parts(ours, updated);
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

  c10::Device device() const { return {kTPU, call_.device}; }

  c10::IValue argument_on_host(const c10::IValue& value, const c10::Argument& parameter,
                               bool written) {
    if (value.isDevice()) return c10::Device(at::kCPU);
    if (parameter.name() == "generator") {
      // The draws follow the device's generator, so that seeds and saved states hold here too.
      Exchange key(TT_DRAW_KEY, call_.device);
      tt_generator scratch{};
      key.raw.generator = stand_in_.has_data ? call_.generator : &scratch;
      key.send();
      return at::detail::createCPUGenerator(key.next());
    }
    return map_tensors(value, [&](const at::Tensor& tensor) {
      if (!is_ours(tensor)) return tensor;
      if (stand_in_.longest != StandIn::kTrueSizes) {
        // An out= with no elements may be resized to anything.
        c10::DimVector sizes(tensor.sizes());
        for (auto& size : sizes) size = parameter.is_out() ? 0 : std::min(size, stand_in_.longest);
        return at::zeros(sizes, tensor.scalar_type());
      }
      auto host = map_parts(tensor, [this](const at::Tensor& part) {
        return moved_to(storage_on_host(part.storage()), part);
      });
      // Some kernels compute what their backward op needs only if a gradient is wanted.
      if (tensor.requires_grad()) host.unsafeGetTensorImpl()->set_requires_grad(true);
      tensors_.push_back({tensor, std::move(host), written});
      return tensors_.back().host;
    });
  }

  c10::Storage storage_on_host(const c10::Storage& storage) {
    for (const auto& [ours, host] : storages_) {
      if (ours.is_alias_of(storage)) return host;
    }
    const auto bytes = bytes_of(storage);
    const auto host = stand_in_.has_data ? bytes.cpu() : at::zeros(bytes.sizes(), at::kByte);
    return storages_.emplace_back(storage, host.storage()).second;
  }

  // If a strided tensor lies in a mirrored storage, this returns the same view of the original.
  at::Tensor alias_on_device(const at::Tensor& part) const {
    for (const auto& [ours, host] : storages_) {
      if (!host.is_alias_of(part.storage())) continue;
      if (host.nbytes() > ours.nbytes()) resize_storage(ours, host.nbytes());
      return moved_to(ours, part);
    }
    return {};
  }

  at::Tensor on_device(const at::Tensor& result) const {
    if (!result.defined()) return result;
    for (const auto& pair : tensors_) {
      if (pair.written && pair.host.is_same(result)) return pair.ours;
    }
    return map_parts(result, [this](const at::Tensor& part) {
      const auto alias = alias_on_device(part);
      return alias.defined() ? alias : part.to(device());
    });
  }

  const Call& call_;
  const StandIn stand_in_;
  Stack stack_;
  std::vector<Pair> tensors_;
  // Each storage of ours, and its mirror.
  std::vector<std::pair<c10::Storage, c10::Storage>> storages_;
};

}  // namespace

void probe_cpu(const Call& call, StandIn stand_in) {
  if (call.op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU)) {
    Mirror(call, stand_in).run();
  }
}

void fall_back(const Call& call, const std::string& reason) {
  const bool has_cpu_kernel =
      call.op.hasComputedKernelForDispatchKey(kernel_key(call).highestPriorityTypeId());
  TORCH_CHECK_NOT_IMPLEMENTED(
      has_cpu_kernel || !call.op.hasKernelForDispatchKey(c10::DispatchKey::CUDA),
      call.op.operator_name(), " cannot run on tpu (", reason,
      "), and has no CPU kernel, only one for CUDA. Take the library's plain PyTorch path, or "
      "write the kernel in Pallas with torch.tpu.pallas.");
  TORCH_CHECK_NOT_IMPLEMENTED(has_cpu_kernel, call.op.operator_name(), " cannot run on tpu (",
                              reason, "), and has no CPU kernel");
  Exchange(TT_FALL_BACK, call.device, call.id).text(reason).send();
  const auto start = std::chrono::steady_clock::now();
  Mirror mirror(call, {.has_data = true});
  mirror.run();
  mirror.bring_back();
  const std::chrono::nanoseconds taken = std::chrono::steady_clock::now() - start;
  Exchange(TT_END_FALL_BACK, call.device, call.id).text(reason).word(taken.count()).send();
}

}  // namespace torchtpu

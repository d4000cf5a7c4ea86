// Makes another type of device, such as CUDA, a second name for ours.
//
// No tensor is ever on such a device, so only the ops that are given a device need to know: the
// factories and the conversions. All other ops cost what they did.
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <atomic>
#include <span>

#include "shim.h"

namespace torchtpu {
namespace {

// This has a bit for each type of device.
std::atomic<uint64_t> aliases;

// Renames the devices among an op's arguments, and then calls the kernel that it has replaced.
struct Renaming final : c10::OperatorKernel {
  explicit Renaming(c10::SafeKernelFunction next) : next(std::move(next)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    for (auto& argument : std::span(*stack).last(op.schema().arguments().size())) {
      if (!argument.isDevice()) continue;
      const auto named = argument.toDevice();
      if (aliases >> static_cast<int>(named.type()) & 1) {
        argument = c10::Device(kTPU, resolve(named));
      }
    }
    next.callBoxed(op, keys, stack);
  }

  c10::SafeKernelFunction next;
};

void rename_at(c10::DispatchKey key, const c10::OperatorHandle& op) {
  auto* library = new torch::Library(torch::Library::IMPL, "aten", key, __FILE__, __LINE__);
  library->impl(c10::toString(op.operator_name()).c_str(),
                torch::CppFunction::makeFromBoxedFunctor(
                    std::make_unique<Renaming>(op.getComputedKernelForDispatchKey(key))));
}

void rename_in_all_ops() {
  // PyTorch warns of a kernel that replaces another.
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silence;
  const c10::WarningUtils::WarningHandlerGuard quiet(&silence);
  auto& dispatcher = c10::Dispatcher::singleton();
  // Every op that makes a tensor on a given device chooses its backend at this key.
  for (const auto& name : dispatcher.getAllOpNamesForDispatchKey(c10::DispatchKey::BackendSelect)) {
    if (name.name.starts_with("aten::")) {
      rename_at(c10::DispatchKey::BackendSelect, *dispatcher.findSchema(name));
    }
  }
  // These return a tensor itself if it is on the device already, and decide that before that key.
  for (const char* overload : {"device", "dtype_layout"}) {
    const auto op = dispatcher.findSchemaOrThrow("aten::to", overload);
    rename_at(c10::DispatchKey::AutogradPrivateUse1, op);
    rename_at(c10::DispatchKey::PrivateUse1, op);
  }
}

}  // namespace

TORCHTPU_EXPORT void torchtpu_alias_device(const char* name) {
  const auto type = c10::Device(name).type();
  if (aliases.fetch_or(uint64_t{1} << static_cast<int>(type)) == 0) rename_in_all_ops();
  // PyTorch's bindings make a device current before they call an op.
  c10::impl::DeviceGuardImplRegistrar(type, c10::impl::getDeviceGuardImpl(kTPU));
}

}  // namespace torchtpu

// The one kernel behind every op: it packs the call, and does what the Go core answers.
#include <ATen/native/Resize.h>
#include <c10/util/flat_hash_map.h>

#include <atomic>
#include <sstream>
#include <unordered_set>

#include "shim.h"

namespace torchtpu {
namespace {

// Counts the ops that have been removed. A new one may have the name or the address of an old one.
std::atomic<int> removed_ops;

struct RemovalCounter final : c10::OpRegistrationListener {
  void onOperatorRegistered(const c10::OperatorHandle&) override {}
  void onOperatorDeregistered(const c10::OperatorHandle&) override { ++removed_ops; }
};

OpFacts facts_of(const c10::OperatorHandle& op) {
  thread_local struct {
    ska::flat_hash_map<const c10::OperatorName*, OpFacts> ops;
    int removed_ops = 0;
  } known;
  if (const int now = removed_ops; std::exchange(known.removed_ops, now) != now) known.ops.clear();
  const auto* address = &op.operator_name();
  if (const auto found = known.ops.find(address); found != known.ops.end()) return found->second;
  Exchange exchange(TT_DEFINE, 0);
  exchange.text(c10::toString(op.schema())).send();
  const auto& returns = op.schema().returns();
  return known.ops[address] = {
             .id = exchange.next(),
             .argument_count = op.schema().arguments().size(),
             .heeds_precision = exchange.next() != 0,
             .returns_list =
                 returns.size() == 1 && returns[0].type()->kind() == c10::TypeKind::ListType,
             .writes_list =
                 address->name.starts_with("aten::_foreach_") && address->name.ends_with('_'),
  };
}

// Tensors on the CPU may index one of ours, as they may index a CUDA tensor.
void upload_indices(const Call& call) {
  for (auto argument = call.stack->end() - call.argument_count; argument != call.stack->end();
       ++argument) {
    if (!argument->isOptionalTensorList()) continue;
    *argument = map_tensors(*argument, [&](const at::Tensor& index) {
      return index.defined() && index.is_cpu() ? index.to(c10::Device(kTPU, call.device)) : index;
    });
  }
}

void push_results(const Call& call, Exchange& exchange) {
  c10::SmallVector<c10::IValue, 4> results;
  while (exchange.has_reply()) results.push_back(exchange.next_value(call.arguments()));
  torch::jit::drop(*call.stack, call.argument_count);
  if (call.returns_list) {
    c10::List<at::Tensor> list;
    for (auto& result : results) list.push_back(std::move(result).toTensor());
    call.stack->emplace_back(std::move(list));
    return;
  }
  for (auto& result : results) call.stack->push_back(std::move(result));
}

void resize_out(const Call& call, Exchange& exchange) {
  const at::Tensor& out = call.arguments()[exchange.next()].toTensor();
  const bool is_quiet = exchange.next() != 0;
  const auto sizes = exchange.next_ints();
  if (!is_quiet) at::native::resize_output_check(out, sizes);
  restride(out, sizes, exchange.next_ints());
}

void reject(const Call& call, Exchange& exchange) {
  probe_cpu(call, {.has_data = exchange.next() != 0});
  const bool panicked = exchange.next() != 0;
  const std::string reason = exchange.next_text();
  TORCH_CHECK(!panicked, "internal error in torchtpu, please report it: the rule for ",
              call.op.operator_name(), " failed: ", reason);
  fall_back(call, reason);
}

// PyTorch advances the version of a written tensor before the call reaches a device. For the lists
// of an in-place foreach op it leaves that to the kernel.
void count_list_writes(const Call& call) {
  if (!call.writes_list) return;
  for (const auto& tensor : call.arguments()[0].toListRef()) {
    tensor.toTensor().unsafeGetTensorImpl()->bump_version();
  }
}

}  // namespace

Call::Call(const c10::OperatorHandle& op, Stack* stack)
    : OpFacts(facts_of(op)), op(op), stack(stack) {
  const auto inspect = [this](const c10::IValue& value) {
    if (device < 0 && value.isTensor() && is_ours(value.toTensor())) {
      device = value.toTensor().device().index();
    } else if (value.isDevice() && value.toDevice().type() == kTPU) {
      device = resolve(value.toDevice());
    } else if (value.isGenerator() && value.toGenerator().defined()) {
      generator = state_of(value.toGenerator());
    }
  };
  for (const auto& argument : arguments()) {
    inspect(argument);
    if (device < 0 && argument.isList()) std::ranges::for_each(argument.toListRef(), inspect);
  }
  device = resolve({kTPU, device});
  if (!generator) generator = default_state(device);
}

void run_op(const c10::OperatorHandle& op, Stack* stack) {
  const Call call(op, stack);
  upload_indices(call);
  for (bool probed = false, traced = false;;) {
    Exchange exchange(TT_CALL, call.device, call.id);
    exchange.raw.generator = call.generator;
    exchange.raw.probed = probed;
    exchange.raw.traced = traced;
    switch (exchange.values(call.arguments()).send_call(call.heeds_precision)) {
      case TT_DONE:
        count_list_writes(call);
        return push_results(call, exchange);
      case TT_NEEDS_RESIZE:
        resize_out(call, exchange);
        break;
      case TT_NEEDS_PROBE:
        probe_cpu(call, {.longest = exchange.next()});
        probed = true;
        break;
      case TT_NEEDS_TRACE:
        trace_decomposition(call);
        traced = true;
        break;
      case TT_NEEDS_COMPOSITE:
        return op.callBoxedForDispatchKey(c10::DispatchKey::CompositeExplicitAutograd, *stack);
      case TT_REJECTED:
        return reject(call, exchange);
      default:
        return fall_back(call, exchange.next_text());
    }
  }
}

// Composite kernels outrank a fallback, so the ops that Go rules serve are registered by name.
// Composite-implicit ops are left alone, since autograd differentiates their parts. One that also
// has a kernel for the CPU, such as silu_backward, is served whole, as it is there.
TORCHTPU_EXPORT void torchtpu_register_rules(const char* rule_names) {
  std::istringstream lines(rule_names);
  std::unordered_set<std::string> names;
  for (std::string name; lines >> name;) names.insert("aten::" + name);

  auto* library = new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::PrivateUse1,
                                     __FILE__, __LINE__);
  auto& dispatcher = c10::Dispatcher::singleton();
  new auto(dispatcher.addRegistrationListener(std::make_unique<RemovalCounter>()));
  for (const auto& name : dispatcher.getAllOpNames()) {
    const auto op = names.contains(name.name) ? dispatcher.findSchema(name) : std::nullopt;
    if (op && !op->hasKernelForDispatchKey(c10::DispatchKey::PrivateUse1) &&
        (!op->hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd) ||
         op->hasKernelForDispatchKey(c10::DispatchKey::CPU))) {
      library->impl(c10::toString(name).c_str(),
                    torch::CppFunction::makeFromBoxedFunction<&run_op>());
    }
  }
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, library) {
  library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_op>());
}

}  // namespace torchtpu

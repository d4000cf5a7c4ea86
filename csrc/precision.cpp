// Reads PyTorch's settings for float32 products. The device follows those for CUDA.
#include <ATen/Context.h>
#include <ATen/SequenceNumber.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/function.h>
#include <torch/library.h>

#include "shim.h"

namespace torchtpu {
namespace {

constexpr int64_t kOnePass = 1, kThreePasses = 3, kSixPasses = 6;

// One pass keeps fewer bits than TF32, so leave to use TF32 means three.
int64_t passes_for(at::Float32Op op) {
  using enum at::Float32Backend;
  using at::Float32Precision;
  const auto& context = at::globalContext();
  // CUDA has no setting for bfloat16, so the two ways to ask for that leave their trace elsewhere.
  switch (context.float32Precision(CUDA, op)) {
    case Float32Precision::TF32: {
      const bool is_medium = op == at::Float32Op::MATMUL &&
                             context.float32Precision(MKLDNN, op) == Float32Precision::BF16;
      return is_medium ? kOnePass : kThreePasses;
    }
    case Float32Precision::NONE: {
      const auto generic = context.float32Precision(GENERIC, at::Float32Op::ALL);
      return generic == Float32Precision::BF16 ? kOnePass : kSixPasses;
    }
    default:
      return kSixPasses;
  }
}

// A recurrent layer has a setting of its own, but its ops read that of matmuls.
thread_local bool in_recurrent_layer = false;

// Marks a node of autograd's that such a layer has made.
struct RecurrentMark final : torch::autograd::FunctionPreHook {
  std::vector<at::Tensor> operator()(const std::vector<at::Tensor>& grads) override {
    nodes_before = at::sequence_number::peek();
    return grads;
  }
  void compiled_args(torch::dynamo::autograd::CompiledNodeArgs&) const override {}

  // The nodes that this thread had made when it last began a marked one.
  static inline thread_local uint64_t nodes_before;
};

bool is_marked(const torch::autograd::Node& node) {
  return std::ranges::any_of(node.pre_hooks(), [](const auto& hook) {
    return dynamic_cast<const RecurrentMark*>(hook.get()) != nullptr;
  });
}

// Marks the nodes behind some results that this thread has made, from a sequence number on.
void mark_nodes(const Stack& results, uint64_t first) {
  const uint64_t end = at::sequence_number::peek(), thread = at::RecordFunction::currentThreadId();
  std::vector<torch::autograd::Node*> left;
  for (const auto& result : results) left.push_back(result.toTensor().grad_fn().get());
  while (!left.empty()) {
    auto* node = left.back();
    left.pop_back();
    if (!node || node->sequence_nr() < first || node->sequence_nr() >= end ||
        node->thread_id() != thread || is_marked(*node)) {
      continue;
    }
    node->add_pre_hook(std::make_unique<RecurrentMark>());
    for (const auto& edge : node->next_edges()) left.push_back(edge.function.get());
  }
}

void run_recurrent_layer(const c10::OperatorHandle& op, Stack* stack) {
  const bool outer = std::exchange(in_recurrent_layer, true);
  const auto restore = c10::make_scope_exit([outer] { in_recurrent_layer = outer; });
  const uint64_t first = at::sequence_number::peek();
  if (!run_as_loops(op, stack)) {
    op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
  }
  mark_nodes(torch::jit::last(*stack, op.schema().returns().size()).vec(), first);
}

void mark_recurrent_layers(torch::Library& library) {
  for (const std::string layer : {"lstm", "gru", "rnn_tanh", "rnn_relu"}) {
    for (const char* overload : {".input", ".data"}) {
      library.impl((layer + overload).c_str(),
                   torch::CppFunction::makeFromBoxedFunction<&run_recurrent_layer>());
    }
  }
}

int64_t passes_for_matmuls() {
  using enum at::Float32Op;
  if (in_recurrent_layer) return passes_for(RNN);
  const auto node = torch::autograd::get_current_node();
  if (!node || !is_marked(*node)) return passes_for(MATMUL);
  // A node that makes others may be recomputing a checkpoint, whose matmuls are of any kind.
  const bool is_mixed = at::sequence_number::peek() != RecurrentMark::nodes_before;
  return is_mixed ? std::max(passes_for(RNN), passes_for(MATMUL)) : passes_for(RNN);
}

// The matmuls of some composite kernels are only a means to their op, but arrive like a script's.
template <c10::DispatchKey key>
void run_at_full_precision(const c10::OperatorHandle& op, Stack* stack) {
  const at::NoTF32Guard at_full_precision;
  op.callBoxedForDispatchKey(key, *stack);
}

template <c10::DispatchKey key>
void keep_precision(torch::Library& library, const char* name) {
  library.impl(name, torch::CppFunction::makeFromBoxedFunction<&run_at_full_precision<key>>());
}

}  // namespace

tt_passes passes_asked_for() { return {passes_for_matmuls(), passes_for(at::Float32Op::CONV)}; }

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  using enum c10::DispatchKey;
  keep_precision<CompositeExplicitAutograd>(library, "affine_grid_generator");
  keep_precision<CompositeExplicitAutogradNonFunctional>(library, "linalg_pinv.atol_rtol_tensor");
  // Inference mode skips the key below.
  mark_recurrent_layers(library);
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  keep_precision<c10::DispatchKey::CompositeImplicitAutograd>(library,
                                                              "affine_grid_generator_backward");
  mark_recurrent_layers(library);
}

}  // namespace torchtpu

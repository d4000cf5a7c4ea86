// The ops whose one kernel serves every device, and yet reads a tensor through its address. On tpu
// that would end the process. `python -m conformance.crashes` looks for more.
#include <ATen/ops/_reshape_from_tensor_native.h>

#include "shim.h"

namespace torchtpu {
namespace {

// These take and return plain tensors, so they can run on copies.
constexpr const char* kReadOnHost[] = {"_grid_sampler_2d_cpu_fallback",
                                       "_grid_sampler_2d_cpu_fallback_backward",
                                       "_rowwise_prune",
                                       "_sobol_engine_draw",
                                       "_sobol_engine_ff_",
                                       "_sobol_engine_initialize_state_",
                                       "_sobol_engine_scramble_",
                                       "choose_qparams_optimized",
                                       "fbgemm_linear_quantize_weight"};

// These make or use a weight that is packed for FBGEMM. It is a C++ object that poses as a tensor,
// so a copy of it is no use.
constexpr const char* kPackOnHost[] = {"_saturate_weight_to_fp16",
                                       "_wrapped_linear_prepack",
                                       "_wrapped_quantized_linear_prepacked",
                                       "fbgemm_linear_fp16_weight",
                                       "fbgemm_linear_fp16_weight.out",
                                       "fbgemm_linear_fp16_weight_fp32_activation",
                                       "fbgemm_linear_fp16_weight_fp32_activation.out",
                                       "fbgemm_linear_int8_weight",
                                       "fbgemm_linear_int8_weight_fp32_activation",
                                       "fbgemm_pack_gemm_matrix_fp16",
                                       "fbgemm_pack_quantized_matrix",
                                       "fbgemm_pack_quantized_matrix.KN",
                                       "quantized_gru_cell",
                                       "quantized_lstm_cell",
                                       "quantized_rnn_relu_cell",
                                       "quantized_rnn_tanh_cell"};

void read_on_host(const c10::OperatorHandle& op, Stack* stack) {
  fall_back(Call(op, stack), "it is written for the CPU's memory");
}

void refuse_packing(const c10::OperatorHandle& op, Stack*) {
  TORCH_CHECK_NOT_IMPLEMENTED(false, op.operator_name(),
                              " works on weights that are packed for the CPU, and cannot take a "
                              "tensor on tpu. Move its arguments to the CPU.");
}

// One key serves the nested tensors of every device in autograd, so the others must pass.
void refuse_nested(const c10::OperatorHandle& op, Stack* stack) {
  for (const auto& argument : torch::jit::last(*stack, op.schema().arguments().size())) {
    TORCH_CHECK_NOT_IMPLEMENTED(!argument.isTensor() || !is_ours(argument.toTensor()),
                                op.operator_name(), " takes no nested tensor on tpu");
  }
  op.callBoxedForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd, *stack);
}

// Of the kernels that serve every device, only the composite-implicit ones get nested tensors.
void guard_nested(torch::Library& library) {
  using Names = c10::ArrayRef<const char*>;
  for (const auto names : {Names(kReadOnHost), Names(kPackOnHost)}) {
    for (const char* name : names) {
      const auto op = c10::Dispatcher::singleton().findSchema(
          torch::jit::parseName(std::string("aten::") + name));
      if (op && op->hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd)) {
        library.impl(name, torch::CppFunction::makeFromBoxedFunction<&refuse_nested>());
      }
    }
  }
}

at::Tensor reshape_from_tensor(const at::Tensor& self, const at::Tensor& shape) {
  return at::native::_reshape_from_tensor(self, shape.cpu());
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, PrivateUse1, library) {
  for (const char* name : kReadOnHost) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&read_on_host>());
  }
  for (const char* name : kPackOnHost) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&refuse_packing>());
  }
  library.impl("_reshape_from_tensor", TORCH_FN(reshape_from_tensor));
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl("_reshape_from_tensor", TORCH_FN(reshape_from_tensor));
}

TORCH_LIBRARY_IMPL(aten, NestedTensorPrivateUse1, library) { guard_nested(library); }

TORCH_LIBRARY_IMPL(aten, AutogradNestedTensor, library) { guard_nested(library); }

}  // namespace torchtpu

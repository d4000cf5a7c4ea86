// Has each direction of a recurrent layer arrive as one op forward and one backward, which Go makes
// a loop of. PyTorch's composite would record every time step.
#include <ATen/Functions.h>
#include <ATen/autocast_mode.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/csrc/autograd/custom_function.h>

#include "shim.h"

namespace torchtpu {
namespace {

using Tensors = std::vector<at::Tensor>;

// The tensors that both ops take first. Any from the bias on may be undefined.
enum { kGates, kHidden, kCell, kWeight, kBias, kProjection, kLengths, kOperands };

Tensors call_loop(const char* name, const Tensors& tensors, const std::string& kind, bool reverse) {
  Stack stack;
  for (const auto& tensor : tensors) {
    stack.push_back(tensor.defined() ? c10::IValue(tensor) : c10::IValue());
  }
  torch::jit::push(stack, kind, reverse);
  run_op(c10::Dispatcher::singleton().findSchemaOrThrow(name, ""), &stack);
  Tensors results;
  for (const auto& result : stack)
    results.push_back(result.isNone() ? at::Tensor() : result.toTensor());
  return results;
}

// The same results by one step at a time, in ops that have every kind of derivative.
Tensors recur_in_steps(const Tensors& in, const std::string& kind, bool reverse) {
  Tensors outputs = in[kGates].unbind();
  at::Tensor hidden = in[kHidden], cell = in[kCell];
  for (int64_t i = 0, count = std::ssize(outputs); i < count; ++i) {
    const int64_t t = reverse ? count - 1 - i : i;
    const auto recurrent = at::linear(hidden, in[kWeight], in[kBias]);
    at::Tensor next, next_cell = cell;
    if (kind == "lstm") {
      std::tie(next, next_cell, std::ignore) =
          at::_thnn_fused_lstm_cell(outputs[t], recurrent, cell);
      if (in[kProjection].defined()) next = at::linear(next, in[kProjection]);
    } else if (kind == "gru") {
      next = std::get<0>(at::_thnn_fused_gru_cell(outputs[t], recurrent, hidden));
    } else {
      next =
          kind == "rnn_tanh" ? outputs[t].add(recurrent).tanh() : outputs[t].add(recurrent).relu();
    }
    if (in[kLengths].defined()) {
      const auto is_running = in[kLengths].gt(t).unsqueeze(1);
      next = next.where(is_running, hidden), next_cell = next_cell.where(is_running, cell);
    }
    outputs[t] = hidden = next, cell = next_cell;
  }
  return {at::stack(outputs), hidden, cell};
}

}  // namespace

// Its name shows in a tensor's grad_fn.
struct Recurrence : torch::autograd::Function<Recurrence> {
  using Optional = std::optional<at::Tensor>;

  static Tensors forward(torch::autograd::AutogradContext* context, const at::Tensor& gates,
                         const at::Tensor& hidden, const at::Tensor& cell, const at::Tensor& weight,
                         const Optional& bias, const Optional& projection, const Optional& lengths,
                         const std::string& kind, bool reverse) {
    const at::Tensor none;
    Tensors saved{gates,
                  hidden,
                  cell,
                  weight,
                  bias.value_or(none),
                  projection.value_or(none),
                  lengths.value_or(none)};
    const Tensors results = call_loop("torchtpu::recur", saved, kind, reverse);
    saved.insert(saved.end(), {results[0], results[3], results[4]});
    context->save_for_backward(saved);
    context->saved_data = {{"kind", kind}, {"reverse", reverse}};
    // A script may change the outputs in place.
    return {results[0].clone(), results[1], results[2]};
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& grads) {
    Tensors saved = context->get_saved_variables(), results;
    const std::string kind = context->saved_data["kind"].toStringRef();
    const bool reverse = context->saved_data["reverse"].toBool();
    if (!c10::GradMode::is_enabled() && are_plain(grads)) {
      saved.insert(saved.end(), grads.begin(), grads.end());
      results = call_loop("torchtpu::recur_backward", saved, kind, reverse);
    } else {
      results = backward_in_steps(saved, grads, kind, reverse);
    }
    results.resize(kOperands + 2);
    return results;
  }

  static Tensors backward_in_steps(Tensors saved, const Tensors& grads, const std::string& kind,
                                   bool reverse) {
    const bool creates_graph = c10::GradMode::is_enabled();
    const c10::AutoGradMode enabled(true);
    const auto is_wanted = [&](int i) { return saved[i].defined() && saved[i].requires_grad(); };
    Tensors leaves, outputs, weights, results(kOperands);
    for (int i = 0; i < kLengths; ++i) {
      // Each gets a node of its own, since one may have been computed from another.
      if (is_wanted(i)) leaves.push_back(saved[i] = saved[i].view_as(saved[i]));
    }
    const Tensors all = recur_in_steps(saved, kind, reverse);
    for (size_t i = 0; i < all.size(); ++i) {
      if (all[i].requires_grad()) outputs.push_back(all[i]), weights.push_back(grads[i]);
    }
    const Tensors found = torch::autograd::grad(outputs, leaves, weights, creates_graph,
                                                creates_graph, /*allow_unused=*/true);
    for (int i = 0, next = 0; i < kLengths; ++i) {
      if (is_wanted(i)) results[i] = found[next++];
    }
    return results;
  }
};

bool run_as_loops(const c10::OperatorHandle& op, Stack* stack) {
  const std::string kind = op.schema().name().substr(std::strlen("aten::"));
  const bool is_packed = op.schema().overload_name() == "data", is_lstm = kind == "lstm";
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const auto rest = arguments.slice(1 + is_packed);
  const Tensors first = is_lstm ? rest[0].toTensorVector() : Tensors{rest[0].toTensor()};
  const Tensors weights = rest[1].toTensorVector();
  const bool has_biases = rest[2].toBool(), is_batch_first = !is_packed && rest[7].toBool();
  const int64_t layers = rest[3].toInt(), directions = 1 + rest[6].toBool();
  at::Tensor x = arguments[0].toTensor();

  // Anything unusual, wrong sizes included, goes to the composite.
  const auto is_usual = [&](const at::Tensor& tensor) {
    return are_plain(tensor) && tensor.device() == x.device() && tensor.is_floating_point() &&
           tensor.numel() > 0 &&
           (tensor.dtype() == weights[0].dtype() || at::autocast::is_autocast_enabled(kTPU));
  };
  if (weights.empty() || !is_usual(x) || !std::ranges::all_of(first, is_usual) ||
      !std::ranges::all_of(weights, is_usual) || x.dim() != 3 - is_packed ||
      std::ssize(first) != 1 + is_lstm) {
    return false;
  }
  const int64_t batch =
      is_packed ? arguments[1].toTensor()[0].item<int64_t>() : x.size(!is_batch_first);
  const auto fits = [&](const at::Tensor& state) {
    return state.dim() == 3 && state.size(0) == layers * directions && state.size(1) == batch;
  };
  if (!std::ranges::all_of(first, fits)) return false;
  const bool projects = first[0].size(2) != first.back().size(2);
  const int64_t each = 2 + 2 * has_biases + projects;
  if (std::ssize(weights) != each * layers * directions || weights[1].dim() != 2 ||
      weights[1].size(1) != first[0].size(2)) {
    return false;
  }

  at::Tensor host_lengths;
  Recurrence::Optional lengths;
  if (is_packed) {
    std::tie(x, host_lengths) = at::_pad_packed_sequence(x, arguments[1].toTensor(), false, 0, -1);
    lengths = host_lengths.to(x.device());
  } else if (is_batch_first) {
    x = x.transpose(0, 1);
  }
  Tensors hiddens, cells;
  for (int64_t layer = 0; layer < layers; ++layer) {
    if (layer > 0) x = at::dropout(x, rest[4].toDouble(), rest[5].toBool());
    Tensors outputs;
    for (int64_t direction = 0; direction < directions; ++direction) {
      const int64_t i = layer * directions + direction;
      const auto own = c10::ArrayRef(weights).slice(i * each, each);
      // Only a GRU needs its second bias within the loop.
      const bool has_two = has_biases && kind == "gru";
      const auto bias = !has_biases ? at::Tensor() : has_two ? own[2] : own[2].add(own[3]);
      const auto gates = at::linear(x.contiguous(), own[0], bias);
      // Autocast has chosen the dtype of the gates.
      const auto cast = [&](const at::Tensor& tensor) { return tensor.to(gates.scalar_type()); };
      const auto cast_if = [&](bool exists, size_t place) {
        return exists ? Recurrence::Optional(cast(own[place])) : std::nullopt;
      };
      const Tensors results = Recurrence::apply(
          gates, cast(first[0][i]), is_lstm ? cast(first[1][i]) : gates.new_empty({batch, 0}),
          cast(own[1]), cast_if(has_two, 3), cast_if(projects, each - 1), lengths, kind,
          direction == 1);
      outputs.push_back(results[0]), hiddens.push_back(results[1]), cells.push_back(results[2]);
    }
    x = directions == 1 ? outputs[0] : at::cat(outputs, 2);
  }
  if (is_packed) x = std::get<0>(at::_pack_padded_sequence(x, host_lengths, false));
  torch::jit::drop(*stack, arguments.size());
  torch::jit::push(*stack, is_batch_first ? x.transpose(0, 1) : x, at::stack(hiddens));
  if (is_lstm) stack->emplace_back(at::stack(cells));
  return true;
}

TORCH_LIBRARY_FRAGMENT(torchtpu, library) {
  const std::string shared =
      "Tensor hidden, Tensor cell, Tensor weight, Tensor? bias, Tensor? projection, Tensor? "
      "lengths, ";
  const std::string last = "str kind, bool reverse) -> (Tensor, Tensor, Tensor, Tensor, Tensor";
  library.def(("recur(Tensor gates, " + shared + last + ")").c_str());
  library.def(("recur_backward(Tensor gates, " + shared +
               "Tensor outputs, Tensor cells, Tensor saved, Tensor grad_outputs, "
               "Tensor grad_hidden, Tensor grad_cell, " +
               last + ", Tensor)")
                  .c_str());
}

}  // namespace torchtpu

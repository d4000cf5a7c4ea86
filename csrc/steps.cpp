// The ops by which Python marks a step, and finds what a failure has left of its own state.
#include "shim.h"

namespace torchtpu {
namespace {

std::vector<int64_t> words_of(Exchange& exchange) {
  exchange.send();
  std::vector<int64_t> words;
  while (exchange.has_reply()) words.push_back(exchange.next());
  return words;
}

template <int64_t action>
std::vector<int64_t> act_on_step(int64_t id) {
  Exchange exchange(TT_STEP, resolve(kTPU));
  return words_of(exchange.word(action).word(id));
}

std::vector<int64_t> find_void(const std::vector<at::Tensor>& tensors) {
  Exchange exchange(TT_FIND_VOID, resolve(kTPU));
  return words_of(exchange.values({tensors}));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchtpu, library) {
  library.def("begin_step(int id) -> int[]", &act_on_step<TT_BEGIN_STEP>);
  library.def("pause_step(int id) -> int[]", &act_on_step<TT_PAUSE_STEP>);
  library.def("end_step(int id) -> int[]", &act_on_step<TT_END_STEP>);
  library.def("end_optimizer_step(int id) -> int[]", &act_on_step<TT_END_OPTIMIZER_STEP>);
  library.def("abandon_step(int id) -> int[]", &act_on_step<TT_ABANDON_STEP>);
  library.def("find_void(Tensor[] tensors) -> int[]", &find_void);
}

}  // namespace torchtpu

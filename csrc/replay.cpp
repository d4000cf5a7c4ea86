// Graphs that are captured once and replayed: the ops behind torch.tpu.TPUGraph, and the class
// behind torch.accelerator.Graph. Go holds the graphs, and knows each by an id. Zero is no graph.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/GraphImplInterface.h>
#include <ATen/record_function.h>

#include <atomic>
#include <fstream>
#include <map>
#include <mutex>
#include <string_view>

#include "shim.h"

namespace torchtpu {
namespace {

// A process makes one capture at a time.
std::atomic<int64_t> open_graph;
std::atomic<c10::DeviceIndex> capturing_device = -1;

std::mutex kept_mutex;
// Go draws from a graph's generators at each replay, so they must live as long as the graph does.
// Never destroyed: a graph may outlive static destructors.
auto& kept_generators = *new std::map<int64_t, std::map<const void*, at::Generator>>();

// A replay runs no work of the CPU and reads none of its memory. So a capture notes the CPU tensors
// that its results may depend on, and a replay refuses to run once one of them has changed.
class HostInputs {
 public:
  void note(const at::RecordFunction& call) {
    std::vector<at::Tensor> on_host;
    bool uses_device = false;
    for (const c10::IValue& input : call.inputs()) {
      uses_device |= input.isDevice() && input.toDevice().type() == kTPU;
      for (const c10::IValue& item : input.isList() ? input.toListRef() : c10::ArrayRef(input)) {
        if (!item.isTensor() || !item.toTensor().defined()) continue;
        const at::Tensor& tensor = item.toTensor();
        uses_device |= is_ours(tensor);
        if (tensor.is_cpu() && tensor.has_storage()) on_host.push_back(tensor);
      }
    }
    const std::string_view name = call.name();
    const bool copies = name == "aten::copy_" || name == "aten::copy" || name == "aten::_to_copy";
    for (const at::Tensor& tensor : on_host) {
      Input& input = inputs_[tensor.storage().unsafeGetStorageImpl()];
      input.storage = tensor.storage();
      input.meets_device |= uses_device;
      uploads_ |= uses_device && copies;
    }
  }

  // What has been uploaded may have been computed from any CPU tensor that the block has used.
  void close() {
    uploads_draws_ = uploads_ && !draws_.equal(state_of_generator());
    std::erase_if(inputs_, [&](const auto& entry) {
      const c10::Storage& storage = entry.second.storage;
      // One that cannot be resized may be a view of another library's memory.
      const bool is_temporary = storage.use_count() == 1 && storage.resizable();
      return is_temporary || !(uploads_ || entry.second.meets_device);
    });
    for (auto& [_, input] : inputs_) input.captured = bytes_of(input.storage);
  }

  void require_unchanged() const {
    TORCH_CHECK(!uploads_draws_,
                "this graph's block drew random numbers on the CPU and copied data from the CPU, "
                "and a replay does neither again. Draw them on tpu, or before each replay.");
    for (const auto& [_, input] : inputs_) {
      TORCH_CHECK(input.captured == bytes_of(input.storage),
                  "a CPU tensor that this graph's block used has changed since the capture, and a "
                  "replay would not see that. Keep the tensor on tpu, and copy new values into it "
                  "before each replay.");
    }
  }

 private:
  static std::string_view bytes_of(const c10::Storage& storage) {
    return {static_cast<const char*>(storage.data()), storage.data() ? storage.nbytes() : 0};
  }
  static at::Tensor state_of_generator() {
    return at::detail::getDefaultCPUGenerator().get_state();
  }

  struct Input {
    c10::Storage storage;
    bool meets_device = false;
    std::string captured;
  };
  std::map<const void*, Input> inputs_;
  at::Tensor draws_ = state_of_generator();
  bool uploads_ = false, uploads_draws_ = false;
};

// This needs kept_mutex, as do its items while their graph is open.
auto& host_inputs = *new std::map<int64_t, std::shared_ptr<HostInputs>>();
at::CallbackHandle host_observer;

std::shared_ptr<HostInputs> host_inputs_of(int64_t graph) {
  const std::lock_guard lock(kept_mutex);
  const auto found = host_inputs.find(graph);
  return found == host_inputs.end() ? nullptr : found->second;
}

std::unique_ptr<at::ObserverContext> note_host_inputs(const at::RecordFunction& call) {
  if (const auto inputs = host_inputs_of(open_graph)) {
    const std::lock_guard lock(kept_mutex);
    inputs->note(call);
  }
  return nullptr;
}

void act_on_graph(int64_t action, int64_t graph) {
  Exchange(TT_GRAPH, 0).word(action).word(graph).send();
}

void note_closed(int64_t graph) {
  if (graph == 0 || !open_graph.compare_exchange_strong(graph, 0)) return;
  capturing_device = -1;
  at::removeCallback(host_observer);
  host_inputs_of(graph)->close();
}

int64_t begin_graph(int64_t earlier) {
  const auto device = resolve(kTPU);
  Exchange exchange(TT_GRAPH, device);
  exchange.raw.generator = default_state(device);
  exchange.word(TT_BEGIN_GRAPH).word(earlier).send();
  capturing_device = device;
  const int64_t graph = exchange.next();
  auto inputs = std::make_shared<HostInputs>();
  host_observer = at::addThreadLocalCallback(at::RecordFunctionCallback(note_host_inputs)
                                                 .needsInputs(true)
                                                 .scopes({at::RecordScope::FUNCTION}));
  const std::lock_guard lock(kept_mutex);
  host_inputs[graph] = std::move(inputs);
  return open_graph = graph;
}

void end_graph(int64_t graph) {
  note_closed(graph);
  act_on_graph(TT_END_GRAPH, graph);
}

void replay_graph(int64_t graph) {
  // Go says what is wrong with a graph that is open, or that does not exist.
  if (const auto inputs = host_inputs_of(graph); inputs && graph != open_graph) {
    inputs->require_unchanged();
  }
  act_on_graph(TT_REPLAY_GRAPH, graph);
}

void drop_graph(int64_t graph) {
  if (graph == 0 || is_forked()) return;
  note_closed(graph);
  act_on_graph(TT_DROP_GRAPH, graph);
  // Python may own a generator or a storage, so they are let go only once the lock is.
  decltype(kept_generators.extract(graph)) generators;
  decltype(host_inputs.extract(graph)) inputs;
  const std::lock_guard lock(kept_mutex);
  generators = kept_generators.extract(graph);
  inputs = host_inputs.extract(graph);
}

void dump_graph(int64_t graph, const std::string& path) {
  Exchange exchange(TT_GRAPH, 0);
  exchange.word(TT_DUMP_GRAPH).word(graph).send();
  TORCH_CHECK(std::ofstream(path) << exchange.next_text() << std::flush, "cannot write ", path);
}

// XLA lays out the memory of each program, so pools mean nothing. A graph is compiled by its first
// replay, so there is nothing to instantiate.
struct AcceleratorGraph final : at::GraphImplInterface {
  ~AcceleratorGraph() override { drop_graph(id); }

  void capture_begin(c10::MempoolId_t pool, at::GraphCaptureMode) override {
    id = begin_graph(id);
    pool_id = pool == c10::MempoolId_t{} ? c10::MempoolId_t{id, 0} : pool;
  }
  void capture_end() override { end_graph(id); }
  void instantiate() override { act_on_graph(TT_REQUIRE_GRAPH, id); }
  void replay() override { replay_graph(id); }
  void reset() override { drop_graph(std::exchange(id, 0)); }
  c10::MempoolId_t pool() const override {
    act_on_graph(TT_REQUIRE_GRAPH, id);
    return pool_id;
  }
  // These two override nothing in the first form of the interface.
  void enable_debug_mode() {}
  void debug_dump(const std::string& path) { dump_graph(id, path); }

  int64_t id = 0;
  c10::MempoolId_t pool_id;
};

}  // namespace

bool is_capturing(c10::DeviceIndex device) { return capturing_device == device; }

void keep_for_capture(const at::Generator& generator) {
  if (const int64_t graph = open_graph) {
    const std::lock_guard lock(kept_mutex);
    kept_generators[graph].emplace(generator.unsafeGetGeneratorImpl(), generator);
  }
}

void register_graphs() {
  at::GraphImplRegistry()->Register(c10::DeviceTypeName(kTPU, /*lower_case=*/false),
                                    [](auto) { return std::make_unique<AcceleratorGraph>(); });
}

TORCH_LIBRARY_FRAGMENT(torchtpu, library) {
  library.def("begin_graph(int earlier) -> int", &begin_graph);
  library.def("end_graph(int graph) -> ()", &end_graph);
  library.def("require_graph(int graph) -> ()",
              [](int64_t graph) { act_on_graph(TT_REQUIRE_GRAPH, graph); });
  library.def("replay_graph(int graph) -> ()", &replay_graph);
  library.def("drop_graph(int graph) -> ()", &drop_graph);
  library.def("dump_graph(int graph, str path) -> ()", &dump_graph);
}

// This starts no runtime.
TORCHTPU_EXPORT int torchtpu_is_capturing() { return is_capturing(resolve(kTPU)); }

}  // namespace torchtpu

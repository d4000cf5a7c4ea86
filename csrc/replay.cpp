// Graphs that are captured once and replayed: the ops behind torch.tpu.TPUGraph, and the class
// behind torch.accelerator.Graph. Go holds the graphs, and knows each by an id. Zero is no graph.
#if __has_include(<ATen/accelerator/Graph.h>)
#include <ATen/core/GraphImplInterface.h>
#define TORCHTPU_HAS_GRAPH_REGISTRY
#endif

#include <atomic>
#include <fstream>
#include <map>
#include <mutex>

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

void act_on_graph(int64_t action, int64_t graph) {
  Exchange(TT_GRAPH, 0).word(action).word(graph).send();
}

void note_closed(int64_t graph) {
  if (open_graph.compare_exchange_strong(graph, 0)) capturing_device = -1;
}

int64_t begin_graph(int64_t earlier) {
  const auto device = resolve(kTPU);
  Exchange exchange(TT_GRAPH, device);
  exchange.raw.generator = default_state(device);
  exchange.word(TT_BEGIN_GRAPH).word(earlier).send();
  capturing_device = device;
  return open_graph = exchange.next();
}

void end_graph(int64_t graph) {
  note_closed(graph);
  act_on_graph(TT_END_GRAPH, graph);
}

void replay_graph(int64_t graph) { act_on_graph(TT_REPLAY_GRAPH, graph); }

void drop_graph(int64_t graph) {
  if (graph == 0 || is_forked()) return;
  note_closed(graph);
  act_on_graph(TT_DROP_GRAPH, graph);
  // Python may own a generator, so it is let go only once the lock is.
  decltype(kept_generators.extract(graph)) generators;
  const std::lock_guard lock(kept_mutex);
  generators = kept_generators.extract(graph);
}

void dump_graph(int64_t graph, const std::string& path) {
  Exchange exchange(TT_GRAPH, 0);
  exchange.word(TT_DUMP_GRAPH).word(graph).send();
  TORCH_CHECK(std::ofstream(path) << exchange.next_text() << std::flush, "cannot write ", path);
}

#ifdef TORCHTPU_HAS_GRAPH_REGISTRY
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
#endif

}  // namespace

bool is_capturing(c10::DeviceIndex device) { return capturing_device == device; }

void keep_for_capture(const at::Generator& generator) {
  if (const int64_t graph = open_graph) {
    const std::lock_guard lock(kept_mutex);
    kept_generators[graph].emplace(generator.unsafeGetGeneratorImpl(), generator);
  }
}

void register_graphs() {
#ifdef TORCHTPU_HAS_GRAPH_REGISTRY
  at::GraphImplRegistry()->Register(c10::DeviceTypeName(kTPU, /*lower_case=*/false),
                                    [](auto) { return std::make_unique<AcceleratorGraph>(); });
#endif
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

// Puts the runtime's spans on torch.profiler's timeline.
#include <ATen/ThreadLocalState.h>
#include <ATen/record_function.h>

#include <thread>

#include "shim.h"

// Declared here, since its header would bring in all of the profiler and slow the build.
namespace torch::autograd::profiler {
TORCH_API void reportBackendEventToActiveKinetoProfiler(int64_t start, int64_t end, int64_t handle,
                                                        at::RecordScope scope,
                                                        const std::string& name,
                                                        const std::string& backend);
}

namespace torchtpu {
namespace {

// The profiler has a row for each thread, and would nest spans from this one under the script's
// ops.
void report_row(std::vector<std::string> names, std::vector<int64_t> starts,
                std::vector<int64_t> ends) {
  std::thread([&, state = at::ThreadLocalState()] {
    const at::ThreadLocalStateGuard profiling(state);
    for (size_t i = 0; i < names.size(); ++i) {
      torch::autograd::profiler::reportBackendEventToActiveKinetoProfiler(
          starts[i], ends[i], /*handle=*/-1, at::RecordScope::FUNCTION, names[i], "tpu");
    }
  }).join();
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(torchtpu, library) {
  library.def("report_row(str[] names, int[] starts, int[] ends) -> ()", report_row);
}

}  // namespace torchtpu

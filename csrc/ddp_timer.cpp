// DDP warns of a device that has no timer. Its times would need cuts, so this one gives none.
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "shim.h"

namespace c10d {
namespace {

struct NoTimer final : Timer {
  explicit NoTimer(c10::Device) {}
  std::optional<int64_t> measureDifference(Event, Event) override { return std::nullopt; }
};

C10_REGISTER_TYPED_CLASS(TimerRegistry, torchtpu::kTPU, NoTimer)

}  // namespace
}  // namespace c10d

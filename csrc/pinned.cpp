// Pinned memory. PJRT stages transfers itself, so it is plain host memory that is known to be ours.
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>

#include <mutex>
#include <unordered_set>

#include "shim.h"

namespace torchtpu {
namespace {

std::mutex pinned_mutex;
// Never destroyed: tensors may outlive static destructors.
auto& pinned_blocks = *new std::unordered_set<const void*>();

struct PinnedAllocator final : at::HostAllocator {
  // A DataLoader forks its workers while another thread pins.
  PinnedAllocator() {
    const auto unlock = [] { pinned_mutex.unlock(); };
    pthread_atfork([] { pinned_mutex.lock(); }, unlock, unlock);
  }

  static void unpin(void* data) {
    const std::lock_guard lock(pinned_mutex);
    pinned_blocks.erase(data);
    c10::free_cpu(data);
  }
  c10::DataPtr allocate(size_t bytes) override {
    void* data = c10::alloc_cpu(std::max<size_t>(bytes, 1));
    const std::lock_guard lock(pinned_mutex);
    pinned_blocks.insert(data);
    return {data, data, unpin, at::kCPU};
  }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }

  // A block is freed with its tensor, and no copy outlives its call. So there is no cache to
  // manage.
  bool record_event(void*, void*, c10::Stream) override { return true; }
  void empty_cache() override {}
  at::HostStats get_stats() override { return {}; }
  void reset_accumulated_stats() override {}
  void reset_peak_stats() override {}
};

}  // namespace

c10::Allocator* pinned_allocator() { return at::getHostAllocator(kTPU); }

void register_pinned_allocator() { at::setHostAllocator(kTPU, new PinnedAllocator()); }

bool is_pinned(const void* data) {
  const std::lock_guard lock(pinned_mutex);
  return pinned_blocks.contains(data);
}

}  // namespace torchtpu

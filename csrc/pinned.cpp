// Pinned memory. PJRT stages transfers itself, so it is plain host memory that is known to be ours.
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

struct PinnedAllocator final : c10::Allocator {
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
};

}  // namespace

c10::Allocator* pinned_allocator() {
  static PinnedAllocator instance;
  return &instance;
}

bool is_pinned(const void* data) {
  const std::lock_guard lock(pinned_mutex);
  return pinned_blocks.contains(data);
}

}  // namespace torchtpu

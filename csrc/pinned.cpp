// Pinned memory. PJRT stages transfers itself, so it is plain host memory that is known to be ours.
#include <ATen/core/CachingHostAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <pthread.h>

#include <mutex>
#include <unordered_map>
#include <unordered_set>

#include "shim.h"

namespace torchtpu {
namespace {

std::mutex pinned_mutex;
// Never destroyed: tensors may outlive static destructors.
auto& pinned_blocks = *new std::unordered_set<const void*>();

// A block is freed with its tensor, or else once the last download into it is done. It is not a
// tensor that is held, since that may be resized.
struct Block {
  int64_t last_ticket = 0;
  bool is_freed = false;
};
auto& awaited_blocks = *new std::unordered_map<const void*, Block>();

struct PinnedAllocator final : at::HostAllocator {
  // A DataLoader forks its workers while another thread pins.
  PinnedAllocator() {
    const auto unlock = [] { pinned_mutex.unlock(); };
    pthread_atfork([] { pinned_mutex.lock(); }, unlock, unlock);
  }

  static void unpin(void* data) {
    const std::lock_guard lock(pinned_mutex);
    pinned_blocks.erase(data);
    if (const auto found = awaited_blocks.find(data); found != awaited_blocks.end()) {
      found->second.is_freed = true;
    } else {
      c10::free_cpu(data);
    }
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

  // There is no cache to manage.
  bool record_event(void*, void*, c10::Stream) override { return true; }
  void empty_cache() override { await_downloads(); }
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

void hold_for_download(const void* block, int64_t ticket) {
  const std::lock_guard lock(pinned_mutex);
  int64_t& last = awaited_blocks[block].last_ticket;
  last = std::max(last, ticket);
}

void await_downloads(const void* into) {
  int64_t ticket = 0;
  {
    const std::lock_guard lock(pinned_mutex);
    if (awaited_blocks.empty() || is_forked()) return;
    if (awaited_blocks.contains(into)) ticket = awaited_blocks[into].last_ticket;
  }
  Exchange exchange(TT_AWAIT_DOWNLOAD, resolve(kTPU));
  exchange.word(ticket).send();
  const int64_t done = exchange.next();
  const std::lock_guard lock(pinned_mutex);
  std::erase_if(awaited_blocks, [&](const auto& each) {
    const auto& [data, block] = each;
    if (block.last_ticket > done) return false;
    if (block.is_freed) c10::free_cpu(const_cast<void*>(data));
    return true;
  });
}

}  // namespace torchtpu

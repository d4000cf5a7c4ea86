// Storages. Their content lives in Go, behind a handle.
#include <c10/core/CachingDeviceAllocator.h>

#include "shim.h"

namespace torchtpu {
namespace {

void release(void* context) {
  report_release(context);
  release_storage(reinterpret_cast<int64_t>(context));
}

// Libraries find tied weights by data_ptr(), so each storage gets a terabyte of addresses of its
// own, far above any that a process can map.
constexpr int kOffsetBits = 40;
constexpr int64_t kFirstRange = int64_t{1} << 17;

c10::DataPtr data_ptr(int64_t handle, size_t bytes, c10::DeviceIndex device) {
  const int64_t address = bytes == 0 ? 0 : (handle + kFirstRange) << kOffsetBits;
  report_allocation(reinterpret_cast<void*>(handle), bytes, device);
  return {reinterpret_cast<void*>(address), reinterpret_cast<void*>(handle), release,
          c10::Device(kTPU, device)};
}

c10::DataPtr allocate_on(c10::DeviceIndex device, size_t bytes) {
  const int64_t handle = Exchange(TT_ALLOCATE, device).allocate(static_cast<int64_t>(bytes));
  c10::DataPtr pointer = data_ptr(handle, bytes, device);
  note_origin(handle, bytes);
  return pointer;
}

struct Allocator final : c10::DeviceAllocator {
  c10::DataPtr allocate(size_t bytes) override { return allocate_on(resolve(kTPU), bytes); }

  void copy_data(void*, const void*, size_t) const override {
    TORCH_CHECK_NOT_IMPLEMENTED(false, "tpu has no copy-on-write storages: use clone()");
  }

  // Memory goes back to the plugin at once, and there is one stream, so these have nothing to do.
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t) override {}
  void recordStream(const c10::DataPtr&, c10::Stream) override {}

  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(c10::DeviceIndex device) override {
    Exchange exchange(TT_MEMORY_STATS, device);
    exchange.word(false).send();
    c10::CachingDeviceAllocator::DeviceStats stats;
    const int64_t* memory = exchange.next_record(TT_MEMORY_WORDS);
    // The first of each array sums over all pools.
    stats.allocated_bytes[0].current = memory[TT_MEMORY_ALLOCATED];
    stats.allocated_bytes[0].peak = memory[TT_MEMORY_PEAK_ALLOCATED];
    stats.reserved_bytes[0].current = memory[TT_MEMORY_RESERVED];
    stats.reserved_bytes[0].peak = memory[TT_MEMORY_PEAK_RESERVED];
    stats.active_bytes = stats.requested_bytes = stats.allocated_bytes;
    return stats;
  }
  void resetAccumulatedStats(c10::DeviceIndex) override {}
  void resetPeakStats(c10::DeviceIndex device) override {
    Exchange(TT_MEMORY_STATS, device).word(true).send();
  }
  std::pair<size_t, size_t> getMemoryInfo(c10::DeviceIndex device) override {
    Exchange exchange(TT_MEMORY_STATS, device);
    exchange.word(false).send();
    const int64_t* memory = exchange.next_record(TT_MEMORY_WORDS);
    const int64_t allocated = memory[TT_MEMORY_ALLOCATED], limit = memory[TT_MEMORY_LIMIT];
    return {std::max<int64_t>(limit - allocated, 0), limit};
  }
};

}  // namespace

c10::Allocator* allocator() {
  static Allocator instance;
  return &instance;
}

Location locate(const c10::Storage& storage) {
  const auto& pointer = storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks();
  if (pointer.get_deleter() == release)
    return {reinterpret_cast<int64_t>(pointer.get_context()), 0, true};
  if (storage.nbytes() == 0) return {0, 0};
  // PyTorch wraps raw addresses when it pickles or slices a storage.
  const auto address = reinterpret_cast<int64_t>(pointer.get());
  const int64_t handle = (address >> kOffsetBits) - kFirstRange;
  TORCH_CHECK(handle > 0, "a tensor on tpu points to memory that is not the device's");
  return {handle, address & ((int64_t{1} << kOffsetBits) - 1)};
}

c10::Storage adopt_storage(int64_t handle, size_t bytes, c10::DeviceIndex device) {
  c10::Storage storage(c10::Storage::use_byte_size_t(), bytes, data_ptr(handle, bytes, device),
                       allocator(), /*resizable=*/true);
  note_origin(handle, bytes);
  return storage;
}

void resize_storage(const c10::Storage& storage, size_t bytes) {
  TORCH_CHECK(storage.resizable(), "Trying to resize storage that is not resizable");
  const auto device = resolve(storage.device());
  if (const int64_t handle = locate(storage).handle) {
    Exchange(TT_RESIZE, device).word(handle).word(static_cast<int64_t>(bytes)).send();
    // The handle stays, so the old pointer must not release it.
    storage.set_data_ptr(data_ptr(handle, bytes, device)).release_context();
  } else {
    storage.set_data_ptr_noswap(allocate_on(device, bytes));
  }
  storage.set_nbytes(bytes);
}

}  // namespace torchtpu

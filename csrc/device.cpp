// The device guard and the accelerator hooks. Only timed events and an index above zero start
// the runtime.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <atomic>

#include "shim.h"

namespace torchtpu {
namespace {

thread_local c10::DeviceIndex current_device = 0;
// Autograd sizes its threads by this, once. Until the runtime starts it is an upper bound.
c10::DeviceIndex device_count = 1;
bool started = false;

// A script written for NCCL names its rank's one device by the rank.
int rank_on_host = -1;

bool is_own_rank(int index) {
  const char* local_rank = std::getenv("LOCAL_RANK");
  return index == (local_rank ? std::atoi(local_rank) : rank_on_host);
}

thread_local std::array<c10::StreamId, 128> current_streams{};
std::atomic<c10::StreamId> last_stream;

// An event with no timing has handle zero, and so waits for all the work of its device.
struct Event {
  c10::DeviceIndex device;
  int64_t handle = 0;

  int64_t act(int64_t action) const {
    Exchange exchange(TT_EVENT, device);
    exchange.word(action).word(handle).send();
    return exchange.has_reply() ? exchange.next() : 0;
  }
  bool query() const { return !started || act(TT_QUERY_EVENT); }
};

// All of a device's streams run in one queue, in the order of their calls. So none has to wait.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kTPU; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  c10::Device getDevice() const override { return {kTPU, current_device}; }
  void setDevice(c10::Device device) const override { current_device = resolve(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kTPU, std::exchange(current_device, resolve(device))};
  }

  static c10::Stream stream(c10::Device device, c10::StreamId id) {
    return c10::Stream(c10::Stream::UNSAFE, {kTPU, resolve(device)}, id);
  }
  c10::Stream getStream(c10::Device device) const override {
    return stream(device, current_streams[resolve(device)]);
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream(device, 0); }
  c10::Stream getNewStream(c10::Device device, int) const override {
    return stream(device, ++last_stream);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override {
    return getNewStream(device, 0);
  }
  c10::Stream exchangeStream(c10::Stream next) const override {
    return stream(next.device(), std::exchange(current_streams[resolve(next.device())], next.id()));
  }
  bool queryStream(const c10::Stream& stream) const override {
    return Event{resolve(stream.device())}.query();
  }
  // A capture takes the work of all of its device's streams.
  bool isStreamCapturing(const c10::Stream& stream) const override {
    return is_capturing(resolve(stream.device()));
  }

  void record(void** slot, const c10::Stream& stream, c10::DeviceIndex,
              c10::EventFlag flag) const override {
    if (!*slot) *slot = new Event{resolve(stream.device())};
    auto& event = *static_cast<Event*>(*slot);
    // The flag for timing has other names in other releases, but always this bit.
    if (static_cast<int>(flag) & 1) event.handle = event.act(TT_RECORD_EVENT);
  }
  void destroyEvent(void* slot, c10::DeviceIndex) const noexcept override {
    const std::unique_ptr<Event> event(static_cast<Event*>(slot));
    if (event && event->handle != 0 && !is_forked()) event->act(TT_DROP_EVENT);
  }
  void block(void*, const c10::Stream&) const override {}
  bool queryEvent(void* event) const override { return static_cast<Event*>(event)->query(); }
  void synchronizeEvent(void* event) const override {
    if (started) static_cast<Event*>(event)->act(TT_AWAIT_EVENT);
  }
  double elapsedTime(void* start, void* end, c10::DeviceIndex) const override {
    const auto time = [](void* event) { return static_cast<Event*>(event)->act(TT_TIME_EVENT); };
    return static_cast<double>(time(end) - time(start)) / 1e6;
  }

  void synchronizeDevice(c10::DeviceIndex device) const override { synchronize(device); }
  void synchronizeStream(const c10::Stream& stream) const override {
    synchronize(stream.device_index());
  }
};

struct Hooks final : at::PrivateUse1HooksInterface {
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex) const override { return started; }
  c10::DeviceIndex deviceCount() const override { return device_count; }
  c10::DeviceIndex getCurrentDevice() const override { return current_device; }

  const at::Generator& getDefaultGenerator(c10::DeviceIndex device) const override {
    return default_generator(resolve({kTPU, device}));
  }
  at::Generator getNewGenerator(c10::DeviceIndex device) const override {
    return new_generator(resolve({kTPU, device}));
  }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

}  // namespace

c10::DeviceIndex resolve(c10::Device device) {
  const c10::DeviceIndex index = device.has_index() ? device.index() : current_device;
  if (index == 0 || !is_own_rank(index)) return index;
  start_runtime();
  return device_count == 1 ? 0 : index;
}

void synchronize(c10::DeviceIndex device) {
  if (started) Exchange(TT_SYNCHRONIZE, resolve({kTPU, device})).send();
  await_downloads();
}

TORCHTPU_EXPORT int torchtpu_is_own_rank(int index) { return is_own_rank(index); }

TORCHTPU_EXPORT void torchtpu_set_rank(int rank) {
  rank_on_host = rank;
  current_device = resolve(kTPU);
}

TORCHTPU_EXPORT void torchtpu_register_device(int most_devices) {
  device_count = static_cast<c10::DeviceIndex>(most_devices);
  c10::impl::DeviceGuardImplRegistrar(kTPU, new Guard());
  c10::SetAllocator(kTPU, allocator());
  at::RegisterPrivateUse1HooksInterface(new Hooks());
  register_pinned_allocator();
  register_graphs();
}

TORCHTPU_EXPORT void torchtpu_mark_started(int devices) {
  device_count = static_cast<c10::DeviceIndex>(devices);
  started = true;
}

TORCHTPU_EXPORT int torchtpu_current_device() { return current_device; }

TORCHTPU_EXPORT void torchtpu_set_device(int device) {
  current_device = static_cast<c10::DeviceIndex>(device);
}

}  // namespace torchtpu

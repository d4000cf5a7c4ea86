// The device guard and the accelerator hooks. None of this starts the runtime.
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "shim.h"

namespace torchtpu {
namespace {

thread_local c10::DeviceIndex current_device = 0;
// Autograd sizes its threads by this, once. Until the runtime starts it is an upper bound.
c10::DeviceIndex device_count = 1;
bool started = false;

void synchronize(c10::DeviceIndex device) {
  if (started) Exchange(TT_SYNCHRONIZE, resolve({kTPU, device})).send();
}

// A device runs its work in order, on one stream. So an event never has to hold work back.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kTPU; }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count; }
  c10::Device getDevice() const override { return {kTPU, current_device}; }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    current_device = resolve(device);
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    return {kTPU, std::exchange(current_device, resolve(device))};
  }

  c10::Stream getStream(c10::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, {kTPU, resolve(device)});
  }
  c10::Stream getDefaultStream(c10::Device device) const override { return getStream(device); }
  c10::Stream getNewStream(c10::Device device, int) const override { return getStream(device); }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return getStream(stream.device());
  }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}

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
  // PJRT stages transfers itself, so any host memory serves.
  c10::Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

}  // namespace

c10::DeviceIndex resolve(c10::Device device) {
  return device.has_index() ? device.index() : current_device;
}

TORCHTPU_EXPORT void torchtpu_register_device(int most_devices) {
  device_count = static_cast<c10::DeviceIndex>(most_devices);
  c10::impl::DeviceGuardImplRegistrar(kTPU, new Guard());
  c10::SetAllocator(kTPU, allocator());
  at::RegisterPrivateUse1HooksInterface(new Hooks());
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

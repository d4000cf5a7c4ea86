// Random generators. They hold a seed and an offset, from which Go derives each op's key.
#include <ATen/ops/empty.h>

#include <array>
#include <atomic>
#include <cstring>
#include <map>
#include <mutex>

#include "shim.h"

namespace torchtpu {
namespace {

// A saved state is the bytes of tt_generator. Users keep those, so the layout must not change.
struct Generator final : c10::GeneratorImpl {
  Generator(c10::DeviceIndex device, tt_generator state)
      : GeneratorImpl({kTPU, device}, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        state(state) {}

  static c10::DeviceType device_type() { return kTPU; }

  void set_current_seed(uint64_t seed) override { state = {seed, 0}; }
  uint64_t current_seed() const override { return state.seed; }
  void set_offset(uint64_t offset) override { state.offset = offset; }
  uint64_t get_offset() const override { return state.offset; }
  uint64_t seed() override {
    set_current_seed(c10::detail::getNonDeterministicRandom(/*is_cuda=*/true));
    return state.seed;
  }

  void set_state(const c10::TensorImpl& saved) override {
    at::detail::check_rng_state(saved);
    TORCH_CHECK(saved.numel() == sizeof state, "the state of a tpu generator has ", sizeof state,
                " bytes, not ", saved.numel());
    std::memcpy(&state, saved.data(), sizeof state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    auto saved = at::empty({sizeof state}, at::kByte);
    std::memcpy(saved.mutable_data_ptr(), &state, sizeof state);
    return saved.getIntrusivePtr();
  }
  Generator* clone_impl() const override { return new Generator(device().index(), state); }

  tt_generator state;
};

std::mutex defaults_mutex;
// Never destroyed: Python may hold a generator until after static destructors have run.
auto& defaults = *new std::map<c10::DeviceIndex, at::Generator>();
// The seed of default generators that do not exist yet.
uint64_t default_seed = c10::detail::getNonDeterministicRandom(/*is_cuda=*/true);

}  // namespace

at::Generator new_generator(c10::DeviceIndex device) {
  return at::make_generator<Generator>(device, tt_generator{c10::default_rng_seed_val, 0});
}

const at::Generator& default_generator(c10::DeviceIndex device) {
  const std::lock_guard lock(defaults_mutex);
  auto& generator = defaults[device];
  if (!generator.defined()) {
    generator = at::make_generator<Generator>(device, tt_generator{default_seed, 0});
  }
  return generator;
}

tt_generator* state_of(const at::Generator& generator) {
  TORCH_CHECK(generator.device().type() == kTPU,
              "Expected a 'tpu' device type for generator but found '", generator.device().type(),
              "'");
  keep_for_capture(generator);
  return &generator.get<Generator>()->state;
}

// Every op asks for this, so it takes no lock. A default generator is never replaced.
tt_generator* default_state(c10::DeviceIndex device) {
  static std::array<std::atomic<tt_generator*>, 128> states;
  if (!states.at(device)) states[device] = state_of(default_generator(device));
  return states[device];
}

TORCHTPU_EXPORT void torchtpu_seed_all(uint64_t seed) {
  const std::lock_guard lock(defaults_mutex);
  default_seed = seed;
  for (auto& [device, generator] : defaults) generator.set_current_seed(seed);
}

TORCH_LIBRARY_FRAGMENT(torchtpu, library) {
  library.def("default_generator(int device) -> Generator?", [](int64_t device) {
    return default_generator(static_cast<c10::DeviceIndex>(device));
  });
}

}  // namespace torchtpu

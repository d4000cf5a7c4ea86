// The handler of our custom call. It runs the tiles of a task on XLA's threads.
#include <algorithm>
#include <atomic>
#include <bit>
#include <chrono>
#include <functional>
#include <mutex>
#include <string>
#include <thread>
#include <unordered_map>
#include <vector>

#include "bytes.h"
#include "ffi.h"
#include "grouped.h"
#include "lapack.h"
#include "library.h"
#include "onednn.h"
#include "paged.h"
#include "sums.h"

namespace onednn {
namespace {

constexpr size_t kMostPlans = 4096;
constexpr std::chrono::milliseconds kMostLingering{1};

Ints attribute(const ffi::Frame& frame, std::string_view name) {
  const ffi::Attributes& all = frame.attributes;
  for (int64_t i = 0; i < all.count; ++i) {
    if (name == std::string_view(all.names[i]->text, all.names[i]->length)) {
      return {all.items[i]->items, all.items[i]->count};
    }
  }
  return {};
}

bool is_bfloat16(const ffi::Frame& frame) {
  return frame.arguments.items[0]->dtype == ffi::kBFloat16;
}

const std::string kNames[] = {"left", "right", "result"};

Shape shape_of(const ffi::Frame& frame, const char* sizes) {
  Shape shape{attribute(frame, "operation")[0],
              is_bfloat16(frame),
              {},
              {},
              {},
              attribute(frame, "strides"),
              attribute(frame, "gaps"),
              attribute(frame, "low"),
              attribute(frame, "high")};
  for (int i = 0; i < 3; ++i) {
    shape.sizes[i] = attribute(frame, kNames[i] + sizes);
    shape.strides[i] = attribute(frame, kNames[i] + "_strides");
    shape.layouts[i] = attribute(frame, kNames[i] + "_layout")[0];
  }
  return shape;
}

// A task, with its kernels built.
struct Plan {
  explicit Plan(const ffi::Frame& frame)
      : kernel(shape_of(frame, "_sizes")),
        last_kernel(shape_of(frame, "_last_sizes")),
        threads(attribute(frame, "threads")[0]) {
    const Ints counts = attribute(frame, "grid");
    for (size_t d = counts.size(); d-- > 0;) {
      Axis& axis = axes.emplace_back(counts[d]);
      for (int i = 0; i < 3; ++i) {
        const int element_bytes = i < 2 && is_bfloat16(frame) ? 2 : 4;
        axis.steps[i] = attribute(frame, kNames[i] + "_steps")[d] * element_bytes;
      }
      tiles *= counts[d];
    }
  }

  void run(int64_t tile, std::array<char*, 3> data) const {
    const bool is_last = (tile + 1) % axes[0].count == 0;
    for (const Axis& axis : axes) {
      for (int i = 0; i < 3; ++i) data[i] += tile % axis.count * axis.steps[i];
      tile /= axis.count;
    }
    (is_last ? last_kernel : kernel).run(data);
  }

  struct Axis {
    int64_t count;
    std::array<int64_t, 3> steps = {};
  };
  Kernel kernel, last_kernel;
  int64_t threads, tiles = 1;
  // The grid's dimensions, from the last to the first.
  std::vector<Axis> axes;
};

// The key is the dtype and every attribute. XLA sorts those by name, and the operation says which
// names there are.
std::shared_ptr<const Plan> plan_for(const ffi::Frame& frame) {
  thread_local std::string key;
  key.assign(1, is_bfloat16(frame));
  for (const ffi::Array* array : std::span(frame.attributes.items, frame.attributes.count)) {
    key.append(reinterpret_cast<const char*>(&array->count), sizeof array->count);
    key.append(reinterpret_cast<const char*>(array->items), array->count * sizeof(int64_t));
  }
  // These are never destroyed, since a launch may outlive the static destructors.
  static auto& mutex = *new std::mutex;
  static auto& plans = *new std::unordered_map<std::string, std::shared_ptr<const Plan>>;
  if (const std::lock_guard lock(mutex); true) {
    if (const auto found = plans.find(key); found != plans.end()) return found->second;
  }
  const auto plan = std::make_shared<const Plan>(frame);
  const std::lock_guard lock(mutex);
  if (plans.size() >= kMostPlans) plans.clear();
  return plans[key] = plan;
}

// What one call has to do.
struct Work {
  int64_t tiles, threads;
  std::function<void(int64_t tile)> run;
};

Work paged_work(const ffi::Frame& frame) {
  const auto floats = [](const ffi::Buffer* b) { return reinterpret_cast<float*>(b->data); };
  const auto ints = [](const ffi::Buffer* b) { return reinterpret_cast<int32_t*>(b->data); };
  const auto [in, out] = std::pair(frame.arguments.items, frame.results.items);
  const Ints n = attribute(frame, "sizes"), threads = attribute(frame, "threads");
  const bool is_one_pool = frame.arguments.count == 6;
  const Paged paged{n[0],
                    n[1],
                    n[2],
                    n[3],
                    n[4],
                    n[5],
                    n[6],
                    n[7],
                    n[8],
                    n[9],
                    n[10],
                    is_one_pool ? 2 * n[3] : n[3],
                    std::bit_cast<float>(static_cast<uint32_t>(attribute(frame, "soft_cap")[0])),
                    floats(in[0]),
                    floats(in[1]),
                    ints(in[2]),
                    ints(in[3]),
                    ints(in[4]),
                    in[5]->data,
                    is_one_pool ? in[5]->data + n[3] * n[10] : in[6]->data,
                    floats(out[0]),
                    floats(out[1])};
  const auto tiles = paged.divide();
  int64_t products = 0;
  for (const auto& tile : tiles) products += paged.products(tile);
  return {std::ssize(tiles), std::min(threads[0], products / threads[1]),
          [=](int64_t tile) { paged.run(tiles[tile]); }};
}

Work work_of(const ffi::Frame& frame) {
  const ffi::Buffers& operands = frame.arguments;
  const int64_t operation = attribute(frame, "operation")[0];
  if (operation == ONEDNN_PAGED) return paged_work(frame);
  if (operation == ONEDNN_LAPACK) {
    const Ints routine = attribute(frame, "routine"), threads = attribute(frame, "threads");
    const Factorisation factorisation(frame, routine[0], &routine[1], threads[0], threads[1]);
    return {threads[0], threads[0], [=](int64_t tile) { factorisation.run(tile); }};
  }
  if (operation == ONEDNN_OVERWRITE) {
    const int64_t count = attribute(frame, "sizes")[0], bytes = attribute(frame, "sizes")[1];
    const auto* rows = reinterpret_cast<const int32_t*>(operands.items[1]->data);
    char *from = operands.items[2]->data, *to = frame.results.items[0]->data;
    for (int64_t i = 0; i < count; ++i) {
      if (rows[i] >= 0) std::copy_n(from + i * bytes, bytes, to + rows[i] * bytes);
    }
    return {};
  }
  if (operation == ONEDNN_SUMS) {
    const Ints sizes = attribute(frame, "sizes");
    const Sums sums{sizes[0],
                    sizes[1],
                    sizes[2],
                    sizes[3],
                    attribute(frame, "threads")[0],
                    reinterpret_cast<float*>(operands.items[0]->data),
                    reinterpret_cast<float*>(frame.results.items[0]->data)};
    return {sums.tiles, sums.tiles, [=](int64_t tile) { sums.run(tile); }};
  }
  const std::array data{operands.items[0]->data, operands.items[1]->data,
                        frame.results.items[0]->data};
  if (operation == ONEDNN_BYTE_WEIGHTS || operation == ONEDNN_NIBBLE_WEIGHTS) {
    const Ints sizes = attribute(frame, "sizes");
    ByteWeights product{sizes[0],
                        sizes[1],
                        sizes[2],
                        reinterpret_cast<float*>(data[0]),
                        reinterpret_cast<int8_t*>(data[1]),
                        reinterpret_cast<float*>(data[2])};
    if (operation == ONEDNN_NIBBLE_WEIGHTS) {
      product.table = reinterpret_cast<float*>(operands.items[2]->data);
      product.group = sizes[3];
    }
    return {product.tiles(), attribute(frame, "threads")[0],
            [=](int64_t tile) { product.run(tile); }};
  }
  if (operation != ONEDNN_GROUPED_MATMUL && operation != ONEDNN_GROUPED_SUMS) {
    const auto plan = plan_for(frame);
    return {plan->tiles, plan->threads, [=](int64_t tile) { plan->run(tile, data); }};
  }
  const Grouped grouped{operation == ONEDNN_GROUPED_SUMS,
                        attribute(frame, "sizes"),
                        attribute(frame, "right_strides"),
                        attribute(frame, "threads")[0],
                        data[0],
                        data[1],
                        data[2],
                        reinterpret_cast<const int32_t*>(operands.items[2]->data)};
  const auto products = grouped.products();
  return {std::ssize(products), grouped.threads, [=](int64_t tile) { products[tile].run(); }};
}

// Turns the exception that is being handled into an error of XLA's.
ffi::Error* current_error(const ffi::Api* api) {
  const auto make = [&](const char* message, int code) {
    ffi::NewError error{{}, message, code};
    return api->new_error(&error);
  };
  try {
    throw;
  } catch (const std::bad_alloc&) {
    return make("Out of memory in oneDNN", ffi::kResourceExhausted);
  } catch (const std::exception& failure) {
    return make(failure.what(), ffi::kInternal);
  }
}

void discard(const ffi::Api* api, ffi::Error* error) {
  ffi::DestroyError destroy{{}, error};
  api->destroy_error(&destroy);
}

// One run of some work, which several threads share. Each takes tiles until none is left, so a
// helper that the pool starts late finds nothing to do, and no thread depends on another to end.
struct Run {
  void take_tiles() {
    for (int64_t tile; (tile = next++) < work.tiles;) {
      try {
        work.run(tile);
      } catch (...) {
        if (ffi::Error* earlier = error.exchange(current_error(api))) discard(api, earlier);
      }
      release();
    }
    // A thread that went back to the pool now would fall asleep, start the next call late, and so
    // leave the others to fall asleep in turn. That costs a training step a tenth of its time.
    const auto deadline = std::chrono::steady_clock::now() + kMostLingering;
    while (holds > 1 && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
  }

  void release() {
    if (--holds > 0) return;
    ffi::SetError failure{{}, future, error};
    ffi::SetAvailable success{{}, future};
    failure.error ? api->set_error(&failure) : api->set_available(&success);
  }

  const ffi::Api* api;
  Work work;
  // The tiles that have not ended, and the handler until it has set the future.
  std::atomic<int64_t> holds = work.tiles + 1;
  std::atomic<int64_t> next = 0;
  std::atomic<ffi::Error*> error = nullptr;
  ffi::Future* future = nullptr;
};

void help(void* argument) {
  const std::unique_ptr<std::shared_ptr<Run>> run(static_cast<std::shared_ptr<Run>*>(argument));
  (*run)->take_tiles();
}

ffi::Error* execute(ffi::Frame& frame) {
  const auto run = std::make_shared<Run>(frame.api, work_of(frame));
  for (int64_t i = 1; i < run->work.threads; ++i) {
    auto* share = new std::shared_ptr(run);
    ffi::Schedule schedule{{}, frame.context, help, share};
    // A program that was compiled for one thread has no pool.
    if (ffi::Error* refusal = frame.api->schedule(&schedule)) {
      discard(frame.api, refusal);
      delete share;
      break;
    }
  }
  run->take_tiles();
  if (run->holds == 1) return run->error;
  ffi::NewFuture made{};
  frame.api->new_future(&made);
  frame.future = run->future = made.future;
  run->release();
  return nullptr;
}

ffi::Error* handle(ffi::Frame* frame) {
  // The plugin first asks which version of its interface the handler was written for.
  if (frame->extension && frame->extension->type == ffi::kMetadataExtension) {
    frame->extension->metadata->version.major = 0;
    frame->extension->metadata->version.minor = 1;
    return nullptr;
  }
  try {
    return execute(*frame);
  } catch (...) {
    return current_error(frame->api);
  }
}

}  // namespace
}  // namespace onednn

void* onednn_handler() { return reinterpret_cast<void*>(onednn::handle); }

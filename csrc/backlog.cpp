// Answers the calls that Go has predicted, and leaves them in the backlog for Go to record.
#include <c10/util/flat_hash_map.h>
#include <sched.h>

#include <array>
#include <atomic>

#include "shim.h"

namespace torchtpu {

struct Prediction {
  // The call's words, and then its settings.
  std::vector<int64_t> key;
  std::vector<int64_t> reply, record;
};

namespace {

// On the narrow Llama of the benchmarks, to hand the backlog over at half this length or at twice
// it is no faster. It is about a hundred calls.
constexpr int64_t kHandOverWords = 2048;

int64_t* backlog;
void (*core_watch)(int64_t);
// These need the backlog's lock. Storages are still freed while the process exits.
auto& free_handles = *new std::vector<int64_t>;
int64_t last_handle = 0;

// Holds the lock, which is never held for longer than it takes to copy the entries.
struct Locked {
  Locked() {
    while (word().exchange(1, std::memory_order_acquire)) sched_yield();
  }
  ~Locked() { word().store(0, std::memory_order_release); }
  static std::atomic_ref<int64_t> word() { return std::atomic_ref(backlog[TT_BACKLOG_LOCK]); }
};

// Reads a word without the lock, so the answer may be out of date.
int64_t peek(int word) { return std::atomic_ref(backlog[word]).load(std::memory_order_relaxed); }

// Returns room for an entry, or null. It needs the lock.
int64_t* add_entry(int64_t words) {
  const int64_t start = backlog[TT_BACKLOG_LENGTH];
  if (start + words > TT_MOST_ENTRY_WORDS) return nullptr;
  backlog[TT_BACKLOG_LENGTH] += words;
  backlog[TT_BACKLOG_ADDED] += words;
  return backlog + TT_BACKLOG_WORDS + start;
}

// Python may go idle at any time, and what it has freed must not stay on the device.
void keep_watched() {
  if (!peek(TT_BACKLOG_IS_WATCHED)) core_watch(/*is_full=*/false);
}

// Each thread has its own, so none needs a lock.
struct Predictions {
  ska::flat_hash_map<uint64_t, Prediction> by_hash;
  int64_t epoch = 0;
  // The hashes of recent calls that have no prediction. Most of what comes once never comes again.
  std::vector<uint64_t> seen = std::vector<uint64_t>(1 << 12);

  void enter_epoch(int64_t next) {
    if (std::exchange(epoch, next) != next) by_hash.clear();
  }
};

uint64_t hash_of(c10::IntArrayRef words) {
  uint64_t hash = 0;
  for (const int64_t word : words) hash = (std::rotl(hash, 23) ^ word) * 0x9e3779b97f4a7c15;
  return hash ^ hash >> 32;
}

}  // namespace

void attach_backlog(int64_t* words, void (*watch)(int64_t)) {
  backlog = words;
  core_watch = watch;
}

void release_storage(int64_t handle) noexcept {
  if (is_forked()) return;
  for (;; core_watch(/*is_full=*/true)) {
    const Locked locked;
    if (int64_t* entry = add_entry(2)) {
      entry[0] = TT_FREED;
      entry[1] = handle;
      if (handle <= TT_LAST_OWN_HANDLE) free_handles.push_back(handle);
      break;
    }
  }
  keep_watched();
}

void note_origin(int64_t handle, size_t bytes) {
  if (std::cmp_less(bytes, peek(TT_BACKLOG_LARGE_BYTES)) || current_trace != 0) return;
  const int64_t site = call_site();
  const Locked locked;
  if (int64_t* entry = add_entry(3))
    std::ranges::copy(std::array<int64_t, 3>{TT_MADE_AT, handle, site}, entry);
}

// Adds an entry if Go's permit covers it. The handles of its new storages come between `before`
// and the places.
bool Exchange::defer(int64_t kind, int64_t epoch, int64_t storages, int64_t bytes,
                     c10::IntArrayRef before) {
  if (peek(TT_BACKLOG_THREAD) != raw.thread || raw.trace != 0) return false;
  if (peek(TT_BACKLOG_ADDED) >= kHandOverWords) {
    Exchange(TT_HAND_OVER, static_cast<c10::DeviceIndex>(raw.device)).send();
  }
  {
    const Locked locked;
    const bool is_permitted =
        backlog[TT_BACKLOG_THREAD] == raw.thread && backlog[TT_BACKLOG_DEVICE] == raw.device &&
        backlog[TT_BACKLOG_IN_BACKWARD] == raw.in_backward &&
        backlog[TT_BACKLOG_IS_DETERMINISTIC] == raw.is_deterministic &&
        (kind == TT_ALLOCATED ||
         (backlog[TT_BACKLOG_EPOCH] == epoch && backlog[TT_BACKLOG_PRECISION] == words_.back())) &&
        backlog[TT_BACKLOG_SPARE_BYTES] >= bytes &&
        std::ssize(free_handles) + TT_LAST_OWN_HANDLE - last_handle >= storages;
    int64_t* entry =
        is_permitted ? add_entry(1 + std::ssize(before) + storages + std::ssize(places_)) : nullptr;
    if (!entry) return false;
    backlog[TT_BACKLOG_SPARE_BYTES] -= bytes;
    *entry++ = kind;
    for (const int64_t word : before) *entry++ = word;
    handles_.resize_for_overwrite(storages);
    while (storages-- > 0) {
      if (free_handles.empty()) free_handles.push_back(++last_handle);
      handles_[storages] = *entry++ = free_handles.back();
      free_handles.pop_back();
    }
    for (const int64_t word : places_) *entry++ = word;
  }
  keep_watched();
  return true;
}

int64_t Exchange::allocate(int64_t bytes) {
  if (bytes >= 0 && defer(TT_ALLOCATED, 0, 1, bytes, {bytes})) return handles_[0];
  word(bytes).send();
  return next();
}

bool Exchange::follow(const Prediction& prediction) {
  const auto& record = prediction.record;
  for (size_t i = TT_PREDICTION_WORDS + 1; i < record.size(); ++i) {
    const int64_t written = places_[record[i] * TT_PLACE_WORDS + TT_PLACE_STORAGE];
    int users = 0;
    for (size_t at = TT_PLACE_STORAGE; at < places_.size(); at += TT_PLACE_WORDS) {
      users += places_[at] == written;
    }
    if (users > 1) return false;
  }
  // A hand-over may run Python's signal handlers, and so other calls, which change the table.
  const int64_t count = std::ssize(prediction.reply), keys = record[TT_PREDICTION_KEYS];
  if (count > raw.reply_capacity) raw.reply = static_cast<int64_t*>(std::malloc(8 * count));
  std::ranges::copy(prediction.reply, raw.reply);
  auto& [seed, offset] = *raw.generator;
  if (!defer(record[TT_PREDICTION_ID], record[TT_PREDICTION_EPOCH], record[TT_PREDICTION_STORAGES],
             record[TT_PREDICTION_BYTES],
             {raw.site, static_cast<int64_t>(seed), static_cast<int64_t>(offset)})) {
    if (raw.reply != short_reply_) std::free(std::exchange(raw.reply, short_reply_));
    return false;
  }
  if (keys > 0) offset += TT_OFFSET_PER_KEY * keys;
  raw.reply_count = count;
  return true;
}

int64_t Exchange::send_call(bool heeds_precision) {
  if (!is_placed_ || raw.trace != 0) return send();
  thread_local Predictions predictions;
  Predictions& known = predictions;
  known.enter_epoch(peek(TT_BACKLOG_EPOCH));
  const size_t length = words_.size();
  const tt_passes passes = heeds_precision ? passes_asked_for() : tt_passes{};
  const int64_t precision = peek(TT_BACKLOG_PRECISION);
  words_.append({raw.op, raw.default_dtype, raw.at_full_precision, passes.matmul,
                 passes.convolution, precision});
  const uint64_t hash = hash_of(words_);
  const auto found = known.by_hash.find(hash);
  if (found == known.by_hash.end() || !std::ranges::equal(found->second.key, words_)) {
    raw.wants_prediction = std::exchange(known.seen[hash % known.seen.size()], hash) == hash;
  } else if (follow(found->second)) {
    return TT_DONE;
  }
  Prediction next;
  if (raw.wants_prediction) next.key.assign(words_.begin(), words_.end());
  words_.resize(length);
  const int64_t status = send();
  // The precision was read before this thread had the permit, so it may have been another's.
  if (const int64_t* record = raw.reply + raw.reply_count;
      raw.prediction_words > 0 && record[TT_PREDICTION_PRECISION] == precision) {
    next.reply.assign(raw.reply, raw.reply + raw.reply_count);
    next.record.assign(record, record + raw.prediction_words);
    known.enter_epoch(record[TT_PREDICTION_EPOCH]);
    known.by_hash[hash] = std::move(next);
  }
  return status;
}

}  // namespace torchtpu

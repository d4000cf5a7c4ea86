// A tile takes its keys a block at a time, and keeps a running softmax for each of its rows. A row
// reads only the keys that it sees, so a NaN in any other cannot reach it.
#include "paged.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "processors.h"

namespace onednn {
namespace {

// The scores of a block, like this much of a row of the output, fit the registers of AVX2.
constexpr int64_t kBlock = 64;
constexpr int64_t kTileQueries = 32;
// With more rows than this, it pays to transpose a block's keys.
constexpr int64_t kFewRows = 8;

using Floats [[gnu::vector_size(32), gnu::aligned(4)]] = float;

// This is for x <= 0 or NaN. Unlike the library's, it can be vectorised.
[[gnu::always_inline]] inline float exp_of(float x) {
  constexpr float kRounder = 0x1.8p23f;
  const float shifted = x * 1.44269504f + kRounder, power = shifted - kRounder;
  const float r = x - power * 0.693359375f + power * 2.12194440e-4f;
  float series = 1.0f / 5040;
  for (const float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = series * r + term;
  }
  const float y = series * std::bit_cast<float>((std::bit_cast<uint32_t>(shifted) + 127) << 23);
  return std::bit_cast<float>(std::bit_cast<uint32_t>(y) & -static_cast<uint32_t>(!(x < -87)));
}

// Adds weights[i] * rows[i][offset...] to kBlock sums, for each i below count.
[[gnu::always_inline]] inline void add_rows(const float* weights, const float* const* rows,
                                            int64_t count, int64_t offset, float* sums) {
  Floats lanes[kBlock / 8];
  std::memcpy(lanes, sums, sizeof lanes);
  for (int64_t i = 0; i < count; ++i) {
#pragma GCC unroll 8
    for (int j = 0; j < kBlock / 8; ++j) {
      lanes[j] += weights[i] * reinterpret_cast<const Floats*>(rows[i] + offset)[j];
    }
  }
  std::memcpy(sums, lanes, sizeof lanes);
}

// Returns a key or a value as floats. One that is stored otherwise is widened into the given room.
[[gnu::always_inline]] inline const float* widened(const Paged& p, const char* from, float* room) {
  if (p.element_bytes == 4) return reinterpret_cast<const float*>(from);
  if (p.element_bytes == 2) {
    const auto* halves = reinterpret_cast<const uint16_t*>(from);
#pragma omp simd
    for (int64_t d = 0; d < p.width; ++d) room[d] = std::bit_cast<float>(uint32_t{halves[d]} << 16);
  } else {
    for (int64_t d = 0; d < p.width; ++d) room[d] = p.numbers[static_cast<uint8_t>(from[d])];
  }
  return room;
}

// The keys that a query sees.
struct Span {
  int64_t first, end;
};

Span span_of(const Paged& p, int64_t sequence, int64_t token) {
  const int64_t length = std::clamp<int64_t>(p.lengths[sequence], 0, p.columns * p.slots);
  const int64_t position = length - (p.offsets[sequence + 1] - token);
  return {p.before < 0 ? 0 : std::max<int64_t>(position - p.before, 0),
          p.after < 0 ? length : std::min(position + p.after + 1, length)};
}

FOR_EACH_PROCESSOR void attend(const Paged& p, const Paged::Tile& tile) {
  const int64_t group = p.heads / p.key_heads, rows = tile.count * group, width = p.width;
  thread_local std::vector<float> room, tops, sums;
  thread_local std::vector<const float*> features;
  room.resize(3 * kBlock * width);
  tops.assign(rows, std::numeric_limits<float>::lowest());
  sums.assign(rows, 0);
  features.resize(width);
  float* transposed = &room[2 * kBlock * width];
  for (int64_t d = 0; d < width; ++d) features[d] = transposed + d * kBlock;
  const auto place = [&](int64_t row) {
    return (tile.first + row / group) * p.heads + tile.head * group + row % group;
  };

  const int64_t end = span_of(p, tile.sequence, tile.first + tile.count - 1).end;
  for (int64_t start = span_of(p, tile.sequence, tile.first).first; start < end; start += kBlock) {
    const int64_t count = std::min(kBlock, end - start);
    const float *keys[kBlock], *values[kBlock];
    for (int64_t j = 0; j < count; ++j) {
      const int64_t named = p.table[tile.sequence * p.columns + (start + j) / p.slots];
      const int64_t slot =
          std::clamp<int64_t>(named, 0, p.pages - 1) * p.slots + (start + j) % p.slots;
      const int64_t at = (slot * p.key_heads + tile.head) * p.head_stride * p.element_bytes;
      keys[j] = widened(p, p.keys + at, &room[j * width]);
      values[j] = widened(p, p.values + at, &room[(kBlock + j) * width]);
      for (int64_t d = 0; d < width && rows > kFewRows; ++d)
        transposed[d * kBlock + j] = keys[j][d];
    }
    for (int64_t row = 0; row < rows; ++row) {
      const Span span = span_of(p, tile.sequence, tile.first + row / group);
      const int64_t from = std::max<int64_t>(span.first - start, 0);
      const int64_t to = std::min(span.end - start, count);
      if (from >= to) continue;
      const float* query = p.query + place(row) * width;
      float scores[kBlock] = {}, *output = p.output + place(row) * width;
      if (rows > kFewRows) add_rows(query, features.data(), width, 0, scores);
      for (int64_t j = from; j < to && rows <= kFewRows; ++j) {
        float score = 0;
#pragma omp simd reduction(+ : score)
        for (int64_t d = 0; d < width; ++d) score += query[d] * keys[j][d];
        scores[j] = score;
      }
      for (int64_t j = from; j < to && p.soft_cap != 0; ++j) {
        scores[j] = p.soft_cap * std::tanh(scores[j] / p.soft_cap);
      }
      float top = tops[row], added = 0;
#pragma omp simd reduction(max : top)
      for (int64_t j = from; j < to; ++j) top = scores[j] > top ? scores[j] : top;
#pragma omp simd reduction(+ : added)
      for (int64_t j = from; j < to; ++j) added += scores[j] = exp_of(scores[j] - top);
      const float decay = exp_of(tops[row] - top);
      tops[row] = top, sums[row] = sums[row] * decay + added;
#pragma omp simd
      for (int64_t d = 0; d < width; ++d) output[d] *= decay;
      const int64_t whole = width / kBlock * kBlock;
      for (int64_t d = 0; d < whole; d += kBlock) {
        add_rows(scores + from, values + from, to - from, d, output + d);
      }
      for (int64_t j = from; j < to && whole < width; ++j) {
#pragma omp simd
        for (int64_t d = whole; d < width; ++d) output[d] += scores[j] * values[j][d];
      }
    }
  }
  for (int64_t row = 0; row < rows; ++row) {
    float* output = p.output + place(row) * width;
    for (int64_t d = 0; d < width && sums[row] != 0; ++d) output[d] /= sums[row];
    p.log_sums[place(row)] = tops[row] + std::log(sums[row]);
  }
}

}  // namespace

std::vector<Paged::Tile> Paged::divide() const {
  std::fill_n(output, tokens * heads * width, 0);
  std::fill_n(log_sums, tokens * heads, -std::numeric_limits<float>::infinity());
  std::vector<Tile> tiles;
  // Whatever the offsets are, no query is in two tiles, and none lies outside the array.
  for (int64_t sequence = 0, first = std::max(offsets[0], 0); sequence < sequences; ++sequence) {
    for (const int64_t end = std::min<int64_t>(offsets[sequence + 1], tokens); first < end;) {
      const int64_t count = std::min(kTileQueries, end - first);
      for (int64_t head = 0; head < key_heads; ++head)
        tiles.push_back({sequence, head, first, count});
      first += count;
    }
  }
  // The last queries of a prompt see the most keys, and should not be left to one thread.
  std::ranges::reverse(tiles);
  return tiles;
}

int64_t Paged::products(const Tile& tile) const {
  const Span span = span_of(*this, tile.sequence, tile.first);
  // To fetch a key takes about as long as a dozen rows take to use it.
  return 2 * (span.end - span.first) * width * (tile.count * heads / key_heads + 12);
}

void Paged::run(const Tile& tile) const { attend(*this, tile); }

}  // namespace onednn

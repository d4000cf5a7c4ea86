// Widening takes longer than adding, so up to eight terms are added in pairs before they are
// widened.
#include "sums.h"

#include <algorithm>
#include <cstring>

#include "processors.h"

namespace onednn {
namespace {

constexpr int64_t kLanes = 16;
// The running sums of this many columns stay in the first cache.
constexpr int64_t kColumns = 1024;
// Shorter rows are joined, so that they fill the vectors.
constexpr int64_t kShortRow = 64;

using Floats [[gnu::vector_size(4 * kLanes)]] = float;
using HalfFloats [[gnu::vector_size(2 * kLanes)]] = float;
using Doubles [[gnu::vector_size(4 * kLanes)]] = double;
using HalfDoubles [[gnu::vector_size(2 * kLanes)]] = double;

[[gnu::always_inline]] inline void add_lanes(const Floats& x, Doubles& sums) {
  HalfFloats halves[2];
  std::memcpy(halves, &x, sizeof halves);
  sums += __builtin_convertvector(halves[0] + halves[1], Doubles);
}

FOR_EACH_PROCESSOR void sum_rows(const float* x, int64_t rows, int64_t columns, float* result) {
  const int64_t whole = columns / kLanes;
  for (int64_t row = 0; row < rows; ++row, x += columns) {
    Floats v[4];
    Doubles sums = {};
    int64_t i = 0;
    for (; i + 4 <= whole; i += 4) {
#pragma GCC unroll 4
      for (int j = 0; j < 4; ++j) std::memcpy(&v[j], x + (i + j) * kLanes, sizeof(Floats));
      add_lanes((v[0] + v[1]) + (v[2] + v[3]), sums);
    }
    for (; i < whole; ++i) {
      std::memcpy(v, x + i * kLanes, sizeof(Floats));
      add_lanes(v[0], sums);
    }
    double rest = 0;
    for (i *= kLanes; i < columns; ++i) rest += x[i];
    HalfDoubles halves[2];
    std::memcpy(halves, &sums, sizeof halves);
    const HalfDoubles four = halves[0] + halves[1];
    result[row] = (four[0] + four[2]) + (four[1] + four[3]) + rest;
  }
}

FOR_EACH_PROCESSOR void add_rows(const float* x, int64_t rows, int64_t stride, int64_t columns,
                                 double* sums) {
  for (; rows >= 8; rows -= 8, x += 8 * stride) {
#pragma omp simd simdlen(kLanes)
    for (int64_t i = 0; i < columns; ++i) {
      const auto pair = [&](int64_t row) {
        return x[row * stride + i] + x[(row + 1) * stride + i];
      };
      sums[i] += (pair(0) + pair(2)) + (pair(4) + pair(6));
    }
  }
  for (; rows > 0; --rows, x += stride) {
#pragma omp simd
    for (int64_t i = 0; i < columns; ++i) sums[i] += x[i];
  }
}

void sum_columns(const float* x, int64_t rows, int64_t columns, float* result) {
  double sums[kColumns];
  const int64_t joined = columns < kShortRow && rows >= kShortRow ? 16 : 1;
  for (int64_t first = 0; first < columns; first += kColumns) {
    const int64_t count = std::min(kColumns, columns - first), whole = rows / joined;
    std::fill_n(sums, joined * count, 0);
    add_rows(x + first, whole, joined * columns, joined * count, sums);
    if (joined > 1) {
      add_rows(x + whole * joined * columns, rows % joined, columns, columns, sums);
      for (int64_t row = 1; row < joined; ++row) {
        for (int64_t i = 0; i < count; ++i) sums[i] += sums[row * count + i];
      }
    }
    std::copy_n(sums, count, result + first);
  }
}

}  // namespace

void Sums::run(int64_t tile) const {
  const int64_t parts = outer * blocks, begin = parts * tile / tiles;
  const int64_t end = parts * (tile + 1) / tiles;
  if (inner == 1 && blocks == 1)
    return sum_rows(operand + begin * terms, end - begin, terms, result + begin);
  for (int64_t part = begin; part < end; ++part) {
    const int64_t first = part * terms / blocks, count = (part + 1) * terms / blocks - first;
    if (inner == 1) {
      sum_rows(operand + first, 1, count, result + part);
    } else {
      sum_columns(operand + first * inner, count, inner, result + part * inner);
    }
  }
}

}  // namespace onednn

#include "bytes.h"

#include <algorithm>
#include <numeric>
#include <vector>

#include "library.h"
#include "onednn.h"
#include "processors.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace onednn {
namespace {

// Up to this many rows, widening each weight again for each row is faster than storing it.
constexpr int64_t kFewRows = 4;

// Multiplies a row by the weights of four columns, from the term `first` on. The pragmas let the
// compiler use vectors, for which it must add the terms in another order.
void add_terms(const float* x, const int8_t* weights, int64_t first, int64_t summed, float* sums) {
  for (int column = 0; column < 4; ++column, weights += summed) {
    float sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = first; i < summed; ++i) sum += x[i] * weights[i];
    sums[column] += sum;
  }
}

#ifdef __x86_64__
// The compiler's own vectors take twice as long, since it widens a byte in two steps.
[[gnu::target("avx2,fma")]] int64_t add_eights(const float* x, const int8_t* weights,
                                               int64_t summed, float* sums) {
  __m256 lanes[4] = {};
  int64_t i = 0;
  for (; i + 8 <= summed; i += 8) {
    // The processor does not foresee four short streams, so this asks for the next four columns.
    __builtin_prefetch(weights + 4 * (summed + i));
    const __m256 left = _mm256_loadu_ps(x + i);
#pragma GCC unroll 4
    for (int column = 0; column < 4; ++column) {
      const __m256i right = _mm256_cvtepi8_epi32(_mm_loadu_si64(weights + column * summed + i));
      lanes[column] = _mm256_fmadd_ps(left, _mm256_cvtepi32_ps(right), lanes[column]);
    }
  }
  const __m256 halves =
      _mm256_hadd_ps(_mm256_hadd_ps(lanes[0], lanes[1]), _mm256_hadd_ps(lanes[2], lanes[3]));
  _mm_storeu_ps(sums, _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1));
  return i;
}
#endif

void times_four(const float* x, const int8_t* weights, int64_t summed, float* result) {
  std::fill_n(result, 4, 0);
  int64_t done = 0;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    done = add_eights(x, weights, summed, result);
  }
#endif
  if (done < summed) add_terms(x, weights, done, summed, result);
}

FOR_EACH_PROCESSOR void widen(const int8_t* from, int64_t count, float* to) {
#pragma omp simd
  for (int64_t i = 0; i < count; ++i) to[i] = from[i];
}

constexpr int64_t kLanes = ONEDNN_NIBBLE_LANES;

// Visits the weights behind one column of the result. A run of bytes gives its high halves and then
// its low ones, which is also the order in which `left` arrives.
template <class Visit>
[[gnu::always_inline]] inline void each_nibble(const ByteWeights& p, int64_t column, Visit visit) {
  const auto* pairs = reinterpret_cast<const uint8_t*>(p.weights) + column * p.summed / 2;
  const float* entry = p.table + 2 * column;
  for (int64_t start = 0; start < p.summed; start += p.group, entry += 2 * p.columns) {
    const float scale = entry[0], lowest = entry[1] - 8 * scale;
    for (int64_t i = start; i < start + p.group; i += 2 * kLanes, pairs += kLanes) {
#pragma omp simd
      for (int64_t lane = 0; lane < kLanes; ++lane) {
        const int pair = pairs[lane];
        visit(i, lane, (pair >> 4) * scale + lowest, (pair & 15) * scale + lowest);
      }
    }
  }
}

FOR_EACH_PROCESSOR float times_nibbles(const ByteWeights& product, int64_t column, const float* x) {
  float sums[kLanes] = {};
  each_nibble(product, column, [&](int64_t i, int64_t lane, float high, float low) {
    sums[lane] += x[i + lane] * high + x[i + kLanes + lane] * low;
  });
  return std::reduce(sums, sums + kLanes);
}

FOR_EACH_PROCESSOR void widen_nibbles(const ByteWeights& product, int64_t column, float* to) {
  each_nibble(product, column, [&](int64_t i, int64_t lane, float high, float low) {
    to[i + lane] = high, to[i + kLanes + lane] = low;
  });
}

}  // namespace

void ByteWeights::run(int64_t tile) const {
  const int64_t first = tile * kColumns, count = std::min(kColumns, columns - first);
  if (table && rows == 1) {
    for (int64_t i = first; i < first + count; ++i) result[i] = times_nibbles(*this, i, left);
    return;
  }
  if (!table && rows <= kFewRows && count % 4 == 0) {
    for (int64_t column = first; column < first + count; column += 4) {
      for (int64_t row = 0; row < rows; ++row) {
        times_four(left + row * summed, weights + column * summed, summed,
                   result + row * columns + column);
      }
    }
    return;
  }
  thread_local std::vector<float> wide;
  wide.resize(count * summed);
  if (table) {
    for (int64_t i = 0; i < count; ++i) widen_nibbles(*this, first + i, &wide[i * summed]);
  } else {
    widen(weights + first * summed, count * summed, wide.data());
  }
  const auto bytes = [](float* data) { return reinterpret_cast<char*>(data); };
  multiply({bytes(left), {rows, summed}, {summed, 1}},
           {bytes(wide.data()), {summed, count}, {1, summed}},
           {bytes(result + first), {rows, count}, {columns, 1}});
}

}  // namespace onednn

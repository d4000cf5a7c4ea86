// Sums of float32 that are kept in float64, so that their error does not grow with their length.
#pragma once

#include <cstdint>

namespace onednn {

// Sums [outer, terms, inner] to [outer, blocks, inner]. Each block takes an equal share of the
// terms.
struct Sums {
  void run(int64_t tile) const;

  int64_t outer, terms, inner, blocks, tiles;
  const float* operand;
  float* result;
};

}  // namespace onednn

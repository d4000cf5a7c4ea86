// Factorisations by LAPACK. Each buffer holds a batch of matrices in column-major order, which may
// be padded beyond their true sizes.
#pragma once

#include <cstdint>

#include "ffi.h"

namespace onednn {

struct Factorisation {
  // The last argument holds the true sizes, as three int32.
  Factorisation(const ffi::Frame& frame, int64_t routine, const int64_t* letters, int64_t tiles,
                int64_t threads_in_each);
  void run(int64_t tile) const;

  struct Array {
    char* data;
    int64_t bytes_of_each;
    int leading;
  };
  // No routine has more than two arguments beside its sizes, and four results.
  Array arguments[2] = {}, results[4] = {};
  int64_t routine, batch, tiles, threads_in_each;
  int dtype, m, n, k;
  char letters[2];
};

}  // namespace onednn

// The matmuls of groups of rows whose sizes are known only at run time.
#pragma once

#include <vector>

#include "library.h"

namespace onednn {

struct Product {
  void run() const;

  Matrix left, right, result;
};

// grouped.go explains the sizes and the strides.
struct Grouped {
  // Returns products that cover the result. A large group has several, for threads to share.
  std::vector<Product> products() const;

  bool sums_rows;
  Ints sizes, right_strides;
  int64_t threads;
  char *left, *right, *result;
  const int32_t* ends;
};

}  // namespace onednn

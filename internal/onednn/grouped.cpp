#include "grouped.h"

#include <algorithm>
#include <cstring>

namespace onednn {
namespace {

// The library's kernels work on this many rows or columns at a time, or on a divisor of it.
constexpr int64_t kUnit = 16;

Matrix row_major(char* data, int64_t rows, int64_t columns) {
  return {data, {rows, columns}, {columns, 1}};
}

Matrix narrowed(Matrix m, int dim, int64_t start, int64_t end) {
  m.data += start * m.strides[dim] * sizeof(float);
  m.sizes[dim] = end - start;
  return m;
}

// Each part reads all of one operand, so the cut goes through the other, larger one.
void add_in_parts(const Product& whole, int64_t parts, std::vector<Product>& products) {
  const int dim = whole.result.sizes[1] > whole.result.sizes[0];
  const int64_t length = whole.result.sizes[dim];
  const int64_t step = (length + parts * kUnit - 1) / (parts * kUnit) * kUnit;
  for (int64_t start = 0; start < length; start += step) {
    Product& part = products.emplace_back(whole);
    for (Matrix* m : {dim == 0 ? &part.left : &part.right, &part.result}) {
      *m = narrowed(*m, dim, start, std::min(start + step, length));
    }
  }
}

}  // namespace

void Product::run() const {
  if (left.sizes[1] > 0) return multiply(left, right, result);
  for (int64_t row = 0; row < result.sizes[0]; ++row) {
    std::memset(narrowed(result, 0, row, row + 1).data, 0, result.sizes[1] * sizeof(float));
  }
}

std::vector<Product> Grouped::products() const {
  const int64_t groups = sizes[0], rows = sizes[1], width = sizes[2], columns = sizes[3];
  const int64_t used = std::max<int64_t>(ends[groups - 1], 1);
  const int64_t matrix_bytes = width * columns * sizeof(float);
  const Matrix all = row_major(left, rows, width), output = row_major(result, rows, columns);
  std::vector<Product> products;
  for (int64_t group = 0, start = 0; group < groups; start = ends[group++]) {
    const int64_t end = ends[group];
    const int64_t parts = std::max<int64_t>(((end - start) * threads + used - 1) / used, 1);
    const Matrix own = narrowed(all, 0, start, end);
    if (sums_rows) {
      add_in_parts({own.transposed(), narrowed(row_major(right, rows, columns), 0, start, end),
                    row_major(result + group * matrix_bytes, width, columns)},
                   parts, products);
    } else if (end > start) {
      const Matrix matrix{
          right + group * matrix_bytes, {width, columns}, {right_strides[0], right_strides[1]}};
      add_in_parts({own, matrix, narrowed(output, 0, start, end)}, parts, products);
    }
  }
  // The rows of no group are a product of nothing.
  if (!sums_rows) products.push_back({{}, {}, narrowed(output, 0, ends[groups - 1], rows)});
  return products;
}

}  // namespace onednn

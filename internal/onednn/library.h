// One tile's worth of work for oneDNN.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <span>

namespace onednn {

using Ints = std::span<const int64_t>;

// Each array holds the left operand's, the right operand's and the result's.
struct Shape {
  int64_t operation;
  bool is_bfloat16;
  std::array<Ints, 3> sizes, strides;
  std::array<int64_t, 3> layouts;
  // These describe a convolution's window.
  Ints window_strides, gaps, low, high;
};

// A float32 matrix. One of its two strides, which count elements, is one.
struct Matrix {
  Matrix transposed() const { return {data, {sizes[1], sizes[0]}, {strides[1], strides[0]}}; }

  char* data;
  std::array<int64_t, 2> sizes, strides;
};

// This takes any sizes, with no kernel built for them. In float32 it is also faster than such a
// kernel on AVX-512, by a fifth for large matrices and twice for a matrix times a vector.
void multiply(const Matrix& left, const Matrix& right, const Matrix& result);

// Any number of threads may run a kernel at once. Failures are thrown.
class Kernel {
 public:
  explicit Kernel(const Shape& shape);
  void run(std::array<char*, 3> data) const;

 private:
  using Handle = std::shared_ptr<void>;

  struct Primitive {
    Handle description, code;
    const void* scratch_layout;
  };
  // The library may want an operand or the result in a layout of its own, which is then a copy.
  struct Argument {
    int id;
    Handle given, chosen;
    const void* wanted;
    Matrix matrix;
    Primitive copy;
    size_t offset;
  };

  Primitive compile(Handle description);
  void execute(const Primitive& primitive, std::span<const struct Memory> memories,
               char* scratch) const;

  // This is empty for a float32 matmul, which needs no primitive.
  Primitive main_;
  std::array<Argument, 3> arguments_;
  // A run's memory holds the copies, and then the scratch space that its primitives take turns
  // with.
  size_t copy_bytes_ = 0, scratch_bytes_ = 0;
};

}  // namespace onednn

#include "lapack.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <complex>
#include <cstring>
#include <memory>
#include <numeric>
#include <string>

#include "onednn.h"

namespace onednn {
namespace {

// These are in the order of the routines' enum. Complex numbers have other names for two of them.
constexpr const char* kReal[] = {"potrf", "getrf", "trsm", "geqrf", "orgqr", "syevd", "gesdd"};
constexpr const char* kComplex[] = {"potrf", "getrf", "trsm", "geqrf", "ungqr", "heevd", "gesdd"};

// The first index follows the prefixes s, d, c and z.
void* routines[4][std::size(kReal)];
int (*set_threads)(int);

// Room that a routine works in. MKL's results repeat only if its alignment does.
template <typename T>
struct Workspace {
  explicit Workspace(size_t count = 1) { resize(count); }
  void resize(size_t count) {
    data.reset(static_cast<T*>(::operator new(std::max<size_t>(count, 1) * sizeof(T), kLine)));
  }
  static constexpr std::align_val_t kLine{64};
  struct Free {
    void operator()(T* block) const { ::operator delete(block, kLine); }
  };
  std::unique_ptr<T, Free> data;
};

// Runs a routine on the matrices of one tile.
template <typename T>
struct Batch {
  using Real = decltype(std::abs(T()));
  static constexpr bool kIsComplex = !std::is_same_v<T, Real>;
  static constexpr int kPrefix = 2 * kIsComplex + (sizeof(Real) == 8);

  // Fortran takes everything by address, and then the length of each letter.
  template <typename... Pointers>
  void call(Pointers... pointers) const {
    using Routine = void (*)(Pointers..., size_t, size_t, size_t, size_t);
    reinterpret_cast<Routine>(routines[kPrefix][f.routine])(pointers..., 1, 1, 1, 1);
  }

  template <typename Element = T>
  Element* at(const Factorisation::Array& array) const {
    return reinterpret_cast<Element*>(array.data + index * array.bytes_of_each);
  }

  // The routines overwrite their matrix, so they get a copy.
  T* copy_into(T* target, const Factorisation::Array& source) const {
    return static_cast<T*>(std::memcpy(target, at(source), source.bytes_of_each));
  }

  // With a length of -1, a routine only says how much room it wants.
  template <typename Routine>
  void with_workspace(const Routine& routine) {
    if (length < 0) {
      routine();
      // A float may have rounded that down.
      length = static_cast<int>(std::ceil(std::real(*work.data) * 1.000001));
      work.resize(length);
      if (f.routine == LAPACK_EIGH) {
        integers.resize(integer_length = *integers.data);
        if (kIsComplex) reals.resize(real_length = static_cast<int>(*reals.data * 1.000001) + 1);
      }
    }
    routine();
  }

  void lu() {
    int *swaps = at<int>(f.results[1]), *order = at<int>(f.results[2]);
    call(&f.m, &f.n, copy_into(at(f.results[0]), matrix), &matrix.leading, swaps, &info);
    std::iota(order, order + f.m, 0);
    for (int i = 0; i < std::min(f.m, f.n); ++i) std::swap(order[i], order[--swaps[i]]);
  }

  void eigh() {
    T* a = copy_into(at(f.results[1]), matrix);
    Real* values = at<Real>(f.results[0]);
    with_workspace([&] {
      const auto with = [&](auto... rooms) {
        call(f.letters, "L", &f.n, a, &matrix.leading, values, work.data.get(), &length, rooms...,
             integers.data.get(), &integer_length, at<int>(f.results[2]));
      };
      kIsComplex ? with(reals.data.get(), &real_length) : with();
    });
  }

  void svd() {
    const size_t least = std::min(f.m, f.n), most = std::max(f.m, f.n);
    if (length < 0) {
      spare.resize(matrix.bytes_of_each / sizeof(T));
      integers.resize(8 * least);
      const size_t each = f.letters[0] == 'N' ? 7 : std::max(5 * least + 7, 2 * (most + least) + 1);
      if (kIsComplex) reals.resize(least * each);
    }
    T* a = copy_into(spare.data.get(), matrix);
    const auto &u = f.results[1], &v = f.results[2];
    with_workspace([&] {
      const auto with = [&](auto... rooms) {
        call(f.letters, &f.m, &f.n, a, &matrix.leading, at<Real>(f.results[0]), at(u), &u.leading,
             at(v), &v.leading, work.data.get(), &length, rooms..., integers.data.get(),
             at<int>(f.results[3]));
      };
      kIsComplex ? with(reals.data.get()) : with();
    });
  }

  void run_one() {
    const auto& first = f.results[0];
    const T one = 1;
    switch (f.routine) {
      case LAPACK_CHOLESKY:
        return call(f.letters, &f.n, copy_into(at(first), matrix), &first.leading,
                    at<int>(f.results[1]));
      case LAPACK_LU:
        return lu();
      case LAPACK_TRIANGULAR:
        return call("L", f.letters, "N", f.letters + 1, &f.m, &f.n, &one, at(f.arguments[1]),
                    &f.arguments[1].leading, copy_into(at(first), matrix), &first.leading);
      case LAPACK_QR:
        copy_into(at(first), matrix);
        return with_workspace([&] {
          call(&f.m, &f.n, at(first), &first.leading, at(f.results[1]), work.data.get(), &length,
               &info);
        });
      case LAPACK_BASIS:
        copy_into(at(first), matrix);
        return with_workspace([&] {
          call(&f.m, &f.n, &f.k, at(first), &first.leading, at(f.arguments[1]), work.data.get(),
               &length, &info);
        });
      case LAPACK_EIGH:
        return eigh();
      default:
        return svd();
    }
  }

  void run(int64_t tile) {
    for (index = f.batch * tile / f.tiles; index < f.batch * (tile + 1) / f.tiles; ++index) {
      run_one();
    }
  }

  const Factorisation& f;
  const Factorisation::Array& matrix = f.arguments[0];
  int64_t index = 0;
  int info = 0, length = -1, integer_length = -1, real_length = -1;
  Workspace<T> work{}, spare{};
  Workspace<Real> reals{};
  Workspace<int> integers{};
};

int64_t bytes_of(int dtype) {
  if (dtype == ffi::kComplex128) return 16;
  return dtype == ffi::kFloat64 || dtype == ffi::kComplex64 ? 8 : 4;
}

// Every buffer is [batch, columns, rows].
Factorisation::Array array_of(const ffi::Buffer* buffer) {
  return {buffer->data, buffer->dims[1] * buffer->dims[2] * bytes_of(buffer->dtype),
          static_cast<int>(buffer->dims[2])};
}

}  // namespace

Factorisation::Factorisation(const ffi::Frame& frame, int64_t routine, const int64_t* letters,
                             int64_t tiles, int64_t threads_in_each)
    : routine(routine),
      batch(frame.arguments.items[0]->dims[0]),
      tiles(tiles),
      threads_in_each(threads_in_each),
      dtype(frame.arguments.items[0]->dtype),
      letters{static_cast<char>(letters[0]), static_cast<char>(letters[1])} {
  const int64_t count = frame.arguments.count - 1;
  std::transform(frame.arguments.items, frame.arguments.items + count, arguments, array_of);
  std::transform(frame.results.items, frame.results.items + frame.results.count, results, array_of);
  const auto* sizes = reinterpret_cast<const int32_t*>(frame.arguments.items[count]->data);
  m = sizes[0], n = sizes[1], k = sizes[2];
}

void Factorisation::run(int64_t tile) const {
  if (set_threads) set_threads(threads_in_each);
  if (dtype == ffi::kFloat32) return Batch<float>{*this}.run(tile);
  if (dtype == ffi::kFloat64) return Batch<double>{*this}.run(tile);
  if (dtype == ffi::kComplex64) return Batch<std::complex<float>>{*this}.run(tile);
  Batch<std::complex<double>>{*this}.run(tile);
}

}  // namespace onednn

int onednn_open_lapack(const char* path) {
  using namespace onednn;
  void* library = dlopen(path, RTLD_LAZY | RTLD_LOCAL);
  if (!library) return 0;
  for (int prefix = 0; prefix < 4; ++prefix) {
    for (size_t i = 0; i < std::size(kReal); ++i) {
      const std::string name =
          "sdcz"[prefix] + std::string((prefix < 2 ? kReal : kComplex)[i]) + "_";
      if (!(routines[prefix][i] = dlsym(library, name.c_str()))) return 0;
    }
  }
  set_threads = reinterpret_cast<int (*)(int)>(dlsym(library, "MKL_Set_Num_Threads_Local"));
  return 1;
}

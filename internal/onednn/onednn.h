// What Go calls, and what it puts in a custom call. task.go explains the attributes.
#pragma once

#ifdef __cplusplus
extern "C" {
#endif

enum {
  ONEDNN_MATMUL,
  ONEDNN_CONVOLUTION,
  ONEDNN_INPUT_GRADIENT,
  ONEDNN_WEIGHT_GRADIENT,
  ONEDNN_GROUPED_MATMUL,
  ONEDNN_GROUPED_SUMS,
  ONEDNN_BYTE_WEIGHTS,
  ONEDNN_NIBBLE_WEIGHTS,
  ONEDNN_SUMS,
  ONEDNN_PAGED,
  ONEDNN_OVERWRITE,
  ONEDNN_LAPACK
};
enum {
  LAPACK_CHOLESKY,
  LAPACK_LU,
  LAPACK_TRIANGULAR,
  LAPACK_QR,
  LAPACK_BASIS,
  LAPACK_EIGH,
  LAPACK_SVD
};
enum { ONEDNN_IN_PLACE, ONEDNN_PREFERRED, ONEDNN_CHANNELS_LAST, ONEDNN_SPACED_COLUMNS };
enum { ONEDNN_NIBBLE_LANES = 16 };

// Returns null, or the text of the failure.
const char* onednn_open(const char* path);
// Returns whether the library has every routine.
int onednn_open_lapack(const char* path);
int onednn_has_bfloat16(void);
void* onednn_handler(void);

#ifdef __cplusplus
}
#endif

// Root-mean-square normalisation, in one pass over memory each way.
#pragma once
#include "common.h"

INLINE float inverse_rms(const float *x, long n, float eps) {
  return 1 / __builtin_sqrtf(dot(x, x, n) / n + eps);
}

INLINE void norm_row(const float *x, const float *gain, long n, float eps, float *__restrict y) {
  float scale = inverse_rms(x, n, eps);
  for (long j = 0; j < n; j++) y[j] = x[j] * scale * gain[j];
}

// Adds to `d_gain`.
INLINE void norm_row_backward(const float *x, const float *gain, const float *d_y, long n, float eps,
                              float *__restrict d_x, float *__restrict d_gain) {
  float scale = inverse_rms(x, n, eps), along_x = 0;
#pragma clang loop vectorize(enable)
  for (long j = 0; j < n; j++) along_x += d_y[j] * gain[j] * x[j];
  along_x *= scale * scale / n;
  for (long j = 0; j < n; j++) {
    d_x[j] = scale * (d_y[j] * gain[j] - x[j] * along_x);
    d_gain[j] += d_y[j] * x[j] * scale;
  }
}

EXPORT void norm_forward(const float *x, const float *gain, float *y, long rows, long n, float eps,
                         long parts) {
  parallel(parts, parts, [&](long part, long) {
    for (long i = rows * part / parts; i < rows * (part + 1) / parts; i++)
      norm_row(x + i * n, gain, n, eps, y + i * n);
  });
}

// d_gains [parts, n] must be zero.
EXPORT void norm_backward(const float *x, const float *gain, const float *d_y, float *d_x, float *d_gains,
                          long rows, long n, float eps, long parts) {
  parallel(parts, parts, [&](long part, long) {
    for (long i = rows * part / parts; i < rows * (part + 1) / parts; i++)
      norm_row_backward(x + i * n, gain, d_y + i * n, n, eps, d_x + i * n, d_gains + part * n);
  });
}

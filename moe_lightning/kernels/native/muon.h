// Muon's whole update, one matrix to a thread. `training/muon.py` has the method, and explains it.
#pragma once
#include "product.h"

struct Update {
  float *weights, *momentum;  // [count, rows, columns], as is the gradient
  const float *grad;
  long count, rows, columns;
  float rate;
};

constexpr float A = 3.4445f, B = -4.7750f, C = 2.0315f, SMALLEST_NORM = 1e-7f;

// c [n, n] = a [n, depth] @ b [depth, n], where that is known to be symmetric: blocks above the diagonal are
// mirrored.
static void symmetric_product(long n, long depth, Matrix a, Matrix b, float *c) {
  if (n % PANEL_COLUMNS) return product(n, n, depth, a, b, c, n);
  for (long j = 0; j < n; j += PANEL_COLUMNS) {
    product(n - j, PANEL_COLUMNS, depth, a.from(j, 0), b.from(0, j), c + j * n + j, n);
    for (long row = j + PANEL_COLUMNS; row < n; row += LANES)
      for (long column = j; column < j + PANEL_COLUMNS; column += LANES)
        transpose_block(c + row * n + column, n, c + column * n + row, n);
  }
}

// The square q for which q @ x is x [n, length] after these steps. Uses 4 * n * n of `scratch`.
static Matrix gram_steps(Matrix x, long n, long length, int steps, float *scratch) {
  float *gram = scratch, *factor = gram + n * n, *q = factor + n * n, *free = q + n * n;
  symmetric_product(n, length, x, x.transposed(), gram);
  for (int step = 0; step < steps; step++) {
    symmetric_product(n, n, {gram, n}, {gram, n}, factor);
    for (long i = 0; i < n * n; i++) factor[i] = B * gram[i] + C * factor[i];
    for (long i = 0; i < n; i++) factor[i * n + i] += A;
    if (step)
      product(n, n, n, {factor, n}, {q, n}, free, n);
    else
      copy(free, factor, n * n);
    float *former = q;
    q = free, free = former;
    if (step == steps - 1) break;
    product(n, n, n, {factor, n}, {gram, n}, free, n);
    symmetric_product(n, n, {free, n}, {factor, n}, gram);
  }
  return {q, n};
}

// `scratch` is [threads, room], with room for two of any matrix and four of its Gram matrix.
EXPORT void muon_update(const Update *updates, long matrices, float beta, float decay, float *scratch,
                        long room, long threads) {
  parallel(matrices, threads, [&](long index, long worker) {
    const Update *u = updates;
    for (; index >= u->count; u++) index -= u->count;
    long rows = u->rows, columns = u->columns, size = rows * columns, n = min(rows, columns);
    float *weights = u->weights + index * size, *momentum = u->momentum + index * size;
    const float *grad = u->grad + index * size;
    float *x = scratch + worker * room, *next = x + size, *grams = next + size, squares = 0, rate = u->rate;
#pragma clang loop vectorize(assume_safety)
    for (long i = 0; i < size; i++) {
      momentum[i] += (1 - beta) * (grad[i] - momentum[i]);
      x[i] = grad[i] + beta * (momentum[i] - grad[i]);
      squares += x[i] * x[i];
    }
    float norm = __builtin_sqrtf(squares), scale = 1 / (norm < SMALLEST_NORM ? SMALLEST_NORM : norm);
    for (long i = 0; i < size; i++) x[i] *= scale;
    for (int steps : (const int[]){2, 3}) {
      Matrix m{x, columns};
      if (rows > columns)
        product(rows, n, n, m, gram_steps(m.transposed(), n, rows, steps, grams).transposed(), next, columns);
      else
        product(n, columns, n, gram_steps(m, n, columns, steps, grams), m, next, columns);
      float *former = x;
      x = next, next = former;
    }
    for (long i = 0; i < size; i++) weights[i] = decay * weights[i] - rate * x[i];
  });
}

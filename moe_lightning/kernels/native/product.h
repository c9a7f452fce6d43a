// The product of two matrices that fit in one core's cache, on that core.
#pragma once
#include "common.h"

#ifdef __AVX512F__
constexpr int LANES = 16, TILE_VECTORS = 4;
#define ZIP(a, b, i)                                                                                   \
  __builtin_shufflevector(a, b, i, i + 16, i + 1, i + 17, i + 2, i + 18, i + 3, i + 19, i + 4, i + 20, \
                          i + 5, i + 21, i + 6, i + 22, i + 7, i + 23)
#else
constexpr int LANES = 8, TILE_VECTORS = 2;
#define ZIP(a, b, i) __builtin_shufflevector(a, b, i, i + 8, i + 1, i + 9, i + 2, i + 10, i + 3, i + 11)
#endif
// A tile of the result stays in registers, while a panel of the right matrix stays in the nearest cache.
constexpr int TILE_ROWS = 6, PANEL_COLUMNS = TILE_VECTORS * LANES, PANEL_ROWS = 128;

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int Bits __attribute__((vector_size(4 * LANES)));
INLINE Vector &vector_at(const float *at) { return *(Vector *)at; }

struct Matrix {
  const float *data;
  long row_stride, column_stride = 1;
  const float *at(long row, long column) const { return data + row * row_stride + column * column_stride; }
  Matrix from(long row, long column) const { return {at(row, column), row_stride, column_stride}; }
  Matrix transposed() const { return {data, column_stride, row_stride}; }
};

// LANES x LANES numbers. Each round interleaves the upper half of the rows with the lower.
INLINE void transpose_block(const float *from, long from_stride, float *to, long to_stride) {
  Vector rows[LANES], zipped[LANES];
  for (int i = 0; i < LANES; i++) rows[i] = vector_at(from + i * from_stride);
#pragma unroll
  for (int round = 1; round < LANES; round *= 2) {
    for (int i = 0; i < LANES / 2; i++) {
      zipped[2 * i] = ZIP(rows[i], rows[i + LANES / 2], 0);
      zipped[2 * i + 1] = ZIP(rows[i], rows[i + LANES / 2], LANES / 2);
    }
    for (int i = 0; i < LANES; i++) rows[i] = zipped[i];
  }
  for (int i = 0; i < LANES; i++) vector_at(to + i * to_stride) = rows[i];
}

// Copies b [depth, columns] into rows of `width`, filled up with zeros.
INLINE void pack(Matrix b, long depth, long columns, float *panel, long width) {
  long whole = columns / LANES * LANES, done = 0;
  if (b.column_stride == 1)
    for (; done < depth; done++)
      for (long j = 0; j < whole; j += LANES) vector_at(panel + done * width + j) = vector_at(b.at(done, j));
  else if (b.row_stride == 1) {
    done = depth / LANES * LANES;
    for (long j = 0; j < whole; j += LANES)
      for (long k = 0; k < done; k += LANES)
        transpose_block(b.at(k, j), b.column_stride, panel + k * width + j, width);
  }
  for (long k = whole == width ? done : 0; k < depth; k++)
    for (long j = k < done ? whole : 0; j < width; j++) panel[k * width + j] = j < columns ? *b.at(k, j) : 0;
}

// With PAIRS, each number of `a` and of the panel holds two of bfloat16: see rounded.h.
template <int ROWS, int VECTORS, bool PAIRS>
INLINE void tile(long depth, long columns, Matrix a, const float *panel, float *c, long c_stride, bool add) {
  Vector sums[ROWS][VECTORS] = {};
  const float *rows[ROWS];
  for (int i = 0; i < ROWS; i++) {
    rows[i] = a.at(i, 0);
    asm("" : "+r"(rows[i]));  // a register for each row, or the compiler derives each address from the last
    for (int j = 0; j < VECTORS; j++) __builtin_prefetch(c + i * c_stride + j * LANES, 1);
  }
#pragma unroll 4
  for (long k = 0, at = 0; k < depth; k++, at += a.column_stride) {
    asm("" : "+r"(at));
#pragma unroll
    for (int i = 0; i < ROWS; i++)
#pragma unroll
      for (int j = 0; j < VECTORS; j++) {
        Vector left = __builtin_bit_cast(Vector, __builtin_bit_cast(int, rows[i][at]) | Bits{});
        Vector right = vector_at(panel + (k * VECTORS + j) * LANES);
        if constexpr (PAIRS)
          asm("vdpbf16ps %2, %1, %0" : "+v"(sums[i][j]) : "v"(left), "v"(right));
        else
          sums[i][j] += left * right;
      }
  }
#pragma unroll
  for (int i = 0; i < ROWS; i++, c += c_stride) {
    if (columns == VECTORS * LANES) {
      for (int j = 0; j < VECTORS; j++)
        vector_at(c + j * LANES) = add ? vector_at(c + j * LANES) + sums[i][j] : sums[i][j];
      continue;
    }
    float row[VECTORS * LANES];
    for (int j = 0; j < VECTORS; j++) vector_at(row + j * LANES) = sums[i][j];
#pragma nounroll
    for (long j = 0; j < columns; j++) c[j] = add ? c[j] + row[j] : row[j];
  }
}

// A block that is needed next, and may be far from the cache. It is fetched bit by bit, between the tiles.
struct Ahead {
  const float *line;
  long stride, length, lines = 0;

  void fetch(long count) {
    for (; count > 0 && lines > 0; count--, lines--, line += stride)
      for (long j = 0; j < length; j += 16) __builtin_prefetch(line + j, 0, 2);
  }
};

// The panel of b [depth, columns] that follows the one at (k, j), if panels are `deep`.
INLINE Ahead next_panel(Matrix b, long depth, long columns, long k, long j, long deep) {
  if ((j += PANEL_COLUMNS) >= columns) j = 0, k += deep;
  if (k >= depth) return {};
  long rows = min(deep, depth - k), width = min(PANEL_COLUMNS, columns - j);
  return b.column_stride == 1 ? Ahead{b.at(k, j), b.row_stride, width, rows}
                              : Ahead{b.at(k, j), b.column_stride, rows, width};
}

template <int VECTORS, bool PAIRS>
static void panel_product(long rows, long columns, long depth, Matrix a, Matrix b, float *c, long c_stride,
                          bool add, Ahead ahead) {
  alignas(64) float panel[PANEL_ROWS * VECTORS * LANES];
  pack(b, depth, columns, panel, VECTORS * LANES);
  long i = 0, share = ahead.lines ? ahead.lines * TILE_ROWS / rows + 1 : 0;
  for (; i + TILE_ROWS <= rows; i += TILE_ROWS) {
    ahead.fetch(share);
    tile<TILE_ROWS, VECTORS, PAIRS>(depth, columns, a.from(i, 0), panel, c + i * c_stride, c_stride, add);
  }
  for (; i + 2 <= rows; i += 2)
    tile<2, VECTORS, PAIRS>(depth, columns, a.from(i, 0), panel, c + i * c_stride, c_stride, add);
  if (i < rows) tile<1, VECTORS, PAIRS>(depth, columns, a.from(i, 0), panel, c + i * c_stride, c_stride, add);
}

template <bool PAIRS>
INLINE auto panel_product_for(long columns) {
  if (columns <= LANES) return panel_product<1, PAIRS>;
  if constexpr (TILE_VECTORS == 4) {
    if (columns <= 2 * LANES) return panel_product<2, PAIRS>;
    if (columns <= 3 * LANES) return panel_product<3, PAIRS>;
  }
  return panel_product<TILE_VECTORS, PAIRS>;
}

// c [rows, columns] = a [rows, depth] @ b [depth, columns], or with `add`, c += that. The depth is 1 or more.
static void product(long rows, long columns, long depth, Matrix a, Matrix b, float *c, long c_stride,
                    bool add = false) {
  for (long k = 0; k < depth; k += PANEL_ROWS)
    for (long j = 0; j < columns; j += PANEL_COLUMNS) {
      long width = min(PANEL_COLUMNS, columns - j);
      panel_product_for<false>(width)(rows, width, min(PANEL_ROWS, depth - k), a.from(0, k), b.from(k, j),
                                      c + j, c_stride, add || k,
                                      next_panel(b, depth, columns, k, j, PANEL_ROWS));
    }
}

// The columns of each row's largest values, largest first. Each lane of a vector ranks one row by insertion.
#pragma once
#include "product.h"

constexpr long MAX_TOP_K = 16;
typedef int Columns __attribute__((vector_size(4 * LANES)));

// values [rows, columns] -> chosen [rows, k]. As in torch, NaN is the largest.
EXPORT void top_k(const float *values, long *chosen, long rows, long columns, long k, long parts) {
  long blocks = (rows + LANES - 1) / LANES;
  parallel(parts, parts, [&](long part, long) {
    for (long first = blocks * part / parts * LANES; first < blocks * (part + 1) / parts * LANES;
         first += LANES) {
      long n = min(LANES, rows - first);
      Vector best[MAX_TOP_K], by_column[PANEL_ROWS];
      Columns where[MAX_TOP_K];
      for (long column = 0; column < columns; column++) {
        if (column % PANEL_ROWS == 0) {
          Matrix block = Matrix{values, columns}.from(first, column).transposed();
          pack(block, min(PANEL_ROWS, columns - column), n, (float *)by_column, LANES);
        }
        Vector value = by_column[column % PANEL_ROWS];
        value = value != value ? INFINITY : value;
        Columns index = Columns{} + (int)column;
        for (long place = 0; place < min(k, column); place++) {
          Columns wins = value > best[place], former_index = where[place];
          Vector former = best[place];
          best[place] = wins ? value : former, where[place] = wins ? index : former_index;
          value = wins ? former : value, index = wins ? former_index : index;
        }
        if (column < k) best[column] = value, where[column] = index;
      }
      for (long i = 0; i < n; i++)
        for (long place = 0; place < k; place++) chosen[(first + i) * k + place] = where[place][i];
    }
  });
}

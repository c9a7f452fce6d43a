// A counting sort of the assignments by expert. `kernels/sorting.py` describes the results.
#pragma once
#include "common.h"

// experts [tokens, k]. Returns 0, or 1 with the results unfinished if one is not from 0 to `count` - 1.
EXPORT long sort_by_expert(const long *experts, long tokens, long k, long count, long *assignments,
                           long *row_tokens, long *rows, int *ends) {
  for (long expert = 0; expert < count; expert++) ends[expert] = 0;
  for (long i = 0; i < tokens * k; i++) {
    if (experts[i] < 0 || experts[i] >= count) return 1;
    if (experts[i] + 1 < count) ends[experts[i] + 1]++;
  }
  for (long expert = 1; expert < count; expert++) ends[expert] += ends[expert - 1];  // the starts, so far
  for (long token = 0, i = 0; token < tokens; token++)
    for (; i < (token + 1) * k; i++) {
      long row = rows[i] = ends[experts[i]]++;
      assignments[row] = i, row_tokens[row] = token;
    }
  return 0;
}

// The head, its cross-entropy and their gradients, a block of tokens at a time.
//
// Logits are held as [vocabulary, a block of tokens], so the softmax never sums across a vector's lanes.
// They are never normalised: the division goes to the narrow side of each product.
#pragma once
#include "product.h"

constexpr long TOKENS = 64, WORDS = 96;  // tokens, and rows of the head, that go through the cache together
constexpr long IGNORED = -100;
typedef float Logits[TOKENS];  // of one row of the head
#define TOKEN_VECTORS \
  _Pragma("clang loop vectorize(assume_safety) vectorize_width(LANES) interleave_count(4)")
#define EACH_TOKEN TOKEN_VECTORS for (int j = 0; j < TOKENS; j++)

struct Head {
  long tokens, vocabulary, width, parts;
  long padded_width;    // the next multiple of 16, so that the head's gradient is summed in whole vectors
  const float *hidden;  // [tokens, width]
  const float *weight;  // [vocabulary, width]
  const float *bias;    // [vocabulary], or none
  const long *targets;  // [tokens]
  float *gaps;          // [tokens], the largest logit less the target's
  float *totals;        // [tokens], the sum of e^(logit - the largest). The loss is gap + log(total)
  float *scratch;       // [parts, head_scratch]

  // The logits of n tokens, and each token's largest. The columns past n mean nothing.
  void logits(long first, long n, Logits *__restrict p, float *__restrict top, float *spare) const {
    pack(Matrix{hidden + first * width, width}.transposed(), width, n, spare, TOKENS);
    EACH_TOKEN top[j] = -INFINITY;
    for (long start = 0; start < vocabulary; start += WORDS) {
      long end = min(start + WORDS, vocabulary);
      product(end - start, TOKENS, width, {weight + start * width, width}, {spare, TOKENS}, p[start], TOKENS);
      if (bias)
        for (long word = start; word < end; word++) EACH_TOKEN p[word][j] += bias[word];
      for (long word = start; word < end; word++)
        EACH_TOKEN top[j] = p[word][j] > top[j] ? p[word][j] : top[j];
    }
  }

  // Fills in the tokens' gaps and totals, and leaves e^(logit - the largest) in p.
  void exponentials(long first, long n, Logits *__restrict p, float *spare) const {
    float top[TOKENS];
    logits(first, n, p, top, spare);
    const long *target = targets + first;
    for (long j = 0; j < n; j++) gaps[first + j] = target[j] == IGNORED ? 0 : top[j] - p[target[j]][j];
    double total[TOKENS] = {};  // one running sum in float32 would lose a long tail of unlikely words
    for (long start = 0; start < vocabulary; start += WORDS) {
      float sum[TOKENS] = {};
      for (long word = start; word < min(start + WORDS, vocabulary); word++) {
        EACH_TOKEN sum[j] += p[word][j] = exponential(p[word][j] - top[j]);
      }
      for (long j = 0; j < TOKENS; j++) total[j] += sum[j];
    }
    for (long j = 0; j < n; j++) totals[first + j] = target[j] == IGNORED ? 1 : total[j];
  }

  // Writes the tokens' rows of d_hidden, and adds to d_weight and d_bias.
  void gradients(long first, long n, Logits *p, float *spare, const float *scales, float *d_hidden,
                 float *d_weight, float *d_bias) const {
    float factors[TOKENS], *scaled = spare, *d_transposed = spare + TOKENS * padded_width;
    zero(scaled, n * padded_width);
    // The logits' gradient is softmax - one_hot, which is (p - total * one_hot) / total.
    for (long j = 0, token = first; j < n; j++, token++) {
      bool counts = targets[token] != IGNORED;
      factors[j] = counts ? scales[token] / totals[token] : 0;
      if (counts) p[targets[token]][j] -= totals[token];
      add_scaled(scaled + j * padded_width, hidden + token * width, width, factors[j]);
    }
    for (long start = 0; start < vocabulary; start += WORDS) {
      long words = min(WORDS, vocabulary - start);
      Matrix d_logits{p[start], TOKENS}, rows{weight + start * width, width};
      product(width, TOKENS, words, rows.transposed(), d_logits, d_transposed, TOKENS, start > 0);
      product(words, padded_width, n, d_logits, {scaled, padded_width}, d_weight + start * padded_width,
              padded_width, true);
      if (bias)
        for (long word = start; word < start + words; word++) d_bias[word] += dot(p[word], factors, n);
    }
    for (long j = 0; j < n; j++)
      for (long i = 0; i < width; i++)
        d_hidden[(first + j) * width + i] = d_transposed[i * TOKENS + j] * factors[j];
  }
};

EXPORT long head_scratch(long vocabulary, long padded_width) {
  return TOKENS * (vocabulary + 2 * padded_width);
}

// With `scales` [tokens], also the gradients of the losses' weighted sum. Each part sums its own tokens into
// d_weights [parts, vocabulary, padded_width] and d_biases [parts, vocabulary], which must be zero.
// Returns 1, and computes nothing, if a target is neither in the vocabulary nor ignored.
EXPORT long head_losses(const Head &h, const float *scales, float *d_hidden, float *d_weights,
                        float *d_biases) {
  for (long token = 0; token < h.tokens; token++)
    if (long target = h.targets[token]; target != IGNORED && (target < 0 || target >= h.vocabulary)) return 1;
  long blocks = (h.tokens + TOKENS - 1) / TOKENS;
  parallel(h.parts, h.parts, [&](long part, long) {
    Logits *p = (Logits *)(h.scratch + part * head_scratch(h.vocabulary, h.padded_width));
    float *spare = p[h.vocabulary];
    for (long block = blocks * part / h.parts; block < blocks * (part + 1) / h.parts; block++) {
      long first = block * TOKENS, n = min(TOKENS, h.tokens - first);
      h.exponentials(first, n, p, spare);
      if (scales)
        h.gradients(first, n, p, spare, scales, d_hidden, d_weights + part * h.vocabulary * h.padded_width,
                    d_biases + part * h.vocabulary);
    }
  });
  return 0;
}

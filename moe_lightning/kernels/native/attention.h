// Causal attention with its QK norm and rotary positions, one key-value head of one sequence at a time.
//
// Scores are held as [keys, a block of queries], so the softmax never sums across a vector's lanes.
// Keys after the block or before its first document are skipped, and the backward pass computes the
// probabilities again.
#pragma once
#include "norm.h"
#include "product.h"

constexpr long QUERIES = 32;
typedef float Scores[QUERIES];  // of one key
#define WHOLE_VECTORS \
  _Pragma("clang loop vectorize(assume_safety) vectorize_width(LANES) interleave_count(QUERIES / LANES)")
#define EACH_QUERY WHOLE_VECTORS for (int j = 0; j < QUERIES; j++)

struct Attention {
  long batch, time, heads, kv_heads, d_head, half_rotary, threads;
  long rotation_stride;  // from one sequence's cos and sin to the next one's. 0 if they share their positions
  float scale, eps;
  const float *qkv;              // [batch, time, heads + 2 * kv_heads, d_head]
  const float *q_gain, *k_gain;  // [d_head], or none
  const float *cos, *sin;        // [time, half_rotary], for all sequences or for each
  const long *starts;            // [batch, time], where each token's document starts, or none
  float *scratch;                // [threads, attention_scratch]

  long stride() const { return (heads + 2 * kv_heads) * d_head; }
  long offset(long sequence, long head) const { return sequence * time * stride() + head * d_head; }

  // With the rotation and the starts of this sequence alone.
  Attention for_sequence(long sequence) const {
    Attention one = *this;
    if (cos) one.cos += sequence * rotation_stride, one.sin += sequence * rotation_stride;
    if (starts) one.starts += sequence * time;
    return one;
  }

  long first_key(long query) const { return starts ? max(0, min(starts[query], query)) : 0; }

  // In place; a `direction` of -1 undoes it.
  void rotate(float *x, float direction) const {
    for (long t = 0; t < time; t++) {
      float *__restrict a = x + t * d_head, *__restrict b = a + half_rotary;
#pragma clang loop vectorize(assume_safety)
      for (long j = 0; j < half_rotary; j++) {
        float c = cos[t * half_rotary + j], s = direction * sin[t * half_rotary + j], first = a[j];
        a[j] = first * c - b[j] * s;
        b[j] = b[j] * c + first * s;
      }
    }
  }

  // The head of `qkv` at this offset, normed and rotated, as [time, d_head].
  Matrix prepare(long at, const float *gain, float *to) const {
    for (long t = 0; t < time; t++, at += stride())
      if (gain)
        norm_row(qkv + at, gain, d_head, eps, to + t * d_head);
      else
        copy(to + t * d_head, qkv + at, d_head);
    rotate(to, 1);
    return {to, d_head};
  }

  void prepare_backward(long at, const float *gain, float *grad, float *d_qkv, float *d_gain) const {
    rotate(grad, -1);
    for (long t = 0; t < time; t++, at += stride())
      if (gain)
        norm_row_backward(qkv + at, gain, grad + t * d_head, d_head, eps, d_qkv + at, d_gain);
      else
        copy(d_qkv + at, grad + t * d_head, d_head);
  }

  // Hides from each of the n queries the keys before its document. p's first key is the first query's.
  void hide_earlier_documents(long first, long n, Scores *p) const {
    long skipped = first_key(first);
    int hidden[QUERIES] = {};
    for (int j = 0; j < n; j++) hidden[j] = first_key(first + j) - skipped;
    for (int key = 0; key < hidden[n - 1]; key++)
      EACH_QUERY p[key][j] = key < hidden[j] ? -INFINITY : p[key][j];
  }

  // p, for the n queries from `first` on, and the keys from `first_key(first)` up to the last query.
  // Its columns past n mean nothing.
  void probabilities(Matrix q, Matrix k, long first, long n, Scores *p) const {
    long skipped = first_key(first), keys = first + n - skipped;
    if (n < QUERIES) zero(*p, keys * QUERIES);
    product(keys, n, d_head, k.from(skipped, 0), q.from(first, 0).transposed(), *p, QUERIES);
    Scores *diagonal = p + first - skipped;
    for (int key = 0; key < n; key++) EACH_QUERY diagonal[key][j] = j < key ? -INFINITY : diagonal[key][j];
    if (starts) hide_earlier_documents(first, n, p);
    float top[QUERIES], total[QUERIES] = {}, factor = scale;
    copy(top, *p, QUERIES);
    for (long key = 1; key < keys; key++) EACH_QUERY top[j] = p[key][j] > top[j] ? p[key][j] : top[j];
    for (long key = 0; key < keys; key++) {
      EACH_QUERY total[j] += p[key][j] = exponential((p[key][j] - top[j]) * factor);
    }
    EACH_QUERY total[j] = 1 / total[j];
    for (long key = 0; key < keys; key++) EACH_QUERY p[key][j] *= total[j];
  }
};

EXPORT long attention_scratch(long time, long d_head) { return time * (6 * d_head + 2 * QUERIES); }

// out [batch, time, heads, d_head]
EXPORT void attention_forward(const Attention &all, float *out) {
  long size = all.time * all.d_head, group = all.heads / all.kv_heads, width = all.heads * all.d_head;
  parallel(all.batch * all.kv_heads, all.threads, [&](long task, long worker) {
    long sequence = task / all.kv_heads, kv_head = task % all.kv_heads;
    const Attention a = all.for_sequence(sequence);
    float *scratch = a.scratch + worker * attention_scratch(a.time, a.d_head);
    Scores *p = (Scores *)(scratch + 2 * size);
    Matrix k = a.prepare(a.offset(sequence, a.heads + kv_head), a.k_gain, scratch);
    Matrix v{a.qkv + a.offset(sequence, a.heads + a.kv_heads + kv_head), a.stride()};
    for (long head = kv_head * group; head < (kv_head + 1) * group; head++) {
      Matrix q = a.prepare(a.offset(sequence, head), a.q_gain, scratch + size);
      for (long first = 0; first < a.time; first += QUERIES) {
        long n = min(QUERIES, a.time - first), skipped = a.first_key(first), keys = first + n - skipped;
        a.probabilities(q, k, first, n, p);
        float *to = out + (sequence * a.time + first) * width + head * a.d_head;
        product(n, a.d_head, keys, Matrix{*p, QUERIES}.transposed(), v.from(skipped, 0), to, width);
      }
    }
  });
}

// d_gains [batch * kv_heads, 2, d_head], for q and for k, must be zero.
EXPORT void attention_backward(const Attention &all, const float *grad, float *d_qkv, float *d_gains) {
  long d_head = all.d_head, size = all.time * d_head;
  long group = all.heads / all.kv_heads, width = all.heads * d_head;
  parallel(all.batch * all.kv_heads, all.threads, [&](long task, long worker) {
    long sequence = task / all.kv_heads, kv_head = task % all.kv_heads;
    const Attention a = all.for_sequence(sequence);
    long k_at = a.offset(sequence, a.heads + kv_head), v_at = k_at + a.kv_heads * d_head;
    float *scratch = a.scratch + worker * attention_scratch(a.time, d_head), *values = scratch + size;
    float *d_q = scratch + 3 * size, *d_k = d_q + size, *d_v = d_k + size;
    Scores *p = (Scores *)(d_v + size), *d_p = p + a.time;
    Matrix k = a.prepare(k_at, a.k_gain, scratch);
    for (long t = 0; t < a.time; t++) copy(values + t * d_head, a.qkv + v_at + t * a.stride(), d_head);
    zero(d_k, 2 * size);  // and d_v
    for (long head = kv_head * group; head < (kv_head + 1) * group; head++) {
      Matrix q = a.prepare(a.offset(sequence, head), a.q_gain, scratch + 2 * size);
      for (long first = 0; first < a.time; first += QUERIES) {
        long n = min(QUERIES, a.time - first), skipped = a.first_key(first), keys = first + n - skipped;
        Matrix d_out{grad + (sequence * a.time + first) * width + head * d_head, width};
        a.probabilities(q, k, first, n, p);
        if (n < QUERIES) zero(*d_p, keys * QUERIES);
        product(keys, n, d_head, {values + skipped * d_head, d_head}, d_out.transposed(), *d_p, QUERIES);
        float mean[QUERIES] = {}, scale = a.scale;
        for (long key = 0; key < keys; key++) EACH_QUERY mean[j] += p[key][j] * d_p[key][j];
        for (long key = 0; key < keys; key++)
          EACH_QUERY d_p[key][j] = scale * p[key][j] * (d_p[key][j] - mean[j]);
        product(keys, d_head, n, {*p, QUERIES}, d_out, d_v + skipped * d_head, d_head, true);
        product(keys, d_head, n, {*d_p, QUERIES}, q.from(first, 0), d_k + skipped * d_head, d_head, true);
        product(n, d_head, keys, Matrix{*d_p, QUERIES}.transposed(), k.from(skipped, 0),
                d_q + first * d_head, d_head);
      }
      a.prepare_backward(a.offset(sequence, head), a.q_gain, d_q, d_qkv, d_gains + 2 * task * d_head);
    }
    a.prepare_backward(k_at, a.k_gain, d_k, d_qkv, d_gains + (2 * task + 1) * d_head);
    for (long t = 0; t < a.time; t++) copy(d_qkv + v_at + t * a.stride(), d_v + t * d_head, d_head);
  });
}

// For decoding, where `time` is 1: puts the token's key and value after the `past` ones in the cache, which
// is [batch, kv_heads, capacity, d_head], and attends to all. The scratch is that of `past + 1` tokens.
EXPORT void attention_step(const Attention &all, float *key_cache, float *value_cache, long capacity,
                           long past, float *out) {
  long d_head = all.d_head, group = all.heads / all.kv_heads;
  parallel(all.batch * all.kv_heads, all.threads, [&](long task, long worker) {
    long sequence = task / all.kv_heads, kv_head = task % all.kv_heads;
    const Attention a = all.for_sequence(sequence);
    long k_at = a.offset(sequence, a.heads + kv_head);
    float *keys = key_cache + task * capacity * d_head, *values = value_cache + task * capacity * d_head;
    float *q = a.scratch + worker * attention_scratch(past + 1, d_head), *p = q + d_head;
    a.prepare(k_at, a.k_gain, keys + past * d_head);
    copy(values + past * d_head, a.qkv + k_at + a.kv_heads * d_head, d_head);
    for (long head = kv_head * group; head < (kv_head + 1) * group; head++) {
      a.prepare(a.offset(sequence, head), a.q_gain, q);
      float top = -INFINITY, total = 0, *to = out + (sequence * a.heads + head) * d_head;
      for (long key = 0; key <= past; key++) {
        p[key] = dot(q, keys + key * d_head, d_head) * a.scale;
        top = p[key] > top ? p[key] : top;
      }
#pragma clang loop vectorize(enable)
      for (long key = 0; key <= past; key++) total += p[key] = exponential(p[key] - top);
      zero(to, d_head);
      for (long key = 0; key <= past; key++) add_scaled(to, values + key * d_head, d_head, p[key] / total);
    }
  });
}

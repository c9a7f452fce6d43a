// What all kernels share: threads, and an exponential that the compiler can vectorise.
#pragma once

#define EXPORT extern "C" __attribute__((visibility("default")))
#define INLINE static inline __attribute__((always_inline))
constexpr float INFINITY = __builtin_inff();

INLINE long min(long a, long b) { return a < b ? a : b; }
INLINE long max(long a, long b) { return a > b ? a : b; }

INLINE void zero(float *x, long n) {
  for (long i = 0; i < n; i++) x[i] = 0;
}

INLINE void copy(float *__restrict to, const float *from, long n) {
  for (long i = 0; i < n; i++) to[i] = from[i];
}

INLINE void add_scaled(float *__restrict to, const float *from, long n, float scale) {
  for (long i = 0; i < n; i++) to[i] += scale * from[i];
}

INLINE float dot(const float *a, const float *b, long n) {
  float sum = 0;
#pragma clang loop vectorize(enable)
  for (long j = 0; j < n; j++) sum += a[j] * b[j];
  return sum;
}

// e^x = 2^n e^r with |r| <= ln(2) / 2, and Taylor's series for e^r. NaN stays NaN.
INLINE float exponential(float x) {
  float held = x < -87.0f ? -87.0f : x > 88.0f ? 88.0f : x;
  float n = __builtin_rintf(held * 1.44269504f);
  float r = __builtin_fmaf(n, 2.12194440e-4f, __builtin_fmaf(n, -0.693359375f, held));  // ln 2 in two parts
  float series = 1.0f / 5040;
  for (float term : (const float[]){1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = __builtin_fmaf(series, r, term);
  float power = __builtin_bit_cast(float, __builtin_bit_cast(unsigned, n + (127.0f + 0x1p23f)) << 23);
  return x < -87.0f ? 0.0f : series * power;
}

// OpenMP's entry point in torch's own runtime. Threads of our own would fight torch's for the cores.
inline void (*start_team)(void (*)(void *), void *, unsigned, unsigned);
EXPORT void use_team(decltype(start_team) start) { start_team = start; }

// Calls work(task, worker) for each task. No two calls at one time have the same worker, which is below
// `threads`.
template <class Work>
static void parallel(long tasks, long threads, Work work) {
  long next_task = 0, next_worker = 0;
  auto member = [&] {
    unsigned mode = __builtin_ia32_stmxcsr();
    __builtin_ia32_ldmxcsr(mode | 0x8040);  // subnormal numbers, which are slow, count as 0
    long worker = __atomic_fetch_add(&next_worker, 1, __ATOMIC_RELAXED);
    for (long task; (task = __atomic_fetch_add(&next_task, 1, __ATOMIC_RELAXED)) < tasks;) work(task, worker);
    __builtin_ia32_ldmxcsr(mode);
  };
  if (tasks < 2 || threads < 2) return member();
  start_team([](void *call) { (*static_cast<decltype(member) *>(call))(); }, &member, threads, 0);
}

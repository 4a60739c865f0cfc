// Two loops that are as fast as the machine allows: one only computes, and one only reads.
// Every thread calls the same function with the same Job, and takes tasks until none is left.

#define EXPORTED extern "C" __attribute__((visibility("default")))

struct Job {
  i64 tasks;
  i64 size;  // of one task: its steps, or the floats that it reads
  const float* input;
  float* results;  // one for each task
  i64 next;
};

INLINE bool take(Job& job, i64& task) {
  return (task = __atomic_fetch_add(&job.next, 1, __ATOMIC_RELAXED)) < job.tasks;
}

// Four pipes of latency 4 need 16 independent sums. A processor with only 16 registers has two
// pipes, and 12 sums leave it a register for the factor.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kSums = 24;
#else
constexpr int kSums = 12;
#endif
#define UNROLL_SUMS _Pragma("GCC unroll 24")

EXPORTED i64 multiply_adds_per_step() { return kSums * kLanes; }

// The input is the factor, then a start for each lane of each sum. Since the compiler knows none
// of them, it can merge no two chains.
EXPORTED void multiply_add(Job* job) {
  const F32 factor = splat<F32>(job->input[0]);
  for (i64 task; take(*job, task);) {
    F32 sums[kSums];
    UNROLL_SUMS for (int s = 0; s < kSums; ++s) sums[s] = load(job->input + 1 + s * kLanes);
    for (i64 step = job->size; step > 0; --step) {
      // Arm's instruction overwrites its addend, so any other form would need a copy there.
      UNROLL_SUMS for (int s = 0; s < kSums; ++s) sums[s] += sums[s] * factor;
    }
    F32 total{};
    UNROLL_SUMS for (int s = 0; s < kSums; ++s) total += sums[s];
    job->results[task] = sum_of_lanes(total);
  }
}

// A core gets more from memory if it reads in several places at once. More than four gain nothing,
// and nor does prefetching.
EXPORTED void read_memory(Job* job) {
  constexpr int kStreams = 4;
  const i64 run = job->size / kStreams;
  for (i64 task; take(*job, task);) {
    const float* from = job->input + task * job->size;
    F32 sums[kStreams] = {};
    for (i64 at = 0; at < run; at += kLanes) {
      UNROLL for (int s = 0; s < kStreams; ++s) sums[s] += load(from + s * run + at);
    }
    F32 total{};
    UNROLL for (int s = 0; s < kStreams; ++s) total += sums[s];
    job->results[task] = sum_of_lanes(total);
  }
}

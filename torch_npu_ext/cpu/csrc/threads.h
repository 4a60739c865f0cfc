// Shares a job among threads, and lets Ctrl-C end it.

extern "C" {
int pthread_create(void*, const void*, void* (*)(void*), void*);
int pthread_join(void*, void**);
void* pthread_self();
int clock_gettime(int, void*);
int sched_yield();
int usleep(unsigned);
}

constexpr i64 kPollEveryNs = 50'000'000;

INLINE i64 coarse_now_ns() {
  constexpr int kClock = 6;  // CLOCK_MONOTONIC_COARSE on Linux, and CLOCK_MONOTONIC on macOS
  i64 time[2];
  clock_gettime(kClock, time);
  return time[0] * 1'000'000'000 + time[1];
}

// Python only notes a signal, and runs its handler when the main thread next asks.
NOINLINE void poll_signals(const Interpreter& python, Report& report) {
  if (pthread_self() != python.main_thread || report.raised[0]) return;
  const i64 now = coarse_now_ns();
  if (now < report.next_poll_ns) return;
  const bool is_first = !report.next_poll_ns;
  report.next_poll_ns = now + kPollEveryNs;
  if (is_first) return;  // Taking the GIL can take milliseconds, which a short call would notice.
  const int gil = python.take_gil();
  if (python.run_handlers() < 0) {
    void* type;
    python.fetch_error(&type, &report.raised[1], &report.raised[2]);
    __atomic_store_n(&report.raised[0], type, __ATOMIC_RELAXED);
  }
  python.release_gil(gil);
}

// Every long loop asks this. The results of an interrupted call are never read.
INLINE bool is_interrupted(const Runtime& runtime) {
  if (!runtime.interpreter) return false;
  poll_signals(*runtime.interpreter, *runtime.report);
  return __atomic_load_n(&runtime.report->raised[0], __ATOMIC_RELAXED);
}

// The main thread may run out of tasks long before the others, and only it can see a signal.
NOINLINE void poll_while_busy(const Runtime& runtime, const i64& busy) {
  if (pthread_self() != runtime.interpreter->main_thread) return;
  constexpr i64 kYieldForNs = 10'000'000, kNapUs = 100;
  const i64 start = coarse_now_ns();
  while (__atomic_load_n(&busy, __ATOMIC_RELAXED) && !is_interrupted(runtime)) {
    coarse_now_ns() - start < kYieldForNs ? sched_yield() : usleep(kNapUs);
  }
}

// Hands out the numbers below `count` to whichever thread asks next.
struct Tasks {
  i64 count;
  i64 next = 0;
  bool take(i64& task) { return (task = __atomic_fetch_add(&next, 1, __ATOMIC_RELAXED)) < count; }
};

// Runs `job` on up to `threads` threads. It must get done on however many there are.
template <class Job> void run_on_threads(const Runtime& runtime, i64 threads, Job job) {
  threads = lesser(threads, runtime.threads);
  i64 busy = 0;
  auto work = [&]() __attribute__((noinline)) {
    __atomic_fetch_add(&busy, 1, __ATOMIC_RELAXED);
    job();
    __atomic_fetch_sub(&busy, 1, __ATOMIC_RELAXED);
    if (runtime.interpreter) poll_while_busy(runtime, busy);
  };
  using Work = decltype(work);
  if (threads <= 1) return work();
  if (runtime.parallel) {
    // Always the whole team: OpenMP runtimes end and restart threads when its size changes.
    return runtime.parallel([](void* w) { (*static_cast<Work*>(w))(); }, &work, runtime.threads, 0);
  }
  constexpr i64 kMaxThreads = 1024;
  void* started[kMaxThreads];
  i64 count = 0;
  const auto start = [](void* w) -> void* { return (*static_cast<Work*>(w))(), nullptr; };
  while (count + 1 < lesser(threads, kMaxThreads) && !pthread_create(&started[count], nullptr, start, &work)) {
    ++count;
  }
  work();
  while (count > 0) pthread_join(started[--count], nullptr);
}

// Flags that another process sets, and how to wait for them.
//
// A sender writes its data and then stores the flag with release order. Loading the flag with
// acquire order makes that data visible here. Clearing it with release order keeps our reads and
// writes of the record from being overtaken by the sender's next message. x86 gives both for free;
// aarch64 does not.

#include <sched.h>
#include <stdint.h>
#include <time.h>

enum Outcome : int { kDone, kStopped, kPending, kRefused };

// A peer that answers within kSpinNs is noticed at once. For most of that time the core is offered
// to other threads, since the peer itself may be queueing for it.
constexpr int64_t kGreedyNs = 50'000, kSpinNs = 2'000'000;
// After that, naps are a fraction of the time waited so far, which bounds the relative delay.
constexpr int64_t kNapDivisor = 8, kLongestNapNs = 2'000'000;

inline bool is_ready(const int32_t* flag) {
  return __atomic_load_n(flag, __ATOMIC_ACQUIRE) == kReady;
}

inline void clear_flag(int32_t* flag) { __atomic_store_n(flag, 0, __ATOMIC_RELEASE); }

inline int64_t now_ns() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * int64_t{1'000'000'000} + time.tv_nsec;
}

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

// One turn of a wait. Python runs between turns, to handle signals and the timeout.
struct Turn {
  const char* context;
  const int32_t* stop_request;  // the holder's, which every copy of a context obeys; or null
  int64_t waited_ns;            // in earlier turns
  int64_t length_ns;

  bool is_stopped() const {
    if (!stop_request) return false;
    if (__atomic_load_n(stop_request, __ATOMIC_ACQUIRE)) return true;
    // Byte by byte, because a context may lie at any address.
    for (int byte = 0; byte < 4; ++byte)
      if (__atomic_load_n(context + kRunFlagOffset + byte, __ATOMIC_RELAXED)) return false;
    return true;
  }

  template <typename Condition>
  Outcome wait_until(Condition has_arrived) const {
    for (const int64_t start = now_ns();;) {
      const bool arrived = has_arrived();
      if (is_stopped()) return kStopped;  // even if it has arrived
      if (arrived) return kDone;
      const int64_t elapsed = now_ns() - start, waited = waited_ns + elapsed;
      if (elapsed >= length_ns) return kPending;
      if (waited < kGreedyNs) {
        relax();
      } else if (waited < kSpinNs) {
        sched_yield();
      } else {
        const int64_t nap_ns = least(waited / kNapDivisor, kLongestNapNs);
        const timespec nap{0, least(nap_ns, length_ns - elapsed)};
        if (nanosleep(&nap, nullptr) != 0) return kPending;  // a signal
      }
    }
  }
};

// What Python passes in, and the memory that an entry point works with.
// Every field is 8 bytes wide. cpu/call_layout.py lists them, and has the compiler check its list.

extern "C" {
void* malloc(__SIZE_TYPE__);
void free(void*);
}

template <class T, int Rank> struct View {
  T* data;
  i64 size[Rank ? Rank : 1];
  i64 stride[Rank ? Rank : 1];

  INLINE T* at(i64 a, i64 b, i64 c) const {
    return data + a * stride[0] + b * stride[1] + c * stride[2];
  }
};

enum Failure : i64 { kNoFailure, kMaskFault, kScoreFault, kBadBlockList, kOutOfMemory };

struct Report {
  i64 failure;
  i64 position[4];  // of a fault: batch, head, query, key
  i64 pairs;        // scores that the forward kernel computed
  void* raised[3];  // what a signal handler raised, as PyErr_Fetch gives it
  i64 next_poll_ns;
};

// The functions of Python's C API that run its signal handlers, and the thread that may do so.
struct Interpreter {
  int (*take_gil)();
  void (*release_gil)(int);
  int (*run_handlers)();
  void (*fetch_error)(void**, void**, void**);
  void* main_thread;
};

struct Runtime {
  // GOMP_parallel of the OpenMP runtime that torch has loaded, if any. Borrowing it shares
  // torch's pool, where linking our own could start a second one that competes for the cores.
  void (*parallel)(void (*)(void*), void*, unsigned, unsigned);
  i64 threads;
  Report* report;
  const Interpreter* interpreter;  // null if the call cannot be interrupted
};

// Keeps the failure that sorts first, so that the error does not depend on the threads' timing.
NOINLINE void fail(const Runtime& runtime, Failure failure, i64 b = 0, i64 h = 0, i64 q = 0, i64 kv = 0) {
  static bool locked;
  while (__atomic_test_and_set(&locked, __ATOMIC_ACQUIRE)) {}
  Report& report = *runtime.report;
  const i64 position[4] = {b, h, q, kv};
  int dim = 0;
  while (dim < 3 && position[dim] == report.position[dim]) ++dim;
  if (report.failure == kNoFailure || position[dim] < report.position[dim]) {
    report.failure = failure;
    for (dim = 0; dim < 4; ++dim) report.position[dim] = position[dim];
  }
  __atomic_clear(&locked, __ATOMIC_RELEASE);
}

// One allocation, cut into aligned arrays. `layout` is called twice: to measure, then to cut.
class Arena {
 public:
  template <class Layout> Arena(const Runtime& runtime, Layout layout) {
    layout(*this);
    block_ = malloc(next_ + kAlignment);
    if (!block_) fail(runtime, kOutOfMemory);
    next_ = round_up(reinterpret_cast<i64>(block_), kAlignment);
    layout(*this);
  }
  Arena(const Arena&) = delete;
  ~Arena() { free(block_); }
  bool failed() const { return !block_; }

  template <class T> void take(T*& array, i64 count) {
    array = reinterpret_cast<T*>(next_);
    next_ += round_up(count * sizeof(T), kAlignment);
  }

 private:
  static constexpr i64 kAlignment = 128;
  void* block_ = nullptr;
  i64 next_ = 0;
};

template <class T> INLINE void clear(T* array, i64 count) {
  __builtin_memset(static_cast<void*>(array), 0, count * sizeof(T));
}

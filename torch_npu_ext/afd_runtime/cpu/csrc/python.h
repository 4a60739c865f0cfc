// What Python calls, holding the GIL.
//
// While the interpreter exits, Python before 3.14 ends a daemon thread that asks for the GIL by
// unwinding its stack. torch's frames abort the process when they are unwound, so the GIL is taken
// back here, where such a thread can be put to sleep for good instead.

#include <pthread.h>
#include <unistd.h>

extern "C" void* PyEval_SaveThread();
extern "C" void PyEval_RestoreThread(void*);

inline void sleep_forever(void*) {
  for (;;) pause();
}

template <typename Kernel>
int without_gil(Kernel kernel) {
  void* const thread = PyEval_SaveThread();
  const int outcome = kernel();
  pthread_cleanup_push(sleep_forever, nullptr);
  PyEval_RestoreThread(thread);
  pthread_cleanup_pop(0);
  return outcome;
}

EXPORTED int attention_turn(const Memory* memory, const char* context, char* result,
                            int64_t micro_batch, int64_t waited_ns, int64_t length_ns) {
  return without_gil([&] {
    return schedule_attention(memory, context, result, micro_batch, waited_ns, length_ns);
  });
}

EXPORTED int ffn_turn(const Memory* memory, const char* context, char* result,
                      int64_t polling_index, int64_t group_size, int64_t waited_ns,
                      int64_t length_ns) {
  return without_gil([&] {
    return schedule_ffn(memory, context, result, polling_index, group_size, waited_ns, length_ns);
  });
}

EXPORTED int tokens_turn(TokenSend* call, int64_t waited_ns, int64_t length_ns) {
  return without_gil([&] { return write_tokens(call, waited_ns, length_ns); });
}

EXPORTED int results_turn(ResultSend* call) {
  return without_gil([&] { return write_results(call); });
}

EXPORTED int batching_turn(Batching* call, int64_t waited_ns, int64_t length_ns) {
  return without_gil([&] { return batch_tokens(call, waited_ns, length_ns); });
}

EXPORTED int combine_turn(Combine* call, int64_t waited_ns, int64_t length_ns) {
  return without_gil([&] { return combine_tokens(call, waited_ns, length_ns); });
}

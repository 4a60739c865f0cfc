// Sends messages through both schedulers, from threads or, if there is an argument, from processes.
// Appended to the kernels' source. Only the flags order the accesses to everything else.

#include <pthread.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

constexpr int kSessions = 2, kMicroBatches = 3, kSlots = 5, kRounds = 600;
constexpr int64_t kPatienceNs = 60'000'000'000;

struct Windows {
  int32_t records[kSessions][kMicroBatches][2 + kSlots];
  int32_t flags[kMicroBatches][kSlots], rows[kMicroBatches][kSlots];
}* windows;

void require(bool condition, const char* what) {
  if (condition) return;
  fprintf(stderr, "failed: %s\n", what);
  _exit(1);
}

void await_clear(int32_t* flag) {
  while (__atomic_load_n(flag, __ATOMIC_ACQUIRE)) sched_yield();
}

void* send(void*) {
  alarm(100);
  for (int round = 0; round < kRounds; ++round) {
    const int m = round % kMicroBatches;
    for (auto& session : windows->records) {
      await_clear(session[m]);
      for (int word = 1; word < 2 + kSlots; ++word) session[m][word] = round + word;
      __atomic_store_n(session[m], 1, __ATOMIC_RELEASE);
    }
    // A row is free once the next round's flags are clear, as the receiver has read it by then.
    for (int slot = 0; slot < kSlots; ++slot) {
      await_clear(&windows->flags[(m + 1) % kMicroBatches][slot]);
      windows->rows[m][slot] = round + slot;
      __atomic_store_n(&windows->flags[m][slot], 1, __ATOMIC_RELEASE);
    }
  }
  return nullptr;
}

int main(int argc, char**) {
  windows = static_cast<Windows*>(
      mmap(nullptr, sizeof *windows, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0));
  int32_t layers[kSessions], sessions[kSessions], micro_batches[kSessions], ids[kSessions][kSlots];
  const Memory ffn{kSessions, kMicroBatches, kSlots,        windows->records[0][0],
                   layers,    sessions,      micro_batches, ids[0]};
  const Memory attention{kSessions, kMicroBatches, kSlots, windows->flags[0]};
  char context[1024] = {};
  context[128] = 1;

  pthread_t thread;
  if (argc == 1) pthread_create(&thread, nullptr, send, nullptr);
  if (argc > 1 && fork() == 0) _exit(send(nullptr) != nullptr);
  for (int round = 0; round < kRounds; ++round) {
    const int m = round % kMicroBatches;
    require(!schedule_ffn(&ffn, context, context, m, kSessions, 0, kPatienceNs), "ffn wait");
    require(context[416] == (m + 1) % kMicroBatches && context[576] == kSessions, "ffn context");
    for (int s = 0; s < kSessions; ++s) {
      require(layers[s] == round + 1 && sessions[s] == s && micro_batches[s] == m, "entry");
      for (int slot = 0; slot < kSlots; ++slot) require(ids[s][slot] == round + 2 + slot, "ids");
    }
    require(!schedule_attention(&attention, context, context, m, 0, kPatienceNs), "attention wait");
    require(context[288] == m, "attention context");
    for (int slot = 0; slot < kSlots; ++slot)
      require(windows->rows[m][slot] == round + slot, "row");
  }
  argc == 1 ? pthread_join(thread, nullptr) : wait(nullptr);
  puts("right");
}

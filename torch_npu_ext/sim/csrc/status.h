// The stand-in for CANN is the headers of this folder, joined by cann.py in the order that it lists.
// This first one has what all of them use to answer, to fail and to refuse.

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <condition_variable>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>
#include <thread>
#include <unordered_set>
#include <utility>
#include <vector>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

using Status = int;
using Handle = void*;
using Lock = std::lock_guard<std::mutex>;
using Clock = std::chrono::steady_clock;
using std::to_string;
constexpr Status kSuccess = 0, kInvalidArgument = 107000, kInvalidDevice = 107001;
constexpr Status kNoContext = 107002, kOutOfMemory = 207001, kTaskFailed = 507000;

thread_local char recent_error[1024];

Status fail(Status status, const std::string& message) {
  std::strncpy(recent_error, message.c_str(), sizeof recent_error - 1);
  return status;
}

template <class T, class Value>
Status answer(T* result, Value value) {
  *result = value;
  return kSuccess;
}

uint64_t number(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

// An error code would not do: callers may ignore it, and some of CANN's functions return a pointer.
[[noreturn]] void refuse(const std::string& feature) {
  throw std::runtime_error("The simulated Ascend does not simulate " + feature + ".");
}

}  // namespace

EXPORT const char* aclGetRecentErrMsg() { return recent_error; }
EXPORT void aclAppLog(int, const char*, const char*, uint32_t, const char*, ...) {}  // no log is kept

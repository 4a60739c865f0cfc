// The part of CANN's runtime that is simulated: one device whose memory is host memory, and whose
// streams finish each task as it is given, unless they are captured. cann.py adds aclgraph.h, and a
// refusal for every other function.

#include <cxxabi.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <stdexcept>
#include <string>
#include <unordered_set>

#define EXPORT extern "C" __attribute__((visibility("default")))

namespace {

using Status = int;
using Handle = void*;
constexpr Status kSuccess = 0, kInvalidArgument = 107000, kInvalidDevice = 107001;
constexpr Status kNoContext = 107002, kOutOfMemory = 207001;
constexpr size_t kDeviceBytes = size_t{64} << 30;  // an Ascend 910B3
constexpr size_t kAlignment = 512;

struct Device {
  std::string soc_name, cann;
  std::mutex lock;
  std::map<uintptr_t, size_t> allocations;
  size_t used = 0;
  std::map<int, std::string> compile_options{{/* ACL_OP_JIT_COMPILE */ 10, "disable"}};
  std::map<int, int64_t> system_options;
  std::atomic<int64_t> host_reads{0};
  std::atomic<int32_t> streams{0};
};
// Never destroyed: torch_npu frees memory from its own static destructors.
Device& device = *new Device;
thread_local bool device_is_set = false;
thread_local char recent_error[1024];

using Keys = std::unordered_set<std::string>;
Keys keys_set_aside;

struct Stream { int32_t id = device.streams++; };
struct Event { std::chrono::steady_clock::time_point recorded; uint64_t model = 0; };

// What aclgraph.py is told of, in the order of its `_Notice`.
enum Notice { kBegin, kEnd, kReplay, kDestroy, kGroupBegin, kGroupEnd, kUpdateBegin, kUpdateEnd, kCopy, kSet, kWait, kWrite };
// It returns 0, or has left a message with sim_fail.
using Listener = Status (*)(Notice, uint64_t, uint64_t, uint64_t);
constexpr int kRelaxed = 2;
constexpr Status kNotInCapture = 107030;

// At most one aclgraph is captured at a time. Other streams join it by waiting for its events.
struct Capture {
  Listener listener = nullptr;
  uint64_t model = 0, handles = 0;
  int mode = 0;
  Stream* origin = nullptr;
  std::unordered_set<Stream*> streams;
  bool replay_is_stopped = false;
};
Capture& capture = *new Capture;
thread_local int thread_capture_mode = 0;

Status fail(Status status, const char* message) {
  std::strncpy(recent_error, message, sizeof recent_error - 1);
  return status;
}

Status tell(Notice notice, uint64_t first = 0, uint64_t second = 0, uint64_t third = 0) {
  return capture.listener(notice, first, second, third);
}

uint64_t number(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }
bool is_captured(Stream* stream) { return capture.streams.count(stream); }
bool is_captured(Event* event) { return capture.model && event->model == capture.model; }
bool forbids_blocking_copies() { return capture.model && capture.mode != kRelaxed && thread_capture_mode != kRelaxed; }

Status wait_for_device(bool is_in_capture) {
  if (is_in_capture) return fail(kNotInCapture, "An aclgraph capture may not wait for the device or query it.");
  if (capture.replay_is_stopped)
    return fail(kInvalidArgument, "Deadlock: a replayed aclgraph waits for an event that has not been recorded.");
  return kSuccess;
}

Status check_device(int32_t index) {
  return index == 0 ? kSuccess : fail(kInvalidDevice, "The simulated Ascend has one device, npu:0.");
}

template <class T, class Value>
Status answer(T* result, Value value) {
  *result = value;
  return kSuccess;
}

void* allocate(size_t size) {
  return std::aligned_alloc(kAlignment, (size + kAlignment - 1) / kAlignment * kAlignment);
}

// An error code would not do: callers may ignore it, and some of these functions return a pointer.
[[noreturn]] void refuse(const char* symbol) {
  char* demangled = abi::__cxa_demangle(symbol, nullptr, nullptr, nullptr);
  const std::string name = demangled ? demangled : symbol;
  std::free(demangled);
  throw std::runtime_error("The simulated Ascend does not simulate the CANN function " + name + ".");
}

}  // namespace

EXPORT bool sim_is_device_memory(uintptr_t address, size_t size) {
  std::lock_guard<std::mutex> guard(device.lock);
  auto block = device.allocations.upper_bound(address);
  if (block == device.allocations.begin()) return false;
  --block;
  return size <= block->second && address - block->first <= block->second - size;
}
EXPORT void sim_set_chip(const char* soc_name, const char* cann) { device.soc_name = soc_name, device.cann = cann; }
EXPORT int64_t sim_host_reads() { return device.host_reads; }

// The device and its context.
EXPORT Status aclInit(const char*) { return kSuccess; }
EXPORT Status aclFinalize() { return kSuccess; }
EXPORT Status aclrtGetDeviceCount(uint32_t* count) { return answer(count, 1); }
EXPORT Status aclrtSetDevice(int32_t index) {
  device_is_set |= index == 0;
  return check_device(index);
}
EXPORT Status aclrtGetDevice(int32_t* index) { return device_is_set ? answer(index, 0) : kNoContext; }
EXPORT Status aclrtResetDevice(int32_t index) { return check_device(index); }
EXPORT Status aclrtGetCurrentContext(Handle* context) { return answer(context, &device); }
EXPORT Status aclrtSetCurrentContext(Handle) { return aclrtSetDevice(0); }
EXPORT Status aclrtSynchronizeDevice() { return wait_for_device(capture.model); }
EXPORT const char* aclrtGetSocName() { return device.soc_name.c_str(); }
EXPORT Status aclGetDeviceCapability(uint32_t index, int kind, int64_t* value) {
  constexpr int64_t cube_cores_vector_cores_l2_bytes[] = {20, 40, int64_t{192} << 20};
  if (kind < 0 || kind > 2) refuse("aclGetDeviceCapability, for this capability");
  *value = cube_cores_vector_cores_l2_bytes[kind];
  return check_device(index);
}
EXPORT Status aclsysGetVersionStr(char*, char* version) {
  std::strcpy(version, device.cann.c_str());
  return kSuccess;
}
// Its answer is a struct that begins with the same text.
EXPORT Status aclsysGetCANNVersion(int, char* version) { return aclsysGetVersionStr(nullptr, version); }
EXPORT Status HcclSetConfig(int, int32_t) { return kSuccess; }  // torch_npu sets determinism as it starts
EXPORT const char* aclGetRecentErrMsg() { return recent_error; }
EXPORT void aclAppLog(int, const char*, const char*, uint32_t, const char*, ...) {}  // no log is kept

// Memory
EXPORT Status aclrtMalloc(void** pointer, size_t size, int) {
  std::lock_guard<std::mutex> guard(device.lock);
  *pointer = size <= kDeviceBytes - device.used ? allocate(size) : nullptr;
  if (!*pointer) return fail(kOutOfMemory, "The simulated Ascend is out of memory.");
  // All ones is NaN in every float type, which exposes code that reads what it never wrote.
  std::memset(*pointer, 0xFF, size);
  device.allocations[reinterpret_cast<uintptr_t>(*pointer)] = size;
  device.used += size;
  return kSuccess;
}
EXPORT Status aclrtMallocAlign32(void** pointer, size_t size, int policy) {
  return aclrtMalloc(pointer, size, policy);
}
EXPORT Status aclrtFree(void* pointer) {
  std::lock_guard<std::mutex> guard(device.lock);
  const auto block = device.allocations.find(reinterpret_cast<uintptr_t>(pointer));
  if (block == device.allocations.end()) return fail(kInvalidArgument, "Not a device allocation.");
  device.used -= block->second;
  device.allocations.erase(block);
  std::free(pointer);
  return kSuccess;
}
EXPORT Status aclrtMallocHost(void** pointer, size_t size) {
  *pointer = allocate(size);
  return *pointer ? kSuccess : fail(kOutOfMemory, "The host is out of memory.");
}
EXPORT Status aclrtFreeHost(void* pointer) {
  std::free(pointer);
  return kSuccess;
}
EXPORT Status aclrtGetMemInfo(int, size_t* free, size_t* total) {
  std::lock_guard<std::mutex> guard(device.lock);
  *free = kDeviceBytes - device.used;
  return answer(total, kDeviceBytes);
}
static Status copy(void* to, size_t room, const void* from, size_t size, int kind, bool is_task) {
  enum { kHostToHost, kHostToDevice, kDeviceToHost, kDeviceToDevice };
  if (kind < kHostToHost || kind > kDeviceToDevice) refuse("aclrtMemcpy, for this kind of copy");
  if (size == 0) return kSuccess;
  const bool to_device = kind == kHostToDevice || kind == kDeviceToDevice;
  const bool from_device = kind == kDeviceToHost || kind == kDeviceToDevice;
  if (size > room || to_device != sim_is_device_memory(reinterpret_cast<uintptr_t>(to), size) ||
      from_device != sim_is_device_memory(reinterpret_cast<uintptr_t>(from), size))
    return fail(kInvalidArgument, "aclrtMemcpy: the addresses do not fit the size and direction.");
  if (is_task) return tell(kCopy, number(to), number(from), size);
  device.host_reads += kind == kDeviceToHost;
  std::memmove(to, from, size);
  return kSuccess;
}
EXPORT Status aclrtMemcpy(void* to, size_t room, const void* from, size_t size, int kind) {
  const Status waited = wait_for_device(forbids_blocking_copies());
  return waited ? waited : copy(to, room, from, size, kind, false);
}
EXPORT Status aclrtMemcpyAsync(void* to, size_t room, const void* from, size_t size, int kind, Stream* stream) {
  return copy(to, room, from, size, kind, is_captured(stream));
}
EXPORT Status aclrtMemsetAsync(void* pointer, size_t room, int32_t value, size_t size, Stream* stream) {
  if (size > room) return fail(kInvalidArgument, "aclrtMemset: the size exceeds the room.");
  if (is_captured(stream)) return tell(kSet, number(pointer), uint8_t(value), size);
  std::memset(pointer, value, size);
  return kSuccess;
}
EXPORT Status aclrtMemset(void* pointer, size_t room, int32_t value, size_t size) {
  return forbids_blocking_copies() ? wait_for_device(true) : aclrtMemsetAsync(pointer, room, value, size, nullptr);
}

// Streams and events
EXPORT Status aclrtCreateStream(Handle* stream) { return answer(stream, new Stream); }
EXPORT Status aclrtCreateStreamWithConfig(Handle* stream, uint32_t, uint32_t) {
  return aclrtCreateStream(stream);
}
EXPORT Status aclrtDestroyStream(Stream* stream) {
  delete stream;
  return kSuccess;
}
EXPORT Status aclrtDestroyStreamForce(Stream* stream) { return aclrtDestroyStream(stream); }
EXPORT Status aclrtSetStreamAttribute(Stream*, int, void*) { return kSuccess; }
EXPORT Status aclrtStreamGetId(Stream* stream, int32_t* id) { return answer(id, stream->id); }
EXPORT Status aclrtStreamQuery(Stream* stream, int* status) {
  return is_captured(stream) ? wait_for_device(true) : answer(status, /* 0 is complete */ capture.replay_is_stopped);
}
EXPORT Status aclrtSynchronizeStream(Stream*) { return aclrtSynchronizeDevice(); }
EXPORT Status aclrtSynchronizeStreamWithTimeout(Stream*, int32_t) { return aclrtSynchronizeDevice(); }
EXPORT Status aclrtStreamWaitEvent(Stream* stream, Event* event) {
  if (is_captured(event)) capture.streams.insert(stream);
  return kSuccess;
}
EXPORT Status aclrtCreateEventWithFlag(Handle* event, uint32_t) { return answer(event, new Event); }
EXPORT Status aclrtCreateEventExWithFlag(Handle* event, uint32_t) { return answer(event, new Event); }
EXPORT Status aclrtDestroyEvent(Event* event) {
  delete event;
  return kSuccess;
}
EXPORT Status aclrtRecordEvent(Event* event, Stream* stream) {
  event->model = is_captured(stream) ? capture.model : 0;
  return answer(&event->recorded, std::chrono::steady_clock::now());
}
EXPORT Status aclrtResetEvent(Event* event, Stream*) { return answer(event, Event{}); }
EXPORT Status aclrtSynchronizeEvent(Event*) { return aclrtSynchronizeDevice(); }
EXPORT Status aclrtQueryEventStatus(Event* event, int* status) {
  return is_captured(event) ? wait_for_device(true) : answer(status, /* complete */ 1);
}
EXPORT Status aclrtQueryEventWaitStatus(Event*, int* status) { return answer(status, /* complete */ 0); }
EXPORT Status aclrtEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  const std::chrono::duration<float, std::milli> elapsed = end->recorded - start->recorded;
  return answer(milliseconds, elapsed.count());
}

// Options. They steer CANN's compiler and its watchdog, which are not here, so they are only kept.
EXPORT Status aclSetCompileopt(int option, const char* value) {
  std::lock_guard<std::mutex> guard(device.lock);
  return answer(&device.compile_options[option], value);
}
EXPORT size_t aclGetCompileoptSize(int option) {
  std::lock_guard<std::mutex> guard(device.lock);
  return device.compile_options[option].size() + 1;
}
EXPORT Status aclGetCompileopt(int option, char* value, size_t room) {
  std::lock_guard<std::mutex> guard(device.lock);
  const std::string& stored = device.compile_options[option];
  if (stored.size() >= room) return fail(kInvalidArgument, "aclGetCompileopt: too little room.");
  std::strcpy(value, stored.c_str());
  return kSuccess;
}
EXPORT Status aclrtSetSysParamOpt(int option, int64_t value) {
  std::lock_guard<std::mutex> guard(device.lock);
  return answer(&device.system_options[option], value);
}
EXPORT Status aclrtCtxSetSysParamOpt(int option, int64_t value) {
  return aclrtSetSysParamOpt(option, value);
}
EXPORT Status aclrtGetSysParamOpt(int option, int64_t* value) {
  std::lock_guard<std::mutex> guard(device.lock);
  return answer(value, device.system_options[option]);
}
EXPORT Status aclrtSetOpExecuteTimeOut(uint32_t) { return kSuccess; }
EXPORT Status aclrtSetOpWaitTimeout(uint32_t) { return kSuccess; }
EXPORT Status aclrtSetDeviceSatMode(int mode) {
  constexpr int kOverflowToInfinity = 1;
  if (mode != kOverflowToInfinity) refuse("aclrtSetDeviceSatMode, for saturating arithmetic");
  return kSuccess;
}
EXPORT void sim_set_keys_aside(Keys* keys) { keys->swap(keys_set_aside); }
EXPORT void sim_put_keys_back(Keys* keys) { keys->merge(keys_set_aside); }

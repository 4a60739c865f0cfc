// Device memory. All of it is mapped from one file in RAM, so that another process can map a window.

namespace {

constexpr size_t kDeviceBytes = size_t{64} << 30;  // an Ascend 910B3
constexpr size_t kAlignment = 512;

struct Allocation {
  size_t size, offset;  // The offset is in the file.
  int32_t device;
};

struct Memory {
  std::mutex lock;
  int file = -1;
  size_t file_bytes = 0, used[kCards] = {};
  std::map<uintptr_t, Allocation> allocations;
  std::map<void*, size_t> steps;  // of expandable segments
  std::atomic<int64_t> host_reads{0};
};
Memory& memory = *new Memory;

size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }
size_t page_bytes() { return sysconf(_SC_PAGESIZE); }

// Where these bytes lie in the file, or -1 if they are not all in one allocation.
int64_t offset_in_file(uintptr_t address, size_t size) {
  Lock guard(memory.lock);
  auto block = memory.allocations.upper_bound(address);
  if (block == memory.allocations.begin()) return -1;
  const auto& [start, allocation] = *--block;
  const bool fits = size <= allocation.size && address - start <= allocation.size - size;
  return fits ? allocation.offset + (address - start) : -1;
}

// These three need the lock.
Status take_room(size_t size, int32_t device) {
  if (size > kDeviceBytes - memory.used[device]) return fail(kOutOfMemory, "The simulated Ascend is out of memory.");
  return answer(&memory.used[device], memory.used[device] + size);
}
// The host gives a page only when it is first written.
Status reserve(void** pointer, size_t size) {
  if (background.is_forked) return sim_catch_up(nullptr);
  if (memory.file < 0) {
    memory.file = memfd_create("simulated Ascend", MFD_CLOEXEC);
    // A forked child shares this memory, and must not write to it. It could not on the device either.
    pthread_atfork(nullptr, nullptr, [] { sim_is_behind = background.is_forked = true; });
  }
  const size_t offset = memory.file_bytes, end = offset + round_up(size, page_bytes());
  void* mapped = MAP_FAILED;
  if (ftruncate(memory.file, end) == 0) mapped = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED, memory.file, offset);
  if (mapped == MAP_FAILED)
    return fail(kOutOfMemory, std::string("The host has no memory for the simulated Ascend: ") + std::strerror(errno));
  madvise(mapped, size, MADV_DONTDUMP);  // A core dump would fill in every page.
  memory.file_bytes = end;
  memory.allocations[number(mapped)] = {size, offset, own_device()};
  return answer(pointer, mapped);
}
void discard(void* pointer, size_t size) {
  if (!background.is_forked) madvise(pointer, round_up(size, page_bytes()), MADV_REMOVE);
}

Status release(void* pointer, bool has_room) {
  Lock guard(memory.lock);
  const auto block = memory.allocations.find(number(pointer));
  if (block == memory.allocations.end()) return fail(kInvalidArgument, "Not a device allocation.");
  const Allocation allocation = block->second;
  discard(pointer, allocation.size);
  munmap(pointer, allocation.size);
  memory.used[allocation.device] -= has_room ? allocation.size : 0;
  memory.allocations.erase(block);
  return kSuccess;
}

// All ones is NaN in every float type, which exposes code that reads what it never wrote.
Status spoil(void* pointer, size_t size) {
  std::memset(pointer, 0xFF, size);
  return kSuccess;
}

}  // namespace

EXPORT bool sim_is_device_memory(uintptr_t address, size_t size) { return offset_in_file(address, size) >= 0; }
EXPORT int64_t sim_host_reads() { return memory.host_reads; }

EXPORT Status aclrtMalloc(void** pointer, size_t size, int) {
  Lock guard(memory.lock);
  if (const Status failed = take_room(size, own_device())) return failed;
  const Status failed = reserve(pointer, size);
  if (failed) memory.used[own_device()] -= size;
  return failed ? failed : spoil(*pointer, size);
}
EXPORT Status aclrtMallocAlign32(void** pointer, size_t size, int policy) { return aclrtMalloc(pointer, size, policy); }
EXPORT Status aclrtFree(void* pointer) { return release(pointer, true); }

// The allocator's expandable segments reserve addresses first, and put memory behind them in steps.
EXPORT Status aclrtReserveMemAddress(void** pointer, size_t size, size_t, void*, uint64_t) {
  Lock guard(memory.lock);
  return reserve(pointer, size);
}
EXPORT Status aclrtReleaseMemAddress(void* pointer) { return release(pointer, false); }
EXPORT Status aclrtMallocPhysical(Allocation** step, size_t size, const void*, uint64_t) {
  Lock guard(memory.lock);
  const Status failed = take_room(size, own_device());
  return failed ? failed : answer(step, new Allocation{size, 0, own_device()});
}
EXPORT Status aclrtFreePhysical(Allocation* step) {
  Lock guard(memory.lock);
  memory.used[step->device] -= step->size;
  delete step;
  return kSuccess;
}
EXPORT Status aclrtMapMem(void* pointer, size_t size, size_t, Allocation*, uint64_t) {
  Lock guard(memory.lock);
  memory.steps[pointer] = size;
  return spoil(pointer, size);
}
EXPORT Status aclrtUnmapMem(void* pointer) {
  Lock guard(memory.lock);
  discard(pointer, memory.steps[pointer]);
  memory.steps.erase(pointer);
  return kSuccess;
}

EXPORT Status aclrtMallocHost(void** pointer, size_t size) {
  *pointer = std::aligned_alloc(kAlignment, round_up(size, kAlignment));
  return *pointer ? kSuccess : fail(kOutOfMemory, "The host is out of memory.");
}
EXPORT Status aclrtFreeHost(void* pointer) {
  std::free(pointer);
  return kSuccess;
}
EXPORT Status aclrtGetMemInfo(int, size_t* free, size_t* total) {
  Lock guard(memory.lock);
  *free = kDeviceBytes - memory.used[own_device()];
  return answer(total, kDeviceBytes);
}
static Status copy(void* to, size_t room, const void* from, size_t size, int kind, Stream* stream) {
  enum { kHostToHost, kHostToDevice, kDeviceToHost, kDeviceToDevice };
  if (kind < kHostToHost || kind > kDeviceToDevice) refuse("a copy whose direction is not given");
  if (size == 0) return kSuccess;
  const bool to_device = kind == kHostToDevice || kind == kDeviceToDevice;
  const bool from_device = kind == kDeviceToHost || kind == kDeviceToDevice;
  if (size > room || to_device != sim_is_device_memory(number(to), size) ||
      from_device != sim_is_device_memory(number(from), size))
    return fail(kInvalidArgument, "aclrtMemcpy: the addresses do not fit the size and direction.");
  if (is_captured(stream)) return tell(kCopy, number(to), number(from), size);
  if (const Status failed = sim_catch_up(stream)) return failed;
  memory.host_reads += kind == kDeviceToHost;
  std::memmove(to, from, size);
  return kSuccess;
}
EXPORT Status aclrtMemcpy(void* to, size_t room, const void* from, size_t size, int kind) {
  const Status waited = check_may_wait(forbids_blocking_copies());
  return waited ? waited : copy(to, room, from, size, kind, nullptr);
}
EXPORT Status aclrtMemcpyAsync(void* to, size_t room, const void* from, size_t size, int kind, Stream* stream) {
  return copy(to, room, from, size, kind, stream);
}
EXPORT Status aclrtMemsetAsync(void* pointer, size_t room, int32_t value, size_t size, Stream* stream) {
  if (size > room) return fail(kInvalidArgument, "aclrtMemset: the size exceeds the room.");
  if (is_captured(stream)) return tell(kSet, number(pointer), uint8_t(value), size);
  if (const Status failed = sim_catch_up(stream)) return failed;
  std::memset(pointer, value, size);
  return kSuccess;
}
EXPORT Status aclrtMemset(void* pointer, size_t room, int32_t value, size_t size) {
  return forbids_blocking_copies() ? check_may_wait(true) : aclrtMemsetAsync(pointer, room, value, size, nullptr);
}

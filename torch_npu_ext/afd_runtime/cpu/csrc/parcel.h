// Writes to a peer's window: directly if it is mapped here, and otherwise into a parcel, which the
// peer replays in order. A parcel is a list of entries, each followed by its bytes.

#include <stdint.h>

struct Entry {
  int64_t offset;
  int64_t bytes;  // 0 sets the flag at `offset`
};

// Copies past the cache. A row is read next by another core, which would otherwise have to fetch
// each line from this one's cache, and give it back before the next message.
inline void stream_row(char* to, const char* from, int64_t bytes) {
#ifdef __AVX__
  typedef char Half __attribute__((vector_size(32), aligned(1)));
  const int64_t head = -reinterpret_cast<intptr_t>(to) & 63;
  if (bytes >= head + 1024) {
    __builtin_memcpy(to, from, head);
    to += head, from += head, bytes -= head;
    for (; bytes >= 64; to += 64, from += 64, bytes -= 64) {
      const Half* line = reinterpret_cast<const Half*>(from);
      __asm__ volatile("vmovntdq %1, (%0); vmovntdq %2, 32(%0)"
                       :
                       : "r"(to), "x"(line[0]), "x"(line[1])
                       : "memory");
    }
  }
#endif
  __builtin_memcpy(to, from, bytes);
}

// Release order does not cover streamed stores, so this comes between the rows and their flags.
inline void finish_rows() {
#ifdef __AVX__
  __asm__ volatile("sfence" ::: "memory");
#endif
}

inline void raise_flag(char* window, int64_t offset) {
  __atomic_store_n(reinterpret_cast<int32_t*>(window + offset), kReady, __ATOMIC_RELEASE);
}

// Mirrors Destination in transport/delivery.py. A rank that is not written to needs neither pointer.
struct Destination {
  char *window, *parcel;
  int64_t parcel_bytes;

  void write(int64_t offset, const void* source, int64_t bytes) {
    __builtin_memcpy(window ? window + offset : append({offset, bytes}), source, bytes);
  }

  void write_row(int64_t offset, const void* source, int64_t bytes) {
    if (window) stream_row(window + offset, static_cast<const char*>(source), bytes);
    else write(offset, source, bytes);
  }

  // Whoever sees the flag also sees everything written before the last finish_rows().
  void set_flag(int64_t offset) {
    if (window) raise_flag(window, offset);
    else append({offset, 0});
  }

 private:
  char* append(Entry entry) {
    char* const at = parcel + parcel_bytes;
    __builtin_memcpy(at, &entry, sizeof entry);
    parcel_bytes += sizeof entry + entry.bytes;
    return at + sizeof entry;
  }
};

// False, with nothing written, unless every entry lies within the parcel and the window.
EXPORTED int replay_parcel(char* window, int64_t window_bytes, const char* parcel, int64_t bytes) {
  for (int is_checked = 0; is_checked < 2; ++is_checked) {
    for (int64_t at = 0; at < bytes;) {
      Entry entry;
      if (bytes - at < kEntryBytes) return false;
      __builtin_memcpy(&entry, parcel + at, sizeof entry);
      at += sizeof entry;
      const bool is_flag = entry.bytes == 0;
      if (entry.bytes < 0 || entry.bytes > bytes - at || entry.offset < 0) return false;
      if (entry.offset > window_bytes - (is_flag ? 4 : entry.bytes)) return false;
      if (is_flag && entry.offset % 4) return false;
      if (is_checked && is_flag) raise_flag(window, entry.offset);
      else if (is_checked) __builtin_memcpy(window + entry.offset, parcel + at, entry.bytes);
      at += entry.bytes;
    }
  }
  return true;
}

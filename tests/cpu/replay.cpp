// Runs one kernel launch that tests/emulation.py has written to standard input, and writes the
// memory back. Each region gets an allocation of its exact size, for the address sanitizer.

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <vector>

extern "C" void npu_ext_kernel(const void* call);

static void read_exactly(void* to, size_t bytes) {
  if (fread(to, 1, bytes, stdin) != bytes) abort();
}

int main() {
  int64_t header[2];  // bytes of arguments, number of regions
  read_exactly(header, sizeof header);
  std::vector<int64_t> original(header[0] / 8);
  read_exactly(original.data(), header[0]);

  std::vector<int64_t> call = original;
  std::vector<std::vector<char>> regions(header[1]);
  for (std::vector<char>& region : regions) {
    int64_t place[2];  // address in the test's process, bytes
    read_exactly(place, sizeof place);
    region.resize(place[1]);
    read_exactly(region.data(), region.size());
    for (size_t word = 0; word < call.size(); ++word) {
      const uint64_t offset = uint64_t(original[word]) - place[0];
      if (offset < region.size()) call[word] = reinterpret_cast<int64_t>(region.data() + offset);
    }
  }
  npu_ext_kernel(call.data());
  for (const std::vector<char>& region : regions) fwrite(region.data(), 1, region.size(), stdout);
}

// The first value that a kernel found out of range. Python words the error.

// Mirrors Fault in structs.py.
struct Fault {
  const char* name;
  int64_t position, value, lowest, highest;

  // These return whether there is a fault.
  bool unless_within(const char* what, int64_t at, int64_t found, int64_t low, int64_t high) {
    if (low <= found && found <= high) return false;
    *this = {what, at, found, low, high};
    return true;
  }

  bool unless_below(const char* what, int64_t at, int64_t found, int64_t end) {
    return unless_within(what, at, found, 0, end - 1);
  }
};

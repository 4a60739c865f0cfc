// The two schedulers. They take no size or address from a context, which another thread could be
// changing, but from the holder's own record.

// Mirrors Memory in structs.py.
struct Memory {
  int64_t sessions, micro_batches, slots;  // slots: of all tokens in one micro-batch
  int32_t *token_info, *layer_ids, *session_ids, *micro_batch_ids, *expert_ids;
  int32_t stop_request;
};

template <typename Value>
void set_field(char* context, int offset, Value value) {
  __builtin_memcpy(context + offset, &value, sizeof value);
}

inline Outcome note_stop(Outcome outcome, char* result) {
  if (outcome == kStopped)
    for (int byte = 0; byte < 4; ++byte)
      __atomic_store_n(result + kRunFlagOffset + byte, 0, __ATOMIC_RELAXED);
  return outcome;
}

class FfnWindow {
 public:
  FfnWindow(const Memory& memory, int64_t group_size) : memory_(memory), group_size_(group_size) {}

  // Whether the group that starts at session `first` has sent the whole micro-batch.
  bool is_complete(int64_t first, int64_t micro_batch) const {
    for (int64_t session = first; session < first + group_size_; ++session)
      if (!is_ready(record(session, micro_batch))) return false;
    return true;
  }

  int64_t lowest_complete(int64_t first) const {
    for (int64_t micro_batch = 0; micro_batch < memory_.micro_batches; ++micro_batch)
      if (is_complete(first, micro_batch)) return micro_batch;
    return -1;
  }

  bool has_complete_group() const {
    for (int64_t first = 0; first < memory_.sessions; first += group_size_)
      if (lowest_complete(first) >= 0) return true;
    return false;
  }

  void take_group(int64_t first, int64_t micro_batch) {
    for (int64_t session = first; session < first + group_size_; ++session, ++taken_) {
      const int32_t* head = record(session, micro_batch);
      int32_t* row = memory_.expert_ids + taken_ * memory_.slots;
      memory_.layer_ids[taken_] = head[1];
      memory_.session_ids[taken_] = session;
      memory_.micro_batch_ids[taken_] = micro_batch;
      __builtin_memcpy(row, head + kRecordHeadWords, memory_.slots * sizeof *row);
      release(session, micro_batch, kTakenExpertId);
    }
  }

  void release(int64_t session, int64_t micro_batch, int32_t empty_id) const {
    int32_t* head = record(session, micro_batch);
    for (int64_t slot = 0; slot < memory_.slots; ++slot) head[kRecordHeadWords + slot] = empty_id;
    clear_flag(head);
  }

  void take_complete_groups() {
    for (int64_t first = 0; first < memory_.sessions; first += group_size_)
      if (const int64_t micro_batch = lowest_complete(first); micro_batch >= 0)
        take_group(first, micro_batch);
  }

  uint32_t taken() const { return taken_; }

  int32_t* record(int64_t session, int64_t micro_batch) const {
    const int64_t index = session * memory_.micro_batches + micro_batch;
    return memory_.token_info + index * (kRecordHeadWords + memory_.slots);
  }

 private:
  const Memory& memory_;
  const int64_t group_size_;
  int64_t taken_ = 0;
};

// The flags of one micro-batch.
class AttentionWindow {
 public:
  AttentionWindow(const Memory& memory, int64_t micro_batch)
      : flags_(memory.token_info + micro_batch * memory.slots),
        slots_(memory.slots),
        micro_batch_(micro_batch) {}

  bool has_slots(int64_t first, int64_t end) const {
    for (int64_t slot = first; slot < end; ++slot)
      if (!is_ready(flags_ + slot)) return false;
    return true;
  }

  bool is_complete() const { return has_slots(0, slots_); }

  void take(char* context) const {
    for (int64_t slot = 0; slot < slots_; ++slot) clear_flag(flags_ + slot);
    set_field<uint32_t>(context, kMicroBatchIdOffset, micro_batch_);
  }

 private:
  int32_t* const flags_;
  const int64_t slots_, micro_batch_;
};

// Both poll `context` and write to `result`, which is that context or a copy of it. They write
// nothing if they return kPending.

EXPORTED int schedule_attention(const Memory* memory, const char* context, char* result,
                                int64_t micro_batch, int64_t waited_ns, int64_t length_ns) {
  const AttentionWindow window(*memory, micro_batch);
  const Turn turn{context, &memory->stop_request, waited_ns, length_ns};
  const Outcome outcome = turn.wait_until([&] { return window.is_complete(); });
  if (outcome == kDone) window.take(result);
  return note_stop(outcome, result);
}

EXPORTED int schedule_ffn(const Memory* memory, const char* context, char* result,
                          int64_t polling_index, int64_t group_size, int64_t waited_ns,
                          int64_t length_ns) {
  FfnWindow window(*memory, group_size);
  const bool all_sync = group_size == memory->sessions;
  const Turn turn{context, &memory->stop_request, waited_ns, length_ns};
  const Outcome outcome = turn.wait_until([&] {
    return all_sync ? window.is_complete(0, polling_index) : window.has_complete_group();
  });
  if (outcome == kDone && all_sync) {
    window.take_group(0, polling_index);
    set_field<uint64_t>(result, kPollingIndexOffset, (polling_index + 1) % memory->micro_batches);
  } else if (outcome == kDone) {
    window.take_complete_groups();
  }
  if (outcome != kPending) set_field<uint32_t>(result, kOutNumOffset, window.taken());
  return note_stop(outcome, result);
}

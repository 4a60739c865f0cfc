// Batching and combine, which read this rank's own window. A call that is refused or still pending
// has changed nothing.

struct Arrival {
  int32_t expert, session, micro_batch, slot;
  int32_t source;  // the slot that holds its row
};

// These mirror the structures in structs.py.

struct Batching {
  Fault fault;
  const Memory* memory;
  char* context;
  const char* rows;
  int64_t row_stride, row_bytes, slots_per_token, has_scale, experts, capacity;
  int64_t awaited;  // the micro-batch to wait for, or -1 for the scheduler's workspace
  int64_t records;
  char* y;
  int64_t* group_list;
  int32_t *sessions, *micro_batches, *tokens, *slots;
  float* scales;
  int64_t* row_count;
  int64_t* next_row;  // [experts]
  Arrival* arrived;   // [capacity]
  int64_t shares_rows;  // see TokenSend
  int64_t group_count;
};

struct Combine {
  const Memory* memory;
  char* context;
  const u16* rows;  // of the micro-batch
  const float* weights;
  const int32_t* layer;
  int64_t is_bfloat16, hidden, tokens, routed, micro_batch, waits;
  u16* y;
  int32_t* next_layer;
  int64_t obeys_stop;
  int64_t tokens_done;  // in earlier turns
};

EXPORTED int64_t count_taken_rows(const Memory* memory, int64_t records) {
  int64_t rows = 0;
  for (int64_t at = 0; at < records * memory->slots; ++at)
    rows += memory->expert_ids[at] < kLowestEmptyId;
  return rows;
}

// Copies what has arrived, since a peer could rewrite the window, and counts each expert's rows.
inline bool list_arrivals(Batching& call, const FfnWindow& window) {
  const Memory& memory = *call.memory;
  const bool is_taken = call.awaited < 0;
  __builtin_memset(call.next_row, 0, call.experts * sizeof *call.next_row);
  int64_t rows = 0;
  for (int32_t record = 0; record < call.records; ++record) {
    const int32_t session = is_taken ? memory.session_ids[record] : record;
    const int32_t micro_batch = is_taken ? memory.micro_batch_ids[record] : call.awaited;
    if (call.fault.unless_below("session_ids_buf", record, session, memory.sessions) ||
        call.fault.unless_below("micro_batch_ids_buf", record, micro_batch, memory.micro_batches))
      return false;
    const int32_t* ids = is_taken ? memory.expert_ids + record * memory.slots
                                  : window.record(session, micro_batch) + kRecordHeadWords;
    for (int32_t slot = 0, source = -1; slot < memory.slots; ++slot) {
      const int32_t expert = ids[slot];
      if (expert >= kLowestEmptyId) continue;
      const int64_t place = session * memory.slots + slot;
      if (call.fault.unless_below("the expert id", place, expert, call.experts)) return false;
      if (!call.shares_rows || source < slot - slot % call.slots_per_token) source = slot;
      if (rows < call.capacity) call.arrived[rows] = {expert, session, micro_batch, slot, source};
      ++rows;
      ++call.next_row[expert];
    }
  }
  *call.row_count = rows;
  return !call.fault.unless_within("the row count", 0, rows, 0, call.capacity);
}

// Fills group_list, and turns each expert's count into the place of its first row.
inline void list_groups(Batching& call) {
  __builtin_memset(call.group_list, 0, call.experts * 2 * sizeof *call.group_list);
  int64_t* group = call.group_list;
  for (int64_t expert = 0, start = 0; expert < call.experts; ++expert) {
    const int64_t count = call.next_row[expert];
    if (count) *group++ = expert, *group++ = count;
    call.next_row[expert] = start;
    start += count;
  }
  call.group_count = (group - call.group_list) / 2;
}

// A counting sort, so rows of one expert keep the order of their arrival.
inline void gather_rows(Batching& call) {
  const int64_t rows = *call.row_count, unused = call.capacity - rows;
  __builtin_memset(call.scales, 0, call.capacity * sizeof *call.scales);
  for (int64_t number = 0; number < rows; ++number) {
    const auto [expert, session, micro_batch, slot, source] = call.arrived[number];
    const int64_t to = call.next_row[expert]++;
    const int64_t record = session * call.memory->micro_batches + micro_batch;
    const char* row = call.rows + (record * call.memory->slots + source) * call.row_stride;
    __builtin_memcpy(call.y + to * call.row_bytes, row, call.row_bytes);
    if (call.has_scale) __builtin_memcpy(call.scales + to, row + call.row_bytes, sizeof(float));
    call.sessions[to] = session;
    call.micro_batches[to] = micro_batch;
    call.tokens[to] = slot / call.slots_per_token;
    call.slots[to] = slot % call.slots_per_token;
  }
  __builtin_memset(call.y + rows * call.row_bytes, 0, unused * call.row_bytes);
  int32_t* const origins[] = {call.sessions, call.micro_batches, call.tokens, call.slots};
  for (int32_t* origin : origins) __builtin_memset(origin + rows, 0, unused * sizeof *origin);
}

EXPORTED int batch_tokens(Batching* call, int64_t waited_ns, int64_t length_ns) {
  const Memory& memory = *call->memory;
  const FfnWindow window(memory, memory.sessions);
  const int64_t awaited = call->awaited;
  const Outcome outcome = Turn{nullptr, nullptr, waited_ns, length_ns}.wait_until(
      [&] { return awaited < 0 || window.is_complete(0, awaited); });
  if (outcome != kDone) return outcome;
  if (!list_arrivals(*call, window)) return kRefused;
  list_groups(*call);
  gather_rows(*call);
  if (awaited < 0) return kDone;
  // Unlike the device, this frees a record only after it has read the rows.
  for (int64_t session = 0; session < memory.sessions; ++session)
    window.release(session, awaited, kInitialExpertId);
  set_field<uint64_t>(call->context, kPollingIndexOffset, (awaited + 1) % memory.micro_batches);
  return kDone;
}

// Sums each token as soon as its rows are there, while the later ones are still being written.
EXPORTED int combine_tokens(Combine* call, int64_t waited_ns, int64_t length_ns) {
  const AttentionWindow window(*call->memory, call->micro_batch);
  const auto combine = call->is_bfloat16 ? combine_rows<BFloat16> : combine_rows<Float16>;
  const int64_t hidden = call->hidden, routed = call->routed, slots = routed + 1;
  const int32_t* stop_request = call->obeys_stop ? &call->memory->stop_request : nullptr;
  const Outcome outcome = Turn{call->context, stop_request, waited_ns, length_ns}.wait_until([&] {
    for (int64_t& token = call->tokens_done; token < call->tokens; ++token) {
      if (call->waits && !window.has_slots(token * slots, (token + 1) * slots)) return false;
      const u16* rows = call->rows + token * slots * hidden;
      combine(call->y + token * hidden, rows, call->weights + token * routed, routed, hidden);
    }
    return true;
  });
  if (outcome != kDone) return outcome;
  if (call->layer) *call->next_layer = *call->layer + 1;
  if (call->waits) window.take(call->context);
  return kDone;
}

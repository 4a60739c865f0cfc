// The two sends. Each is routed first, which checks every index and counts the rows for each rank.
// Writing then follows those routes alone, so it writes everything or nothing, and within bounds
// even if another thread changes the indices meanwhile.

#include <stdlib.h>

// These mirror the structures in structs.py.

struct TokenRoute {
  int32_t rank, expert, local_id;
};

struct TokenSend {
  Fault fault;
  const u16* x;
  const void* expert_ids;
  const int32_t* table;  // of one layer
  const float* smoothing;
  const u8* active_mask;
  int64_t is_bfloat16, hidden, batch, routed, slots, experts, table_width, world_size;
  int64_t session, layer;
  int64_t record_offset, rows_offset, row_stride;  // of this session's micro-batch, in bytes
  TokenRoute* routes;                              // [batch, slots]
  int64_t* rows_to;                                // [world_size]
  int32_t* own_flags;                              // [batch, slots]
  i8* quantised;                                   // room for a row, or null to send x as it is
  int64_t scale_offset;
  int64_t active;             // tokens; counted here if there is a mask
  int64_t signals_all;        // destinations, even those that get no row
  int64_t has_int64_ids;
  int64_t shares_rows;        // a rank gets a token once, in the first of its slots there
  Destination* destinations;  // [world_size]
};

struct ResultRoute {
  int64_t rank, slot, row;
};

struct ResultSend {
  Fault fault;
  const char* x;
  const int32_t *sessions, *micro_batch_ids, *token_ids, *slot_ids, *rank_table;
  int64_t rows, row_bytes, session_count, micro_batches, batch, slots, world_size;
  int64_t rows_offset, row_stride;
  ResultRoute* routes;  // [rows]
  int64_t* rows_to;     // [world_size]
  int64_t folded;       // how many of a rank's micro-batches are numbered as sessions
  Destination* destinations;
};

EXPORTED int route_tokens(TokenSend* call) {
  Fault& fault = call->fault;
  if (call->active_mask) {
    call->active = 0;
    for (int64_t at = 0; at < call->batch; ++at) call->active += call->active_mask[at] != 0;
  }
  __builtin_memset(call->rows_to, 0, call->world_size * sizeof *call->rows_to);
  TokenRoute* route = call->routes;
  for (int64_t token = 0; token < call->active; ++token) {
    for (int64_t slot = 0; slot < call->slots; ++slot) {
      int64_t expert = call->experts + slot - call->routed;
      if (slot < call->routed) {
        const int64_t at = token * call->routed + slot;
        expert = call->has_int64_ids ? static_cast<const int64_t*>(call->expert_ids)[at]
                                     : static_cast<const int32_t*>(call->expert_ids)[at];
        if (fault.unless_below("expert_ids", at, expert, call->experts)) return kRefused;
      }
      const int64_t row = expert * call->table_width, most = (call->table_width - 1) / 2;
      const int32_t replicas = call->table[row];
      if (fault.unless_within("the replica count", row, replicas, 1, most)) return kRefused;
      const int64_t at = row + 1 + 2 * (call->session % replicas);
      const int32_t rank = call->table[at], local_id = call->table[at + 1];
      if (fault.unless_below("the rank", at, rank, call->world_size) ||
          fault.unless_below("the local expert id", at + 1, local_id, kLowestEmptyId))
        return kRefused;
      *route++ = {rank, int32_t(expert), local_id};
      ++call->rows_to[rank];
    }
  }
  return kDone;
}

inline void quantise_token(const TokenSend& call, const u16* row, int32_t expert) {
  const float* smoothing = call.smoothing ? call.smoothing + expert * call.hidden : nullptr;
  const auto quantise = call.is_bfloat16 ? quantise_row<BFloat16> : quantise_row<Float16>;
  const float scale = quantise(call.quantised, row, smoothing, call.hidden);
  __builtin_memcpy(call.quantised + call.scale_offset, &scale, sizeof scale);
}

inline bool repeats_a_rank(const TokenRoute* route, int64_t slot) {
  for (int64_t back = 1; back <= slot; ++back)
    if (route[-back].rank == route->rank) return true;
  return false;
}

// Waits until no mapped window that gets a row still holds the previous message of this record.
EXPORTED int write_tokens(TokenSend* call, int64_t waited_ns, int64_t length_ns) {
  const int64_t record = call->record_offset;
  const Outcome outcome = Turn{nullptr, nullptr, waited_ns, length_ns}.wait_until([&] {
    for (int64_t rank = 0; rank < call->world_size; ++rank) {
      const char* window = call->rows_to[rank] ? call->destinations[rank].window : nullptr;
      if (window && is_ready(reinterpret_cast<const int32_t*>(window + record))) return false;
    }
    return true;
  });
  if (outcome != kDone) return outcome;

  for (int64_t at = 0; at < call->active * call->slots; ++at) {
    const TokenRoute& route = call->routes[at];
    if (call->shares_rows && repeats_a_rank(&route, at % call->slots)) continue;
    Destination& destination = call->destinations[route.rank];
    const u16* row = call->x + at / call->slots * call->hidden;
    const int64_t offset = call->rows_offset + at * call->row_stride;
    if (call->quantised) {
      if (call->smoothing || at % call->slots == 0) quantise_token(*call, row, route.expert);
      destination.write_row(offset, call->quantised, call->scale_offset + sizeof(float));
    } else {
      destination.write_row(offset, row, call->hidden * sizeof *row);
    }
  }
  finish_rows();
  // In a pass of their own: the ids share a cache line with the flag that the peer is polling.
  for (int64_t at = 0; at < call->active * call->slots; ++at) {
    const TokenRoute& route = call->routes[at];
    call->destinations[route.rank].write(record + 4 * (kRecordHeadWords + at), &route.local_id, 4);
  }
  const int32_t layer = call->layer;
  for (int64_t rank = 0; rank < call->world_size; ++rank) {
    Destination& destination = call->destinations[rank];
    const bool is_addressed = destination.window || destination.parcel;
    if (!(call->rows_to[rank] || (call->signals_all && is_addressed))) continue;
    destination.write(record + 4, &layer, 4);
    destination.set_flag(record);
  }
  for (int64_t at = call->active * call->slots; at < call->batch * call->slots; ++at)
    __atomic_store_n(call->own_flags + at, kReady, __ATOMIC_RELEASE);
  return kDone;
}

EXPORTED int route_results(ResultSend* call) {
  Fault& fault = call->fault;
  __builtin_memset(call->rows_to, 0, call->world_size * sizeof *call->rows_to);
  for (int64_t row = 0; row < call->rows; ++row) {
    const int64_t sender = call->sessions[row], session = sender / call->folded;
    const int64_t micro_batch = call->micro_batch_ids[row] + sender % call->folded;
    const int64_t token = call->token_ids[row], slot = call->slot_ids[row];
    if (fault.unless_below("session_ids", row, session, call->session_count) ||
        fault.unless_below("micro_batch_ids", row, micro_batch, call->micro_batches) ||
        fault.unless_below("token_ids", row, token, call->batch) ||
        fault.unless_below("expert_offsets", row, slot, call->slots))
      return kRefused;
    const int64_t rank = call->rank_table ? call->rank_table[session] : session;
    if (fault.unless_below("attn_rank_table", session, rank, call->world_size)) return kRefused;
    call->routes[row] = {rank, (micro_batch * call->batch + token) * call->slots + slot, row};
    ++call->rows_to[rank];
  }
  return kDone;
}

inline int by_place(const void* first, const void* second) {
  const ResultRoute& a = *static_cast<const ResultRoute*>(first);
  const ResultRoute& b = *static_cast<const ResultRoute*>(second);
  const int64_t difference = a.rank != b.rank ? a.rank - b.rank : a.slot - b.slot;
  return (difference > 0) - (difference < 0);
}

// Token by token and in portions, so that the receiver can sum the first ones meanwhile.
EXPORTED int write_results(ResultSend* call) {
  constexpr int64_t kPortionBytes = 256 << 10;
  qsort(call->routes, call->rows, sizeof *call->routes, by_place);
  const int64_t portion = 1 + kPortionBytes / call->row_bytes;
  for (int64_t first = 0; first < call->rows; first += portion) {
    const ResultRoute* begin = call->routes + first;
    const ResultRoute* end = begin + least(portion, call->rows - first);
    for (const ResultRoute* route = begin; route < end; ++route) {
      const int64_t offset = call->rows_offset + route->slot * call->row_stride;
      const char* row = call->x + route->row * call->row_bytes;
      call->destinations[route->rank].write_row(offset, row, call->row_bytes);
    }
    finish_rows();
    for (const ResultRoute* route = begin; route < end; ++route)
      call->destinations[route->rank].set_flag(4 * route->slot);
  }
  return kDone;
}

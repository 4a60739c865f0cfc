// HCCL's collectives, sends and receives. In a collective each rank hands every other one a part of
// its buffer, perhaps an empty one. That is slow, but it shows each call on which the ranks disagree.

namespace {

struct Part {
  char* data = nullptr;
  size_t size = 0;
};
using Parts = std::vector<Part>;  // by rank

// One side of a collective: a buffer, and how it is cut into a part for each rank.
struct Buffer {
  Communicator* comm;
  void* start;
  DataType type;

  Part slice(uint64_t first, uint64_t count) const {
    return {static_cast<char*>(start) + first * facts_of(type).bytes, count * facts_of(type).bytes};
  }
  Parts whole(uint64_t count) const { return Parts(comm->links.size(), slice(0, count)); }
  // Without `firsts`, the parts follow each other.
  Parts cut(const uint64_t* counts, const uint64_t* firsts = nullptr) const {
    Parts parts;
    for (uint64_t rank = 0, next = 0; rank < comm->links.size(); next += counts[rank++])
      parts.push_back(slice(firsts ? firsts[rank] : next, counts[rank]));
    return parts;
  }
  Parts even(uint64_t count) const { return cut(std::vector<uint64_t>(comm->links.size(), count).data()); }
  Parts only(uint32_t rank, uint64_t count) const {
    comm->check_rank(rank);
    Parts parts = whole(0);
    parts[rank] = slice(0, count);
    return parts;
  }
};

// The bytes of the buffer. Its parts either coincide or do not overlap.
size_t extent(const Parts& parts) {
  std::map<char*, size_t> distinct;
  for (const Part& part : parts) distinct[part.data] = std::max(distinct[part.data], part.size);
  size_t total = 0;
  for (const auto& [data, size] : distinct) total += size;
  return total;
}

void check_size(const Communicator& comm, int peer, Bytes arrived, Part room) {
  if (arrived.size() != room.size)
    raise_error("rank " + to_string(peer) + " sends " + to_string(arrived.size()) + " bytes, but rank " + to_string(comm.rank) +
                " expects " + to_string(room.size));
}

using Merge = std::function<void(char*, Bytes)>;

// With `merge`, what comes from the later ranks is merged into what came from rank 0.
Status exchange(Communicator* comm, Stream* stream, const std::string& name, const std::string& details, Parts outgoing,
                Parts incoming, Merge merge = nullptr) {
  const std::string call = name + "(" + details + ")";
  const Counts counts{{name, std::max(extent(outgoing), extent(incoming))}};
  return enqueue(comm->shared_from_this(), stream, counts, [=](Communicator& comm, const Deadline& deadline) {
    // All are copied before any is written, because the two buffers may be one.
    std::vector<Message> mail;
    for (const Part& part : outgoing) {
      const bool repeats = !mail.empty() && part.data == (&part)[-1].data && part.size == (&part)[-1].size;
      mail.push_back(repeats ? mail.back() : Message(Header::kData, call, Bytes(part.data, part.size)));
    }
    const int size = mail.size();
    for (int peer = 0; peer < size; ++peer)
      if (peer != comm.rank) comm.links[peer].post(mail[peer]);
    for (int peer = 0; peer < size; ++peer) {
      if (peer != comm.rank) mail[peer] = comm.take(peer, call, deadline);
      check_size(comm, peer, mail[peer].payload(), incoming[peer]);
    }
    for (int peer = 0; peer < size; ++peer) {
      const Bytes arrived = mail[peer].payload();
      if (merge && peer > 0) merge(incoming[peer].data, arrived);
      else arrived.copy(incoming[peer].data, arrived.size());
    }
  });
}

Status reduce(Communicator* comm, Stream* stream, const char* name, const std::string& details, Parts outgoing, Parts incoming,
              DataType type, Reduction reduction) {
  const Merge merge = [=](char* total, Bytes more) { reduce_into(total, more, type, reduction); };
  return exchange(comm, stream, name, checked_name(reduction, type) + " of " + details, outgoing, incoming, merge);
}

std::string amount(uint64_t count, DataType type) { return to_string(count) + " " + facts_of(type).name; }
std::string uneven(DataType type) { return std::string("uneven parts of ") + facts_of(type).name; }

// HcclSendRecvItem
struct Transfer {
  enum { kSend, kReceive } direction;
  void* buffer;
  uint64_t count;
  DataType type;
  uint32_t peer;
};

// The transfers of a batch are under way together, so they may come in any order.
Status transfer(Communicator* comm, Stream* stream, const std::vector<Transfer>& transfers, bool is_batch) {
  Counts counts;
  for (const Transfer& each : transfers) {
    is_batch ? comm->check_rank(each.peer) : comm->check_peer(each.peer);
    counts.emplace_back(each.direction == Transfer::kSend ? "send" : "recv", each.count * facts_of(each.type).bytes);
  }
  return enqueue(comm->shared_from_this(), stream, counts, [=](Communicator& comm, const Deadline& deadline) {
    const auto call = [](const Transfer& each) { return std::string("send(") + facts_of(each.type).name + ")"; };
    const auto part = [](const Transfer& each) { return Buffer{nullptr, each.buffer, each.type}.slice(0, each.count); };
    std::map<int, Message> mail;
    for (const Transfer& each : transfers) {
      if (each.direction != Transfer::kSend) continue;
      const Bytes payload(part(each).data, part(each).size);
      if (is_batch) mail.try_emplace(each.peer, Header::kBundle).first->second.bundle(call(each), payload);
      else mail.try_emplace(each.peer, Header::kData, call(each), payload);
    }
    Link& own_link = comm.links[comm.rank];
    for (const auto& [peer, message] : mail) peer == comm.rank ? own_link.sort(message) : comm.links[peer].post(message);
    for (const Transfer& each : transfers) {
      if (each.direction != Transfer::kReceive) continue;
      if (int(each.peer) == comm.rank && own_link.unread.empty()) raise_error("a batch receives from its own rank, but sends it nothing");
      Message message = comm.take(each.peer, call(each), deadline);
      check_size(comm, each.peer, message.payload(), part(each));
      message.payload().copy(part(each).data, part(each).size);
      ++comm.links[each.peer].owed_receipts;
    }
    for (Link& link : comm.links) link.post_receipts();
    if (!own_link.unread.empty()) raise_error("a batch sends to its own rank, but does not receive it");
    for (const Transfer& each : transfers)
      if (each.direction == Transfer::kSend && int(each.peer) != comm.rank) comm.await_receipt(each.peer, deadline);
  });
}

// Between HcclGroupStart and HcclGroupEnd, sends and receives are gathered into batches.
thread_local int group_depth = 0;
thread_local std::map<std::pair<Communicator*, Stream*>, std::vector<Transfer>> grouped;

Status transfer_or_group(Communicator* comm, Stream* stream, Transfer one) {
  if (!group_depth) return hccl_call([&] { return transfer(comm, stream, {one}, false); });
  grouped[{comm, stream}].push_back(one);
  return kSuccess;
}

}  // namespace

// Each of these names its two buffers `from` and `to`, and their DataType `type`.
#define COLLECTIVE(...)                                            \
  return hccl_call([&] {                                           \
    const Buffer in{comm, from, type}, out{comm, to, type};        \
    return __VA_ARGS__;                                            \
  })
using Sizes = const uint64_t*;

EXPORT Status HcclAllReduce(void* from, void* to, uint64_t count, DataType type, Reduction how, Communicator* comm, Stream* stream) {
  COLLECTIVE(reduce(comm, stream, "all_reduce", amount(count, type), in.whole(count), out.whole(count), type, how));
}
EXPORT Status HcclReduce(void* from, void* to, uint64_t count, DataType type, Reduction how, uint32_t root, Communicator* comm,
                         Stream* stream) {
  const uint64_t kept = comm->rank == int(root) ? count : 0;
  COLLECTIVE(reduce(comm, stream, "reduce", amount(count, type) + ", to rank " + to_string(root), in.only(root, count), out.whole(kept), type, how));
}
EXPORT Status HcclReduceScatter(void* from, void* to, uint64_t count, DataType type, Reduction how, Communicator* comm, Stream* stream) {
  COLLECTIVE(reduce(comm, stream, "reduce_scatter", amount(count, type), in.even(count), out.whole(count), type, how));
}
EXPORT Status HcclReduceScatterV(void* from, Sizes counts, Sizes firsts, void* to, uint64_t count, DataType type, Reduction how,
                                 Communicator* comm, Stream* stream) {
  COLLECTIVE(reduce(comm, stream, "reduce_scatter", uneven(type), in.cut(counts, firsts), out.whole(count), type, how));
}
EXPORT Status HcclBroadcast(void* to, uint64_t count, DataType type, uint32_t root, Communicator* comm, Stream* stream) {
  void* from = to;
  const uint64_t given = comm->rank == int(root) ? count : 0;
  COLLECTIVE(exchange(comm, stream, "broadcast", amount(count, type) + ", from rank " + to_string(root), in.whole(given), out.only(root, count)));
}
EXPORT Status HcclScatter(void* from, void* to, uint64_t count, DataType type, uint32_t root, Communicator* comm, Stream* stream) {
  const uint64_t given = comm->rank == int(root) ? count : 0;
  COLLECTIVE(exchange(comm, stream, "scatter", amount(count, type) + ", from rank " + to_string(root), in.even(given), out.only(root, count)));
}
EXPORT Status HcclAllGather(void* from, void* to, uint64_t count, DataType type, Communicator* comm, Stream* stream) {
  COLLECTIVE(exchange(comm, stream, "all_gather", amount(count, type), in.whole(count), out.even(count)));
}
EXPORT Status HcclAllGatherV(void* from, uint64_t count, void* to, Sizes counts, Sizes firsts, DataType type, Communicator* comm,
                             Stream* stream) {
  COLLECTIVE(exchange(comm, stream, "all_gather", uneven(type), in.whole(count), out.cut(counts, firsts)));
}
EXPORT Status HcclAlltoAll(void* from, uint64_t given, DataType type, void* to, uint64_t taken, DataType, Communicator* comm,
                           Stream* stream) {
  COLLECTIVE(exchange(comm, stream, "all_to_all", amount(given, type), in.even(given), out.even(taken)));
}
EXPORT Status HcclAlltoAllV(void* from, Sizes given, Sizes given_at, DataType type, void* to, Sizes taken, Sizes taken_at, DataType,
                            Communicator* comm, Stream* stream) {
  COLLECTIVE(exchange(comm, stream, "all_to_all", uneven(type), in.cut(given, given_at), out.cut(taken, taken_at)));
}
// Row r of the matrix has what rank r gives to each rank.
EXPORT Status HcclAlltoAllVC(void* from, Sizes matrix, DataType type, void* to, DataType, Communicator* comm, Stream* stream) {
  const size_t size = comm->links.size();
  std::vector<uint64_t> taken;
  for (size_t rank = 0; rank < size; ++rank) taken.push_back(matrix[rank * size + comm->rank]);
  COLLECTIVE(exchange(comm, stream, "all_to_all", uneven(type) + ", by a matrix", in.cut(matrix + comm->rank * size), out.cut(taken.data())));
}

EXPORT Status HcclSend(void* from, uint64_t count, DataType type, uint32_t peer, Communicator* comm, Stream* stream) {
  return transfer_or_group(comm, stream, {Transfer::kSend, from, count, type, peer});
}
EXPORT Status HcclRecv(void* to, uint64_t count, DataType type, uint32_t peer, Communicator* comm, Stream* stream) {
  return transfer_or_group(comm, stream, {Transfer::kReceive, to, count, type, peer});
}
EXPORT Status HcclBatchSendRecv(const Transfer* transfers, uint32_t count, Communicator* comm, Stream* stream) {
  return count ? hccl_call([&] { return transfer(comm, stream, {transfers, transfers + count}, true); }) : kSuccess;
}
EXPORT Status HcclGroupStart() { return answer(&group_depth, group_depth + 1); }
EXPORT Status HcclGroupEnd() {
  if (!group_depth) return fail(kHcclError, "HcclGroupEnd has no HcclGroupStart.");
  if (--group_depth) return kSuccess;
  for (const auto& [place, transfers] : std::exchange(grouped, {}))
    if (const Status failed = HcclBatchSendRecv(transfers.data(), transfers.size(), place.first, place.second)) return failed;
  return kSuccess;
}

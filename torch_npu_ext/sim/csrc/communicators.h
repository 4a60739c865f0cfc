// HCCL's communicators: how they are made and ended, how they run a call, and their windows.

namespace {

constexpr Status kHcclError = 4;

struct Communicator : std::enable_shared_from_this<Communicator> {
  // Every rank learns of a failure here, so that none waits for this one in vain.
  void guard(const std::string& call, const std::function<void(const Deadline&)>& work, const std::string& earlier_failure = "") {
    if (failure.empty()) {
      try {
        if (!earlier_failure.empty()) raise_error(earlier_failure.substr(0, earlier_failure.size() - 1));  // less its full stop
        return work(Deadline("HCCL_EXEC_TIMEOUT", 1836));
      } catch (const std::runtime_error& error) {
        failure = error.what();
      }
      for (const Link& link : links)
        if (link.socket) link.post(Message(Header::kFailure, failure));
    }
    raise_error("HCCL, in " + call + " on rank " + to_string(rank) + " of " + name + ": " + failure + ".");
  }

  // The next data from `peer`, which must be in the same call.
  Message take(int peer, const std::string& call, const Deadline& deadline) {
    Link& link = links[peer];
    while (link.unread.empty()) {
      for (Link& each : links) each.post_receipts();
      link.sort(link.receive(deadline));
    }
    const Message message = link.unread.front();
    link.unread.pop_front();
    if (call != message.header.text) raise_error(link.who + " is in " + message.header.text + ", but rank " + to_string(rank) + " expects " + call);
    return message;
  }

  // A send ends only once it is received, as on the device.
  void await_receipt(int peer, const Deadline& deadline) {
    Link& link = links[peer];
    while (!link.receipts) {
      for (const Message& message : link.unread)
        if (message.header.kind == Header::kData)
          raise_error("deadlock: " + link.who + " is in " + message.header.text + " while rank " + to_string(rank) +
                      " waits for it to receive. To send both ways at once, use batch_isend_irecv");
      link.sort(link.receive(deadline));
    }
    --link.receipts;
  }

  void check_rank(uint32_t other) const {
    if (other >= links.size()) raise_error("there is no rank " + to_string(other) + " in a group of " + to_string(links.size()));
  }
  void check_peer(uint32_t other) const {
    check_rank(other);
    if (int(other) == rank) raise_error("rank " + to_string(rank) + " names itself as a peer");
  }

  std::string name, failure;
  int rank, device;
  uint64_t buffer_bytes;
  std::vector<Link> links;  // by rank
  std::shared_ptr<Worker> worker = std::make_shared<Worker>();
  std::atomic<bool> has_collectives{false}, has_afd_sends{false};
  std::map<int, std::shared_ptr<Mapping>> windows;  // by rank
  Bytes own_window;
};

struct Traffic {
  int64_t calls = 0, bytes = 0;
};
struct Communicators {
  std::mutex lock;
  std::vector<std::shared_ptr<Communicator>> open;
  std::map<std::string, Traffic> traffic;
};
Communicators& communicators = *new Communicators;

// A forked child would keep its parent's links open, and so hide the parent's death.
const int forks_close_links = pthread_atfork([] { communicators.lock.lock(); }, [] { communicators.lock.unlock(); }, [] {
  for (const auto& comm : communicators.open)
    for (const Link& link : comm->links)
      if (link.socket) close(std::exchange(link.socket->number, -1));
  communicators.lock.unlock();
});

Status hccl_call(const std::function<Status()>& call) {
  try {
    return call();
  } catch (const std::runtime_error& error) {
    return fail(kHcclError, error.what());
  }
}

void count_traffic(const std::string& name, size_t bytes) {
  Lock guard(communicators.lock);
  ++communicators.traffic[name].calls, communicators.traffic[name].bytes += bytes;
}

using Work = std::function<void(Communicator&, const Deadline&)>;
using Counts = std::vector<std::pair<std::string, size_t>>;

// Without a stream, as from a GE graph or an aclgraph's replay, it returns when the work is done.
Status enqueue(const std::shared_ptr<Communicator>& comm, Stream* stream, const Counts& counts, const Work& work) {
  const std::string call = counts.front().first;
  if (comm->has_afd_sends)
    raise_error("HCCL refuses " + call + " in " + comm->name + ", because the AFD sends need a communicator of their own. Use another process group.");
  comm->has_collectives = true;
  if (is_captured(stream)) {
    auto& jobs = capture.jobs[capture.model];
    jobs.push_back([=] { return hccl_call([&] { return enqueue(comm, nullptr, counts, work); }); });
    return tell(kJob, capture.model, jobs.size() - 1);
  }
  for (const auto& [name, bytes] : counts) count_traffic(name, bytes);
  Jobs job = start_job(comm->worker, stream, [=](const std::string& earlier_failure) {
    comm->guard(call, [&](const Deadline& deadline) { work(*comm, deadline); }, earlier_failure);
  });
  return stream ? kSuccess : finish(job);
}

// The start of HcclCommConfig, which is the same in every release.
struct CommunicatorConfig {
  char reserved[24];
  uint32_t buffer_megabytes, is_deterministic;
  char name[128];
};

}  // namespace

EXPORT Status HcclSetConfig(int, int32_t) { return kSuccess; }  // Sums are always deterministic here.
EXPORT uint32_t HcclGetCommConfigCapability() { return /* the fields up to the name */ 3; }

EXPORT Status HcclGetRootInfo(char* root_info) {
  const auto now = std::chrono::system_clock::now().time_since_epoch().count();
  std::strcpy(root_info, ("hccl_" + to_string(getpid()) + "_" + to_string(now)).c_str());
  return kSuccess;
}
EXPORT Status HcclCommInitRootInfoConfig(uint32_t size, const char* root_info, uint32_t rank, const CommunicatorConfig* config,
                                         Communicator** result) {
  const auto comm = std::make_shared<Communicator>();
  const char* from_environment = std::getenv("HCCL_BUFFSIZE");
  const bool has_buffer = config && config->buffer_megabytes != ~0u;
  comm->buffer_bytes = uint64_t(has_buffer ? config->buffer_megabytes : from_environment ? std::atoi(from_environment) : 200) << 20;
  comm->name = config && *config->name ? config->name : root_info;
  comm->rank = rank, comm->device = current_device;
  return hccl_call([&] {
    comm->guard("the set-up", [&](const Deadline&) { comm->links = connect_ranks(root_info, rank, size, visible_cards()[comm->device]); });
    Lock guard(communicators.lock);
    communicators.open.push_back(comm);
    return answer(result, comm.get());
  });
}
EXPORT Status HcclCommInitRootInfo(uint32_t size, const char* root_info, uint32_t rank, Communicator** result) {
  return HcclCommInitRootInfoConfig(size, root_info, rank, nullptr, result);
}
// Calls that are under way keep it alive until they end.
EXPORT Status HcclCommDestroy(Communicator* comm) {
  Lock guard(communicators.lock);
  auto& open = communicators.open;
  open.erase(std::remove(open.begin(), open.end(), comm->shared_from_this()), open.end());
  return kSuccess;
}
EXPORT Status HcclGetCommName(Communicator* comm, char* name) {
  std::strcpy(name, comm->name.c_str());
  return kSuccess;
}
// Any other answer would make torch_npu's watchdog abort the process, where the caller should raise.
EXPORT Status HcclGetCommAsyncError(Communicator*, Status* error) { return answer(error, kSuccess); }

EXPORT Status HcclCommRegister(Communicator* comm, char* address, uint64_t size, Handle* window, uint32_t) {
  if (!sim_is_device_memory(number(address), size)) return fail(kHcclError, "An HCCL window must be device memory.");
  comm->own_window = Bytes(address, size);
  return answer(window, address);
}
EXPORT Status HcclCommDeregister(Communicator* comm, Handle) { return answer(&comm->own_window, Bytes()); }
// Each of the peers must name this rank too.
EXPORT Status HcclCommExchangeMem(Communicator* comm, Handle, const uint32_t* peers, uint32_t count) {
  const std::string call = "the exchange of windows";
  wait_for(comm->worker->last);
  return hccl_call([&] {
    comm->guard(call, [&](const Deadline& deadline) {
      Message offer(Header::kData, call);
      offer.file = own(fcntl(memory.file, F_DUPFD_CLOEXEC, 0), "fcntl");
      offer.header.size = comm->own_window.size();
      offer.header.offset = offset_in_file(number(comm->own_window.data()), offer.header.size);
      for (uint32_t at = 0; at < count; ++at) comm->check_peer(peers[at]), comm->links[peers[at]].post(offer);
      for (uint32_t at = 0; at < count; ++at) {
        const Message theirs = comm->take(peers[at], call, deadline);
        comm->windows[peers[at]] = std::make_shared<Mapping>(theirs.file, theirs.header.offset, theirs.header.size);
      }
    });
    return kSuccess;
  });
}

// What hccl.py asks. This struct is its `_Facts`.
struct CommunicatorFacts {
  uint64_t handle, rank, size, buffer_bytes, has_collectives;
};
EXPORT bool sim_find_communicator(const char* name, int device, CommunicatorFacts* facts) {
  Lock guard(communicators.lock);
  for (const auto& comm : communicators.open)
    if (comm->name == name && comm->device == device) {
      *facts = {number(comm.get()), uint64_t(comm->rank), comm->links.size(), comm->buffer_bytes, comm->has_collectives};
      return true;
    }
  return false;
}
// The window's size, or 0 if this rank cannot reach it.
EXPORT size_t sim_window(Communicator* comm, int rank, const char** address) {
  Bytes window = rank == comm->rank ? comm->own_window : Bytes();
  if (const auto found = comm->windows.find(rank); found != comm->windows.end()) window = Bytes(found->second->data(), found->second->size());
  *address = window.data();
  return window.size();
}
EXPORT void sim_note_afd_send(Communicator* comm, const char* name, size_t bytes) {
  comm->has_afd_sends = true;
  count_traffic(name, bytes);
}
EXPORT void sim_list_traffic(void (*note)(const char*, int64_t, int64_t)) {
  std::unique_lock<std::mutex> guard(communicators.lock);
  const auto traffic = communicators.traffic;
  guard.unlock();  // `note` takes Python's lock, whose holder may be waiting for this one.
  for (const auto& [name, total] : traffic) note(name.c_str(), total.calls, total.bytes);
}

// How the ranks of a communicator reach each other. Each pair has a Unix socket, whose end shows that
// a rank has died. Data does not pass through it: a message carries a handle to shared memory.

namespace {

using Bytes = std::string_view;

[[noreturn]] void raise_error(const std::string& message) { throw std::runtime_error(message); }

template <class Result>
Result checked(Result result, const char* call) {
  if (result == Result(-1)) raise_error(std::string("the host's ") + call + " failed: " + std::strerror(errno));
  return result;
}

struct Descriptor {
  explicit Descriptor(int number) : number(number) {}
  Descriptor(const Descriptor&) = delete;
  ~Descriptor() { close(number); }
  int number;
};
using File = std::shared_ptr<Descriptor>;
File own(int descriptor, const char* call) { return std::make_shared<Descriptor>(checked(descriptor, call)); }

// Part of a file in shared memory.
class Mapping {
 public:
  Mapping(const File& file, size_t offset, size_t size) : slack_(offset % page_bytes()), size_(size) {
    start_ = checked(mmap(nullptr, slack_ + size, PROT_READ | PROT_WRITE, MAP_SHARED, file->number, offset - slack_), "mmap");
  }
  Mapping(const Mapping&) = delete;
  ~Mapping() { munmap(start_, slack_ + size_); }
  char* data() const { return static_cast<char*>(start_) + slack_; }
  size_t size() const { return size_; }

 private:
  void* start_;
  size_t slack_, size_;
};

struct Header {
  // A bundle holds all that a batch sends to one rank, as headers that each precede their data.
  enum Kind { kHello, kData, kBundle, kBundledData, kReceipt, kFailure } kind;
  uint64_t offset, size;  // in the attached file. A receipt's size is the number of sends that it answers.
  char text[600];         // the call that the sender is in, or why it failed
};

struct Message {
  Message(Header::Kind kind, const std::string& text = "") : header{kind} { text.copy(header.text, sizeof header.text - 1); }
  Message(Header::Kind kind, const std::string& text, Bytes payload) : Message(kind, text) { append(payload); }

  void append(Bytes more) {
    if (!file && !more.empty()) file = own(memfd_create("HCCL message", MFD_CLOEXEC), "memfd_create");
    for (header.size += more.size(); !more.empty();)
      more.remove_prefix(checked(write(file->number, more.data(), more.size()), "write"));
  }
  void bundle(const std::string& text, Bytes payload) {
    Header part = Message(Header::kBundledData, text).header;
    part.offset = header.size + sizeof part, part.size = payload.size();
    append(Bytes(reinterpret_cast<char*>(&part), sizeof part));
    append(payload);
  }
  Bytes payload() {
    if (header.size && !mapping) mapping = std::make_shared<Mapping>(file, header.offset, header.size);
    return header.size ? Bytes(mapping->data(), mapping->size()) : Bytes();
  }

  Header header;
  File file;
  std::shared_ptr<Mapping> mapping;
};

// How long a rank waits for another. HCCL takes it from the environment.
struct Deadline {
  Deadline(const char* variable, double usual_s) : variable(variable) {
    const char* given = std::getenv(variable);
    seconds = given && *given ? std::atof(given) : usual_s;
  }
  bool has_passed() const { return seconds > 0 && std::chrono::duration<double>(Clock::now() - start).count() > seconds; }
  void await(const File& socket, const std::string& who) const {
    pollfd watched{socket->number, POLLIN};
    while (poll(&watched, 1, /* milliseconds */ 50) <= 0) check(who);
  }
  void check(const std::string& who) const {
    if (has_passed()) raise_error(who + " did not arrive within " + to_string(std::lround(seconds)) + " s, which is " + variable);
  }

  const char* variable;
  double seconds;
  Clock::time_point start = Clock::now();
};

// The layout that sendmsg and recvmsg take, for a header and at most one file.
struct Envelope : msghdr {
  explicit Envelope(Header* header) : msghdr{}, part{header, sizeof *header} {
    msg_iov = &part, msg_iovlen = 1, msg_control = control, msg_controllen = sizeof control;
  }
  iovec part;
  alignas(cmsghdr) char control[CMSG_SPACE(sizeof(int))] = {};
};

struct Link {
  // A rank that is gone is no error yet: it may have left its reason, which `receive` will find.
  void post(Message message) const {
    Envelope envelope(&message.header);
    cmsghdr* attachment = CMSG_FIRSTHDR(&envelope);
    attachment->cmsg_len = CMSG_LEN(sizeof(int)), attachment->cmsg_level = SOL_SOCKET, attachment->cmsg_type = SCM_RIGHTS;
    if (message.file) std::memcpy(CMSG_DATA(attachment), &message.file->number, sizeof(int));
    else envelope.msg_controllen = 0;
    const ssize_t sent = TEMP_FAILURE_RETRY(sendmsg(socket->number, &envelope, MSG_NOSIGNAL));
    if (sent < 0 && errno != EPIPE && errno != ECONNRESET) checked(sent, "sendmsg");
  }

  Message receive(const Deadline& deadline) const {
    Message message(Header::kHello);
    Envelope envelope(&message.header);
    ssize_t size;
    do {  // A rank that died with mail unread shows as a reset, before the mail that it had sent.
      deadline.await(socket, who);
      size = recvmsg(socket->number, &envelope, MSG_CMSG_CLOEXEC);
    } while (size < 0 && (errno == ECONNRESET || errno == EINTR));
    if (checked(size, "recvmsg") == 0) raise_error(who + " has died, or has left the group");
    if (envelope.msg_flags & MSG_CTRUNC) raise_error("this process has too many open files");
    if (cmsghdr* attachment = CMSG_FIRSTHDR(&envelope))
      message.file = own(*reinterpret_cast<int*>(CMSG_DATA(attachment)), "recvmsg");
    if (message.header.kind == Header::kFailure) raise_error(who + " failed: " + message.header.text);
    return message;
  }

  void sort(Message message) {
    if (message.header.kind == Header::kReceipt) receipts += message.header.size;
    else if (message.header.kind != Header::kBundle) unread.push_back(message);
    else
      for (size_t at = 0; at < message.header.size; at += sizeof(Header) + unread.back().header.size) {
        unread.emplace_back(Header::kBundledData).file = message.file;
        std::memcpy(&unread.back().header, message.payload().data() + at, sizeof(Header));
      }
  }

  // Receipts go together, and sends in bundles, so that a socket never fills and blocks its sender.
  void post_receipts() {
    Message receipt(Header::kReceipt);
    receipt.header.size = std::exchange(owed_receipts, 0);
    if (receipt.header.size && socket) post(receipt);
  }

  File socket;  // A rank's link to itself has none.
  std::string who;
  // What came while this rank waited for the other kind of message.
  std::deque<Message> unread;
  size_t receipts = 0, owed_receipts = 0;
};

// The name is in Linux's abstract namespace, so nothing is left on the disk.
struct Address {
  Address(const std::string& meeting, int rank) { (meeting + "/" + to_string(rank)).copy(name.sun_path + 1, sizeof name.sun_path - 1); }
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&name); }
  sockaddr_un name{AF_UNIX};
};

File new_socket() { return own(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0), "socket"); }

// Any user can reach an abstract name, and a link gives access to device memory.
bool is_same_user(const File& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(socket->number, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

// Returns once all ranks have come. Each calls the lower ranks, and is called by the higher ones.
std::vector<Link> connect_ranks(const std::string& meeting, int rank, int size, int card) {
  const Deadline deadline("HCCL_CONNECT_TIMEOUT", 120);
  const File listener = new_socket();
  checked(bind(listener->number, Address(meeting, rank).get(), sizeof(sockaddr_un)), "bind");
  checked(listen(listener->number, size), "listen");
  std::vector<Link> links(size);
  std::vector<int> cards(size, card);
  Message hello(Header::kHello);
  hello.header.offset = rank, hello.header.size = card;
  const auto greet = [&](const File& socket, const std::string& who) {
    if (!is_same_user(socket)) raise_error("a process of another user tried to join");
    const Link link{socket, who};
    link.post(hello);
    const Header theirs = link.receive(deadline).header;
    if (theirs.offset >= links.size()) raise_error("the ranks disagree on the size of the group");
    // Sends between two ranks get a communicator of their own, so only the card tells a user which is meant.
    links[theirs.offset] = {socket, "rank " + to_string(theirs.offset) + " on card " + to_string(theirs.size)};
    cards[theirs.offset] = theirs.size;
  };
  for (int other = 0; other < size; ++other) {
    const std::string who = "rank " + to_string(other);
    if (other < rank) {
      const File socket = new_socket();
      while (connect(socket->number, Address(meeting, other).get(), sizeof(sockaddr_un)) != 0)
        deadline.check(who), std::this_thread::sleep_for(std::chrono::milliseconds(2));
      greet(socket, who);
    }
    while (other > rank && !links[other].socket) {
      deadline.await(listener, who);
      greet(own(accept4(listener->number, nullptr, nullptr, SOCK_CLOEXEC), "accept"), "a rank");
    }
  }
  for (int first = 0; first < size; ++first)
    for (int second = first + 1; second < size; ++second)
      if (cards[first] == cards[second])
        raise_error("ranks " + to_string(first) + " and " + to_string(second) + " are both on card " + to_string(cards[first]) +
                    ". Give each its own, with torch.npu.set_device(local_rank)");
  return links;
}

}  // namespace

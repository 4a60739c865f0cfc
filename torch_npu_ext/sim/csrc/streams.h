// Streams and events. A kernel runs on the host's thread, once its stream has caught up. Only HCCL's
// jobs run in the background, because they wait for other processes.

namespace {

struct Job {
  int32_t device;
  bool is_done = false, is_reported = false;
  std::string failure;
  std::condition_variable ended;
};
using Jobs = std::vector<std::shared_ptr<Job>>;

// Runs its jobs one after another, on a thread that lives only while it has some.
struct Worker {
  std::deque<std::function<void()>> queue;
  Jobs last;
};

struct Background {
  std::mutex lock;  // It guards every job, every worker and every list of jobs.
  Jobs open;        // Those that run, and those whose failure the host has not been told of.
  bool has_failed = false, is_forked = false;
  std::atomic<int32_t> streams{0};
};
Background& background = *new Background;

struct Stream {
  int32_t id = background.streams++;
  Jobs awaited;
};
struct Event {
  Clock::time_point recorded;
  uint64_t model = 0;
  Jobs awaited;
};

// What aclgraph.py is told of, in the order of its `_Notice`.
enum Notice { kBegin, kEnd, kReplay, kDestroy, kGroupBegin, kGroupEnd, kUpdateBegin, kUpdateEnd, kCopy, kSet, kWait, kWrite, kJob };
// It returns 0, or has left a message with sim_fail.
using Listener = Status (*)(Notice, uint64_t, uint64_t, uint64_t);
constexpr int kRelaxed = 2;
constexpr Status kNotInCapture = 107030;

// At most one aclgraph is captured at a time. Other streams join it by waiting for its events.
struct Capture {
  Listener listener = nullptr;
  uint64_t model = 0, handles = 0;
  int mode = 0;
  Stream* origin = nullptr;
  std::unordered_set<Stream*> streams;
  bool replay_is_stopped = false;
  std::map<uint64_t, std::deque<std::function<Status()>>> jobs;  // by model
};
Capture& capture = *new Capture;
thread_local int thread_capture_mode = 0;

Status tell(Notice notice, uint64_t first = 0, uint64_t second = 0, uint64_t third = 0) {
  return capture.listener(notice, first, second, third);
}

bool is_captured(Stream* stream) { return capture.streams.count(stream); }
bool is_captured(Event* event) { return capture.model && event->model == capture.model; }
bool forbids_blocking_copies() { return capture.model && capture.mode != kRelaxed && thread_capture_mode != kRelaxed; }

Status check_may_wait(bool is_in_capture) {
  if (is_in_capture) return fail(kNotInCapture, "An aclgraph capture may not wait for the device or query it.");
  if (capture.replay_is_stopped)
    return fail(kInvalidArgument, "Deadlock: a replayed aclgraph waits for an event that has not been recorded.");
  return kSuccess;
}

// These two need the lock. A failed job stays in a list until `finish` has reported it from there.
template <class Condition>
void drop(Jobs& jobs, Condition is_over) {
  jobs.erase(std::remove_if(jobs.begin(), jobs.end(), [&](auto& job) { return job->is_done && is_over(*job); }), jobs.end());
}
void add_jobs(Jobs& jobs, const Jobs& more) {
  drop(jobs, [](const Job& job) { return job.failure.empty(); });
  for (auto& job : more)
    if (std::find(jobs.begin(), jobs.end(), job) == jobs.end()) jobs.push_back(job);
}

bool are_done(const Jobs& jobs) {
  Lock guard(background.lock);
  return std::all_of(jobs.begin(), jobs.end(), [](auto& job) { return job->is_done; });
}

// Returns those that failed.
Jobs wait_for(const Jobs& jobs) {
  std::unique_lock<std::mutex> guard(background.lock);
  Jobs failed;
  for (const auto& job : Jobs(jobs)) {
    job->ended.wait(guard, [&] { return job->is_done; });
    if (!job->failure.empty()) failed.push_back(job);
  }
  return failed;
}

}  // namespace

// devices.py reads this before each launch. While it is false, no stream has to catch up.
extern "C" { __attribute__((visibility("default"))) std::atomic<bool> sim_is_behind{false}; }

namespace {

// As on the device, a job's failure shows where the host next depends on it.
Status finish(Jobs& jobs) {
  if (background.is_forked)
    return fail(kNoContext, "A forked process cannot use the NPU of its parent. Use the 'spawn' start method.");
  const Jobs failed = wait_for(jobs);
  if (failed.empty()) return kSuccess;
  Lock guard(background.lock);
  for (const auto& job : failed) job->is_reported = true;
  for (Jobs* list : {&jobs, &background.open}) drop(*list, [](const Job& job) { return job.is_reported; });
  return fail(kTaskFailed, failed.front()->failure);
}

void serve(const std::shared_ptr<Worker>& worker) {
  std::unique_lock<std::mutex> guard(background.lock);
  for (; !worker->queue.empty(); worker->queue.pop_front()) {
    const auto& run = worker->queue.front();
    guard.unlock(), run(), guard.lock();
  }
}

// `work` runs after all that the stream waits for, and is told why if some of that has failed.
Jobs start_job(const std::shared_ptr<Worker>& worker, Stream* stream, std::function<void(const std::string&)> work) {
  const auto job = std::make_shared<Job>();
  job->device = current_device;
  Lock guard(background.lock);
  worker->queue.push_back([=, earlier = stream ? stream->awaited : Jobs()] {
    const Jobs failed = wait_for(earlier);
    std::string failure;
    try {
      work(failed.empty() ? "" : failed.front()->failure);
    } catch (const std::runtime_error& error) {
      failure = error.what();
    }
    Lock guard(background.lock);
    for (const auto& cause : failed) cause->is_reported = true;  // This job's failure stands for it.
    job->is_done = true, job->failure = failure, background.has_failed |= !failure.empty();
    drop(background.open, [](const Job& job) { return job.failure.empty() || job.is_reported; });
    sim_is_behind = background.has_failed || !background.open.empty();
    job->ended.notify_all();
  });
  if (worker->queue.size() == 1) std::thread(serve, worker).detach();
  if (stream) stream->awaited = {job};
  background.open.push_back(job);
  sim_is_behind = true;
  return worker->last = {job};
}

Status synchronize(Jobs& jobs) {
  const Status status = check_may_wait(capture.model);
  return status ? status : finish(jobs);
}

}  // namespace

EXPORT Status sim_catch_up(Stream* stream) {
  Jobs none;
  return finish(stream ? stream->awaited : none);
}

EXPORT Status aclrtSynchronizeDevice() {
  if (background.is_forked) return kSuccess;  // torch_npu calls this as any process ends.
  Jobs own;
  {
    Lock guard(background.lock);
    for (auto& job : background.open)
      if (job->device == current_device) own.push_back(job);
  }
  return synchronize(own);
}
EXPORT Status aclrtCreateStream(Handle* stream) { return answer(stream, new Stream); }
EXPORT Status aclrtCreateStreamWithConfig(Handle* stream, uint32_t, uint32_t) { return aclrtCreateStream(stream); }
EXPORT Status aclrtDestroyStream(Stream* stream) {
  delete stream;
  return kSuccess;
}
EXPORT Status aclrtDestroyStreamForce(Stream* stream) { return aclrtDestroyStream(stream); }
EXPORT Status aclrtSetStreamAttribute(Stream*, int, void*) { return kSuccess; }
EXPORT Status aclrtStreamGetId(Stream* stream, int32_t* id) { return answer(id, stream->id); }
EXPORT Status aclrtStreamQuery(Stream* stream, int* status) {
  if (is_captured(stream)) return check_may_wait(true);
  return answer(status, /* 0 is complete */ capture.replay_is_stopped || !are_done(stream->awaited));
}
EXPORT Status aclrtSynchronizeStream(Stream* stream) { return stream ? synchronize(stream->awaited) : aclrtSynchronizeDevice(); }
EXPORT Status aclrtSynchronizeStreamWithTimeout(Stream* stream, int32_t) { return aclrtSynchronizeStream(stream); }
EXPORT Status aclrtStreamWaitEvent(Stream* stream, Event* event) {
  if (is_captured(event)) capture.streams.insert(stream);
  Lock guard(background.lock);
  add_jobs(stream->awaited, event->awaited);
  return kSuccess;
}
EXPORT Status aclrtCreateEventWithFlag(Handle* event, uint32_t) { return answer(event, new Event); }
EXPORT Status aclrtCreateEventExWithFlag(Handle* event, uint32_t) { return answer(event, new Event); }
EXPORT Status aclrtDestroyEvent(Event* event) {
  delete event;
  return kSuccess;
}
EXPORT Status aclrtRecordEvent(Event* event, Stream* stream) {
  Lock guard(background.lock);
  return answer(event, Event{Clock::now(), is_captured(stream) ? capture.model : 0, stream->awaited});
}
EXPORT Status aclrtResetEvent(Event* event, Stream*) {
  Lock guard(background.lock);
  return answer(event, Event{});
}
EXPORT Status aclrtSynchronizeEvent(Event* event) { return synchronize(event->awaited); }
EXPORT Status aclrtQueryEventStatus(Event* event, int* status) {
  return is_captured(event) ? check_may_wait(true) : answer(status, /* 1 is complete */ are_done(event->awaited));
}
EXPORT Status aclrtQueryEventWaitStatus(Event*, int* status) { return answer(status, /* complete */ 0); }
EXPORT Status aclrtEventElapsedTime(float* milliseconds, Event* start, Event* end) {
  const std::chrono::duration<float, std::milli> elapsed = end->recorded - start->recorded;
  return answer(milliseconds, elapsed.count());
}

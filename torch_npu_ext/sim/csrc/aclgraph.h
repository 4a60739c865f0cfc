// CANN's functions for capturing and replaying. They keep the streams' state, and leave the tasks
// to aclgraph.py. A handle is just a number.

EXPORT void sim_listen(Listener listener) { capture.listener = listener; }
EXPORT Status sim_fail(const char* message) { return fail(kInvalidArgument, message); }
EXPORT void sim_set_replay_stopped(bool is_stopped) { capture.replay_is_stopped = is_stopped; }
EXPORT Status sim_run_job(uint64_t model, uint64_t index) { return capture.jobs.at(model).at(index)(); }

EXPORT Status aclmdlRICaptureBegin(Stream* stream, int mode) {
  if (capture.model) return fail(kInvalidArgument, "The simulated Ascend captures one aclgraph at a time.");
  capture.model = ++capture.handles, capture.mode = mode, capture.origin = stream, capture.streams = {stream};
  return tell(kBegin);
}
EXPORT Status aclmdlRICaptureGetInfo(Stream* stream, int* status, uint64_t* model) {
  if (model) *model = is_captured(stream) ? capture.model : 0;
  return status ? answer(status, /* 1 is active */ is_captured(stream)) : kSuccess;
}
EXPORT Status aclmdlRICaptureEnd(Stream* stream, uint64_t* model) {
  if (!capture.model || stream != capture.origin)
    return fail(kInvalidArgument, "An aclgraph capture must end on the stream where it began.");
  *model = capture.model, capture.model = 0, capture.streams.clear();
  return tell(kEnd, *model);
}
EXPORT Status aclmdlRICaptureThreadExchangeMode(int* mode) {
  std::swap(*mode, thread_capture_mode);
  return kSuccess;
}
EXPORT Status aclmdlRIExecuteAsync(uint64_t model, Stream* stream) {
  if (is_captured(stream)) return fail(kNotInCapture, "An aclgraph cannot be replayed in a capture.");
  const Status failed = sim_catch_up(stream);
  return failed ? failed : tell(kReplay, model);
}
EXPORT Status aclmdlRIDestroy(uint64_t model) {
  capture.jobs.erase(model);
  return tell(kDestroy, model);
}
EXPORT Status aclmdlRIGetId(uint64_t model, uint32_t* id) { return answer(id, model); }

EXPORT Status aclmdlRICaptureTaskGrpBegin(Stream* stream) {
  return is_captured(stream) ? tell(kGroupBegin) : fail(kInvalidArgument, "A task group needs a capture.");
}
EXPORT Status aclmdlRICaptureTaskGrpEnd(Stream*, uint64_t* group) { return tell(kGroupEnd, *group = ++capture.handles); }
EXPORT Status aclmdlRICaptureTaskUpdateBegin(Stream*, uint64_t group) {
  return capture.model ? fail(kNotInCapture, "Tasks cannot be updated during a capture.") : tell(kUpdateBegin, group);
}
EXPORT Status aclmdlRICaptureTaskUpdateEnd(Stream*) { return tell(kUpdateEnd); }

// torch_npu's ExternalEvent is made of these two.
EXPORT Status aclrtValueWait(void* address, uint64_t value, uint32_t comparison, Stream* stream) {
  if (comparison != /* equal */ 1) refuse("a wait for a value by anything but equality");
  return tell(kWait, number(address), value, is_captured(stream));
}
EXPORT Status aclrtValueWrite(void* address, uint64_t value, uint32_t, Stream* stream) {
  return tell(kWrite, number(address), value, is_captured(stream));
}

// npugraph_ex asks how many cube (0) and vector (1) cores a stream may use.
EXPORT Status aclrtGetStreamResLimit(Stream*, int kind, uint32_t* cores) { return answer(cores, kind ? 40 : 20); }
EXPORT Status aclrtSetStreamResLimit(Stream*, int, uint32_t) { return kSuccess; }

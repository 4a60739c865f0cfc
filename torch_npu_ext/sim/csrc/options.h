// Options. Most steer CANN's compiler, which is not here, so they are only kept.

namespace {

struct Options {
  std::mutex lock;
  std::map<int, std::string> compiler{{/* ACL_OP_JIT_COMPILE */ 10, "disable"}};
  std::map<int, int64_t> system;
  std::atomic<double> op_timeout_s{0};  // torch_npu sets it as it starts
};
Options& options = *new Options;

using Keys = std::unordered_set<std::string>;
Keys keys_set_aside;

}  // namespace

EXPORT Status aclSetCompileopt(int option, const char* value) {
  Lock guard(options.lock);
  return answer(&options.compiler[option], value);
}
EXPORT size_t aclGetCompileoptSize(int option) {
  Lock guard(options.lock);
  return options.compiler[option].size() + 1;
}
EXPORT Status aclGetCompileopt(int option, char* value, size_t room) {
  Lock guard(options.lock);
  const std::string& stored = options.compiler[option];
  if (stored.size() >= room) return fail(kInvalidArgument, "aclGetCompileopt: too little room.");
  std::strcpy(value, stored.c_str());
  return kSuccess;
}
EXPORT Status aclrtSetSysParamOpt(int option, int64_t value) {
  Lock guard(options.lock);
  return answer(&options.system[option], value);
}
EXPORT Status aclrtCtxSetSysParamOpt(int option, int64_t value) {
  return aclrtSetSysParamOpt(option, value);
}
EXPORT Status aclrtGetSysParamOpt(int option, int64_t* value) {
  Lock guard(options.lock);
  return answer(value, options.system[option]);
}
EXPORT double sim_op_timeout_s() { return options.op_timeout_s; }
EXPORT Status aclrtSetOpExecuteTimeOut(uint32_t seconds) { return answer(&options.op_timeout_s, seconds); }
EXPORT Status aclrtSetOpExecuteTimeOutV2(uint64_t microseconds, uint64_t* granted) {
  options.op_timeout_s = microseconds / 1e6;
  return answer(granted, microseconds);
}
EXPORT Status aclrtSetOpWaitTimeout(uint32_t) { return kSuccess; }
EXPORT Status aclrtSetDeviceSatMode(int mode) {
  constexpr int kOverflowToInfinity = 1;
  if (mode != kOverflowToInfinity) refuse("saturating arithmetic. Unset INF_NAN_MODE_ENABLE");
  return kSuccess;
}
EXPORT void sim_set_keys_aside(Keys* keys) { keys->swap(keys_set_aside); }
EXPORT void sim_put_keys_back(Keys* keys) { keys->merge(keys_set_aside); }

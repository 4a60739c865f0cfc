// The cards of the server, and which of them each thread has chosen.

namespace {

constexpr int kCards = 8;

struct Server {
  std::string soc_name, cann;
  bool contexts[kCards] = {};  // Whether each device has been used. The address is its context.
};
// State is never destroyed, because torch_npu calls in from its own static destructors.
Server& server = *new Server;
thread_local int32_t current_device = -1;
int32_t own_device() { return std::max(current_device, 0); }

// For each device index, the card that it stands for. The list ends at its first card that is invalid
// or not in ascending order. It is read late, because programs set it after their imports.
std::vector<int32_t> visible_cards() {
  const char* given = std::getenv("ASCEND_RT_VISIBLE_DEVICES");
  const std::string list = given && *given ? given : "0,1,2,3,4,5,6,7";
  std::vector<int32_t> cards;
  std::istringstream words(list);
  for (std::string word; std::getline(words >> std::ws, word, ',');) {
    const int32_t card = word.find_last_not_of(' ') == 0 ? word[0] - '0' : -1;
    if (card < (cards.empty() ? 0 : cards.back() + 1) || card >= kCards) break;
    cards.push_back(card);
  }
  return cards;
}

Status check_device(int32_t index) {
  const int32_t count = visible_cards().size();
  if (0 <= index && index < count) return kSuccess;
  return fail(kInvalidDevice, "The simulated Ascend server has no npu:" + to_string(index) + ". This process sees " + to_string(count) +
                                  " of its 8 cards.");
}

}  // namespace

EXPORT void sim_set_chip(const char* soc_name, const char* cann) { server.soc_name = soc_name, server.cann = cann; }

EXPORT Status aclInit(const char*) { return kSuccess; }
EXPORT Status aclFinalize() { return kSuccess; }
EXPORT Status aclrtGetDeviceCount(uint32_t* count) { return answer(count, visible_cards().size()); }
EXPORT Status aclrtSetDevice(int32_t index) {
  if (const Status failed = check_device(index)) return failed;
  server.contexts[index] = true;
  return answer(&current_device, index);
}
EXPORT Status aclrtGetPrimaryCtxState(int32_t index, uint32_t*, int32_t* is_active) {
  const Status failed = check_device(index);
  return failed ? failed : answer(is_active, server.contexts[index]);
}
EXPORT Status aclrtGetDevice(int32_t* index) { return current_device < 0 ? kNoContext : answer(index, current_device); }
EXPORT Status aclrtResetDevice(int32_t index) { return check_device(index); }
EXPORT Status aclrtGetCurrentContext(Handle* context) {
  return answer(context, server.contexts + own_device());
}
EXPORT Status aclrtSetCurrentContext(bool* context) { return aclrtSetDevice(context - server.contexts); }
EXPORT Status aclrtDeviceCanAccessPeer(int32_t* can, int32_t index, int32_t peer) { return answer(can, index != peer); }
EXPORT Status aclrtDeviceEnablePeerAccess(int32_t peer, uint32_t) { return check_device(peer); }
EXPORT const char* aclrtGetSocName() { return server.soc_name.c_str(); }
EXPORT Status aclGetDeviceCapability(uint32_t index, int kind, int64_t* value) {
  constexpr int64_t cube_cores_vector_cores_l2_bytes[] = {20, 40, int64_t{192} << 20};
  if (kind < 0 || kind > 2) refuse("this property of a device");
  *value = cube_cores_vector_cores_l2_bytes[kind];
  return check_device(index);
}
EXPORT Status aclsysGetVersionStr(char*, char* version) {
  std::strcpy(version, server.cann.c_str());
  return kSuccess;
}
// Its answer is a struct that begins with the same text.
EXPORT Status aclsysGetCANNVersion(int, char* version) { return aclsysGetVersionStr(nullptr, version); }

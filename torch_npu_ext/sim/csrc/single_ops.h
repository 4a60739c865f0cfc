// CANN's older way to run one operator. torch_npu takes it in the few places that bypass the
// dispatcher. Three such operators only move bytes, and any other is refused by its name.

namespace {

struct TensorDescription {
  std::vector<int64_t> shape;
  int storage_format;
};
struct DataBuffer {
  void* data;
  size_t size;
};

bool is_plain(const TensorDescription* tensor) {
  enum { kNchw = 0, kNhwc = 1, kNd = 2, kNdhwc = 27, kNcdhw = 30 };
  const int format = tensor->storage_format;
  return format == kNchw || format == kNhwc || format == kNd || format == kNdhwc || format == kNcdhw;
}

bool is_zero(const DataBuffer* buffer) {
  return std::string_view(static_cast<char*>(buffer->data), buffer->size).find_first_not_of('\0') == std::string_view::npos;
}

}  // namespace

EXPORT Handle aclCreateTensorDesc(int, int rank, const int64_t* shape, int format) {
  return new TensorDescription{{shape, shape + rank}, format};
}
EXPORT void aclDestroyTensorDesc(const TensorDescription* tensor) { delete tensor; }
EXPORT Status aclSetTensorFormat(TensorDescription* tensor, int format) { return answer(&tensor->storage_format, format); }
EXPORT Status aclSetTensorShape(TensorDescription*, int, const int64_t*) { return kSuccess; }
EXPORT Status aclSetTensorPlaceMent(TensorDescription*, int) { return kSuccess; }
EXPORT void aclSetTensorDescName(TensorDescription*, const char*) {}
EXPORT Handle aclCreateDataBuffer(void* data, size_t size) { return new DataBuffer{data, size}; }
EXPORT Status aclDestroyDataBuffer(const DataBuffer* buffer) {
  delete buffer;
  return kSuccess;
}
// None of the three depends on an attribute, so none is kept.
EXPORT Handle aclopCreateAttr() { return &server; }
EXPORT void aclopDestroyAttr(Handle) {}
EXPORT Status aclopSetAttrBool() { return kSuccess; }
EXPORT Status aclopSetAttrInt() { return kSuccess; }
EXPORT Status aclopSetAttrString() { return kSuccess; }
EXPORT Status aclopSetAttrFloat() { return kSuccess; }
EXPORT Status aclopSetAttrDataType() { return kSuccess; }
EXPORT Status aclopSetAttrListBool() { return kSuccess; }
EXPORT Status aclopSetAttrListInt() { return kSuccess; }
EXPORT Status aclopSetAttrListFloat() { return kSuccess; }
EXPORT Status aclopSetAttrListListInt() { return kSuccess; }

EXPORT Status aclopCompileAndExecute(const char* op, int, const TensorDescription* const* inputs, const DataBuffer* const* sources, int,
                                     const TensorDescription* const* outputs, DataBuffer* const* targets, Handle, int, int,
                                     const char*, Stream* stream) {
  const std::string name = op, lacks = "The simulated Ascend does not simulate ";
  // The process group pads a row with zeros before it gathers a list of tensors.
  const bool pads_a_row = name == "PadV3" && inputs[0]->shape.size() == 2 && inputs[0]->shape[0] == 1;
  const bool makes_zeros = name == "Fill" && is_zero(sources[1]);
  if (name != "Identity" && !pads_a_row && !makes_zeros)
    return fail(kInvalidArgument, lacks + "the operator " + name + ", which torch_npu calls directly.");
  if (!is_plain(inputs[0]) || !is_plain(outputs[0]))
    return fail(kInvalidArgument, lacks + "internal formats such as FRACTAL_NZ. Leave torch.npu.config.allow_internal_format off.");
  const DataBuffer from = *sources[0], to = *targets[0];
  if (const Status failed = aclrtMemsetAsync(to.data, to.size, 0, to.size, stream)) return failed;
  return makes_zeros ? kSuccess : aclrtMemcpyAsync(to.data, to.size, from.data, from.size, /* device to device */ 3, stream);
}

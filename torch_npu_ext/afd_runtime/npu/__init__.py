"""The AFD ops on NPU tensors, in eager and as GE nodes."""

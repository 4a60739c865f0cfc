"""The custom ops in torch.ops.npu_ext, and which kernel serves which call."""

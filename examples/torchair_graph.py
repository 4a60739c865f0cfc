"""Trains through sliding-window attention in a torchair graph.

On an NPU: python examples/torchair_graph.py
Without one: npu-ext sim examples/torchair_graph.py
"""

import torch
import torch_npu
import torchair

import torch_npu_ext  # noqa: F401  (This adds torch_npu._ext.)


def window(b, h, q_idx, kv_idx):
    return (q_idx >= kv_idx) & (q_idx - kv_idx < 64)


def attend(query, key, value):
    return torch_npu._ext.flex_attention(query, key, value, mask_mod=window)


# GE's attention op has no float32, so a fused route needs 16 bits.
inputs = [torch.randn(1, 4, 256, 64).half().npu().requires_grad_() for _ in range(3)]
print(torch_npu._ext.explain(*inputs, mask_mod=window, mode="torchair"))

compiled = torch.compile(attend, backend=torchair.get_npu_backend(), fullgraph=True)
in_graph, in_eager = compiled(*inputs), attend(*inputs)
torch.testing.assert_close(in_graph.cpu(), in_eager.cpu())
gradients = [torch.autograd.grad(out, inputs, torch.ones_like(out)) for out in (in_graph, in_eager)]
for compiled_gradient, eager_gradient in zip(*gradients, strict=True):
    torch.testing.assert_close(compiled_gradient.cpu(), eager_gradient.cpu())
print("The graph gives eager's output and gradients.")

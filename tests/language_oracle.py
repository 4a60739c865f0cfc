"""Formulas in float64 for the vendor's language-model ops, and a way to call those ops."""

import torch
from harness import moved
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

GARBAGE_INT32, GARBAGE_INT64 = 0x5A5A5A5A, 0x5A5A5A5A5A5A5A5A


def call(op, *args, **kwargs):
    """Runs an op on the device, and holds its results to those of the vendor's meta kernel."""
    results = op(*moved(args, "npu"), **moved(kwargs, "npu"))
    args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), (args, kwargs))
    promised = op(*args, **kwargs)
    assert [(tensor.shape, tensor.dtype) for tensor in tree_leaves(results)] == [
        (tensor.shape, tensor.dtype) for tensor in tree_leaves(promised)
    ]
    return moved(results, "cpu")


def leaves(*shapes, dtype=torch.float32):
    return [torch.randn(shape).to(dtype).requires_grad_() for shape in shapes]


def rms_norm(x, gamma, epsilon=1e-6):
    return functional.rms_norm(x.double(), gamma.shape, gamma.double(), epsilon)


def swiglu(x, dim=-1):
    gate, up = x.double().chunk(2, dim)
    return functional.silu(gate) * up


def turn_matrix(size, mode):
    """`x @ matrix` maps each pair (a, b) of x to (-b, a)."""
    matrix = torch.zeros(size, size, dtype=torch.float64)
    for pair in range(size // 2):
        a, b = (pair, pair + size // 2) if mode == "half" else (2 * pair, 2 * pair + 1)
        matrix[b, a], matrix[a, b] = -1, 1
    return matrix


def rotary(x, cos, sin, mode="half"):
    return x.double() * cos.double() + x.double() @ turn_matrix(x.size(-1), mode) * sin.double()


def products(x, weight, experts, bias=None):
    """Multiplies each of the first rows of x by the weight of its own expert."""
    rows = [
        row.double() @ weight[expert].double() + (0 if bias is None else bias[expert].double())
        for row, expert in zip(x, experts, strict=False)
    ]
    return torch.stack(rows)


def moe_layer(x, logits, gate_up, down, top_k, experts=None):
    """One token and one expert at a time. Only those in `experts` count, if that is given."""
    out = torch.zeros(x.shape, dtype=torch.float64)
    for token, row in enumerate(x.double()):
        weights, chosen = logits[token].double().softmax(0).topk(top_k)
        for weight, expert in zip(weights, chosen.tolist(), strict=True):
            if experts is None or expert in experts:
                hidden = swiglu(row @ gate_up[expert].double())
                out[token] += weight * (hidden @ down[expert].double())
    return out

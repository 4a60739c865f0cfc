"""Brings several of the device's tensors to the host, and waits for the device only once."""

from collections.abc import Sequence

import torch
from torch import Tensor


def on_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Floats cannot travel with the integers, so each such tensor takes a read of its own."""
    joined = [n for n, t in enumerate(tensors) if not (t.is_cpu or t.is_floating_point())]
    read = {}
    if len(joined) > 1:
        parts = [tensors[n] for n in joined]
        dtype = parts[0].dtype if len({part.dtype for part in parts}) == 1 else torch.int64
        flat = torch.cat([part.flatten().to(dtype) for part in parts]).cpu()
        read = dict(zip(joined, flat.split([part.numel() for part in parts]), strict=True))
    return [
        read[n].view(tensor.shape).to(tensor.dtype) if n in read else tensor.detach().cpu()
        for n, tensor in enumerate(tensors)
    ]

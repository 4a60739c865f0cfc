"""Raises for a lookup or a division that a forward kernel has found to fail."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_npu_ext.mods.torch_renderer import TorchRenderer
from torch_npu_ext.triton.passes import Problem
from torch_npu_ext.triton.source import faulting_roles


def raise_first(
    problem: Problem,
    faults: Tensor | None,
    position: Callable[..., Sequence[int]] = lambda *place: place,
) -> None:
    """`position` turns an entry, a head, a row and a key into the mods' arguments."""
    if faults is None or float(faults.min()) == torch.inf:
        return
    on_host = faults.cpu()
    plane, *place = (on_host != torch.inf).nonzero()[0].tolist()
    role = faulting_roles(problem.spec)[plane]
    (mod,) = [mod for mod in problem.spec.mods if mod and mod.role == role]
    key = int(on_host[(plane, *place)])
    raise TorchRenderer(problem.captures, faults.device).fault_error(mod, position(*place, key))

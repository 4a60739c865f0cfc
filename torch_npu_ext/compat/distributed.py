"""The collectives that graphs can hold, and meshes. Importing this imports no DTensor."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes


def start_all_to_all(sent: Tensor, sizes_in: list[int], sizes_out: list[int], group: str) -> Tensor:
    """`sizes_out` cuts `sent` by rank. The result may only be used through `finished`."""
    return torch.ops._c10d_functional.all_to_all_single(sent, sizes_in, sizes_out, group)


def finished(result: Tensor) -> Tensor:
    return torch.ops._c10d_functional.wait_tensor(result)


def all_gather(own: Tensor, ranks: int, group: str) -> Tensor:
    """`[ranks, *own.shape]`, in the order of the group's ranks."""
    return finished(torch.ops._c10d_functional.all_gather_into_tensor(own[None], ranks, group))


def all_reduce(own: Tensor, how: str, group: str) -> Tensor:
    return finished(torch.ops._c10d_functional.all_reduce(own.contiguous(), how, group))


def coordinates_of(mesh: Any, ranks: Sequence[int]) -> list[list[int]]:
    """A mesh keeps its ranks in a tensor, which no tracing mode may see."""
    with _disable_current_modes():
        members = mesh.mesh.flatten().tolist()
    places = dict(zip(members, itertools.product(*map(range, mesh.shape)), strict=True))
    return [list(places[rank]) for rank in ranks]

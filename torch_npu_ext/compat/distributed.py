"""The collectives that graphs can hold, and meshes. Importing this imports no DTensor."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes


def _finished(result: Tensor) -> Tensor:
    return torch.ops._c10d_functional.wait_tensor(result)


def all_to_all(sent: Tensor, sizes_in: list[int], sizes_out: list[int], group: str) -> Tensor:
    """`sizes_out` cuts `sent` by rank, and `sizes_in` the result."""
    return _finished(torch.ops._c10d_functional.all_to_all_single(sent, sizes_in, sizes_out, group))


def all_gather(own: Tensor, ranks: int, group: str) -> Tensor:
    """`[ranks, *own.shape]`, in the order of the group's ranks."""
    return _finished(torch.ops._c10d_functional.all_gather_into_tensor(own[None], ranks, group))


def all_reduce(own: Tensor, how: str, group: str) -> Tensor:
    return _finished(torch.ops._c10d_functional.all_reduce(own.contiguous(), how, group))


def group_for_ge(name: Any) -> str:
    """What GE's nodes call a process group. Only a converter may ask."""
    from torchair._ge_concrete_graph.hcom_utils import get_group_name_and_record

    group = torch.distributed.distributed_c10d._resolve_process_group(name)
    tag = torch.distributed.distributed_c10d._get_group_tag(group)
    ranks = torch.distributed.get_process_group_ranks(group)
    return str(get_group_name_and_record(tag, ranks, len(ranks)))


def coordinates_of(mesh: Any, ranks: Sequence[int]) -> list[list[int]]:
    """A mesh keeps its ranks in a tensor, which no tracing mode may see."""
    with _disable_current_modes():
        members = mesh.mesh.flatten().tolist()
    places = dict(zip(members, itertools.product(*map(range, mesh.shape)), strict=True))
    return [list(places[rank]) for rank in ranks]

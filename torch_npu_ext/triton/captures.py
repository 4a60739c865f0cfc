"""Hands the mods' tensors and numbers to the kernels."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.mods.graph import Captures, Program, dependencies
from torch_npu_ext.mods.torch_renderer import readable
from torch_npu_ext.triton.mod_source import captured_numbers
from torch_npu_ext.triton.spec import KernelSpec, TableLayout

# A table that is indexed pair by pair is copied onto the chip, if it fits one of these sizes.
_ROOMS = (256, 4096)
_LARGEST_REARRANGED = 1 << 22


def layouts_of(program: Program, tables: Sequence[Tensor]) -> tuple[TableLayout, ...]:
    """A strided read takes eight times the buffer on Ascend, so a small table is rearranged."""
    layouts = []
    for slot, table in enumerate(tables):
        dim = _inner_dims(program).get(slot)
        if dim is not None and table.stride(dim) != 1 and table.numel() > _LARGEST_REARRANGED:
            dim = None
        rooms = tuple(next((room for room in _ROOMS if size <= room), 0) for size in table.shape)
        layouts.append(TableLayout(unit_dim=dim, rooms=rooms))
    return tuple(layouts)


@functools.lru_cache(maxsize=1024)
def _inner_dims(program: Program) -> dict[int, int]:
    """For each table, a dimension whose index varies with the key, or else with the query."""
    found: dict[int, int] = {}
    for axes in ({"q_idx"}, {"kv_idx", "score"}):
        for graph in filter(None, (program.score, program.mask)):
            varies = dependencies(graph)
            lookups = [node for node in graph if node.op == "lookup"]
            found |= {
                node.attr: dim
                for node in lookups
                for dim, index in enumerate(node.args)
                if varies[index] & axes
            }
    return found


def captured_values(spec: KernelSpec, captures: Captures, device: torch.device) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for slot, tensor in enumerate(captures.tensors):
        table = _as_argument(readable(tensor.detach()), spec.tables[slot].unit_dim, device)
        found[f"t{slot}"] = table
        for dim, size in enumerate(tensor.shape):
            found[f"t{slot}_size{dim}"] = size
            found[f"t{slot}_stride{dim}"] = table.stride(dim) if size > 1 else 0
    for name, node in captured_numbers(spec).items():
        is_int = node.op == "int"
        found[name] = captures.ints[node.attr] if is_int else as_float32(captures.floats[node.attr])
    return found


def _as_argument(table: Tensor, unit_dim: int | None, device: torch.device) -> Tensor:
    if table.device != device:  # A CPU scalar. An aclgraph could not capture a copy of it.
        table = torch.full((), table.item(), dtype=table.dtype, device=device)
    if unit_dim is not None and table.stride(unit_dim) != 1:
        table = table.movedim(unit_dim, -1).contiguous().movedim(-1, unit_dim)
    return table.view(torch.int8) if table.dtype in (torch.bool, torch.uint8) else table


def as_float32(number: float) -> float:
    return torch.tensor(float(number), dtype=torch.float64, device="cpu").float().item()

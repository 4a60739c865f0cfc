"""Decides whether the generated kernels can serve a call, and which ones it needs."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_npu_ext.jit.toolchain import NO_BUILD_VARIABLE, building_is_forbidden
from torch_npu_ext.meta.attention.routes import Obstacle
from torch_npu_ext.mods.graph import Captures, Graph, Program
from torch_npu_ext.mods.lowering import Safe
from torch_npu_ext.mods.operations import DTYPE_NAMES, INTEGERS
from torch_npu_ext.mods.ranges import INT32_MAX, Range
from torch_npu_ext.npu.memo import Memo
from torch_npu_ext.npu.targets.eager import is_capturing
from torch_npu_ext.triton import integers, launch
from torch_npu_ext.triton.captures import layouts_of
from torch_npu_ext.triton.passes import Problem
from torch_npu_ext.triton.spec import MAX_DEPTH, KernelSpec

SWITCH = "TORCH_NPU_EXT_TRITON"
NOT_INSTALLED = Obstacle(
    "triton",
    "Triton is not installed (run `pip install triton-ascend`, or for the simulator "
    "`pip install triton`)",
    "Install it.",
)
_UNDER_GE = Obstacle("mode", "a GE graph cannot hold a Triton kernel", "Use eager or Inductor.")
_cached_proof = functools.lru_cache(maxsize=1024)(integers.prove)


class TritonPlan(NamedTuple):
    problem: Problem

    @property
    def reason(self) -> str:
        file = launch.source_file(self.problem.spec)
        return f"the mods are inlined into the Triton kernels in {file}"

    @property
    def tile(self) -> tuple[int, int]:
        return launch.tiles_to_try(self.problem.spec, self.problem.largest_tile)[0]


def obstacle(
    qkv: Sequence[Tensor], program: Program, captures: Captures, under_ge: bool
) -> Obstacle | None:
    """What stands in the way whatever the lengths and the captured values."""
    if under_ge:
        return _UNDER_GE
    if not launch.is_installed():
        return NOT_INSTALLED
    if building_is_forbidden():
        reason = f"{NO_BUILD_VARIABLE}=1 forbids building, and Triton builds at the first call"
        return Obstacle("compiler", reason, "Unset it.")
    nodes = (*(program.score or ()), *(program.mask or ()))
    if qkv[0].dtype is torch.float64 or any(node.dtype == "float64" for node in nodes):
        reason = "the inputs or a value in a mod are float64, which Triton lacks on Ascend"
        return Obstacle("dtype", reason, "Use float32, also for captured tensors.")
    if not all(0 < tensor.shape[-1] <= MAX_DEPTH for tensor in qkv):
        reason = f"a head dim is not between 1 and {MAX_DEPTH}"
        return Obstacle("size", reason, "Use shallower heads.")
    if any(map(_is_too_large, captures.tensors)):
        reason = "a captured tensor spans 2**31 elements, or has a dimension of 2**24"
        return Obstacle("size", reason, "Capture a smaller one.")
    return None


def _is_too_large(table: Tensor) -> bool:
    span = sum((size - 1) * step for size, step in zip(table.shape, table.stride(), strict=True))
    return span > INT32_MAX or max(table.shape, default=0) >= integers.LIMIT


def spec_for(
    qkv: Sequence[Tensor],
    program: Program,
    captures: Captures,
    indices: tuple[Range, ...],
    memo_of: Callable[[Graph], Memo],
) -> KernelSpec | Obstacle:
    """`indices` bound the mods' four arguments. The caller sets how tiles and keys are found."""
    safe = _proof(program, captures, indices, memo_of)
    if isinstance(safe, Obstacle):
        return safe
    tables = layouts_of(program, captures.tensors)
    query, _, value = qkv
    dtype = DTYPE_NAMES[query.dtype]
    return KernelSpec(program, safe, tables, dtype, query.shape[-1], value.shape[-1], "band")


def _proof(
    program: Program,
    captures: Captures,
    indices: tuple[Range, ...],
    memo_of: Callable[[Graph], Memo],
) -> Safe | Obstacle:
    if max(abs(end) for ends in indices for end in ends) >= integers.LIMIT:
        return Obstacle("size", "a length is 2**24 or more", "Split the call.")
    contents: dict[int, Range] = {}
    for graph in filter(None, (program.score, program.mask)):
        slots = {node.attr for node in graph if node.op == "lookup" and node.dtype in INTEGERS}
        tables = {slot: captures.tensors[slot] for slot in sorted(slots)}
        if tables:
            contents |= memo_of(graph).get("contents", functools.partial(_contents, tables))
    leaves = integers.Leaves(
        indices,
        tuple(captures.ints),
        tuple(captures.floats),
        tuple(tuple(tensor.shape) for tensor in captures.tensors),
        tuple(contents.get(slot, (0, 0)) for slot in range(len(captures.tensors))),
    )
    proof = _cached_proof(program, leaves)
    if isinstance(proof, Safe):
        return proof
    reason = (
        f"an integer in {proof.role}, from `{proof.operation}`, is not proved to stay below 2**24, "
        "beyond which Ascend's vector unit is inexact"
    )
    way_out = "Clamp it, or use a float."
    if is_capturing():
        way_out = "A capture cannot read a table's values: store them as int16."
    return Obstacle("integers", reason, way_out)


def _contents(tables: dict[int, Tensor]) -> dict[int, Range]:
    """Only 32 or 64 bits can hold too large a value, so only such tables are read, and at once."""
    found: dict[int, Any] = {}
    on_device = {}
    for slot, table in tables.items():
        limits = torch.iinfo(table.dtype)
        if not table.numel():
            found[slot] = (0, 0)
        elif table.is_cpu:
            found[slot] = (int(table),) * 2
        elif limits.bits < 32 or is_capturing():
            found[slot] = (limits.min, limits.max)
        else:
            on_device[slot] = [end.long() for end in table.aminmax()]
    if on_device:
        ends = torch.stack([end for pair in on_device.values() for end in pair]).tolist()
        found |= dict(zip(on_device, zip(ends[::2], ends[1::2], strict=True), strict=True))
    return found

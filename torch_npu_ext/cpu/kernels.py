"""The `cpp` route's answer to each op: allocates the results and launches a kernel."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from torch_npu_ext.cpu.launch import (
    TILE_KEYS,
    Absent,
    Argument,
    BadBlockList,
    integers_fit_32_bits,
    launch,
)
from torch_npu_ext.cpu.pages import in_huge_pages
from torch_npu_ext.cpu.source import KernelSpec
from torch_npu_ext.meta import flex_attention as meta
from torch_npu_ext.meta.block_lists import MAX_LENGTH, BlockGrid, check_list_values
from torch_npu_ext.meta.flex_attention import AttentionCall
from torch_npu_ext.mods.graph import Captures, Program
from torch_npu_ext.mods.operations import DTYPE_NAMES

_MOST_LANES = 16
# Every task of the backward kernel adds into its own copy of each captured tensor's gradient.
_MAX_BYTES_OF_EXTRA_COPIES = 64 << 20
_MAX_SPLITS = 16
_NO_LISTS: tuple[Argument, ...] = (Absent(3), Absent(4)) * 2


def forward(call: AttentionCall) -> meta.Results:
    results = meta.empty_results(call.query, call.value)
    in_huge_pages(results.out)
    _launch("forward", call, results)
    return results


def count_pairs(call: AttentionCall) -> int:
    return _launch("forward", call, [Absent(4), Absent(3), Absent(3), Absent(3)])


def backward(
    call: AttentionCall, grad_out: Tensor, row_terms: Tensor, differentiated: tuple[int, ...]
) -> meta.Gradients:
    plan = _plan_backward(call, differentiated)
    depth = call.query.shape[3]
    padded_depth = math.ceil(depth / _MOST_LANES) * _MOST_LANES
    query_copies = row_terms.new_zeros((plan.splits, *call.query.shape[:3], padded_depth))
    tensors = [call.captures.tensors[slot] for slot in differentiated]
    copies = 1 if plan.tasks_own_heads else plan.tasks
    tensor_copies = [
        t.new_zeros((copies, *(max(size, 1) for size in t.shape)), dtype=torch.float64)
        for t in tensors
    ]
    grad_key, grad_value = meta.empty_like_heads(call.key), meta.empty_like_heads(call.value)
    arguments = [grad_out, row_terms, query_copies, grad_key, grad_value]
    tail: list[Argument] = [plan.tasks, int(plan.tasks_own_heads), *tensor_copies, 0]
    _launch("backward", call, [*arguments, *tail], differentiated)

    grad_query = meta.empty_like_heads(call.query).copy_(_total(query_copies)[..., :depth])
    grad_tensors = [
        _total(summands).to(t.dtype) if t.numel() else t.new_zeros(t.shape)
        for t, summands in zip(tensors, tensor_copies, strict=True)
    ]
    return grad_query, grad_key, grad_value, grad_tensors


def _total(copies: Tensor) -> Tensor:
    return copies[0] if len(copies) == 1 else copies.sum(0)


class _BackwardPlan(NamedTuple):
    splits: int  # shares into which the keys of one head are cut
    tasks: int
    tasks_own_heads: bool = False


def _plan_backward(call: AttentionCall, differentiated: tuple[int, ...]) -> _BackwardPlan:
    batches, kv_heads, keys, _ = call.key.shape
    threads = torch.get_num_threads()
    copy_bytes = 8 * sum(call.captures.tensors[slot].numel() for slot in differentiated)
    affordable = 1 + _MAX_BYTES_OF_EXTRA_COPIES // max(copy_bytes, 1)
    if affordable < threads and all(_is_read_by_head(call.program, s) for s in differentiated):
        return _BackwardPlan(splits=1, tasks=kv_heads, tasks_own_heads=True)

    heads = batches * kv_heads
    threads = min(threads, affordable)
    # With few heads, cut each so that the jobs divide evenly among the threads.
    even = threads // math.gcd(heads, threads) if heads < 4 * threads else 1
    splits = min(even, math.ceil(2 * threads / heads), math.ceil(keys / TILE_KEYS), _MAX_SPLITS)
    jobs = heads * splits
    return _BackwardPlan(splits, min(jobs, threads) if differentiated else jobs)


def _is_read_by_head(program: Program, slot: int) -> bool:
    """Whether different heads never read the same element of a captured tensor."""
    nodes = program.score or ()
    dims = set(range(program.tensors[slot].rank))
    for node in nodes:
        if node.op == "lookup" and node.attr == slot:
            dims &= {dim for dim, arg in enumerate(node.args) if nodes[arg].op == "head"}
    return bool(dims)


def spec_and_inputs(
    kind: Literal["forward", "backward"], call: AttentionCall, differentiated: tuple[int, ...] = ()
) -> tuple[KernelSpec, list[Argument]]:
    """The kernel, and the arguments with which those of both kinds begin."""
    narrow = integers_fit_32_bits(call.program, call.captures, call.extents)
    spec = KernelSpec(kind, call.program, DTYPE_NAMES[call.query.dtype], narrow, differentiated)
    lists = list(_NO_LISTS)
    block_sizes = (MAX_LENGTH, MAX_LENGTH)
    if call.lists:
        lists[: len(call.lists.tensors)] = call.lists.tensors
        block_sizes = (call.lists.grid.q_block, call.lists.grid.kv_block)
    return spec, [call.query, call.key, call.value, *lists, *block_sizes, float(call.scale)]


def _launch(
    kind: Literal["forward", "backward"],
    call: AttentionCall,
    arguments: Sequence[Argument],
    differentiated: tuple[int, ...] = (),
) -> int:
    spec, inputs = spec_and_inputs(kind, call, differentiated)
    try:
        return launch(spec, [*inputs, *arguments], call.captures)
    except BadBlockList:
        assert call.lists is not None
        check_list_values(call.lists)  # raises, and names the entry
        raise


def classify(program: Program, captures: Captures, grid: BlockGrid, states: Tensor) -> None:
    extents = (states.shape[0], states.shape[1], grid.queries, grid.keys)
    narrow = integers_fit_32_bits(program, captures, extents)
    launch(KernelSpec("classify", program, "float32", narrow), [states, *grid], captures)

"""A server's step, write_kv_cache and then varlen_attn, on each route and in each mode."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.attention.explanation import EAGER, MODES, TORCHAIR
from torch_npu_ext.attention.kv_cache import write_kv_cache
from torch_npu_ext.attention.varlen import varlen_attn
from torch_npu_ext.check import device as npu
from torch_npu_ext.check import reference
from torch_npu_ext.check.outcome import Check
from torch_npu_ext.check.reference import Comparison
from torch_npu_ext.meta.attention.routes import TRITON
from torch_npu_ext.npu.varlen import packed, paged
from torch_npu_ext.ops.attention import paged_trials
from torch_npu_ext.ops.attention.routes import VARLEN_ROUTES
from torch_npu_ext.triton.launch import is_installed as triton_is_installed

_DTYPE, _HEADS, _KEY_HEADS, _DEPTH, _PAGE_SIZE, _WINDOW = torch.bfloat16, 4, 2, 128, 128, 600
# One sequence is empty, the last row is padding, and the other two share a page.
_OFFSETS, _KEYS, _ROWS = [0, 1, 1, 6], [700, 0, 130], 7
_TABLE = [[7, 0, 3, 1, 6, 4], [-1] * 6, [7, 2, -1, -1, -1, -1]]
_SLOTS = [4 * _PAGE_SIZE + 59, -1, -1, -1, 2 * _PAGE_SIZE, 2 * _PAGE_SIZE + 1, -1]
ACLGRAPH = "aclgraph"


def _captured(step: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def replay(*inputs: Tensor) -> Tensor:
        step(*(tensor.clone() for tensor in inputs))
        device = torch.get_device_module("npu")
        with device.graph(graph := device.NPUGraph()):
            out = step(*inputs)
        graph.replay()
        return out.cpu()

    return replay


def _compare(device: str, route: str, mode: str) -> list[Comparison]:
    def step(query: Tensor, rows: Tensor, key: Tensor, value: Tensor, *indices: Tensor) -> Any:
        slots, offsets, lengths, table = indices
        write_kv_cache(rows, -rows, key, value, slots)
        return varlen_attn(
            *(query, key, value, offsets, None, 5, max(_KEYS)),
            window_size=(_WINDOW, 0),
            enable_gqa=True,
            seqused_k=lengths,
            block_table=table,
            kernel_options={"route": route},
        )

    cache = (8, _PAGE_SIZE, _KEY_HEADS, _DEPTH)
    shapes = ((_ROWS, _HEADS, _DEPTH), (_ROWS, _KEY_HEADS, _DEPTH), cache, cache)
    query, rows, key, value = reference.random_tensors(_DTYPE, *shapes)
    indices = [torch.tensor(each, dtype=torch.int32) for each in (_SLOTS, _OFFSETS, _KEYS, _TABLE)]
    given = [tensor.to(device, copy=True) for tensor in (query, rows, key, value, *indices)]
    out = (_captured(step) if mode == ACLGRAPH else npu.in_mode(step, mode))(*given)

    slots = indices[0].long()
    key.flatten(0, 1)[slots[slots >= 0]] = rows[slots >= 0]
    value.flatten(0, 1)[slots[slots >= 0]] = -rows[slots >= 0]
    right = torch.zeros(query.shape, dtype=torch.float64)
    for number in (0, 2):
        own = slice(*_OFFSETS[number : number + 2])
        keys = (pages[_TABLE[number]].flatten(0, 1)[: _KEYS[number]] for pages in (key, value))
        right[own] = _expected(query[own], *keys)
    pairs = (("out", out, right), ("key_cache", given[2], key), ("value_cache", given[3], value))
    return [Comparison(name, ours, exact.double(), _DTYPE) for name, ours, exact in pairs]


def _expected(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    def in_window(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
        distance = i + len(key) - len(query) - j
        return (distance >= 0) & (distance <= _WINDOW)

    operands = [tensor.double().transpose(0, 1)[None] for tensor in (query, key, value)]
    return reference.attend(operands, _DEPTH**-0.5, None, in_window).out[0].transpose(0, 1)


def _row(device: str, route: str, mode: str, obstacle: str | None) -> Check:
    compare = functools.partial(_compare, device, route, mode)
    return Check(f"{route}, {mode}: a step on a paged cache", compare, obstacle)


def cpu_checks(no_compiler: str | None) -> Iterator[Check]:
    for route in VARLEN_ROUTES["cpu"]:
        yield _row("cpu", route.name, EAGER, no_compiler if route.family == "cpp" else None)


def npu_checks() -> Iterator[Check]:
    for mode in (*MODES, ACLGRAPH):
        obstacle = None if mode == ACLGRAPH else npu.why_unavailable(mode)
        for route in VARLEN_ROUTES["npu"]:
            lacks_lengths = route is paged.ROUTE and mode not in (EAGER, TORCHAIR)
            lacks_triton = route.name == TRITON and (mode == TORCHAIR or not triton_is_installed())
            if route is not packed.ROUTE and not (lacks_lengths or lacks_triton):
                yield _row("npu", route.name, mode, obstacle)
    for name, (route, _, _) in paged_trials.TRIALS.items():
        yield Check(f"{route.name}, trial: {name}", functools.partial(_trial, name))


def _trial(name: str) -> list[Comparison]:
    device = torch.device("npu", torch.get_device_module("npu").current_device())
    results = paged_trials.run(name, device, torch.float16, 64, 16)
    return [Comparison(what, ours, right.double(), torch.float16) for what, ours, right in results]

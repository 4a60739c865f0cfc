"""Checks of flex_attention itself: each route in each mode, forward and backward."""

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_npu_ext.attention.block_mask import create_block_mask
from torch_npu_ext.attention.flex import flex_attention
from torch_npu_ext.bench import npu
from torch_npu_ext.cli.check import oracle
from torch_npu_ext.cli.check.oracle import Comparison
from torch_npu_ext.cli.check.outcome import Check
from torch_npu_ext.mods.tracer import Mod

_BATCH, _HEADS, _KV_HEADS, _DEPTH = 2, 4, 2, 32
# Both end inside a block. A dynamic graph runs the second as well.
_LENGTHS = (150, 270)
_NPU_MODES = (
    (npu.EAGER, False),
    (npu.TORCHAIR, False),
    (npu.TORCHAIR, True),
    (npu.INDUCTOR, False),
)


class Case(NamedTuple):
    """Each mod takes the captured tensor first."""

    name: str
    dtype: torch.dtype
    score_mod: Mod | None = None
    mask_mod: Mod | None = None
    captured: tuple[float, ...] = (0,)
    fused_in: tuple[str, ...] = npu.MODES
    has_block_mask: bool = False
    learns: bool = False
    decodes: bool = False


def _padded_documents(ends: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    """Two documents, after three rows that see nothing."""
    return ((q_idx < ends[b]) == (kv_idx < ends[b])) & (q_idx >= 3)


CASES = (
    Case("causal", torch.bfloat16, mask_mod=lambda _, b, h, i, j: i >= j),
    Case("documents", torch.float16, None, _padded_documents, (40, 128), has_block_mask=True),
    Case("decode", torch.float16, None, lambda at, b, h, i, j: j <= at[b], (9, 140), decodes=True),
    Case(
        "ALiBi",
        torch.float16,
        lambda slopes, score, b, h, i, j: score - slopes[h] * (i - j).abs(),
        captured=(0.5, 0.25, 0.125, 0.0625),
        fused_in=(npu.EAGER, npu.INDUCTOR),
    ),
    Case(
        "learned soft-cap",
        torch.float32,
        lambda caps, score, b, h, i, j: caps[h] * torch.tanh(score / caps[h]),
        captured=(1.0, 2.0, 3.0, 4.0),
        fused_in=(),
        learns=True,
    ),
)


def cpu_checks(no_compiler: str | None) -> Iterator[Check]:
    for route, obstacle in (("cpp", no_compiler), ("portable", None)):
        for case in CASES:
            compare = functools.partial(_compare, case, "cpu", route, npu.EAGER, False)
            yield Check(f"{route}, eager: {case.name}", compare, obstacle)


def npu_checks() -> Iterator[Check]:
    for mode, dynamic in _NPU_MODES:
        label = f"{mode} {'dynamic' if dynamic else 'static'}" if mode == npu.TORCHAIR else mode
        for route in ("fused", "portable"):
            for case in CASES:
                if route == "portable" or mode in case.fused_in:
                    compare = functools.partial(_compare, case, "npu", route, mode, dynamic)
                    yield Check(
                        f"{route}, {label}: {case.name}", compare, npu.why_unavailable(mode)
                    )


def _mods(case: Case, captured: Tensor) -> list[Any]:
    def bound(mod: Mod) -> Mod:
        return lambda *arguments: mod(captured, *arguments)

    return [bound(mod) if mod else None for mod in (case.score_mod, case.mask_mod)]


def _compare(case: Case, device: str, route: str, mode: str, dynamic: bool) -> list[Comparison]:
    def attend(query: Tensor, key: Tensor, value: Tensor, captured: Tensor) -> Any:
        score_mod, mask_mod = _mods(case, captured)
        masking = {"mask_mod": mask_mod}
        if case.has_block_mask:
            lengths = (query.shape[2], key.shape[2])
            masking = {"block_mask": create_block_mask(mask_mod, _BATCH, None, *lengths, device)}
        return flex_attention(
            *(query, key, value, score_mod),
            enable_gqa=True,
            return_lse=True,
            kernel_options={"route": route},
            **masking,
        )

    function = npu.in_mode(attend, mode, dynamic)
    return [
        comparison
        for length in (_LENGTHS if dynamic else _LENGTHS[:1])
        for comparison in _compare_at(length, case, function, device)
    ]


def _compare_at(length: int, case: Case, attend: Any, device: str) -> list[Comparison]:
    rows = (_BATCH, _HEADS, 1 if case.decodes else length)
    keys = (_BATCH, _KV_HEADS, length, _DEPTH)
    *operands, grad_out, grad_lse = oracle.random_tensors(
        case.dtype, (*rows, _DEPTH), keys, keys, (*rows, _DEPTH), rows
    )
    inputs = [*operands, torch.tensor(case.captured)]
    ours = [tensor.to(device) for tensor in inputs]
    exact = [*oracle.exact_leaves(operands), inputs[3].double() if case.learns else inputs[3]]
    learned = 0 if case.decodes else 4 if case.learns else 3
    for tensor in (*ours[:learned], *exact[:learned]):
        tensor.requires_grad_()

    actual = list(attend(*ours))
    expected = list(oracle.attend(exact[:3], 1 / math.sqrt(_DEPTH), *_mods(case, exact[3]))[:2])
    for results, leaves in ((actual, ours), (expected, exact)) if learned else ():
        upstream = [grad_out.to(results[0]), grad_lse.to(results[1])]
        results.extend(torch.autograd.grad(results, leaves[:learned], upstream))
    names = ("out", "lse", "dq", "dk", "dv", "the captured tensor's gradient")
    return [Comparison(*row, case.dtype) for row in zip(names, actual, expected, strict=False)]

"""Tries, on the device itself, the uses of the vendor's ops that its documents do not confirm.

Before a process first relies on one, it runs a small fixed problem on that route and on
`portable`. If they disagree, or the vendor's op raises, the route steps aside.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext._warnings import warn_once
from torch_npu_ext.meta.attention.flex_attention import AttentionCall, Upstream, Wanted
from torch_npu_ext.meta.attention.hints import Hints
from torch_npu_ext.meta.attention.routes import Obstacle, Route
from torch_npu_ext.mods.serialization import parse
from torch_npu_ext.mods.tracer import Mod, trace
from torch_npu_ext.npu.job import NpuJob
from torch_npu_ext.npu.routes import alibi, documents, gathered, portable
from torch_npu_ext.npu.targets.eager import EagerTarget, is_capturing
from torch_npu_ext.ops.attention.routes import FLEX

_BATCHES, _HEADS, _KEY_HEADS, _LENGTH, _DEPTH = 2, 4, 2, 200, 64
# Of each result's largest value. It allows for bfloat16, and a wrong layout misses it by far.
_TOLERANCE = 0.05
_RESULTS = ("output", "lse", "query's gradient", "key's gradient", "value's gradient")


def _padded_documents(b: Any, h: Any, i: Any, j: Any) -> Any:
    return ((i + 30 * b) // 70 == (j + 30 * b) // 70) & (i >= j) & (j >= 9 * b)


def _alibi(score: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
    return score + (h - 0.5) * (j - i) / 16


# For each trial: its route, its score mod and its mask mod.
TRIALS: dict[str, tuple[Route, Mod | None, Mod]] = {
    documents.DOCUMENTS: (documents.ROUTE, None, _padded_documents),
    documents.UNSEEN_KEYS: (documents.ROUTE, None, lambda b, h, i, j: (i >= j) & (j < 90 + 60 * b)),
    alibi.SLOPES: (alibi.ROUTE, _alibi, lambda b, h, i, j: i >= j),
    alibi.SLOPES_IN_DOCUMENTS: (alibi.ROUTE, _alibi, _padded_documents),
    gathered.GATHERING: (
        gathered.ROUTE,
        None,
        lambda b, h, i, j: (j // 128 == (i // 128 + b) % 2) & ((i + j) % 3 > 0) & (i != 7),
    ),
}
# Each result's name, its value on the trial's route, and its value on `portable`.
Outcome = list[tuple[str, Tensor, Tensor]]
# What went wrong in each trial that has run, or None.
_failures: dict[Hashable, str | None] = {}


def obstacle(route: Route, job: NpuJob, names: Sequence[str], op: str = FLEX) -> Obstacle | None:
    if names and (job.facts.under_ge or is_capturing()):
        return unless_forced(route, job.requested)
    query = job.call.query
    found = (verdict(op, route, run, name, query.device, query.dtype) for name in names)
    return next(filter(None, found), None)


def unless_forced(route: Route, requested: str) -> Obstacle | None:
    if requested == route.name:
        return None
    reason = "it is unconfirmed in a GE graph or an aclgraph, and cannot be tried there"
    return Obstacle("unconfirmed", reason, f"Force the route {route.name!r} at your own risk.")


def has_run(*trial: Hashable) -> bool:
    return trial in _failures


def verdict(op: str, route: Route, run: Callable[..., Outcome], *trial: Any) -> Obstacle | None:
    """`trial` has the arguments of `run`, and begins with a name."""
    if trial not in _failures:
        _failures[trial] = _failure(functools.partial(run, *trial))
    if _failures[trial] is None:
        return None
    reason = f"its trial of {trial[0]} failed on this device: {_failures[trial]}"
    way_out = "Run `npu-ext doctor --check`, and report what it prints."
    warn_once(f"{op}: not taking {route.name}, because {reason}. {way_out}")
    return Obstacle("trial", reason, way_out)


def _failure(run: Callable[[], Outcome]) -> str | None:
    try:
        results = run()
    except torch.OutOfMemoryError:
        raise  # That says nothing about the route.
    except (RuntimeError, AttributeError) as error:  # The second is an op that a release lacks.
        return f"the vendor's op raised {error!r:.300}"
    for what, ours, right in results:
        largest = float(right.nan_to_num(neginf=0).abs().max())
        if not torch.allclose(ours, right, rtol=0, atol=_TOLERANCE * largest):
            return f"the {what} is wrong"
    return None


def run(name: str, device: torch.device, dtype: torch.dtype) -> Outcome:
    route, score_mod, mask_mod = TRIALS[name]
    generator = torch.Generator().manual_seed(0)
    query, grad_out, key, value = (
        torch.randn(_BATCHES, heads, _LENGTH, _DEPTH, generator=generator, device="cpu")
        .to(dtype)
        .to(device)
        for heads in (_HEADS, _HEADS, _KEY_HEADS, _KEY_HEADS)
    )
    mods, captures = trace(score_mod, mask_mod, torch.float32, device)
    call = AttentionCall(query, key, value, parse(mods), captures, None, _DEPTH**-0.5)
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        actual, expected = (results_of(each, call, grad_out) for each in (route, portable.ROUTE))
    return list(zip(_RESULTS, actual, expected, strict=True))


def results_of(route: Route, call: AttentionCall, grad_out: Tensor) -> list[Tensor]:
    job = NpuJob(
        target=EagerTarget(call.query.device),
        known=call,
        call=call,
        hints=Hints(no_lse_grad=True),
        under_ge=False,
        may_read_host=True,
        requested=route.name,
    )
    plan = route.plan(job)
    assert route.backward is not None
    out, lse, row_max, row_sum = route.forward(job, plan)
    upstream = Upstream(grad_out, torch.zeros_like(lse), out, row_max, row_sum)
    gradients = route.backward(job, plan, upstream, Wanted(True, True, True, ()))
    return [result.cpu().float() for result in (out, lse, *gradients[:3])]

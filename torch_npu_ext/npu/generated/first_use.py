"""Runs generated kernels, and compares each new build with `portable` on a corner of its call.

No check without a device can see a wrong build, and users of Ascend's compiler report some. So the
corner is cut from the results of the real launch, not from a smaller one.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu_ext._warnings import warn_once
from torch_npu_ext.meta.attention.flex_attention import Upstream
from torch_npu_ext.meta.attention.routes import TRITON, Obstacle
from torch_npu_ext.npu.targets.eager import is_capturing
from torch_npu_ext.triton import launch
from torch_npu_ext.triton.launch import BuildFailed, Launch
from torch_npu_ext.triton.passes import Problem
from torch_npu_ext.triton.source import render_source
from torch_npu_ext.triton.spec import MAX_DEPTH, KernelSpec

# Of each result's largest value. It allows for bfloat16.
_TOLERANCE = 0.05
_WAY_OUT = "Run `npu-ext doctor --check`, and report what it prints."
_FLOAT16 = torch.finfo(torch.float16)
# Some results are always 0, so a build is also trusted after this many corners that showed little.
_MOST_COMPARISONS = 8
_comparisons: Counter[Hashable] = Counter()
# What went wrong, by the source of the kernels.
_failures: dict[str, str] = {}


class Corner(NamedTuple):
    """A part of a result. An error up to `noise` may come from rounding, however small that is."""

    name: str
    ours: Tensor
    portable: Tensor
    noise: float = 1e-4
    may_overflow: bool = False


class Sizes(NamedTuple):
    """The largest finite values that backward gets, and the most terms in one of its sums."""

    query: float
    key: float
    grad_out: float
    grad_scores: float
    scale: float
    terms: int

    @classmethod
    def of(cls, problem: Problem, upstream: Upstream) -> "Sizes":
        query, key, value, grad_out, grad_lse = map(_largest, (*problem.qkv, *upstream[:2]))
        terms = max(tensor[..., 0].numel() for tensor in problem.qkv)
        return cls(query, key, grad_out, grad_out * value + grad_lse, abs(problem.scale), terms)


def gradient_corner(position: int, ours: Tensor, portable: Tensor, sizes: Sizes) -> Corner:
    """`position` is 0 for the query, 1 for the key and 2 for the value."""
    factor = (sizes.key, sizes.query, 1)[position]
    # Sums cancel, so their errors follow the size of their terms.
    noise = 5e-5 * factor * (sizes.grad_out if position == 2 else sizes.grad_scores)
    is_half = ours.dtype is torch.float16
    if is_half:  # Each term may be rounded to the smallest float16.
        noise += _FLOAT16.tiny * _FLOAT16.eps * (1 + factor * sizes.scale * sizes.terms**0.5)
    may_overflow = (
        is_half and max(2 * MAX_DEPTH * sizes.grad_scores, 2 * _largest(portable)) > _FLOAT16.max
    )
    name = ("query", "key", "value")[position]
    return Corner(f"{name}'s gradient", ours, portable, noise, may_overflow)


class KernelRefused(RuntimeError):
    """The forced `triton` route could not build a kernel, or built a wrong one."""


def known_failure(spec: KernelSpec) -> Obstacle | None:
    reason = _failures.get(render_source(spec))
    return None if reason is None else Obstacle("trial", reason, _WAY_OUT)


def _largest(tensor: Tensor) -> float:
    return float(tensor.abs().nan_to_num(0, 0).max()) if tensor.numel() else 0.0


def serve(
    op: str,
    requested: str,
    launches: Sequence[Launch],
    corners: Callable[[], Sequence[Corner]],
    signal: Tensor,
    raise_faults: Callable[[], None] = lambda: None,
) -> bool:
    """Whether the results may be used. If not, the caller takes `portable`.

    A comparison does not count while `signal` is all zeros, as in a warm-up, or is not finite.
    """
    new = [each.identity for each in launches if _comparisons[each.identity] < _MOST_COMPARISONS]
    spec, is_forced = launches[0].spec, requested == TRITON
    if new and is_capturing() and not is_forced:
        warn_once(
            f"{op}: not taking triton in this aclgraph, because its kernel has not been compared "
            "with portable. Run the call on real values before the capture. If you did, eager "
            "chose another kernel by what it read of the mask or the lengths: force the route."
        )
        return False
    programs = torch.get_device_module("npu").get_device_properties(signal.device).cube_core_num
    try:
        # Triton launches on the current device, whichever one the tensors are on.
        with torch.get_device_module("npu").device(signal.device):
            for each in launches:
                launch.run(each, programs)
    except BuildFailed as error:
        return _step_aside(op, spec, is_forced, str(error), error)
    raise_faults()
    if not new or is_capturing():
        return True
    with torch.autocast(signal.device.type, enabled=False):
        parts, is_finite = corners(), bool(signal.isfinite().all())
    for name, ours, right, noise, may_overflow in parts:
        ours, right = ours.cpu().float(), right.cpu().float()
        # A NaN in a hidden value reaches `portable` through a weight of 0, and may be skipped here.
        counts = ~right.isnan() & (right != torch.inf)
        if (may_overflow or not is_finite) and (ours.isfinite() < right.isfinite()).any():
            return False  # A GradScaler's first steps overflow float16, which is no fault of ours.
        allowed = _TOLERANCE * _largest(right) + noise
        if not torch.allclose(ours[counts], right[counts], rtol=0, atol=allowed):
            reason = f"on this device the {name} of its kernel differs from portable's"
            return _step_aside(op, spec, is_forced, reason)
    if is_finite and signal.any():
        shows_much = all(_largest(part.portable) > part.noise for part in parts)
        _comparisons.update(dict.fromkeys(new, _MOST_COMPARISONS if shows_much else 1))
    return True


def _step_aside(
    op: str, spec: KernelSpec, is_forced: bool, reason: str, cause: Exception | None = None
) -> bool:
    _failures[render_source(spec)] = reason
    where = f"Its source is {launch.source_file(spec)}. {_WAY_OUT}"
    if is_forced:
        raise KernelRefused(f"{op}: the triton route is forced, but {reason}. {where}") from cause
    warn_once(f"{op}: not taking triton, because {reason}. {where}")
    return False

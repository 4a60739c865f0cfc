"""Runs generated kernels, and compares each new build with `portable` on a corner of its call.

No check without a device can see a wrong build, and users of Ascend's compiler report some. So the
corner is cut from the results of the real launch, not from a smaller one.
"""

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
from torch_npu_ext.triton.source import render_source
from torch_npu_ext.triton.spec import KernelSpec

# Of each result's largest value. It allows for bfloat16.
_TOLERANCE = 0.05
_WAY_OUT = "Run `npu-ext doctor --check`, and report what it prints."
_compared: set[Hashable] = set()
# What went wrong, by the source of the kernels.
_failures: dict[str, str] = {}


class Corner(NamedTuple):
    """A part of a result. Values below `noise` may be the rounding errors of sums that cancel."""

    name: str
    ours: Tensor
    portable: Tensor
    noise: float = 1e-3


class KernelRefused(RuntimeError):
    """The forced `triton` route could not build a kernel, or built a wrong one."""


def known_failure(spec: KernelSpec) -> Obstacle | None:
    reason = _failures.get(render_source(spec))
    return None if reason is None else Obstacle("trial", reason, _WAY_OUT)


def noise_of_gradients(qkv: Sequence[Tensor], upstream: Upstream) -> tuple[float, float, float]:
    tensors = (*qkv, upstream.grad_out, upstream.grad_lse)
    query, key, value, grad_out, grad_lse = (_largest(tensor) for tensor in tensors)
    of_scores = 1e-3 * (grad_out * value + grad_lse)
    return of_scores * key, of_scores * query, 1e-3 * grad_out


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

    While `signal` is all zeros, as in a warm-up, a comparison shows too little to count.
    """
    new = [identity for each in launches if (identity := each.identity) not in _compared]
    spec, is_forced = launches[0].spec, requested == TRITON
    if new and is_capturing() and not is_forced:
        warn_once(
            f"{op}: not taking triton in this aclgraph, because its kernel has not been compared "
            "with portable. Run the call on real values before the capture, or force the route."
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
        parts = corners()
    for name, ours, right, noise in parts:
        # A NaN in a hidden value reaches `portable` through a weight of 0, and may be skipped here.
        ours, right, is_half = ours.cpu().float(), right.cpu().float(), ours.dtype is torch.float16
        counts = ~right.isnan() & (right != torch.inf)
        if is_half and "gradient" in name and not ours[counts].isfinite().all():
            return False  # A GradScaler's first steps overflow float16, which is no fault of ours.
        allowed = _TOLERANCE * max(_largest(right), noise)
        if not torch.allclose(ours[counts], right[counts], rtol=0, atol=allowed):
            reason = f"on this device the {name} of its kernel differs from portable's"
            return _step_aside(op, spec, is_forced, reason)
    if signal.any():
        _compared.update(new)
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

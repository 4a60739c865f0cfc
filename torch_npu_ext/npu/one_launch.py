"""The routes that make one launch of the training op each way differ only in their plans."""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch_npu_ext.meta.attention.flex_attention import Gradients, Results, Upstream, Wanted
from torch_npu_ext.meta.attention.routes import FUSED, VENDOR_FEATURES, Obstacle, Route
from torch_npu_ext.npu import vendor_attention as vendor
from torch_npu_ext.npu.budget import budget_bytes
from torch_npu_ext.npu.job import NpuJob
from torch_npu_ext.npu.targets.interface import Masking, is_static


class OneLaunch(NamedTuple):
    """`masking` makes its arrays only when the route runs.

    `trials` names what the launch takes on trust. ops/attention/trials.py tests each on the device.
    `count_laid_out` counts all pairs of the launch, if it has a layout and so fewer than the call.
    """

    description: str
    masking: Callable[[], Masking]
    count_pairs: Callable[[], int]
    trials: tuple[str, ...] = ()
    count_laid_out: Callable[[], int] | None = None

    @property
    def reason(self) -> str:
        return f"one launch of the vendor's attention, with {self.description}"


def _forward(job: NpuJob, plan: OneLaunch) -> Results:
    return job.forward([job.whole()], lambda strip: vendor.attend(job, strip, plan.masking()))


def _backward(job: NpuJob, plan: OneLaunch, upstream: Upstream, wanted: Wanted) -> Gradients:
    return job.backward(
        [job.whole()], lambda strip: vendor.pull_back(job, strip, plan.masking(), upstream), wanted
    )


def within_budget(job: NpuJob, launch: OneLaunch | Obstacle) -> OneLaunch | Obstacle:
    if isinstance(launch, Obstacle) or not job.call.dropout:
        return launch
    pairs = launch.count_laid_out() if launch.count_laid_out else math.prod(job.call.extents)
    if is_static(pairs) and vendor.dropout_bytes(job.facts, pairs) > budget_bytes():
        return vendor.not_this_route("budget", "dropout's bits are larger than the budget")
    return launch


def route(
    name: str, plan: Callable[[NpuJob], OneLaunch | Obstacle], takes_bias: bool = False
) -> Route:
    """`plan` is only asked about calls that the vendor's op can take."""

    def checked_plan(job: NpuJob) -> OneLaunch | Obstacle:
        if obstacle := vendor.obstacle(job.facts):
            return obstacle
        if vendor.has_bias(job.facts) and not takes_bias:
            return vendor.not_this_route("bias", "score_mod adds a bias")
        return within_budget(job, plan(job))

    return Route(
        name=name,
        family=FUSED,
        accepts=VENDOR_FEATURES,
        plan=checked_plan,
        forward=_forward,
        backward=_backward,
        count_pairs=lambda job, plan: plan.count_pairs(),
    )

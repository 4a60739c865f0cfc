"""The routes that make one launch of the training op each way differ only in their plans."""

from collections.abc import Callable
from typing import NamedTuple

from torch_npu_ext.meta.attention.flex_attention import Gradients, Results, Upstream, Wanted
from torch_npu_ext.meta.attention.routes import FUSED, ROW_MAX, Obstacle, Route
from torch_npu_ext.npu import vendor_attention as vendor
from torch_npu_ext.npu.job import NpuJob
from torch_npu_ext.npu.targets.interface import Masking


class OneLaunch(NamedTuple):
    """`masking` makes its arrays only when the route runs.

    `trials` names what the launch takes on trust. ops/attention/trials.py tests each on the device.
    """

    description: str
    masking: Callable[[], Masking]
    count_pairs: Callable[[], int]
    trials: tuple[str, ...] = ()

    @property
    def reason(self) -> str:
        return f"one launch of the vendor's attention, with {self.description}"


def _forward(job: NpuJob, plan: OneLaunch) -> Results:
    return job.forward([job.whole()], lambda strip: vendor.attend(job, strip, plan.masking()))


def _backward(job: NpuJob, plan: OneLaunch, upstream: Upstream, wanted: Wanted) -> Gradients:
    return job.backward(
        [job.whole()], lambda strip: vendor.pull_back(job, strip, plan.masking(), upstream), wanted
    )


def route(
    name: str, plan: Callable[[NpuJob], OneLaunch | Obstacle], takes_bias: bool = False
) -> Route:
    """`plan` is only asked about calls that the vendor's op can take."""

    def checked_plan(job: NpuJob) -> OneLaunch | Obstacle:
        if obstacle := vendor.obstacle(job.facts):
            return obstacle
        if vendor.has_bias(job.facts) and not takes_bias:
            return vendor.not_this_route("bias", "score_mod adds a bias")
        return plan(job)

    return Route(
        name=name,
        family=FUSED,
        accepts=frozenset({ROW_MAX.cause}),
        plan=checked_plan,
        forward=_forward,
        backward=_backward,
        count_pairs=lambda job, plan: plan.count_pairs(),
    )

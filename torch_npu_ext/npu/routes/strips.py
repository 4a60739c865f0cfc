"""`fused_strips`: any mask and any bias, in a launch of the vendor's attention for each strip."""

from torch_npu_ext.meta.attention.flex_attention import Gradients, Results, Upstream, Wanted
from torch_npu_ext.meta.attention.routes import FUSED, ROW_MAX, Obstacle, Plan, Route
from torch_npu_ext.npu import vendor_attention as vendor
from torch_npu_ext.npu.job import NpuJob, RowResults, StripGradients
from torch_npu_ext.npu.pairs import Strip


def plan(job: NpuJob) -> Plan | Obstacle:
    if obstacle := vendor.obstacle(job.facts):
        return obstacle
    if vendor.has_bias(job.facts):
        return Plan("the vendor's attention in float32, on strips of queries with their bias")
    return Plan("the vendor's attention, on strips of queries with their mask")


def _strips(job: NpuJob) -> list[Strip]:
    return job.strips(per_head=job.facts.mask_differs_by_head or vendor.has_bias(job.facts))


def forward(job: NpuJob, plan: Plan) -> Results:
    def attend(strip: Strip) -> RowResults:
        return vendor.attend(job, strip, vendor.explicit_masking(job, strip))

    return job.forward(_strips(job), attend)


def backward(job: NpuJob, plan: Plan, upstream: Upstream, wanted: Wanted) -> Gradients:
    def pull_back(strip: Strip) -> StripGradients:
        return vendor.pull_back(job, strip, vendor.explicit_masking(job, strip), upstream)

    return job.backward(_strips(job), pull_back, wanted)


ROUTE = Route(
    name="fused_strips",
    family=FUSED,
    accepts=frozenset({ROW_MAX.cause}),
    plan=plan,
    forward=forward,
    backward=backward,
    count_pairs=lambda job, plan: job.count_pairs(_strips(job)),
)

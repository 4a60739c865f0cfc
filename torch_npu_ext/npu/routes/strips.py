"""`fused_strips`: any mask and any bias, whole or in as few strips as the budget allows."""

import torch

from torch_npu_ext.meta.attention.flex_attention import Gradients, Results, Upstream, Wanted
from torch_npu_ext.meta.attention.routes import FUSED, VENDOR_FEATURES, Obstacle, Plan, Route
from torch_npu_ext.npu import budget, prices, strips
from torch_npu_ext.npu import vendor_attention as vendor
from torch_npu_ext.npu.facts import Facts
from torch_npu_ext.npu.job import NpuJob, RowResults, StripGradients
from torch_npu_ext.npu.pairs import Strip
from torch_npu_ext.npu.targets.interface import Masking, is_static

# For both ways: evaluating a strip's mask, picking its keys and adding up their gradients.
_LAUNCHES_PER_STRIP = 40


def obstacle(facts: Facts) -> Obstacle | None:
    if (found := vendor.obstacle(facts)) is None and vendor.has_bias(facts) and facts.under_ge:
        reason = "under GE the vendor's op would round the bias to 16 bits"
        return Obstacle("bias", reason, "Run this call in eager or under Inductor.")
    return found


def plan(job: NpuJob) -> Plan | Obstacle:
    if found := obstacle(job.facts):
        return found
    what = "bias, in float32" if vendor.has_bias(job.facts) else "mask"
    if (count := len(_strips(job))) == 1:
        return Plan(f"one launch of the vendor's attention, with the whole {what}")
    return Plan(f"the vendor's attention on {count} strips of queries, each with its {what}")


def _strips(job: NpuJob) -> list[Strip]:
    facts, extents = job.facts, job.call.extents
    width = vendor.mask_bytes_per_pair(facts)
    if facts.mods.score and vendor.has_bias(facts):
        # The op takes a bias for each head. Pairs that it hides give the mask that many planes too.
        varies_with = facts.mods.score.varies_with | facts.mask_varies_with | {"head"}
        varies_with |= {"batch"} if facts.folds_batch else set()
        width = max(
            torch.float32.itemsize * budget.planes(varies_with, extents),
            budget.planes(varies_with | {"batch"}, extents),
            budget.bytes_per_pair(facts.mods.score, extents),
        )
    if is_static(width, *extents[:2]):
        width = max(width, vendor.dropout_bytes(facts, extents[0] * extents[1]))
    return strips.cut(job, width)


def _masking(job: NpuJob, strip: Strip) -> Masking:
    masking = vendor.masking_with_bias if vendor.has_bias(job.facts) else vendor.explicit_masking
    return masking(job, strip)


def price(job: NpuJob) -> float:
    parts = _strips(job)
    attention = prices.masked_attention(job.count_pairs(parts), job.call.query.shape[3], len(parts))
    return attention + (len(parts) - 1) * _LAUNCHES_PER_STRIP * prices.LAUNCH


def forward(job: NpuJob, plan: Plan) -> Results:
    def attend(strip: Strip) -> RowResults:
        return vendor.attend(job, strip, _masking(job, strip))

    return job.forward(_strips(job), attend)


def backward(job: NpuJob, plan: Plan, upstream: Upstream, wanted: Wanted) -> Gradients:
    def pull_back(strip: Strip) -> StripGradients:
        return vendor.pull_back(job, strip, _masking(job, strip), upstream)

    return job.backward(_strips(job), pull_back, wanted)


ROUTE = Route(
    name="fused_strips",
    family=FUSED,
    accepts=VENDOR_FEATURES,
    plan=plan,
    forward=forward,
    backward=backward,
    count_pairs=lambda job, plan: job.count_pairs(_strips(job)),
)

"""`fused_decode`: one query for each head, in one launch of the vendor's inference op."""

from typing import NamedTuple

import torch

from torch_npu_ext.compat.tracing import known_true
from torch_npu_ext.meta.attention.flex_attention import Results
from torch_npu_ext.meta.attention.routes import FUSED, NARROW_KEYS, Obstacle, Route
from torch_npu_ext.npu import strips
from torch_npu_ext.npu import vendor_attention as vendor
from torch_npu_ext.npu.facts import Facts
from torch_npu_ext.npu.job import NpuJob, RowResults
from torch_npu_ext.npu.pairs import Strip
from torch_npu_ext.npu.shared_keys import fitted_to_batch, unfolded
from torch_npu_ext.npu.targets.interface import Masking

_MAX_GROUP, _MAX_BATCH, _MAX_KEYS = 64, 65536, 262144


class DecodePlan(NamedTuple):
    """With one query the op ignores its sparse modes, so any mask has to be explicit."""

    has_mask: bool

    @property
    def reason(self) -> str:
        mask = "its mask" if self.has_mask else "no mask"
        return f"one launch of the vendor's inference op, with {mask}"


def plan(job: NpuJob) -> DecodePlan | Obstacle:
    if obstacle := vendor.obstacle(job.facts) or _own_obstacle(job.facts):
        return obstacle
    bands = job.facts.bands
    return DecodePlan(has_mask=bands is None or not all(band.shows_all for band in bands))


def _own_obstacle(facts: Facts) -> Obstacle | None:
    call = facts.call
    batches, heads, queries, keys = call.extents
    depth = call.query.shape[3]
    if not known_true(queries == 1):
        return vendor.not_this_route("queries", "there is more than one query")
    if vendor.has_bias(facts):
        return vendor.not_this_route("bias", "score_mod adds a bias")
    if "head" in facts.mask_varies_with:
        return vendor.not_this_route("mask", "the mask may differ between heads")
    if call.query.dtype is torch.float32:
        return vendor.not_this_route("dtype", "the inference op has no float32")
    if depth != call.value.shape[3] or depth % 16:
        return vendor.not_this_route("size", "the head dims are not one multiple of 16")
    if heads > _MAX_GROUP * call.key.shape[1] or batches > _MAX_BATCH or keys > _MAX_KEYS:
        reason = (
            f"the inference op takes at most {_MAX_GROUP} heads for each key head, "
            f"{_MAX_BATCH} batch entries and {_MAX_KEYS} keys"
        )
        return vendor.not_this_route("size", reason)
    return None


def _strip(job: NpuJob, plan: DecodePlan) -> Strip:
    if not plan.has_mask:
        return job.whole()
    (seen,) = strips.cut(job, vendor.mask_bytes_per_pair(job.facts))
    return seen


def forward(job: NpuJob, plan: DecodePlan) -> Results:
    def attend(strip: Strip) -> RowResults:
        masking = vendor.explicit_masking(job, strip) if plan.has_mask else Masking()
        if (hidden := masking.hidden) is not None:
            # With one query, the op may refuse a mask that the batch shares.
            masking = masking._replace(hidden=hidden.expand(job.call.extents[0], *hidden.shape[1:]))
        launch = vendor.operands(job, strip, masking)
        results = job.target.decode(fitted_to_batch(job.facts, launch))
        out, lse = (unfolded(job.facts, result, launch) for result in results)
        # The op gives no maximum. lse with a sum of 1 stands for the same weights.
        ones = job.target.full(lse.shape, 1, torch.float32)
        return vendor.as_flex(job, RowResults(out=out, row_max=lse, row_sum=ones), masking)

    return job.forward([_strip(job, plan)], attend)


ROUTE = Route(
    name="fused_decode",
    family=FUSED,
    accepts=frozenset({NARROW_KEYS.cause}),
    plan=plan,
    forward=forward,
    backward=None,
    count_pairs=lambda job, plan: job.count_pairs([_strip(job, plan)]),
)

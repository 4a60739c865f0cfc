"""`fused_band`: no mask or a band, in one launch each way, by the vendor's sparse modes."""

from typing import Any, NamedTuple

import torch

from torch_npu_ext.compat.tracing import fixed_value, known_true
from torch_npu_ext.meta.attention.flex_attention import Gradients, Results, Upstream, Wanted
from torch_npu_ext.meta.attention.routes import FUSED, ROW_MAX, Obstacle, Route
from torch_npu_ext.mods.bands import Band
from torch_npu_ext.npu import vendor_attention as vendor
from torch_npu_ext.npu.job import NpuJob
from torch_npu_ext.npu.targets.interface import ANY_DISTANCE, Masking

_NO_MASK, _TOP_LEFT, _BOTTOM_RIGHT, _BAND, _PREFIX = 0, 2, 3, 4, 6
_MODE_NAMES = {
    _NO_MASK: "no mask",
    _TOP_LEFT: "its causal mode",
    _BOTTOM_RIGHT: "its causal mode, aligned to the last key",
    _BAND: "its band mode",
    _PREFIX: "its prefix mode",
}
_MAX_PREFIXES = 32


class BandPlan(NamedTuple):
    bands: list[Band]
    masking: Masking  # Its arrays are made only when the route runs.
    has_empty_rows: bool

    @property
    def reason(self) -> str:
        mode = _MODE_NAMES[self.masking.sparse_mode]
        return f"one launch of the vendor's attention, with {mode}"


def plan(job: NpuJob) -> BandPlan | Obstacle:
    facts = job.facts
    batches, _, queries, keys = facts.call.extents
    if obstacle := vendor.obstacle(facts):
        return obstacle
    if vendor.has_bias(facts):
        return Obstacle("bias", "score_mod adds a bias", "Another fused route serves such calls.")
    if (bands := facts.bands) is None:
        way_out = "Pass the band as mask_mod=, with Python ints as its bounds."
        return Obstacle("mask", "the mask is not proved to be a band", way_out)
    if (masking := _sparse_mode(bands, batches, queries, keys)) is None:
        reason = "none of the vendor's sparse modes gives this band"
        return Obstacle("sparse_mode", reason, "Another fused route serves such calls.")
    if masking.sparse_mode != _NO_MASK and facts.folds_batch:
        reason = "a sparse mode would need a copy of the shared keys for each batch entry"
        return Obstacle("sparse_mode", reason, "Another fused route serves such calls.")
    if masking.sparse_mode != _NO_MASK:
        masking = masking._replace(extra_keys=fixed_value(keys - queries))
    every_row_sees = all(
        (high is None or known_true(high >= 0))
        and (low is None or known_true(low <= keys - queries))
        for low, high, _ in bands
    )
    return BandPlan(bands=bands, masking=masking, has_empty_rows=not every_row_sees)


def _sparse_mode(bands: list[Band], batches: Any, queries: Any, keys: Any) -> Masking | None:
    """The vendor's mode for these bands. Every mode but _TOP_LEFT is aligned to the last key.

    GE takes the bounds as attributes. Fixing a symbol for one would compile the graph anew for each
    of its values, so a bound that is not already fixed has no mode.
    """
    low, high, prefix = bands[0]
    has_prefix = len(bands) > 1 or prefix is not None
    if not has_prefix and low is None and high is None:
        return Masking()
    if not has_prefix and low is None and known_true(high == 0):
        return Masking(sparse_mode=_TOP_LEFT)
    # The two lengths of self-attention may be separate symbols. Comparing them adds a guard.
    offset = 0 if queries == keys else keys - queries
    if has_prefix:
        prefixes = [_prefix_length(band, offset, keys) for band in bands]
        is_allowed = known_true(offset >= 0) and None not in prefixes and batches <= _MAX_PREFIXES
        return Masking(sparse_mode=_PREFIX, prefixes=prefixes) if is_allowed else None
    if low is None and known_true(high == offset):
        return Masking(sparse_mode=_BOTTOM_RIGHT, next_tokens=0)
    before = ANY_DISTANCE if low is None else fixed_value(offset - low)
    after = ANY_DISTANCE if high is None else fixed_value(high - offset)
    if before is None or after is None or before + after < 0:
        return None
    # The vendor refuses a band that holds no pair.
    if not (known_true(before > -queries) and known_true(after > -keys)):
        return None
    # The vendor's backward adds the two as int32, and stops skipping keys if that overflows.
    reach = max(fixed_value(length) or vendor.MAX_LENGTH for length in (queries, keys))
    before, after = min(before, reach), min(after, reach)
    return Masking(sparse_mode=_BAND, pre_tokens=before, next_tokens=after)


def _prefix_length(band: Band, offset: Any, keys: Any) -> Any:
    if band.low is not None:
        return None
    if band.high is None:
        return fixed_value(keys)
    prefix = fixed_value(offset if band.prefix is None else band.prefix)
    fits = prefix is not None and known_true(band.high == offset) and offset <= prefix <= keys
    return prefix if fits else None


def _masking(job: NpuJob, plan: BandPlan) -> Masking:
    masking = plan.masking
    if masking.sparse_mode == _NO_MASK:
        return masking
    masking = masking._replace(hidden=job.target.compressed_mask(masking.prefixes is not None))
    if not plan.has_empty_rows:
        return masking
    _, _, queries, keys = job.call.extents
    diagonal = job.target.arange(keys - queries, queries).reshape(queries, 1)
    ends_too_soon = diagonal + masking.next_tokens < 0
    starts_too_late = diagonal - masking.pre_tokens >= keys
    return masking._replace(empty_rows=ends_too_soon | starts_too_late)


def forward(job: NpuJob, plan: BandPlan) -> Results:
    return job.forward([job.whole()], lambda strip: vendor.attend(job, strip, _masking(job, plan)))


def backward(job: NpuJob, plan: BandPlan, upstream: Upstream, wanted: Wanted) -> Gradients:
    masking = _masking(job, plan)
    return job.backward(
        [job.whole()], lambda strip: vendor.pull_back(job, strip, masking, upstream), wanted
    )


def count_pairs(job: NpuJob, plan: BandPlan) -> int:
    batches, heads, queries, keys = job.call.extents
    rows, pairs = torch.arange(queries, device="cpu"), 0
    for low, high, prefix in plan.bands:
        first = (rows + (-queries if low is None else low)).clamp(0, keys)
        stop = (rows + (keys if high is None else high + 1)).clamp(prefix or 0, keys)
        pairs += int((stop - first).clamp(min=0).sum())
    return pairs * heads * (batches // len(plan.bands))


ROUTE = Route(
    name="fused_band",
    family=FUSED,
    accepts=frozenset({ROW_MAX.cause}),
    plan=plan,
    forward=forward,
    backward=backward,
    count_pairs=count_pairs,
)

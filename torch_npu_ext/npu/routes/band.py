"""`fused_band`: no mask or a band, in one launch each way, by the vendor's sparse modes."""

from typing import Any

from torch_npu_ext.compat.tracing import fixed_value, known_true
from torch_npu_ext.meta.attention.routes import Obstacle
from torch_npu_ext.mods.bands import Band
from torch_npu_ext.mods.runs import of_bands
from torch_npu_ext.npu import one_launch
from torch_npu_ext.npu import vendor_attention as vendor
from torch_npu_ext.npu.job import NpuJob
from torch_npu_ext.npu.one_launch import OneLaunch
from torch_npu_ext.npu.targets.interface import (
    ANY_DISTANCE,
    BAND,
    BOTTOM_RIGHT,
    PREFIX,
    TOP_LEFT,
    WHOLE_MASK,
    Masking,
)

MODE_NAMES = {
    WHOLE_MASK: "no mask",
    TOP_LEFT: "its causal mode",
    BOTTOM_RIGHT: "its causal mode, aligned to the last key",
    BAND: "its band mode",
    PREFIX: "its prefix mode",
}
_MAX_PREFIXES = 32


def plan(job: NpuJob) -> OneLaunch | Obstacle:
    facts = job.facts
    batches, _, queries, keys = facts.call.extents
    if (bands := facts.bands) is None:
        way_out = "Pass the band as mask_mod=, with Python ints as its bounds."
        return Obstacle("mask", "the mask is not proved to be a band", way_out)
    if (masking := _sparse_mode(bands, batches, queries, keys)) is None:
        reason = "none of the vendor's sparse modes gives this band"
        return vendor.not_this_route("sparse_mode", reason)
    if masking.sparse_mode != WHOLE_MASK and facts.folds_batch:
        reason = "a sparse mode would need a copy of the shared keys for each batch entry"
        return vendor.not_this_route("sparse_mode", reason)
    if masking.sparse_mode != WHOLE_MASK:
        masking = masking._replace(extra_keys=fixed_value(keys - queries))
    every_row_sees = all(
        (high is None or known_true(high >= 0))
        and (low is None or known_true(low <= keys - queries))
        for low, high, _ in bands
    )
    return OneLaunch(
        description=MODE_NAMES[masking.sparse_mode],
        masking=lambda: _with_arrays(job, masking, every_row_sees),
        count_pairs=lambda: _count_pairs(job, bands),
    )


def _sparse_mode(bands: list[Band], batches: Any, queries: Any, keys: Any) -> Masking | None:
    """The vendor's mode for these bands. Every mode but TOP_LEFT is aligned to the last key.

    GE takes the bounds as attributes. Fixing a symbol for one would compile the graph anew for each
    of its values, so a bound that is not already fixed has no mode.
    """
    low, high, prefix = bands[0]
    has_prefix = len(bands) > 1 or prefix is not None
    if not has_prefix and low is None and high is None:
        return Masking()
    if not has_prefix and low is None and known_true(high == 0):
        return Masking(sparse_mode=TOP_LEFT)
    # The two lengths of self-attention may be separate symbols. Comparing them adds a guard.
    offset = 0 if queries == keys else keys - queries
    if has_prefix:
        prefixes = [_prefix_length(band, offset, keys) for band in bands]
        is_allowed = known_true(offset >= 0) and None not in prefixes and batches <= _MAX_PREFIXES
        return Masking(sparse_mode=PREFIX, prefixes=prefixes) if is_allowed else None
    if low is None and known_true(high == offset):
        return Masking(sparse_mode=BOTTOM_RIGHT, next_tokens=0)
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
    return Masking(sparse_mode=BAND, pre_tokens=before, next_tokens=after)


def _prefix_length(band: Band, offset: Any, keys: Any) -> Any:
    if band.low is not None:
        return None
    if band.high is None:
        return fixed_value(keys)
    prefix = fixed_value(offset if band.prefix is None else band.prefix)
    fits = prefix is not None and known_true(band.high == offset) and offset <= prefix <= keys
    return prefix if fits else None


def _with_arrays(job: NpuJob, masking: Masking, every_row_sees: bool) -> Masking:
    if masking.sparse_mode == WHOLE_MASK:
        return masking
    masking = masking._replace(hidden=job.target.compressed_mask(masking.prefixes is not None))
    if every_row_sees:
        return masking
    _, _, queries, keys = job.call.extents
    diagonal = job.target.arange(keys - queries, queries).reshape(queries, 1)
    ends_too_soon = diagonal + masking.next_tokens < 0
    starts_too_late = diagonal - masking.pre_tokens >= keys
    return masking._replace(empty_rows=ends_too_soon | starts_too_late)


def _count_pairs(job: NpuJob, bands: list[Band]) -> int:
    batches, heads, queries, keys = job.call.extents
    first, stop = of_bands(bands, queries, keys)
    return int((stop - first).sum()) * heads * (batches // len(bands))


ROUTE = one_launch.route("fused_band", plan)

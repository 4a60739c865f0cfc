"""`fused_gathered`: a very sparse mask in one launch, with each block of queries' own keys."""

import math

import torch
from torch import Tensor

from torch_npu_ext.meta.attention.flex_attention import shares_keys
from torch_npu_ext.meta.attention.routes import Obstacle
from torch_npu_ext.npu import budget, one_launch, prices
from torch_npu_ext.npu import vendor_attention as vendor
from torch_npu_ext.npu.gathering import Gathering, Positions
from torch_npu_ext.npu.job import NpuJob
from torch_npu_ext.npu.occupancy import BLOCK, grid_of, occupancy
from torch_npu_ext.npu.one_launch import OneLaunch
from torch_npu_ext.npu.routes import strips
from torch_npu_ext.npu.targets.interface import Masking

NAME, GATHERING = "fused_gathered", "gathering"
# Beyond the budget, the copies of the keys may still be this many times the keys: that is linear.
_MAX_COPIES = 8
# For both ways: the launches that gather and scatter, and how often they move a gathered element,
# in bytes. It is picked twice, and its gradient is widened to float32 and added up.
_LAUNCHES, _BYTES_MOVED = 24, 2 * 4 + 6 + 12


def plan(job: NpuJob) -> OneLaunch | Obstacle:
    call, facts = job.call, job.facts
    if not facts.may_read_host:
        reason = "the lists of keys are made on the host, which a graph may not read"
        return vendor.not_this_route("graph", reason)
    if shares_keys(call.query, call.key):
        return vendor.not_this_route("shared_keys", "the batch shares its keys")
    by_price = job.requested != NAME
    too_dear = vendor.not_this_route("price", "gathering would cost more than it saves")
    # This spares a short call the scan of its mask.
    whole = prices.masked_attention(math.prod(call.extents), call.query.shape[3])
    if by_price and whole <= _price(job, longest=BLOCK):
        return too_dear
    if (seen := occupancy(job, may_scan=True)) is None or not seen.any():
        return vendor.not_this_route("mask", "there is no mask, or it hides every pair")
    longest = BLOCK * job.memo.get("longest", lambda: int(seen.sum(2).max()))
    if obstacle := _size_obstacle(job, longest):
        return obstacle
    if by_price and _price(job, longest) >= strips.price(job):
        return too_dear
    return OneLaunch(
        description=f"{longest} gathered keys for each block of {BLOCK} queries",
        masking=lambda: job.memo.get(("gathered", call.key.shape[1]), lambda: _masking(job, seen)),
        count_pairs=lambda: _pairs(job, longest),
        trials=(GATHERING,),
        count_laid_out=lambda: _pairs(job, longest),
    )


def _entries(job: NpuJob) -> int:
    return job.call.extents[0] * grid_of(job).rows


def _pairs(job: NpuJob, longest: int) -> int:
    return _entries(job) * job.call.extents[1] * BLOCK * longest


def _gathered_elements(job: NpuJob, longest: int) -> int:
    """Of the keys, or of the values if those are deeper."""
    key, value = job.call.key, job.call.value
    return _entries(job) * key.shape[1] * longest * max(key.shape[3], value.shape[3])


def _price(job: NpuJob, longest: int) -> float:
    return (
        prices.masked_attention(_pairs(job, longest), job.call.query.shape[3])
        + prices.traffic(2 * _gathered_elements(job, longest) * _BYTES_MOVED)
        + _LAUNCHES * prices.LAUNCH
    )


def _size_obstacle(job: NpuJob, longest: int) -> Obstacle | None:
    heads = job.call.extents[1] if "head" in job.facts.mask_varies_with else 1
    mask_bytes = _entries(job) * heads * BLOCK * longest
    widened_bytes = _gathered_elements(job, longest) * torch.float32.itemsize
    is_linear = grid_of(job).rows * longest <= _MAX_COPIES * job.call.extents[3]
    if max(mask_bytes, 0 if is_linear else widened_bytes) > budget.budget_bytes():
        return vendor.not_this_route("budget", "the gathered keys or their mask exceed the budget")
    if _entries(job) > vendor.MAX_BATCH:
        reason = f"there are more than {vendor.MAX_BATCH} blocks of queries"
        return vendor.not_this_route("size", reason)
    return None


def _masking(job: NpuJob, seen: Tensor) -> Masking:
    call, (batches, heads, queries, keys) = job.call, job.call.extents
    positions = Positions.of(seen.expand(batches, -1, -1), queries, keys, call.query.device)
    head = job.target.arange(0, heads).view(1, -1, 1, 1)
    # Here every value has one matrix for each entry, whether or not it varies with the batch.
    by_head = heads if "head" in job.facts.mask_varies_with else 1
    width = max(budget.bytes_per_pair(job.facts.mods.mask, (1, heads)), by_head)
    step = max(budget.budget_bytes() // (width * BLOCK * positions.kv_idx.shape[3]), 1)
    parts = []
    for part in map(Positions._make, zip(*(each.split(step) for each in positions), strict=True)):
        indices = {"batch": part.batch, "head": head, "q_idx": part.q_idx, "kv_idx": part.kv_idx}
        visible = job.pairs.visible(indices)
        assert visible is not None
        parts.append(~(visible & part.is_real_query & part.is_real_key))
    hidden, layout = job.target.cat(parts, 0), Gathering.of(positions, call.query, call.key)
    by_block = hidden.all(3).unflatten(0, (batches, -1))
    empty_rows = by_block.transpose(1, 2).flatten(2)[:, :, :queries, None]
    return Masking(hidden=hidden, empty_rows=empty_rows, layout=layout)


ROUTE = one_launch.route(NAME, plan)

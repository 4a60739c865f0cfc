"""What the two routes share that give the vendor's inference op a paged cache."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from torch_npu_ext.meta.attention.flex_attention import Results
from torch_npu_ext.meta.attention.routes import FUSED, Obstacle, Route
from torch_npu_ext.npu.targets.interface import Array, PagedLaunch
from torch_npu_ext.npu.varlen.job import RaggedJob
from torch_npu_ext.npu.vendor_attention import not_this_route

_MAX_HEADS, _MAX_GROUP, _MAX_ROW, _MAX_CACHE = 256, 64, 65535, 2**31 - 1
PAGE_STEP, DTYPES = 16, (torch.float16, torch.bfloat16)


class PagedPlan(NamedTuple):
    """`launch` also gives the rows that see nothing, as `[T, 1]`, or None if there can be none."""

    reason: str
    launch: Callable[[], tuple[PagedLaunch, Array | None]]
    count_pairs: Callable[[], int]


def _obstacle(job: RaggedJob) -> Obstacle | None:
    query, key, value = job.known.qkv
    if job.known.block_table is None:
        return not_this_route("packed", "the keys are not in pages")
    if query.dtype not in DTYPES:
        return not_this_route("dtype", f"the inference op has no {query.dtype}")
    if not (key.is_contiguous() and value.is_contiguous()):
        return not_this_route("layout", "the caches are not contiguous")
    if key.shape != value.shape or key.shape[1] % PAGE_STEP:
        reason = f"the head dims differ, or the page size is no multiple of {PAGE_STEP}"
        return not_this_route("size", reason)
    if query.shape[1] > min(_MAX_HEADS, _MAX_GROUP * int(key.shape[2])):
        reason = f"the inference op takes {_MAX_HEADS} heads, and {_MAX_GROUP} for each key head"
        return not_this_route("size", reason)
    if key.shape[2] * key.shape[3] > _MAX_ROW or key.numel() > _MAX_CACHE:
        reason = f"the inference op takes caches of {_MAX_CACHE} elements, {_MAX_ROW} in a row"
        return not_this_route("size", reason)
    return None


def _forward(job: RaggedJob, plan: PagedPlan) -> Results:
    launch, empty = plan.launch()
    _, tokens, heads, *_ = job.sizes
    out, lse = (array.narrow(0, 0, tokens) for array in job.target.paged(launch))
    if empty is not None:
        out = out.masked_fill(empty.reshape(tokens, 1, 1), 0)
        lse = lse.masked_fill(empty, -torch.inf)
    # The op gives no maximum. lse with a sum of 1 stands for the same weights.
    ones = job.target.full((heads, tokens), 1, torch.float32)
    lse = lse.transpose(0, 1).contiguous()
    return Results(out=out, lse=lse, row_max=lse * ones, row_sum=ones)


def route(name: str, plan: Callable[[RaggedJob, float], PagedPlan | Obstacle]) -> Route:
    """`plan` gets the scale too, and is only asked about caches that the op can take."""

    def checked_plan(job: RaggedJob) -> PagedPlan | Obstacle:
        scale = _obstacle(job) or job.plain_scale()
        return scale if isinstance(scale, Obstacle) else plan(job, scale)

    return Route(
        name=name,
        family=FUSED,
        accepts=frozenset(),
        plan=checked_plan,
        forward=_forward,
        backward=None,
        count_pairs=lambda job, plan: plan.count_pairs(),
    )

"""The trials of the routes that give the vendor's inference op a paged cache.

Which head dims, page sizes and dtypes it takes depends on the release of CANN, so each combination
has a trial of its own.
"""

import torch

from torch_npu_ext.meta.attention.arguments import VarlenArguments
from torch_npu_ext.meta.attention.routes import Obstacle, Route
from torch_npu_ext.mods.serialization import parse
from torch_npu_ext.mods.tracer import Mod, trace
from torch_npu_ext.npu.targets.eager import EagerTarget, is_capturing
from torch_npu_ext.npu.varlen import inference, padded, paged, paged_mask
from torch_npu_ext.npu.varlen.job import RaggedJob
from torch_npu_ext.ops.attention import trials
from torch_npu_ext.ops.attention.routes import VARLEN

PAGES, MASKED_PAGES = "pages in a packed batch", "pages with a mask for each query"
# For each trial: its route, its mask mod, and whether the lengths are read on the host.
TRIALS: dict[str, tuple[Route, Mod, bool]] = {
    PAGES: (paged.ROUTE, lambda b, h, i, j: (i >= j) & (i - j <= 20), True),
    MASKED_PAGES: (paged_mask.ROUTE, lambda b, h, i, j: (i >= j) & ((j + b) % 3 > 0), False),
}
_HEADS, _KEY_HEADS, _KEYS = 4, 2, 1100


def obstacle(route: Route, job: RaggedJob) -> Obstacle | None:
    query = job.known.query
    setting = (query.device, query.dtype, query.shape[2], job.known.key.shape[1])
    if route is paged.ROUTE and job.is_decoding and not job.under_ge:
        prepare_for_capture(*setting)  # This call may be the warm-up for one.
    if route is paged.ROUTE:
        # The vendor documents this use under GE, and its own servers rely on it.
        return None if job.under_ge else trials.verdict(VARLEN, route, run, PAGES, *setting)
    if job.under_ge or (is_capturing() and not trials.has_run(MASKED_PAGES, *setting)):
        return trials.unless_forced(route, job.args.route)
    return trials.verdict(VARLEN, route, run, MASKED_PAGES, *setting)


def prepare_for_capture(device: torch.device, dtype: torch.dtype, depth: int, page: int) -> None:
    """A decoding step in an aclgraph needs this trial, and cannot run it."""
    if dtype in inference.DTYPES and paged_mask.takes_sizes(depth, page):
        trials.verdict(VARLEN, paged_mask.ROUTE, run, MASKED_PAGES, device, dtype, depth, page)


def run(
    name: str, device: torch.device, dtype: torch.dtype, depth: int, page_size: int
) -> trials.Outcome:
    """The sequences share pages, one has more queries than keys, and the last rows are padding."""
    route, mask_mod, may_read_host = TRIALS[name]
    generator = torch.Generator().manual_seed(0)
    cache = (4, page_size, _KEY_HEADS, depth)
    query, key, value = (
        torch.randn(shape, generator=generator, device="cpu").to(dtype).to(device)
        for shape in ((15, _HEADS, depth), cache, cache)
    )
    # The op is reported to ignore a mask beyond key 512 of a paged cache.
    columns = -(-_KEYS // page_size)
    offsets, lengths, table = (
        torch.as_tensor(values, dtype=torch.int32, device="cpu").to(device)
        for values in (
            [0, 1, 8, 12],
            [page_size + 5, _KEYS, 2],
            torch.randint(4, (3, columns), generator=generator, device="cpu"),
        )
    )
    mods, captures = trace(None, mask_mod, torch.float32, device)
    args = VarlenArguments(
        *(query, key, value, offsets, None, lengths, table, [7, _KEYS], mods, *captures),
        scale=None,
        num_splits=0,
        route=route.name,
    )
    job = RaggedJob(EagerTarget(device), args, args, parse(mods), may_read_host=may_read_host)
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        both = [each.forward(job, each.plan(job)) for each in (route, padded.PORTABLE_ROUTE)]
    return [
        (what, ours.cpu().float(), right.cpu().float())
        for what, ours, right in zip(("output", "lse"), *both, strict=False)
    ]

"""The `triton` route: any mod of the closed set, fused into generated kernels."""

import math

import torch

from torch_npu_ext.meta.attention import flex_attention as meta
from torch_npu_ext.meta.attention.block_lists import PARTIAL, BlockLists
from torch_npu_ext.meta.attention.flex_attention import Gradients, Results, Upstream, Wanted
from torch_npu_ext.meta.attention.hints import Hints
from torch_npu_ext.meta.attention.routes import PORTABLE, ROW_MAX, TRITON, Obstacle, Route
from torch_npu_ext.mods.positions import enclosing_band
from torch_npu_ext.npu.budget import budget_bytes
from torch_npu_ext.npu.generated import faults, first_use, planning
from torch_npu_ext.npu.generated.first_use import Corner
from torch_npu_ext.npu.generated.planning import TritonPlan
from torch_npu_ext.npu.job import NpuJob
from torch_npu_ext.npu.occupancy import grid_of, occupancy
from torch_npu_ext.npu.pairs import Span, Strip
from torch_npu_ext.npu.routes import portable
from torch_npu_ext.portable.tiles import BlockMap
from torch_npu_ext.triton import passes, walks
from torch_npu_ext.triton.spec import LARGEST_TILE

_OP = "flex_attention"
# A corner is this long on one axis, so that it has a part of two tiles, and whole on the other.
_CORNER = LARGEST_TILE + 16
# Fewer pairs in a head cost less to compute than a scan of the mask costs in launches.
_WORTH_A_SCAN = 1 << 20


def plan(job: NpuJob) -> TritonPlan | Obstacle:
    call = job.facts.call
    if obstacle := planning.obstacle(call.qkv, call.program, call.captures, job.facts.under_ge):
        return obstacle
    spec = planning.spec_for(
        call.qkv,
        call.program,
        call.captures,
        tuple((0, size - 1) for size in call.extents),
        lambda graph: job.memo if graph is call.program.mask else job.score_memo,
    )
    if isinstance(spec, Obstacle):
        return spec
    walk = job.memo.get("walk", lambda: _walk(job))
    is_whole = all(length % LARGEST_TILE == 0 for length in call.extents[2:])
    spec = spec._replace(walk=walk.kind, has_whole_tiles=is_whole)
    problem = passes.Problem(spec, call.qkv, call.captures, call.scale, walk, walk.largest_tile, {})
    return first_use.known_failure(spec) or TritonPlan(problem)


def _walk(job: NpuJob) -> walks.Walk:
    facts, device = job.facts, job.call.query.device
    if (bands := facts.bands) and len(bands) == 1 and bands[0].prefix is None:
        return walks.along_band(bands[0], is_exact=True)
    if job.call.lists:
        return walks.along_lists(facts.blocks or BlockMap.of(_in_range(job.call.lists)), device)
    grid = grid_of(job)
    entries = job.call.extents[0] if "batch" in facts.mask_varies_with else 1
    if entries * grid.rows * grid.columns * torch.int64.itemsize <= budget_bytes():
        touched = occupancy(job, may_scan=grid.queries * grid.keys >= _WORTH_A_SCAN)
        if touched is not None:
            return walks.along_lists(BlockMap(grid, touched[:, None] * PARTIAL), device)
    return walks.along_band(*enclosing_band(job.call.program, tuple(job.call.captures.ints), 0))


def _in_range(lists: BlockLists) -> BlockLists:
    """A graph cannot check its lists."""
    last = lists.grid.columns - 1
    tensors = [t.clamp(0, last) if n % 2 else t for n, t in enumerate(lists.tensors)]
    return lists._replace(tensors=tuple(tensors))


def forward(job: NpuJob, plan: TritonPlan) -> Results:
    results = meta.empty_results(job.call.query, job.call.value)
    launch, failed = passes.forward_launch(plan.problem, results)

    def corners() -> list[Corner]:
        part = _first_heads(job)
        strip = Strip(_last_busy(results.out, part.call.query), (Span(0, job.call.extents[3]),))
        out, row_max, row_sum = portable.attend(part, strip)
        ours = [_cut(result, out, strip.queries) for result in results[:2]]
        lse = (row_max + row_sum.log())[..., 0]
        return [Corner("output", ours[0], out), Corner("lse", ours[1], lse)]

    def raise_faults() -> None:
        faults.raise_first(plan.problem, failed if job.facts.may_read_host else None)

    if first_use.serve(_OP, job.requested, [launch], corners, job.call.query, raise_faults):
        return results
    return portable.forward(job, plan)


def backward(job: NpuJob, plan: TritonPlan, upstream: Upstream, wanted: Wanted) -> Gradients:
    has_keys = wanted.key or wanted.value
    gradients = meta.empty_gradients(job.call, wanted._replace(key=has_keys, value=has_keys))
    launches = passes.backward_launches(plan.problem, upstream, gradients, wanted)

    def corners() -> list[Corner]:
        part = _first_heads(job)
        (batches, heads, queries, keys), found = part.call.extents, []
        rows = Upstream(*(tensor[:batches, :heads] for tensor in upstream))
        sizes = first_use.Sizes.of(plan.problem, upstream)
        strips = {}
        if wanted.query:
            span = _last_busy(upstream.grad_out, part.call.query)
            strips[Wanted(True, False, False, ())] = span, Strip(span, (Span(0, keys),))
        if has_keys:
            span = _last_busy(gradients.value, part.call.key)
            strips[Wanted(False, True, True, ())] = span, Strip(Span(0, queries), (span,))
        for only, (span, strip) in strips.items():
            right = portable.pull_back(part, rows, only, {}, strip)
            found += [
                first_use.gradient_corner(n, _cut(ours, right[n], span), right[n], sizes)
                for n, ours in enumerate(gradients.qkv)
                if only[n]
            ]
        return found

    if not first_use.serve(_OP, job.requested, launches, corners, upstream.grad_out):
        return portable.backward(job, plan, upstream, wanted)
    return passes.only_wanted(gradients, wanted)


def _last_busy(result: torch.Tensor, like: torch.Tensor) -> Span:
    """The last rows before the padding. They see the most keys under a causal mask."""
    is_busy = (_cut(result, like, Span(0, like.shape[2])) != 0).any(3).flatten(0, 1).any(0)
    end = max(is_busy.cpu().nonzero().flatten().tolist(), default=like.shape[2] - 1) + 1
    start = max(end - _CORNER, 0)
    return Span(start, min(_CORNER, like.shape[2] - start))


def _cut(result: torch.Tensor, like: torch.Tensor, span: Span) -> torch.Tensor:
    return result[: like.shape[0], : like.shape[1]].narrow(2, *span)


def _first_heads(job: NpuJob) -> NpuJob:
    """The call on its first batch entries and key heads, for which the mods' indices stay."""
    call = job.call
    group = call.query.shape[1] // call.key.shape[1]
    count = 2 if 16 * group * _CORNER * max(call.extents[2:]) <= budget_bytes() else 1
    batches = call.extents[0] if meta.shares_keys(call.query, call.key) else count
    lists = call.lists and call.lists._replace(
        tensors=tuple(tensor[:batches, : count * group] for tensor in call.lists.tensors)
    )
    part = call._replace(
        query=call.query[:batches, : count * group],
        key=call.key[:batches, :count],
        value=call.value[:batches, :count],
        lists=lists,
    )
    return NpuJob(
        target=job.target,
        known=part,
        call=part,
        hints=Hints(),
        under_ge=False,
        may_read_host=False,
        requested=PORTABLE,
    )


def count_pairs(job: NpuJob, plan: TritonPlan) -> int:
    pairs = walks.count_pairs(plan.problem.walk, plan.tile, *job.call.extents[2:])
    return int(pairs.sum()) * math.prod(job.call.extents[:2]) // pairs.numel()


ROUTE = Route(
    name=TRITON,
    family=TRITON,
    accepts=frozenset({ROW_MAX.cause}),
    plan=plan,
    forward=forward,
    backward=backward,
    count_pairs=count_pairs,
    switch=planning.SWITCH,
)

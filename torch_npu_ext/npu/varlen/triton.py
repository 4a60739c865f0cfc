"""The `triton` route of varlen_attn. Its kernels read the lengths, and any pages, in place."""

import bisect
from typing import Any

import torch

from torch_npu_ext.meta.attention import varlen as meta
from torch_npu_ext.meta.attention.flex_attention import Gradients, Results, Upstream, Wanted
from torch_npu_ext.meta.attention.routes import ROW_MAX, TRITON, Obstacle, Route
from torch_npu_ext.meta.attention.varlen import as_one_entry
from torch_npu_ext.mods.positions import enclosing_band, faults_placed_by
from torch_npu_ext.mods.ranges import Range
from torch_npu_ext.npu.generated import faults, first_use, planning
from torch_npu_ext.npu.generated.first_use import Corner
from torch_npu_ext.npu.generated.planning import TritonPlan
from torch_npu_ext.npu.varlen.job import RaggedJob
from torch_npu_ext.npu.varlen.padded import PORTABLE_ROUTE
from torch_npu_ext.triton import passes, walks
from torch_npu_ext.triton.spec import LARGEST_TILE, SMALLEST_TILE, largest_tile_in


def plan(job: RaggedJob) -> TritonPlan | Obstacle:
    args = job.known
    if obstacle := planning.obstacle(args.qkv, job.program, args.captures, job.under_ge):
        return obstacle
    spec = planning.spec_for(
        args.qkv,
        job.program,
        args.captures,
        indices := _indices(job),
        lambda graph: job.memo_of_mod(graph, args.captures, ()),
    )
    if isinstance(spec, Obstacle):
        return spec
    values: dict[str, Any] = {name: t.contiguous() for name, t in args.index_tensors.items()}
    sequences = job.sizes.sequences
    values |= {"sequences": sequences, "batches": sequences + 1, "most_keys": job.most_keys}
    spec, keys = spec._replace(keys="packed", has_used_keys="seqused_k" in values), LARGEST_TILE
    qkv = [as_one_entry(args.query)]
    if args.block_table is None:
        qkv += map(as_one_entry, args.qkv[1:])
    else:
        pages, page_size = args.key.shape[:2]
        values |= {"pages": pages, "page_size": page_size}
        values["block_table_row"] = args.block_table.shape[1]
        has_tiles = largest_tile_in(page_size) >= SMALLEST_TILE
        spec = spec._replace(keys="pages" if has_tiles else "small_pages")
        keys = largest_tile_in(page_size) if has_tiles else keys
        qkv += [cache.transpose(1, 2) for cache in args.qkv[1:]]
    walk = walks.along_band(*enclosing_band(job.program, tuple(args.ints), indices[2][0]))
    tile = (SMALLEST_TILE if job.is_decoding else LARGEST_TILE, keys)
    problem = passes.Problem(spec, qkv, args.captures, job.scale, walk, tile, values)
    return first_use.known_failure(spec) or TritonPlan(problem)


def _indices(job: RaggedJob) -> tuple[Range, ...]:
    lowest, keys = -min(job.known.longest[0], job.sizes.tokens), job.most_keys
    if job.may_read_host:
        pairs = [
            each for each in zip(job.lengths.queries, job.lengths.keys, strict=True) if all(each)
        ]
        lowest = min((keys - queries for queries, keys in pairs), default=0)
        keys = max((keys for _, keys in pairs), default=1)
    return (0, job.sizes.sequences - 1), (0, job.sizes.heads - 1), (lowest, keys - 1), (0, keys - 1)


def forward(job: RaggedJob, plan: TritonPlan) -> Results:
    results = meta.empty_results(job.args)
    launch, failed = passes.forward_launch(plan.problem, Results(*map(as_one_entry, results)))

    def corners() -> list[Corner]:
        part, rows, _ = _first_sequences(job)
        out, lse, _, _ = PORTABLE_ROUTE.forward(part, None)
        return [
            Corner("output", results.out[:rows], out[:rows]),
            Corner("lse", results.lse[:, :rows], lse[:, :rows]),
        ]

    def position(_: int, head: int, row: int, key: int) -> tuple[int, ...]:
        starts, queries, _, keys = job.lengths
        number = bisect.bisect_right(starts, row) - 1
        return number, head, row - starts[number] + keys[number] - queries[number], key

    def raise_faults() -> None:
        with faults_placed_by(lambda number: (number, 0)):
            faults.raise_first(plan.problem, failed if job.may_read_host else None, position)

    if first_use.serve(meta.NAME, job.args.route, [launch], corners, job.args.query, raise_faults):
        return results
    return PORTABLE_ROUTE.forward(job, None)


def backward(job: RaggedJob, plan: TritonPlan, upstream: Upstream, wanted: Wanted) -> Gradients:
    has_keys = wanted.key or wanted.value
    made = wanted._replace(key=has_keys, value=has_keys)
    gradients = meta.empty_gradients(job.args, made)
    if has_keys:  # No task writes the rows that belong to no sequence.
        gradients.key.zero_(), gradients.value.zero_()
    as_entries = Gradients._make([*map(as_one_entry, gradients.qkv), []])
    launches = passes.backward_launches(
        plan.problem, Upstream(*map(as_one_entry, upstream)), as_entries, wanted
    )
    portable_backward: Any = PORTABLE_ROUTE.backward

    def corners() -> list[Corner]:
        part, rows, keys = _first_sequences(job)
        right = portable_backward(part, None, upstream, made)
        sizes = first_use.Sizes.of(plan.problem, upstream)
        return [
            first_use.gradient_corner(n, gradients.qkv[n][:end], right[n][:end], sizes)
            for n, end in enumerate((rows, keys, keys))
            if made[n]
        ]

    if first_use.serve(meta.NAME, job.args.route, launches, corners, upstream.grad_out):
        return passes.only_wanted(gradients, wanted)
    return Gradients(*portable_backward(job, None, upstream, wanted))


def _first_sequences(job: RaggedJob) -> tuple[RaggedJob, int, int]:
    """The call up to its second sequence with queries, and where its queries and keys end."""
    edges = job.args.cu_seq_q.tolist()
    ends = [number for number in range(1, len(edges)) if edges[number] > edges[number - 1]]
    count = max(ends[:2], default=1)
    tables: dict[str, Any] = {
        name: tensor[: count + name.startswith("cu_")]
        for name, tensor in job.args.index_tensors.items()
    }
    args = job.args._replace(**tables)
    part = RaggedJob(job.target, args, args, job.program, may_read_host=job.may_read_host)
    return part, edges[count], 0 if args.cu_seq_k is None else int(args.cu_seq_k[-1])


def count_pairs(job: RaggedJob, plan: TritonPlan) -> int:
    lengths = zip(job.lengths.queries, job.lengths.keys, strict=True)
    walk, tile = plan.problem.walk, plan.tile
    each = [
        walks.count_pairs(walk, tile, queries, keys, keys - queries) for queries, keys in lengths
    ]
    return int(torch.stack(each).sum() * job.sizes.heads)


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

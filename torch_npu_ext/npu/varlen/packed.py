"""`fused_documents` for varlen_attn: packed sequences with a band, in one launch each way."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_npu_ext.meta.attention.flex_attention import (
    AttentionCall,
    Gradients,
    Results,
    Upstream,
    Wanted,
)
from torch_npu_ext.meta.attention.routes import Obstacle
from torch_npu_ext.meta.attention.varlen import as_one_entry
from torch_npu_ext.mods.bands import Band
from torch_npu_ext.mods.graph import Captures, Program
from torch_npu_ext.mods.runs import Intervals, marked_queries
from torch_npu_ext.npu import vendor_attention as vendor
from torch_npu_ext.npu.job import NpuJob
from torch_npu_ext.npu.memo import Memo
from torch_npu_ext.npu.one_launch import OneLaunch, within_budget
from torch_npu_ext.npu.routes import documents
from torch_npu_ext.npu.sequences import Sequences, find_sequences
from torch_npu_ext.npu.varlen.job import RaggedJob

_NO_MODS = Program(None, None, (), 0, 0)


class PackedPlan(NamedTuple):
    """The call as flex_attention's, with one batch entry."""

    job: NpuJob
    launch: OneLaunch

    @property
    def reason(self) -> str:
        return self.launch.reason


def plan(job: RaggedJob) -> PackedPlan | Obstacle:
    if job.known.block_table is not None:
        return vendor.not_this_route("pages", "the keys are in pages")
    if not job.may_read_host:
        reason = "the op takes its lengths on the host, which this graph does not read"
        return vendor.not_this_route("graph", reason)
    if isinstance(scale := job.plain_scale(), Obstacle):
        return scale
    if (band := job.band) is None:
        reason = "the mask is not proved to be a band around the diagonal"
        return vendor.not_this_route("mask", reason)
    query, key, value = map(as_one_entry, job.args.qkv)
    call = AttentionCall(
        query, key, value, _NO_MODS, Captures((), (), ()), None, scale, job.dropout
    )
    memo = job.memo.get(("documents", band, job.sizes.heads), Memo)
    whole = NpuJob(
        target=job.target,
        known=call,
        call=call,
        hints=job.hints,
        under_ge=False,
        may_read_host=True,
        requested=job.args.route,
    )
    whole.memo = memo
    if obstacle := vendor.obstacle(whole.facts):
        return obstacle
    sequences = memo.get("sequences", lambda: _sequences(job, band))
    if sequences is None or len(sequences.is_real) > documents.MAX_SEQUENCES:
        reason = (
            f"it takes {documents.MAX_SEQUENCES} sequences, and none in which a query sees nothing"
        )
        return vendor.not_this_route("size", reason)
    launch = within_budget(whole, documents.launch_for(whole, sequences))
    return launch if isinstance(launch, Obstacle) else PackedPlan(whole, launch)


def _sequences(job: RaggedJob, band: Band) -> Sequences | None:
    tokens = job.tokens_on_host()
    first, stop = tokens.runs_in(band)
    start = torch.tensor(job.lengths.key_starts, device="cpu")[tokens.sequence]
    runs = marked_queries(stop > first, Intervals((first + start)[None], (stop + start)[None]))
    return find_sequences(runs, 1, job.sizes.key_rows)


def _as_tokens(tensor: Tensor) -> Tensor:
    """Undoes `as_one_entry`. A gradient that is not wanted stays as it is."""
    if tensor.dim() == 1:
        return tensor
    return tensor[0].transpose(0, 1) if tensor.dim() == 4 else tensor[0]


def forward(job: RaggedJob, plan: PackedPlan) -> Results:
    return Results(*map(_as_tokens, documents.ROUTE.forward(plan.job, plan.launch)))


def backward(job: RaggedJob, plan: PackedPlan, upstream: Upstream, wanted: Wanted) -> Gradients:
    assert documents.ROUTE.backward is not None
    upstream = Upstream(*map(as_one_entry, upstream))
    query, key, value, _ = documents.ROUTE.backward(plan.job, plan.launch, upstream, wanted)
    return Gradients(_as_tokens(query), _as_tokens(key), _as_tokens(value), [])


ROUTE = documents.ROUTE._replace(
    plan=plan,
    forward=forward,
    backward=backward,
    count_pairs=lambda job, plan: plan.launch.count_pairs(),
)

"""`fused_alibi`: ALiBi as the vendor's float32 slopes, beside any mask that takes one launch."""

import torch

from torch_npu_ext.compat.tracing import holds
from torch_npu_ext.meta.attention.routes import Obstacle
from torch_npu_ext.mods.slopes import Distance, distance_in
from torch_npu_ext.npu import one_launch
from torch_npu_ext.npu import vendor_attention as vendor
from torch_npu_ext.npu.budget import budget_bytes
from torch_npu_ext.npu.job import NpuJob
from torch_npu_ext.npu.one_launch import OneLaunch
from torch_npu_ext.npu.routes import band, documents
from torch_npu_ext.npu.targets.interface import Array, is_one, is_static

SLOPES, SLOPES_IN_DOCUMENTS = "slopes", "slopes in documents"


def plan(job: NpuJob) -> OneLaunch | Obstacle:
    if obstacle := _obstacle(job):
        return obstacle
    if isinstance(mask := _mask_plan(job), Obstacle):
        return mask
    return OneLaunch(
        description=f"ALiBi's slopes, and {mask.description}",
        masking=lambda: mask.masking()._replace(slopes=_slopes(job)),
        count_pairs=mask.count_pairs,
        trials=(SLOPES_IN_DOCUMENTS if mask.trials else SLOPES,),
        count_laid_out=mask.count_laid_out,
    )


def _obstacle(job: NpuJob) -> Obstacle | None:
    facts, call = job.facts, job.facts.call
    distance = call.program.score and distance_in(call.program.score, call.captures.ints)
    if not distance:
        reason = "score_mod is not proved to add a slope times the distance from the diagonal"
        return vendor.not_this_route("bias", reason)
    if not holds(call.extents[2] == call.extents[3]):
        return vendor.not_this_route("size", "slopes need as many keys as queries")
    if facts.folds_batch:
        return vendor.not_this_route("shared_keys", "the batch shares its keys")
    if distance is Distance.SIGNED and not facts.is_causal:
        reason = "the op takes the distance without its sign, and the mask is not proved causal"
        return vendor.not_this_route("mask", reason)
    if facts.may_read_host and job.score_memo.get("faults", lambda: _faults(job)):
        return vendor.not_this_route("bias", "a lookup or a division in score_mod fails")
    return None


def _mask_plan(job: NpuJob) -> OneLaunch | Obstacle:
    if isinstance(banded := band.plan(job), OneLaunch):
        return banded
    sequences, score_mod = documents.sequences_of(job), job.facts.mods.score
    assert score_mod is not None
    if (
        not isinstance(sequences, Obstacle)
        and sequences.query_lengths.equal(sequences.key_lengths)
        and "batch" not in score_mod.varies_with
    ):
        return documents.plan(job)
    whole, width = job.whole(), vendor.mask_bytes_per_pair(job.facts)
    if is_static(whole.pairs(), width) and whole.pairs() * width > budget_bytes():
        return vendor.not_this_route("budget", "the whole mask is larger than the budget")
    return OneLaunch(
        description="the whole mask",
        masking=lambda: vendor.explicit_masking(job, whole),
        count_pairs=lambda: job.count_pairs([whole]),
    )


def _one_step_back(job: NpuJob, node: int) -> Array:
    """A value of the score mod for the key before the query: `[B or 1, H or 1]`."""
    target, (batches, heads, _, _) = job.target, job.call.extents
    assert job.pairs.score_mod is not None
    inputs = {
        "score": target.scalar(0.0, torch.float32),
        "batch": target.arange(0, batches).reshape(batches, 1),
        "head": target.arange(0, heads).reshape(1, heads),
        "q_idx": target.full((1, 1), 1, torch.int64),
        "kv_idx": target.full((1, 1), 0, torch.int64),
    }
    return job.pairs.renderer.evaluate(job.pairs.score_mod.nodes, [node], inputs)[0]


def _faults(job: NpuJob) -> bool:
    """Another route then finds out whether a visible pair is affected."""
    mod = job.facts.mods.score
    return mod is not None and mod.fault is not None and bool(_one_step_back(job, mod.fault).any())


def _slopes(job: NpuJob) -> Array:
    def compute() -> Array:
        assert job.pairs.score_mod is not None
        slopes, heads = _one_step_back(job, job.pairs.score_mod.result) * -1, job.call.extents[1]
        slopes = slopes.expand(slopes.shape[0], heads).contiguous()
        return slopes.reshape(heads) if is_one(slopes.shape[0]) else slopes

    return job.score_memo.get("slopes", compute)


ROUTE = one_launch.route("fused_alibi", plan, takes_bias=True)

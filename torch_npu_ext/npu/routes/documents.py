"""`fused_documents`: packed or padded sequences, in one launch of the variable-length op."""

from torch_npu_ext.meta.attention.flex_attention import shares_keys
from torch_npu_ext.meta.attention.routes import Obstacle
from torch_npu_ext.npu import one_launch
from torch_npu_ext.npu import vendor_attention as vendor
from torch_npu_ext.npu.job import NpuJob
from torch_npu_ext.npu.one_launch import OneLaunch
from torch_npu_ext.npu.packing import Packing
from torch_npu_ext.npu.routes.band import MODE_NAMES
from torch_npu_ext.npu.sequences import Sequences, find_sequences
from torch_npu_ext.npu.targets.interface import BAND, BOTTOM_RIGHT, WHOLE_MASK, Masking

MAX_SEQUENCES = 1024
DOCUMENTS, UNSEEN_KEYS = "documents", "documents with keys that no query sees"


def sequences_of(job: NpuJob) -> Sequences | Obstacle:
    batches, _, queries, keys = job.call.extents
    if not job.facts.may_read_host:
        reason = "the op takes its lengths on the host, which a graph may not read"
        return vendor.not_this_route("graph", reason)
    if shares_keys(job.call.query, job.call.key):
        return vendor.not_this_route("shared_keys", "the batch shares its keys")
    if batches * max(queries, keys) > vendor.MAX_LENGTH:
        reason = f"the batch has more than {vendor.MAX_LENGTH} tokens"
        return vendor.not_this_route("size", reason)
    intervals = job.facts.intervals
    sequences = intervals and job.memo.get(
        "sequences", lambda: find_sequences(intervals, batches, keys)
    )
    if not sequences:
        reason = "the mask is not proved to be runs of tokens with one band inside them all"
        return vendor.not_this_route("mask", reason)
    if (count := len(sequences.is_real)) > MAX_SEQUENCES:
        reason = f"there are {count} sequences, and the op takes {MAX_SEQUENCES}"
        return vendor.not_this_route("size", reason)
    return sequences


def plan(job: NpuJob) -> OneLaunch | Obstacle:
    if isinstance(sequences := sequences_of(job), Obstacle):
        return sequences
    return launch_for(job, sequences)


def launch_for(job: NpuJob, sequences: Sequences) -> OneLaunch:
    count, mode = len(sequences.is_real), MODE_NAMES[sequences.sparse_mode]
    return OneLaunch(
        description=f"{count} packed sequence{'s' * (count > 1)} and {mode}",
        masking=lambda: _masking(job, sequences),
        count_pairs=lambda: job.call.extents[1] * sequences.pairs,
        trials=(DOCUMENTS,) if sequences.query_lengths.all() else (DOCUMENTS, UNSEEN_KEYS),
        count_laid_out=lambda: (
            job.call.extents[1] * int(sequences.query_lengths @ sequences.key_lengths)
        ),
    )


def _masking(job: NpuJob, sequences: Sequences) -> Masking:
    batches, heads, _, _ = job.call.extents
    packing = job.memo.get(
        "packing", lambda: Packing.of(sequences, batches, heads, job.call.query.device)
    )
    mode = sequences.sparse_mode
    masking = Masking(sparse_mode=mode, layout=packing, empty_rows=packing.empty_rows)
    if mode == WHOLE_MASK:
        return masking
    if mode == BAND:
        masking = masking._replace(pre_tokens=sequences.before, next_tokens=sequences.after)
    elif mode == BOTTOM_RIGHT:
        masking = masking._replace(next_tokens=0)
    return masking._replace(hidden=job.target.compressed_mask(with_prefix=False))


ROUTE = one_launch.route("fused_documents", plan)

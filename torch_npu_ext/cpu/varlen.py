"""varlen_attn on the `cpp` route: the same kernels, with each sequence as a batch entry."""

import operator
from typing import Literal

import torch
from torch import Tensor

from torch_npu_ext.cpu import route as flex
from torch_npu_ext.cpu.launch import KernelArguments, launch
from torch_npu_ext.cpu.pages import in_huge_pages
from torch_npu_ext.meta.attention import varlen as meta
from torch_npu_ext.meta.attention.block_lists import MAX_LENGTH
from torch_npu_ext.meta.attention.flex_attention import (
    AttentionCall,
    Gradients,
    Results,
    Upstream,
    Wanted,
)
from torch_npu_ext.meta.attention.routes import Plan
from torch_npu_ext.meta.attention.varlen import VarlenJob, as_one_entry
from torch_npu_ext.mods.positions import faults_placed_by, with_offsets

# The position of the batch among the dimensions of the kernel's arguments, where it is not first.
_BATCH_DIM = {"query_sums": 1}


def _costs(job: VarlenJob) -> list[int]:
    return list(map(operator.mul, job.lengths.queries, job.lengths.keys))


def _call(job: VarlenJob) -> AttentionCall:
    args, lengths = job.args, job.lengths
    offsets = torch.tensor(list(map(operator.sub, lengths.keys, lengths.queries)), device="cpu")
    query, key, value = (t.transpose(1, 2) if t.dim() == 4 else as_one_entry(t) for t in args.qkv)
    captures = args.captures._replace(tensors=[*args.tensors, offsets])
    return AttentionCall(
        query, key, value, with_offsets(job.program), captures, None, job.scale, job.dropout
    )


def _launch(
    kind: Literal["forward", "backward"],
    job: VarlenJob,
    call: AttentionCall,
    arguments: KernelArguments,
    differentiated: tuple[int, ...] = (),
) -> int:
    """Each tensor in `arguments` that has a batch has one entry, which all sequences then share."""
    lengths, table, costs = job.lengths, job.args.block_table, _costs(job)
    count, heads = job.sizes.sequences, job.sizes.heads
    extents = (count, heads, max(lengths.queries), max(lengths.keys))
    spec = flex.spec_of(kind, call, extents, differentiated)._replace(is_ragged=True)
    keys = {"attention.key": call.key, "attention.value": call.value}
    packed = {"attention.query": call.query, **(keys if table is None else {}), **arguments}
    for name, tensor in packed.items():
        if isinstance(tensor, Tensor) and not name.startswith("capture_gradients"):
            sizes = [count if dim == _BATCH_DIM.get(name, 0) else -1 for dim in range(tensor.dim())]
            packed[name] = tensor.expand(sizes)
    by_cost = sorted(range(count), key=costs.__getitem__, reverse=True)
    inputs: KernelArguments = {
        "attention.q_block": MAX_LENGTH,
        "attention.kv_block": MAX_LENGTH,
        **flex.numbers_of(call),
        "attention.sequences": torch.tensor([*zip(*lengths, strict=True)], device="cpu")[:, 0],
        "attention.by_cost": torch.tensor(by_cost, device="cpu"),
        **({} if table is None else {**keys, "attention.pages": table.int()}),
    }
    with faults_placed_by(lambda entry: (entry, lengths.keys[entry] - lengths.queries[entry])):
        return launch(spec, {**inputs, **packed}, call.captures, heads * sum(costs))


def forward(job: VarlenJob, _: Plan) -> Results:
    has_padding = sum(job.lengths.queries) < job.sizes.tokens
    results = job.results_of_nothing() if has_padding else meta.empty_results(job.args)
    in_huge_pages(results.out)
    arguments = {name: as_one_entry(tensor) for name, tensor in results._asdict().items()}
    most_splits = job.args.num_splits or MAX_LENGTH
    _launch("forward", job, _call(job), {**arguments, "most_splits": most_splits})
    return results


def count_pairs(job: VarlenJob, _: Plan) -> int:
    return _launch("forward", job, _call(job), {"most_splits": 1})


def backward(job: VarlenJob, _: Plan, upstream: Upstream, wanted: Wanted) -> Gradients:
    call, costs, keys = _call(job), _costs(job), job.lengths.keys
    has_padding = sum(keys) < job.sizes.key_rows or sum(job.lengths.queries) < job.sizes.tokens
    of_qkv = wanted._replace(tensors=())
    gradients = (
        job.gradients_of_nothing(of_qkv) if has_padding else meta.empty_gradients(job.args, of_qkv)
    )
    largest_share = max(costs) / sum(costs) if any(costs) else 1
    shares = flex.share_backward(call, wanted.tensors, len(keys), max(keys), largest_share)
    if job.args.num_splits == 1:  # The gradient of the queries is a sum over the splits.
        shares = shares._replace(splits=1, tasks=min(shares.tasks, len(keys) * job.sizes.kv_heads))
    query, key, value = map(as_one_entry, gradients[:3])
    filled = flex.fill_gradients(
        Gradients(query, key, value, []),
        call,
        Upstream(*map(as_one_entry, upstream)),
        wanted,
        shares,
        lambda arguments: _launch("backward", job, call, arguments, wanted.tensors),
    )
    return gradients._replace(tensors=filled.tensors)


ROUTE = flex.ROUTE._replace(forward=forward, backward=backward, count_pairs=count_pairs)

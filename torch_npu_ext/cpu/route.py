"""The `cpp` route: allocates the results, and launches a generated kernel."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from torch_npu_ext.cpu.call_layout import BLOCK_LISTS, TILE_KEYS, KernelSpec
from torch_npu_ext.cpu.launch import (
    BadBlockList,
    KernelArguments,
    integers_fit_32_bits,
    launch,
)
from torch_npu_ext.cpu.pages import in_huge_pages
from torch_npu_ext.jit.toolchain import CompilerMissing, host_toolchain
from torch_npu_ext.meta.attention import flex_attention as meta
from torch_npu_ext.meta.attention.block_lists import MAX_LENGTH, BlockGrid, check_list_values
from torch_npu_ext.meta.attention.flex_attention import AttentionCall, Wanted
from torch_npu_ext.meta.attention.routes import (
    DROPOUT,
    LEARNED,
    NARROW_KEYS,
    ROW_MAX,
    Job,
    Obstacle,
    Plan,
    Route,
)
from torch_npu_ext.mods.graph import Captures, Program
from torch_npu_ext.mods.operations import DTYPE_NAMES

_MOST_LANES = 16
# Every task of the backward kernel adds into its own copy of each captured tensor's gradient.
_MAX_BYTES_OF_EXTRA_COPIES = 64 << 20
_MAX_SPLITS = 16


def obstacle() -> Obstacle | None:
    try:
        host_toolchain()
    except CompilerMissing as missing:
        reason = f"there is no C++ compiler: {missing}"
        return Obstacle("compiler", reason, "Install g++ or clang++, or point CXX at one.")
    return None


def plan(job: object) -> Plan | Obstacle:
    return obstacle() or Plan(
        f"the mods are inlined into a C++ kernel for {host_toolchain().instruction_set}"
    )


def forward(job: Job, _: Plan) -> meta.Results:
    results = meta.empty_results(job.call.query, job.call.value)
    in_huge_pages(results.out)
    _launch("forward", job.call, results._asdict())
    return results


def count_pairs(job: Job, _: Plan) -> int:
    return _launch("forward", job.call, {})  # Given no results to fill, the kernel only counts.


def backward(job: Job, _: Plan, upstream: meta.Upstream, wanted: Wanted) -> meta.Gradients:
    call = job.call
    gradients = meta.empty_gradients(call, wanted._replace(tensors=()))
    batches, _heads, keys, _depth = call.key.shape
    return fill_gradients(
        gradients,
        call,
        upstream,
        wanted,
        share_backward(call, wanted.tensors, batches, keys, largest_share=1 / batches),
        lambda arguments: _launch("backward", call, arguments, wanted.tensors),
    )


def fill_gradients(
    gradients: meta.Gradients,
    call: AttentionCall,
    upstream: meta.Upstream,
    wanted: Wanted,
    shares: "BackwardShares",
    run: Callable[[KernelArguments], object],
) -> meta.Gradients:
    """`run` launches the kernel with the arguments that only backward has."""
    if upstream.grad_out.stride(3) != 1:  # as after sum(). Each tile of keys reads it again.
        upstream = upstream._replace(grad_out=upstream.grad_out.contiguous())
    tensors = {slot: call.captures.tensors[slot] for slot in wanted.tensors}
    copies = 1 if shares.tasks_own_heads else shares.tasks
    tensor_copies = {
        slot: t.new_zeros((copies, *(max(size, 1) for size in t.shape)), dtype=torch.float64)
        for slot, t in tensors.items()
    }
    of_keys = {name: getattr(gradients, name) for name in ("key", "value") if getattr(wanted, name)}
    # The kernel writes the query's dtype, so the gradient of narrower keys goes through a copy.
    filled = {name: gradient.to(call.query.dtype) for name, gradient in of_keys.items()}
    run(
        {
            **upstream._asdict(),
            "row_terms": upstream.row_sum.new_empty((*upstream.row_sum.shape, 3)),
            **(_room_for_queries(gradients.query, shares.splits) if wanted.query else {}),
            **{f"grad_{name}": tensor for name, tensor in filled.items()},
            "kv_batches": shares.kv_batches,
            "splits": shares.splits,
            "tasks": shares.tasks,
            "tasks_own_heads": int(shares.tasks_own_heads),
            **{f"capture_gradients.t{slot}": parts for slot, parts in tensor_copies.items()},
        }
    )
    for name, gradient in of_keys.items():
        if filled[name] is not gradient:
            gradient.copy_(filled[name])
    return gradients._replace(
        tensors=[
            _total(tensor_copies[slot]).to(t.dtype) if t.numel() else t.new_zeros(t.shape)
            for slot, t in tensors.items()
        ],
    )


def _room_for_queries(gradient: Tensor, splits: int) -> KernelArguments:
    *rows, depth = gradient.shape
    shape = (splits, *rows, math.ceil(depth / _MOST_LANES) * _MOST_LANES)
    dtype = meta.compute_dtype(gradient.dtype)
    if (shape, dtype) == ((1, *gradient.shape), gradient.dtype):
        return {"query_sums": gradient[None]}
    return {"query_sums": gradient.new_empty(shape, dtype=dtype), "grad_query": gradient}


def _total(copies: Tensor) -> Tensor:
    return copies[0] if len(copies) == 1 else copies.sum(0)


class BackwardShares(NamedTuple):
    kv_batches: int
    splits: int  # The keys of one head are cut into this many parts.
    tasks: int
    tasks_own_heads: bool = False


def share_backward(
    call: AttentionCall,
    differentiated: tuple[int, ...],
    batches: int,
    keys: int,
    largest_share: float,
) -> BackwardShares:
    """The dearest of the batch's entries has `keys` keys, and `largest_share` of the work."""
    kv_heads, threads = call.key.shape[1], torch.get_num_threads()
    copy_bytes = 8 * sum(call.captures.tensors[slot].numel() for slot in differentiated)
    affordable = 1 + _MAX_BYTES_OF_EXTRA_COPIES // max(copy_bytes, 1)
    if affordable < threads and all(_is_read_by_head(call.program, s) for s in differentiated):
        return BackwardShares(batches, splits=1, tasks=kv_heads, tasks_own_heads=True)

    heads = round(1 / largest_share) * kv_heads
    threads = min(threads, affordable)
    # With few heads, cut each so that the jobs divide evenly among the threads.
    even = threads // math.gcd(heads, threads) if heads < 4 * threads else 1
    tiles = max(math.ceil(keys / TILE_KEYS), 1)
    splits = min(even, math.ceil(2 * threads / heads), tiles, _MAX_SPLITS)
    jobs = batches * kv_heads * splits
    return BackwardShares(batches, splits, tasks=min(jobs, threads) if differentiated else jobs)


def _is_read_by_head(program: Program, slot: int) -> bool:
    """Whether different heads never read the same element of a captured tensor."""
    nodes = program.score or ()
    dims = set(range(program.tensors[slot].rank))
    for node in nodes:
        if node.op == "lookup" and node.attr == slot:
            dims &= {dim for dim, arg in enumerate(node.args) if nodes[arg].op == "head"}
    return bool(dims)


def spec_of(
    kind: Literal["forward", "backward"],
    call: AttentionCall,
    extents: tuple[int, int, int, int],
    differentiated: tuple[int, ...],
) -> KernelSpec:
    dtype = call.query.dtype
    key_dtype, value_dtype = (
        None if t.dtype is dtype else str(t.dtype).removeprefix("torch.") for t in call.qkv[1:]
    )
    return KernelSpec(
        kind=kind,
        program=call.program,
        dtype=DTYPE_NAMES[dtype],
        integers_fit_32_bits=integers_fit_32_bits(call.program, call.captures, extents),
        differentiated=differentiated,
        drops=call.dropout is not None,
        key_dtype=key_dtype,
        value_dtype=value_dtype,
    )


def numbers_of(call: AttentionCall) -> KernelArguments:
    numbers = {"attention.scale": float(call.scale)}
    if (dropout := call.dropout) is None:
        return numbers
    seed, offset = dropout.seed.tolist()
    fields = {
        "seed": seed,
        "offset": offset,
        "threshold": dropout.threshold,
        "factor": dropout.factor,
    }
    return numbers | {f"attention.dropout.{name}": number for name, number in fields.items()}


def spec_and_inputs(
    kind: Literal["forward", "backward"], call: AttentionCall, differentiated: tuple[int, ...] = ()
) -> tuple[KernelSpec, KernelArguments]:
    """The kernel, and the arguments that both kinds take."""
    spec = spec_of(kind, call, call.extents, differentiated)
    lists, (key, value) = call.lists, call.qkv[1:]
    if meta.shares_keys(call.query, key):
        key, value = (t.expand(call.extents[0], -1, -1, -1) for t in (key, value))
    return spec, {
        "attention.query": call.query,
        "attention.key": key,
        "attention.value": value,
        **{m.path: t for m, t in zip(BLOCK_LISTS, lists.tensors if lists else (), strict=False)},
        "attention.q_block": lists.grid.q_block if lists else MAX_LENGTH,
        "attention.kv_block": lists.grid.kv_block if lists else MAX_LENGTH,
        **numbers_of(call),
    }


def _launch(
    kind: Literal["forward", "backward"],
    call: AttentionCall,
    arguments: KernelArguments,
    differentiated: tuple[int, ...] = (),
) -> int:
    spec, inputs = spec_and_inputs(kind, call, differentiated)
    try:
        return launch(spec, {**inputs, **arguments}, call.captures, math.prod(call.extents))
    except BadBlockList:
        assert call.lists is not None
        check_list_values(call.lists)  # This raises, and names the entry.
        raise


def classify(program: Program, captures: Captures, grid: BlockGrid, states: Tensor) -> None:
    extents = (states.shape[0], states.shape[1], grid.queries, grid.keys)
    narrow = integers_fit_32_bits(program, captures, extents)
    spec = KernelSpec(
        kind="classify", program=program, dtype="float32", integers_fit_32_bits=narrow
    )
    launch(spec, {"states": states, **grid._asdict()}, captures, math.prod(extents))


ROUTE = Route(
    name="cpp",
    family="cpp",
    accepts=frozenset(feature.cause for feature in (ROW_MAX, LEARNED, DROPOUT, NARROW_KEYS)),
    plan=plan,
    forward=forward,
    backward=backward,
    count_pairs=count_pairs,
)

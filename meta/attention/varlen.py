"""Checks, output shapes and fake kernels of varlen_attn and its backward."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from torch_npu_ext.compat.tracing import known_true
from torch_npu_ext.meta.attention import flex_attention as flex
from torch_npu_ext.meta.attention.arguments import VarlenArguments, is_on_npu
from torch_npu_ext.meta.attention.dropout import Dropout
from torch_npu_ext.meta.attention.flex_attention import (
    UNWANTED_SHAPE,
    BackwardArguments,
    Gradients,
    Results,
    Upstream,
    Wanted,
)
from torch_npu_ext.meta.attention.lengths import Lengths
from torch_npu_ext.mods.graph import Program

NAME = "varlen_attn"
INDEX_DTYPES = (torch.int32, torch.int64)
backward_arguments = functools.partial(BackwardArguments.of, kind=VarlenArguments)


class Sizes(NamedTuple):
    """`key_rows` counts the rows of all pages."""

    sequences: Any
    tokens: Any
    heads: Any
    kv_heads: Any
    key_rows: Any

    @classmethod
    def of(cls, args: VarlenArguments) -> "Sizes":
        *rows, kv_heads, _ = args.key.shape
        key_rows = rows[0] if len(rows) == 1 else rows[0] * rows[1]
        tokens, heads, _ = args.query.shape
        return cls(args.cu_seq_q.shape[0] - 1, tokens, heads, kv_heads, key_rows)


class VarlenJob(Protocol):
    """A checked call, as the `cpp` route needs it. npu/varlen/job.py has the class."""

    args: VarlenArguments
    program: Program
    sizes: Sizes
    scale: float
    dropout: Dropout | None

    @property
    def lengths(self) -> Lengths:
        """Reads the values, and raises if they are wrong."""

    def results_of_nothing(self) -> Results: ...

    def gradients_of_nothing(self, wanted: Wanted) -> Gradients: ...


def as_one_entry(tensor: Tensor) -> Tensor:
    """`[tokens, H, D]` as `[1, H, tokens, D]`, and `[H, tokens]` as `[1, H, tokens]`."""
    return (tensor.transpose(0, 1) if tensor.dim() == 3 else tensor)[None]


def check_ranks(query: Tensor, key: Tensor, value: Tensor, is_paged: bool) -> None:
    packed = 3, "[tokens, heads, head_dim]"
    paged = 4, "[pages, page_size, heads, head_dim], as there is a block_table"
    of_keys = paged if is_paged else (3, f"{packed[1]}, or pass a block_table with its pages")
    for name, tensor, (rank, layout) in (
        ("query", query, packed),
        ("key", key, of_keys),
        ("value", value, of_keys),
    ):
        if tensor.dim() != rank:
            raise ValueError(f"{NAME}: {name} has shape {tuple(tensor.shape)}. Give it {layout}.")


def check_arguments(args: VarlenArguments) -> Program:
    query, key, value = args.qkv
    check_ranks(query, key, value, is_paged=args.block_table is not None)
    flex.check_dtypes_and_devices(NAME, query, key, value)
    if key.shape[:-1] != value.shape[:-1] or key.shape[-1] != query.shape[2]:
        raise ValueError(
            f"{NAME}: query has shape {tuple(query.shape)}, key {tuple(key.shape)} and value "
            f"{tuple(value.shape)}. Give key the head_dim of query, and value key's other sizes."
        )
    flex.check_heads(NAME, query.shape[1], key.shape[-2])
    _check_index_tensors(args)
    is_negative = [known_true(size < 0) for size in (*args.longest, args.num_splits)]
    if len(args.longest) != 2 or any(is_negative):
        raise ValueError(
            f"{NAME}: max_q and max_k are {list(args.longest)}, and num_splits is "
            f"{args.num_splits}. None of the three may be negative."
        )
    return flex.checked_mods(NAME, args)


def _check_index_tensors(args: VarlenArguments) -> None:
    if args.block_table is not None and args.seqused_k is None:
        raise ValueError(
            f"{NAME}: got a block_table but no seqused_k. Pass each sequence's length."
        )
    if args.block_table is None and args.cu_seq_k is None:
        raise ValueError(f"{NAME}: cu_seq_k is None. Pass it, or a block_table and seqused_k.")
    for name, tensor in args.index_tensors.items():
        flex.check_device(NAME, name, tensor, "query", args.query)
        if tensor.dtype not in INDEX_DTYPES:
            raise TypeError(f"{NAME}: {name} is {tensor.dtype}. Use int32 or int64.")
        rank = 2 if name == "block_table" else 1
        if tensor.dim() != rank or (name == "cu_seq_q" and tensor.shape[0] == 0):
            layout = "[sequences, pages]" if rank == 2 else "one dimension"
            layout += ", with a leading 0" * name.startswith("cu_")
            raise ValueError(f"{NAME}: {name} has shape {tuple(tensor.shape)}. Give it {layout}.")
        count, expected = tensor.shape[0] - name.startswith("cu_"), args.cu_seq_q.shape[0] - 1
        if count != expected:
            raise ValueError(
                f"{NAME}: {name} describes {count} sequences, but cu_seq_q {expected}. "
                "Make them agree."
            )


def check_is_trainable(args: VarlenArguments) -> None:
    if args.block_table is not None:
        raise NotImplementedError(
            f"{NAME}: a call with a block_table has no gradient. Call it under torch.no_grad(), "
            "or pack the keys and pass cu_seq_k."
        )


def check_backward_arguments(
    args: VarlenArguments, upstream: Upstream, wanted: Sequence[int]
) -> None:
    check_is_trainable(args)
    tokens, heads, _ = args.query.shape
    out_shape = (tokens, heads, args.value.shape[-1])
    flex.check_upstream(NAME, args, upstream, wanted, out_shape, (heads, tokens))


def empty_results(args: VarlenArguments) -> Results:
    query, (tokens, heads, _) = args.query, args.query.shape
    lse = query.new_empty(heads, tokens, dtype=flex.compute_dtype(query.dtype))
    out = query.new_empty(tokens, heads, args.value.shape[-1])
    return Results(out=out, lse=lse, row_max=torch.empty_like(lse), row_sum=torch.empty_like(lse))


def empty_gradients(args: VarlenArguments, wanted: Wanted) -> Gradients:
    query, key, value = (
        tensor.new_empty(tensor.shape if is_wanted else UNWANTED_SHAPE)
        for tensor, is_wanted in zip(args.qkv, wanted.qkv, strict=True)
    )
    tensors = [args.tensors[slot].new_empty(args.tensors[slot].shape) for slot in wanted.tensors]
    return Gradients(query=query, key=key, value=value, tensors=tensors)


def fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    args = VarlenArguments(*arguments)
    check_arguments(args)
    if is_on_npu(args.query):
        # GE takes most of these as attributes, so a graph is compiled for them, and for its cache.
        for tensor in args.qkv:
            for size in tensor.shape[tensor.dim() == 3 :]:
                int(size)
    return tuple(empty_results(args))


def fake_backward(*arguments: Any) -> tuple[Any, ...]:
    upstream, wanted, args = backward_arguments(*arguments)
    check_arguments(args)
    check_backward_arguments(args, upstream, wanted.tensors)
    return tuple(empty_gradients(args, wanted))

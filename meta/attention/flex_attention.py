"""Checks, output shapes and fake kernels of flex_attention and its backward."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_npu_ext.compat.tracing import holds
from torch_npu_ext.meta.attention.arguments import Arguments, is_on_npu
from torch_npu_ext.meta.attention.block_lists import (
    MAX_LENGTH,
    BlockLists,
    check_list_shapes,
    fitted_lists,
)
from torch_npu_ext.meta.attention.captures import checked_program
from torch_npu_ext.meta.attention.dropout import Dropout, check_dropout
from torch_npu_ext.meta.attention.hints import parse_hints
from torch_npu_ext.mods.graph import Captures, Program
from torch_npu_ext.mods.operations import DTYPES

INPUT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
FLOAT8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
_KEY_DTYPES = (*INPUT_DTYPES, *FLOAT8_DTYPES)
UNWANTED_SHAPE = (0,)
_EQUAL_SIZES = (
    ("batch size", 0, "key", "query"),  # This one does not hold for shared keys.
    ("head_dim", 3, "key", "query"),
    ("batch size", 0, "value", "key"),
    ("head count", 1, "value", "key"),
    ("length", 2, "value", "key"),
)


class Results(NamedTuple):
    """Backward uses row_max and row_sum, because in lse a huge maximum would hide the sum."""

    out: Tensor
    lse: Tensor
    row_max: Tensor
    row_sum: Tensor


class Upstream(NamedTuple):
    """The gradients of forward's results, and the results that backward needs."""

    grad_out: Tensor
    grad_lse: Tensor
    out: Tensor
    row_max: Tensor
    row_sum: Tensor


class Wanted(NamedTuple):
    """Which gradients backward makes. `tensors` has the positions of those among the captures."""

    query: bool
    key: bool
    value: bool
    tensors: tuple[int, ...]

    @property
    def qkv(self) -> tuple[bool, bool, bool]:
        return self.query, self.key, self.value


class BackwardArguments(NamedTuple):
    upstream: Upstream
    wanted: Wanted
    args: Any

    @classmethod
    def of(
        cls,
        grad_out: Any,
        grad_lse: Any,
        out: Any,
        row_max: Any,
        row_sum: Any,
        differentiated: Sequence[int],
        *arguments: Any,
        kind: Any = Arguments,
    ) -> "BackwardArguments":
        """Takes the backward op's arguments in the order of its schema."""
        upstream = Upstream(
            grad_out=grad_out, grad_lse=grad_lse, out=out, row_max=row_max, row_sum=row_sum
        )
        args = kind(*arguments)
        hints = parse_hints(args.hints)
        wanted = Wanted(
            query=not hints.no_query_grad,
            key=not hints.no_key_grad,
            value=not hints.no_value_grad,
            tensors=tuple(differentiated),
        )
        return cls(upstream=upstream, wanted=wanted, args=args)


class Gradients(NamedTuple):
    """Each has the name of the field of Arguments that it is the gradient of.

    One of the first three that is not wanted has the shape UNWANTED_SHAPE.
    """

    query: Tensor
    key: Tensor
    value: Tensor
    tensors: list[Any]

    @property
    def qkv(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query, self.key, self.value


class AttentionCall(NamedTuple):
    """Checked arguments, as real kernels take them."""

    query: Tensor
    key: Tensor
    value: Tensor
    program: Program
    captures: Captures
    lists: BlockLists | None
    scale: float
    dropout: Dropout | None = None

    @property
    def qkv(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query, self.key, self.value

    @property
    def extents(self) -> tuple[int, int, int, int]:
        """The numbers of batch entries, heads, queries and keys."""
        batches, heads, queries, _ = self.query.shape
        return batches, heads, queries, self.key.shape[2]


def compute_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype is torch.float64 else torch.float32


def resolved_scale(scale: float | None, depth: int) -> float:
    return 1 / math.sqrt(max(depth, 1)) if scale is None else scale


def shares_keys(query: Tensor, key: Tensor) -> bool:
    """Whether a batch shares one entry of keys. A graph is never compiled for a symbolic 1."""
    return _is_one(key.shape[0]) and not _is_one(query.shape[0])


def _is_one(size: Any) -> bool:
    return isinstance(size, int) and size == 1


def check_rank(name: str, tensor: Tensor) -> None:
    if tensor.dim() != 4:
        raise ValueError(
            f"flex_attention: {name} has shape {tuple(tensor.shape)}. "
            "Reshape it to [batch, heads, length, head_dim]."
        )


def check_dtypes_and_devices(op: str, query: Tensor, key: Tensor, value: Tensor) -> None:
    if query.dtype not in INPUT_DTYPES:
        raise TypeError(f"{op}: query is {query.dtype}. Use float32, bfloat16, float16 or float64.")
    for name, tensor in (("key", key), ("value", value)):
        is_narrower = tensor.dtype in _KEY_DTYPES and tensor.dtype.itemsize < query.dtype.itemsize
        if tensor.dtype != query.dtype and not is_narrower:
            raise TypeError(
                f"{op}: {name} is {tensor.dtype} but query is {query.dtype}. Give it the query's "
                "dtype or a narrower one (float32, float16, bfloat16, float8_e4m3fn or "
                "float8_e5m2), or call under torch.autocast."
            )
        check_device(op, name, tensor, "query", query)


def check_device(op: str, name: str, tensor: Tensor, other_name: str, other: Tensor) -> None:
    if tensor.device != other.device:
        raise ValueError(
            f"{op}: {name} is on {tensor.device} but {other_name} is on {other.device}. "
            "Move them to one device."
        )


def check_inputs(query: Tensor, key: Tensor, value: Tensor) -> None:
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        check_rank(name, tensor)
    check_dtypes_and_devices("flex_attention", query, key, value)
    shapes = {"query": query.shape, "key": key.shape, "value": value.shape}
    for what, dim, name, other in _EQUAL_SIZES[shares_keys(query, key) :]:
        if shapes[name][dim] != shapes[other][dim]:
            raise ValueError(
                f"flex_attention: {name} has {what} {shapes[name][dim]} but {other} has "
                f"{shapes[other][dim]}. Make them equal; the layout is [B, H, length, head_dim]."
            )
    check_heads("flex_attention", query.shape[1], key.shape[1])


def check_heads(op: str, heads: int, kv_heads: int) -> None:
    if heads != 0 and (kv_heads == 0 or heads % kv_heads != 0):
        raise ValueError(
            f"{op}: query has {heads} heads and key has {kv_heads}. "
            "Give query a multiple of key's heads."
        )


def check_arguments(args: Arguments) -> Program:
    check_inputs(args.query, args.key, args.value)
    check_list_shapes(args.block_lists, args.block_grid, args.query)
    return checked_mods("flex_attention", args)


def checked_mods(op: str, args: Any) -> Program:
    parse_hints(args.hints)
    check_dropout(op, args)
    program = checked_program(args.mods, args.captures, args.query.device)
    if program.score and DTYPES[program.score[-1].dtype] != compute_dtype(args.query.dtype):
        raise ValueError(
            f"{op}: mods was recorded for {program.score[-1].dtype} scores, but query "
            f"is {args.query.dtype}. Export the program again with inputs of this dtype."
        )
    return program


def checked_call(args: Arguments) -> AttentionCall:
    program = check_arguments(args)
    query, key = args.query, args.key
    if max(*query.shape[:3], key.shape[2]) > MAX_LENGTH:
        raise ValueError(
            f"flex_attention: query has shape {tuple(query.shape)} and key {tuple(key.shape)}, "
            f"but each dimension is limited to {MAX_LENGTH}. Split the call."
        )
    lists = fitted_lists(args.block_lists, args.block_grid, query.shape[2], key.shape[2])
    return call_of(args, program, lists)


def call_of(args: Arguments, program: Program, lists: BlockLists | None) -> AttentionCall:
    return AttentionCall(
        query=args.query,
        key=args.key,
        value=args.value,
        program=program,
        captures=args.captures,
        lists=lists,
        scale=resolved_scale(args.scale, args.query.shape[3]),
        dropout=Dropout.of(args),
    )


def check_backward_arguments(args: Arguments, upstream: Upstream, wanted: Sequence[int]) -> None:
    rows = tuple(args.query.shape[:3])
    check_upstream("flex_attention", args, upstream, wanted, (*rows, args.value.shape[3]), rows)


def check_upstream(
    name: str,
    args: Any,
    upstream: Upstream,
    wanted: Sequence[int],
    out_shape: tuple[int, ...],
    row_shape: tuple[int, ...],
) -> None:
    query = args.query
    per_output = (upstream.grad_out, upstream.out)
    per_row = (upstream.grad_lse, upstream.row_max, upstream.row_sum)
    for tensors, shape, dtype in (
        (per_output, out_shape, query.dtype),
        (per_row, row_shape, compute_dtype(query.dtype)),
    ):
        for tensor in tensors:
            if (tuple(tensor.shape), tensor.dtype, tensor.device) != (shape, dtype, query.device):
                raise ValueError(
                    f"{name}_backward: got {tensor.dtype} {tuple(tensor.shape)} on "
                    f"{tensor.device} in place of {dtype} {shape} on {query.device}. "
                    "Pass the forward op's results and gradients like them."
                )
    floating = {slot for slot, tensor in enumerate(args.tensors) if tensor.is_floating_point()}
    if not floating.issuperset(wanted) or len(set(wanted)) != len(wanted):
        raise ValueError(
            f"{name}_backward: differentiated is {list(wanted)}. "
            f"Name each of the floating-point tensors {sorted(floating)} at most once."
        )


def empty_like_heads(tensor: Tensor, depth: int | None = None) -> Tensor:
    """Keeps a [batch, length, heads, head_dim] layout, so that merging heads needs no copy."""
    batches, heads, length, own_depth = tensor.shape
    depth = own_depth if depth is None else depth
    # torchair gives wrong values for a view of a result that is not contiguous.
    if not is_on_npu(tensor) and holds(tensor.stride(1) < tensor.stride(2)):
        strides = (length * heads * depth, depth, heads * depth, 1)
        return tensor.new_empty_strided((batches, heads, length, depth), strides)
    return tensor.new_empty(batches, heads, length, depth)


def empty_results(query: Tensor, value: Tensor) -> Results:
    lse = query.new_empty(*query.shape[:3], dtype=compute_dtype(query.dtype))
    out = empty_like_heads(query, value.shape[3])
    return Results(out=out, lse=lse, row_max=torch.empty_like(lse), row_sum=torch.empty_like(lse))


def empty_gradients(call: Arguments | AttentionCall, wanted: Wanted) -> Gradients:
    query, key, value = (
        empty_like_heads(tensor) if is_wanted else tensor.new_empty(UNWANTED_SHAPE)
        for tensor, is_wanted in zip(call.qkv, wanted.qkv, strict=True)
    )
    learned = [call.captures.tensors[slot] for slot in wanted.tensors]
    tensors = [tensor.new_empty(tensor.shape) for tensor in learned]
    return Gradients(query=query, key=key, value=value, tensors=tensors)


def fake_forward(args: Arguments) -> Results:
    check_arguments(args)
    if args.query.device.type == "npu":
        # GE takes the head counts and the scale as attributes, so a graph is compiled for them.
        for tensor in args.qkv:
            int(tensor.shape[1]), int(tensor.shape[3])
    return empty_results(args.query, args.value)


def fake_backward(*arguments: Any) -> tuple[Any, ...]:
    upstream, wanted, args = BackwardArguments.of(*arguments)
    check_arguments(args)
    check_backward_arguments(args, upstream, wanted.tensors)
    return tuple(empty_gradients(args, wanted))

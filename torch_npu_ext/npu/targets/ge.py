"""Runs the Ascend routes inside a torchair converter, where each step adds a GE node."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch

from torch_npu_ext.compat.torchair import ge, ge_dtype, set_on_latest_node
from torch_npu_ext.compat.tracing import fixed_value
from torch_npu_ext.npu.targets.ge_array import GeArray, constant, entry, size_list
from torch_npu_ext.npu.targets.ge_operations import OPERATIONS
from torch_npu_ext.npu.targets.interface import (
    SLOPES,
    STATISTIC_COLUMNS,
    Array,
    Launch,
    PagedLaunch,
    Size,
    build_compressed_mask,
    is_static,
)


def plain(size: Any) -> Any:
    """An int, if the compiler has fixed this size, and else the SymInt."""
    return size if (value := fixed_value(size)) is None else value


def array_of(node: Any) -> Array:
    """A converter's tensor argument."""
    shape = list(map(plain, node.meta.shape))
    if not is_static(*shape):
        sizes = ge().Shape(node, dtype=ge_dtype(torch.int64))
        shape = [size if is_static(size) else entry(sizes, n) for n, size in enumerate(shape)]
    return GeArray(node, shape, node.meta.dtype)


def known_sizes(argument: Any) -> list[Any]:
    """A converter's SymInt[] argument, as the ints and SymInts that the compiler knows."""
    return list(argument if isinstance(argument, (list, tuple)) else map(plain, argument.meta))


def sizes_of(argument: Any) -> list[Size]:
    """The same argument as the graph computes it."""
    known = known_sizes(argument)
    return [size if is_static(size) else entry(argument, n) for n, size in enumerate(known)]


def output_of(array: Array) -> Any:
    """torchair writes each output's description on its node, so no two may share one."""
    return ge().Identity(array.node)


def _node(array: GeArray | None) -> Any:
    return None if array is None else array.node


class GeTarget:
    def scalar(self, number: Any, dtype: torch.dtype) -> GeArray:
        return constant(number, dtype)

    def full(self, shape: Sequence[Size], number: float, dtype: torch.dtype) -> GeArray:
        return GeArray(ge().Fill(size_list(shape), constant(number, dtype).node), shape, dtype)

    def arange(self, start: Size, length: Size) -> GeArray:
        bounds = (constant(n, torch.int64).node for n in (start, start + length, 1))
        return GeArray(ge().Range(*bounds), (length,), torch.int64)

    def cat(self, parts: Sequence[GeArray], dim: int) -> GeArray:
        if len(parts) == 1:
            return parts[0]
        shape = list(parts[0].shape)
        shape[dim] = sum(part.shape[dim] for part in parts)
        axis = constant(dim, torch.int64).node
        node = ge().ConcatV2([part.node for part in parts], axis, N=len(parts))
        return GeArray(node, shape, parts[0].dtype)

    def apply(self, operation: str, *args: GeArray) -> GeArray:
        return OPERATIONS[operation](*args)

    def cast(self, array: GeArray, dtype: torch.dtype) -> GeArray:
        return array.to(dtype)

    def lookup(self, table: GeArray, indices: Sequence[GeArray]) -> GeArray:
        if not indices:
            return table
        if any(is_static(size) and size == 0 for size in table.shape):
            return constant(0, table.dtype)
        offsets = indices[0]
        for index, size in zip(indices[1:], table.shape[1:], strict=False):
            offsets = offsets * size + index
        indexed, rest = table.shape[: len(indices)], table.shape[len(indices) :]
        return table.reshape(math.prod(indexed[1:], start=indexed[0]), *rest).index_select(
            0, offsets
        )

    def segment_sum(self, values: GeArray, segments: GeArray, count: Size) -> GeArray:
        node = ge().UnsortedSegmentSum(
            values.node, segments.node, constant(count, torch.int64).node
        )
        return GeArray(node, (count,), values.dtype)

    def add_to_rows(self, total: GeArray, start: Size, part: GeArray) -> GeArray:
        batches, heads, length, depth = total.shape
        if is_static(length):  # With a dynamic length there is one strip, which has all the keys.
            margins = (start, length - start - part.shape[2])
            before, after = (
                [self.full((batches, heads, rows, depth), 0, part.dtype)] if rows else []
                for rows in margins
            )
            part = self.cat([*before, part, *after], 2)
        return total + part

    def compressed_mask(self, with_prefix: bool) -> GeArray:
        """GE folds these nodes into one constant. Stored as one, it would be 4 MB in each layer."""
        mask: GeArray = build_compressed_mask(self, with_prefix)
        return mask

    def attention(self, launch: Launch) -> tuple[GeArray, GeArray, GeArray]:
        row_max, row_sum, _, out = self._training_op("FlashAttentionScore", launch)
        rows = launch.query.shape[:3]
        return (
            GeArray(out, (*rows, launch.value.shape[3]), launch.query.dtype),
            GeArray(row_max, (*rows, STATISTIC_COLUMNS), torch.float32),
            GeArray(row_sum, (*rows, STATISTIC_COLUMNS), torch.float32),
        )

    def attention_backward(
        self, launch: Launch, grad_out: GeArray, out: GeArray, row_max: GeArray, row_sum: GeArray
    ) -> tuple[GeArray, GeArray, GeArray]:
        nodes = self._training_op(
            "FlashAttentionScoreGrad",
            launch,
            dy=grad_out.node,
            attention_in=out.node,
            softmax_max=row_max.node,
            softmax_sum=row_sum.node,
        )
        query, key, value = (
            GeArray(node, like.shape, like.dtype)
            for node, like in zip(nodes, launch.qkv, strict=False)
        )
        return query, key, value

    def _training_op(self, name: str, launch: Launch, **inputs: Any) -> Any:
        """The wrappers' defaults differ from eager's and from each other's, so all are set.

        No route sends a bias or a layout here.
        """
        masking, prefix = launch.masking, None
        if masking.prefixes is not None:
            # There is only one, because a graph cannot read a prefix for each batch entry.
            prefix = self.full(launch.query.shape[:1], masking.prefixes[0], torch.int64).node
        if masking.slopes is not None:
            inputs["pse_shift" if name.endswith("Grad") else "real_shift"] = masking.slopes.node
        if launch.dropout:
            inputs["drop_mask"] = self._dropout_bits(launch)
        nodes = _call(
            name,
            *(operand.node for operand in launch.qkv),
            **inputs,
            atten_mask=_node(masking.hidden),
            prefix=prefix,
            head_num=launch.query.shape[1],
            input_layout="BNSD",
            scale_value=launch.scale,
            keep_prob=launch.keep_prob,
            sparse_mode=masking.sparse_mode,
            pre_tockens=masking.pre_tokens,
            next_tockens=masking.next_tokens,
            inner_precise=launch.inner_precise,
        )
        if masking.slopes is not None:
            set_on_latest_node("pse_type", SLOPES)  # The wrapper is older than this attribute.
        return nodes

    def _dropout_bits(self, launch: Launch) -> Any:
        assert launch.dropout is not None
        seed, offset = (launch.dropout.seed.narrow(0, place, 1) for place in (0, 1))
        return ge().StatelessDropOutGenMask(
            size_list([math.prod(launch.query.shape[:3]) * launch.key.shape[2]]),
            constant(launch.keep_prob, launch.query.dtype).node,
            (seed ^ launch.dropout.salt).reshape().node,
            constant(0, torch.int64).node,
            self.cat([self.full((1,), 0, torch.int64), offset], 0).node,
        )

    def decode(self, launch: Launch) -> tuple[GeArray, GeArray]:
        query, key, value = launch.qkv
        out, lse = _call(
            "FusedInferAttentionScore",
            *(query.node, [key.node], [value.node]),
            atten_mask=_node(launch.masking.hidden),
            num_heads=query.shape[1],
            num_key_value_heads=key.shape[1],
            scale=launch.scale,
            input_layout="BNSD",
            inner_precise=launch.inner_precise_of_inference,
            softmax_lse_flag=True,
        )
        return (
            GeArray(out, query.shape, query.dtype),
            GeArray(lse, (*query.shape[:3], 1), torch.float32),
        )

    def paged(self, launch: PagedLaunch) -> tuple[GeArray, GeArray]:
        query, key, value = launch.operands()
        ends, lengths = (
            size_list(given) if isinstance(given, list) else _node(given)
            for given in (launch.query_ends, launch.key_lengths)
        )
        out, lse = _call(
            "FusedInferAttentionScore",
            *(query.node, [key.node], [value.node]),
            atten_mask=_node(launch.masking.hidden),
            actual_seq_lengths=ends,
            actual_seq_lengths_kv=lengths,
            block_table=launch.table.node,
            **launch.settings(),
        )
        return (
            GeArray(out, query.shape, query.dtype).reshape(*launch.query.shape),
            GeArray(lse, (*query.shape[:-1], 1), torch.float32).reshape(*query.shape[:2]),
        )


def _call(name: str, *leading: Any, **arguments: Any) -> Any:
    """Adds a node. Its wrapper wants every optional input, and by position."""
    wrapper = getattr(ge(), name)
    parameters = inspect.signature(wrapper).parameters.values()
    inputs = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD][len(leading) :]
    optional = [arguments.pop(input_name, None) for input_name in inputs]
    return wrapper(*leading, *optional, **arguments)

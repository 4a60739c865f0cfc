"""One call of varlen_attn, with its lengths on the host or, in a graph, on the device."""

import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_npu_ext.compat.tracing import known_true
from torch_npu_ext.meta.attention.arguments import VarlenArguments, is_on_npu
from torch_npu_ext.meta.attention.dropout import Dropout
from torch_npu_ext.meta.attention.flex_attention import (
    UNWANTED_SHAPE,
    Gradients,
    Results,
    Wanted,
    compute_dtype,
    resolved_scale,
)
from torch_npu_ext.meta.attention.hints import parse_hints
from torch_npu_ext.meta.attention.lengths import Lengths, checked_lengths
from torch_npu_ext.meta.attention.routes import Obstacle, has_no_pairs
from torch_npu_ext.meta.attention.varlen import Sizes
from torch_npu_ext.mods.affine import affine_form
from torch_npu_ext.mods.bands import Band
from torch_npu_ext.mods.graph import Captures, Graph, Program
from torch_npu_ext.mods.positions import band_in_sequences
from torch_npu_ext.npu import memo
from torch_npu_ext.npu import vendor_attention as vendor
from torch_npu_ext.npu.host_reads import on_host
from torch_npu_ext.npu.memo import Memo
from torch_npu_ext.npu.targets.eager import stream_of
from torch_npu_ext.npu.targets.interface import Array, Size, Target

# Up to this many queries in each sequence, as with speculative tokens, a call is a decoding step.
MOST_DECODED = 8


class Tokens(NamedTuple):
    """Arrays with an entry for each row of the queries. A row of padding has no keys."""

    sequence: Array
    position: Array
    keys: Array

    def runs_in(self, band: Band) -> tuple[Tensor, Tensor]:
        """The first key that each token sees, and the one after its last. On the host only."""
        _, position, keys = self
        first = torch.zeros_like(keys) if band.low is None else (position + band.low).clamp_min(0)
        return first, keys if band.high is None else keys.minimum(position + band.high + 1)


class RaggedJob:
    """A route plans from `known`, and computes on `args`. They differ only in a converter."""

    def __init__(
        self,
        target: Target,
        known: VarlenArguments,
        args: VarlenArguments,
        program: Program,
        *,
        may_read_host: bool,
        under_ge: bool = False,
    ) -> None:
        self.args, self.program, self.sizes = args, program, Sizes.of(args)
        self.scale = resolved_scale(args.scale, args.query.shape[2])
        self.dropout = Dropout.of(args)
        columns = () if args.block_table is None else args.block_table.shape[1:]
        self.is_empty = has_no_pairs((*self.sizes, *args.longest, *columns))
        self.target, self.known, self.hints = target, known, parse_hints(known.hints)
        self.may_read_host, self.under_ge = may_read_host, under_ge
        self.dtype = compute_dtype(known.query.dtype)
        self.is_remembered = may_read_host and is_on_npu(known.query)

    @functools.cached_property
    def memo(self) -> Memo:
        """For what follows from the index tensors, which all layers of a step share."""
        if not self.is_remembered:
            return Memo()
        args, given = self.args, self.args.index_tensors
        sizes = (args.query.shape[0], *args.key.shape[:-2], *args.longest)
        stream = stream_of(args.query.device)
        return memo.of_tensors([*given.values()], (*given, *sizes), self.hints.in_graph, stream)

    def memo_of_mod(self, graph: Graph | None, captures: Captures, extents: Any) -> Memo:
        if not self.is_remembered:
            return Memo()
        stream = stream_of(self.args.query.device)
        return memo.memo_of(graph, captures, (), extents, self.hints.in_graph, stream)

    @property
    def on_host(self) -> dict[str, Tensor]:
        given = self.args.index_tensors
        return self.memo.get(
            "read", lambda: dict(zip(given, on_host([*given.values()]), strict=True))
        )

    @functools.cached_property
    def lengths(self) -> Lengths:
        return self.memo.get("lengths", lambda: checked_lengths(self.args, self.on_host))

    def uploaded(self, values: Any, dtype: torch.dtype = torch.int64) -> Tensor:
        tensor = torch.as_tensor(values, dtype=dtype, device="cpu").to(self.args.query.device)
        return memo.with_version(tensor)

    @property
    def is_decoding(self) -> bool:
        return known_true(self.known.longest[0] <= MOST_DECODED)

    @property
    def most_keys(self) -> Size:
        """A bound on each sequence's keys, which does not depend on values."""
        table, limit = self.args.block_table, self.args.longest[1]
        room = self.args.key.shape[0] if table is None else table.shape[1] * self.args.key.shape[1]
        return smaller(room, limit)

    @functools.cached_property
    def on_device(self) -> Lengths:
        """Nothing has checked these, so they are clamped into the tensors."""
        args = self.args
        query_starts, queries = self._spans(args.cu_seq_q, self.sizes.tokens)
        key_starts: Any = None
        if args.block_table is None:
            key_starts, keys = self._spans(args.cu_seq_k, self.sizes.key_rows)
        if args.seqused_k is not None:
            used = args.seqused_k.to(torch.int64).clamp_min(0)
            keys = used if key_starts is None else used.clamp_max(keys)
        queries, keys = queries.clamp_max(args.longest[0]), keys.clamp_max(self.most_keys)
        return Lengths(query_starts, queries, key_starts, keys)

    def _spans(self, offsets: Array, rows: Size) -> tuple[Array, Array]:
        edges, count = offsets.to(torch.int64).clamp_min(0).clamp_max(rows), self.sizes.sequences
        starts = edges.narrow(0, 0, count)
        return starts, (edges.narrow(0, 1, count) - starts).clamp_min(0)

    def tokens_on_device(self) -> Tokens:
        target, rows = self.target, self.sizes.tokens
        starts, queries, _, keys = self.on_device
        row = target.arange(0, rows)
        begun = (starts <= row.reshape(rows, 1)).to(torch.int32).sum(1).to(torch.int64)
        sequence = (begun - 1).clamp_min(0)
        ends, keys = (target.lookup(array, [sequence]) for array in (starts + queries, keys))
        return Tokens(sequence, row - ends + keys, keys.masked_fill(row >= ends, 0))

    def tokens_on_host(self) -> Tokens:
        starts, queries, _, keys = (torch.tensor(each, device="cpu") for each in self.lengths)
        sequence = torch.repeat_interleave(queries)
        position = torch.arange(len(sequence), device="cpu") + (keys - starts - queries)[sequence]
        padding = (0, self.sizes.tokens - len(sequence))
        arrays = (sequence, position, keys[sequence])
        return Tokens(*(torch.nn.functional.pad(array, padding) for array in arrays))

    def pages_on_device(self) -> Array:
        """The block table, with every entry in range."""
        table: Any = self.args.block_table
        return table.clamp_min(0).clamp_max(self.args.key.shape[0] - 1).to(torch.int32)

    @functools.cached_property
    def band(self) -> Band | None:
        """The mask, if it is a band of fixed numbers in which each query sees its own position."""
        if self.program.mask is None:
            return Band()
        if (band := band_in_sequences(self.program, self.known.ints)) is None:
            return None
        if not all(bound is None or isinstance(bound, int) for bound in band):
            return None
        return band if (band.low or 0) <= 0 <= (band.high or 0) else None

    def plain_scale(self) -> float | Obstacle:
        """The factor on the scores, if the score mod does no more than multiply them."""
        affine = affine_form(self.program.score, self.known.captures)
        if affine is None or affine.has_bias or not 1e-30 < self.scale * affine.slope < 1e30:
            return vendor.not_this_route("score_mod", "the scores are not just scaled up or down")
        return self.scale * affine.slope

    def results_of_nothing(self) -> Results:
        _, tokens, heads, *_ = self.sizes
        shape = (tokens, heads, self.args.value.shape[-1])
        lse, row_max, row_sum = (
            self.target.full((heads, tokens), number, self.dtype)
            for number in (-torch.inf, -torch.inf, 0)
        )
        return Results(self.target.full(shape, 0, self.args.query.dtype), lse, row_max, row_sum)

    def gradients_of_nothing(self, wanted: Wanted) -> Gradients:
        query, key, value = (
            self.target.full(array.shape if is_wanted else UNWANTED_SHAPE, 0, array.dtype)
            for array, is_wanted in zip(self.args.qkv, wanted.qkv, strict=True)
        )
        learned = [self.args.tensors[slot] for slot in wanted.tensors]
        tensors = [self.target.full(array.shape, 0, array.dtype) for array in learned]
        return Gradients(query=query, key=key, value=value, tensors=tensors)


def smaller(first: Size, second: Size) -> Size:
    if isinstance(first, int):
        return min(first, second) if isinstance(second, int) else second.clamp_max(first)
    return first.clamp_max(second)

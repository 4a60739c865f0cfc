"""Rewrites mods that speak of positions in a sequence, for kernels that count rows from 0.

In varlen_attn the last query lines up with the last key. So `q_idx` is a row's number plus its
sequence's offset, which is negative if there are more queries than keys. A call on a part of
sharded tensors adds the part's offset to each index.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch_npu_ext.mods.bands import Band, band_at_all_lengths
from torch_npu_ext.mods.builder import Builder, Term
from torch_npu_ext.mods.graph import Graph, Program, TensorType, pruned
from torch_npu_ext.mods.lowering import lower
from torch_npu_ext.mods.torch_renderer import describe_position

_Replacements = Callable[[Builder], dict[str, Term]]
_BY_ENTRY = TensorType("int64", 1)
# The Ascend routes take no more queries than this, so no position lies further below 0.
_MOST_NEGATIVE = 1 << 20


def _copied(graph: Graph, builder: Builder, replaced: dict[str, Term]) -> Term:
    values: list[Term] = []
    for node in graph:
        args = [values[arg] for arg in node.args]
        values.append(
            replaced.get(node.op) or builder.add(node.op, node.dtype, *args, attr=node.attr)
        )
    return values[-1]


def _rewritten(graph: Graph | None, replacements: _Replacements) -> Graph | None:
    if graph is None:
        return None
    builder = Builder()
    return pruned(builder.nodes, _copied(graph, builder, replacements(builder)).position)


def _of_entry(builder: Builder, slot: int) -> Term:
    return builder.add("lookup", "int64", builder.add("batch", "int64"), attr=slot)


def _with_tables(program: Program, score: Graph | None, mask: Graph | None, count: int) -> Program:
    tensors = (*program.tensors, *[_BY_ENTRY] * count)
    return Program(score, mask, tensors, program.int_count, program.float_count)


@functools.lru_cache(maxsize=1024)
def with_offsets(program: Program) -> Program:
    """It captures one more tensor: the offset of each sequence."""

    def moved(builder: Builder) -> dict[str, Term]:
        return {"q_idx": builder.add("q_idx", "int64") + _of_entry(builder, len(program.tensors))}

    score, mask = (_rewritten(graph, moved) for graph in (program.score, program.mask))
    return _with_tables(program, score, mask, count=1)


@functools.lru_cache(maxsize=1024)
def with_padding(program: Program) -> Program:
    """For some of the sequences, padded to one length.

    It captures four more tensors: each entry's sequence, its offset, its queries and its keys.
    """
    numbers, offsets, queries, keys = range(len(program.tensors), len(program.tensors) + 4)

    def moved(builder: Builder) -> dict[str, Term]:
        # Padding repeats the last position, at which the mods' lookups are known to be in range.
        row, key = (
            builder.add(name, "int64").apply("minimum", _of_entry(builder, lengths) - 1)
            for name, lengths in (("q_idx", queries), ("kv_idx", keys))
        )
        position = row + _of_entry(builder, offsets)
        return {"batch": _of_entry(builder, numbers), "q_idx": position, "kv_idx": key}

    builder = Builder()
    visible = builder.add("q_idx", "int64") < _of_entry(builder, queries)
    visible &= builder.add("kv_idx", "int64") < _of_entry(builder, keys)
    if program.mask:
        visible &= _copied(program.mask, builder, moved(builder))
    mask = pruned(builder.nodes, visible.position)
    return _with_tables(program, _rewritten(program.score, moved), mask, count=4)


@functools.lru_cache(maxsize=1024)
def shifted(program: Program, indices: tuple[str, ...]) -> Program:
    """It captures one more int for each of these indices, and adds it. A band stays a band."""

    def moved(builder: Builder) -> dict[str, Term]:
        return {
            name: builder.add(name, "int64") + builder.add("int", "int64", attr=slot)
            for slot, name in enumerate(indices, program.int_count)
        }

    score, mask = (_rewritten(graph, moved) for graph in (program.score, program.mask))
    ints = program.int_count + len(indices)
    return Program(score, mask, program.tensors, ints, program.float_count)


@functools.lru_cache(maxsize=1024)
def with_block_states(program: Program, by_batch: bool, by_head: bool) -> Program:
    """Moves a BlockMask's lists into the mask, for a call that starts in the middle of a block.

    It captures the states (0 hidden, 1 partial, 2 full) as `[B or 1, H or 1, rows, columns]` in
    int32, and the two block sizes.
    """
    builder = Builder()
    batch, head = (
        builder.add(name, "int64") if is_used else builder.add("constant", "int64", attr=0)
        for name, is_used in (("batch", by_batch), ("head", by_head))
    )
    row, column = (
        builder.add(name, "int64").apply("floor_div", builder.add("int", "int64", attr=slot))
        for slot, name in enumerate(("q_idx", "kv_idx"), program.int_count)
    )
    state = builder.add("lookup", "int32", batch, head, row, column, attr=len(program.tensors))
    visible = state > 0
    if program.mask:
        visible &= (state > 1) | _copied(program.mask, builder, {})
    mask = pruned(builder.nodes, visible.position)
    tensors = (*program.tensors, TensorType("int32", 4))
    return Program(program.score, mask, tensors, program.int_count + 2, program.float_count)


@functools.lru_cache(maxsize=1024)
def _from_below_zero(program: Program) -> Program:
    def moved(builder: Builder) -> dict[str, Term]:
        return {"q_idx": builder.add("q_idx", "int64") - _MOST_NEGATIVE}

    return _with_tables(program, None, _rewritten(program.mask, moved), count=0)


def band_in_sequences(program: Program, ints: Sequence[Any]) -> Band | None:
    """The mask's band, if it has one with no prefix that also holds at negative positions."""
    band = band_at_all_lengths(lower(_from_below_zero(program)).mask, ints)
    if band is None or band.prefix is not None:
        return None
    return Band(*(None if bound is None else bound + _MOST_NEGATIVE for bound in band[:2]))


@functools.lru_cache(maxsize=1024)
def enclosing_band(program: Program, ints: tuple[int, ...], lowest: int) -> tuple[Band, bool]:
    """A band outside which the mask hides all, and whether it shows all inside.

    It comes from those terms of the mask's conjunction that are bands. No query is below `lowest`.
    """
    if program.mask is None or lowest < -_MOST_NEGATIVE:
        return Band(), program.mask is None
    lows, highs, is_exact, pending = [], [], True, [len(program.mask) - 1]
    while pending:
        term = pruned(program.mask, position := pending.pop())
        if (band := band_in_sequences(_with_tables(program, None, term, 0), ints)) is not None:
            lows += [] if band.low is None else [band.low]
            highs += [] if band.high is None else [band.high]
        elif term[-1].op == "and":
            pending += set(program.mask[position].args)
        else:
            is_exact = False
    return Band(max(lows, default=None), min(highs, default=None)), is_exact


@contextlib.contextmanager
def faults_placed_by(place: Callable[[int], tuple[int, int]]) -> Iterator[None]:
    """Has a mod's error name the mod's own arguments. `place` gives an entry's b and offset."""
    try:
        yield
    except (IndexError, ZeroDivisionError) as error:
        if (position := getattr(error, "position", None)) is None:
            raise
        entry, head, row, key = position
        number, offset = place(entry)
        old, new = map(describe_position, (position, (number, head, row + offset, key)))
        text = str(error).replace(old, new).replace("flex_attention:", "varlen_attn:", 1)
        raise type(error)(text) from None


@contextlib.contextmanager
def faults_shifted_by(offsets: Sequence[int]) -> Iterator[None]:
    """Has the error of a `shifted` mod name the indices that the mod itself saw."""
    try:
        yield
    except (IndexError, ZeroDivisionError) as error:
        if (position := getattr(error, "position", None)) is None:
            raise
        seen = [index + offset for index, offset in zip(position, offsets, strict=True)]
        old, new = map(describe_position, (position, seen))
        raise type(error)(str(error).replace(old, new)) from None

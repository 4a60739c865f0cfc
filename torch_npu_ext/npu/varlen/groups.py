"""Gathers sequences of similar lengths into padded batches, and puts their results back."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from torch_npu_ext.compat.tracing import known_true
from torch_npu_ext.npu.targets.interface import Array, Size
from torch_npu_ext.npu.varlen.job import RaggedJob, smaller


class Tables(NamedTuple):
    """An entry for each sequence of a group. The mods of `with_padding` read the first four."""

    numbers: Array
    offsets: Array
    queries: Array
    keys: Array
    query_starts: Array
    key_starts: Array


class Group(NamedTuple):
    """`count` sequences, padded to `queries` and `keys`. In a graph, nothing is `on_host`."""

    count: Size
    queries: Size
    keys: Size
    tables: Tables
    on_host: Tables | None


def groups_of(job: RaggedJob) -> list[Group]:
    """On the host's lengths, padding less than doubles each one. A graph has a single group."""
    if job.may_read_host:
        return job.memo.get("groups", functools.partial(_by_length, job))
    query_starts, queries, key_starts, keys = job.on_device
    numbers = job.target.arange(0, job.sizes.sequences)
    tables = Tables(numbers, keys - queries, queries, keys, query_starts, key_starts)
    most_queries = smaller(job.args.longest[0], job.sizes.tokens)
    if known_true(job.known.longest[0] == 1):  # The routes must see it too, as they differ there.
        most_queries = 1
    return [Group(job.sizes.sequences, most_queries, job.most_keys, tables, None)]


def _by_length(job: RaggedJob) -> list[Group]:
    members: dict[tuple[int, int], list[Tables]] = {}
    for number, (query_start, queries, key_start, keys) in enumerate(
        zip(*job.lengths, strict=True)
    ):
        if queries and keys:
            entry = Tables(number, keys - queries, queries, keys, query_start, key_start)
            kind = ((queries - 1).bit_length(), (keys - 1).bit_length())
            members.setdefault(kind, []).append(entry)
    groups = []
    for entries in members.values():
        on_host = torch.tensor(entries, device="cpu").T.contiguous()
        _, _, queries, keys, _, _ = on_host.amax(1).tolist()
        tables = Tables(*job.uploaded(on_host))
        groups.append(Group(len(entries), queries, keys, tables, Tables(*on_host)))
    return groups


class Rows(NamedTuple):
    """The queries or the keys of a group: where each of `[count, length]` lies, and which are real.

    Padding repeats a sequence's last row, so that nothing outside the sequence is ever read.
    """

    places: Array
    is_real: Array

    @classmethod
    def of_queries(cls, job: RaggedJob, group: Group) -> "Rows":
        rows = cls._within(job, group.tables.queries, group.queries)
        return rows._moved(group.tables.query_starts, job.sizes.tokens)

    @classmethod
    def of_keys(cls, job: RaggedJob, group: Group) -> "Rows":
        """In a paged call the places are positions in the sequence."""
        rows = cls._within(job, group.tables.keys, group.keys)
        if job.args.block_table is not None:
            return rows
        return rows._moved(group.tables.key_starts, job.sizes.key_rows)

    @classmethod
    def _within(cls, job: RaggedJob, lengths: Array, longest: Size) -> "Rows":
        row, lengths = job.target.arange(0, longest), lengths.reshape(lengths.shape[0], 1)
        return cls(row.clamp_max(lengths - 1).clamp_min(0), row < lengths)

    def _moved(self, starts: Array, rows: Size) -> "Rows":
        places = self.places + starts.reshape(starts.shape[0], 1)
        return self._replace(places=places.clamp_max(rows - 1))

    def gathered(self, job: RaggedJob, array: Array) -> Array:
        """`[tokens, H, ...]` as `[count, H, length, ...]`."""
        return job.target.lookup(array, [self.places]).transpose(1, 2)


def operands_of(job: RaggedJob, group: Group, queries: Rows, keys: Rows) -> tuple[Array, ...]:
    (query, key, value), target = job.args.qkv, job.target
    if job.args.block_table is None:
        return queries.gathered(job, query), keys.gathered(job, key), keys.gathered(job, value)
    columns = keys.places // key.shape[1]
    numbers = group.tables.numbers.reshape(group.count, 1)
    pages = target.lookup(job.pages_on_device(), [numbers, columns]).to(torch.int64)
    places = [pages, keys.places - columns * key.shape[1]]
    of_cache = (target.lookup(cache, places).transpose(1, 2) for cache in (key, value))
    return queries.gathered(job, query), *of_cache


class Scatter:
    """Undoes `Rows.gathered` for all groups at once. Each of `total` rows picks its own result."""

    def __init__(self, job: RaggedJob, rows: Sequence[Rows], total: Size) -> None:
        self._target = target = job.target
        places, is_real = (
            target.cat([array.flatten() for array in arrays], 0)
            for arrays in zip(*rows, strict=True)
        )
        count = places.shape[0]
        # The numbers begin at 1, so that a row of no sequence is left with 0.
        numbers = target.arange(1, count).to(torch.int32).masked_fill(~is_real, 0)
        # Unchecked sequences may overlap, and their numbers then add up.
        sums = target.segment_sum(numbers, places, total).to(torch.int64)
        self._sources = sums.clamp_min(0).clamp_max(count)

    def __call__(self, parts: Sequence[Array], filler: float) -> Array:
        """Each part is `[count, H, length, ...]`, and the result `[total, H, ...]`."""
        flat: list[Any] = []
        for part in parts:
            count, heads, length, *rest = part.shape
            flat.append(part.transpose(1, 2).reshape(count * length, heads, *rest))
        nothing = self._target.full((1, *flat[0].shape[1:]), filler, flat[0].dtype)
        return self._target.lookup(self._target.cat([nothing, *flat], 0), [self._sources])

"""Decides which keys each rank of the ring fetches from each other, and what it computes."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch

from torch_npu_ext._warnings import warn_once
from torch_npu_ext.compat.distributed import all_gather
from torch_npu_ext.meta.attention.sharded import ShardedArguments
from torch_npu_ext.meta.attention.sharding import SEQUENCE, Segment, Span, parse_sharding
from torch_npu_ext.parallel.failures import Failures
from torch_npu_ext.parallel.pieces import Piece, entries_and_heads
from torch_npu_ext.parallel.sights import Sight
from torch_npu_ext.parallel.visibility import BlindVisibility, ReadVisibility
from torch_npu_ext.portable.tiles import BlockMap

# Each run of keys costs a launch and a merge, so further runs and shorter gaps are closed up.
MAX_RUNS, _SHORTEST_GAP = 4, 16

Runs = list[Span]
_Sights = list[tuple[Segment, Sight]]


class Plan(NamedTuple):
    """Ranks are counted in the ring's group.

    `requests[reader][owner]` are the rows of its shard that the owner sends, joined into one
    tensor. `pieces[owner]` is what this rank computes on that tensor, or on its own shard.
    """

    rank: int
    requests: list[list[Runs]]
    pieces: list[list[Piece]]
    blocks: BlockMap | None

    @property
    def distances(self) -> list[int]:
        """In one step each rank reads from the one so many places before it. None is idle."""
        ranks = range(len(self.requests))
        return [d for d in ranks[1:] if any(self.requests[r][r - d] for r in ranks)]


class _Ring:
    def __init__(self, args: ShardedArguments) -> None:
        sharding, (_, _, queries, keys) = parse_sharding(args.sharding), args.extents
        self.rank = list(sharding.ring).index(sharding.coordinate)
        has_pairs = keys > 0 and all(span.length for span in entries_and_heads(args))
        self.queries = [
            sharding.segments(sharding.query_dims, queries, at) if has_pairs else []
            for at in sharding.ring
        ]
        self.keys = [sharding.segments(sharding.key_dims, keys, at) for at in sharding.ring]

    def sights(self, visibility: BlindVisibility | ReadVisibility, rank: int) -> _Sights:
        return [(each, visibility.sight_of(each.positions)) for each in self.queries[rank]]

    def requests(self, sights: _Sights) -> list[Runs]:
        return [
            _few_runs(
                segment.to_stored(run)
                for segment, (_, sight) in itertools.product(segments, sights)
                for run in sight.keys_among(segment.positions)
            )
            for segments in self.keys
        ]

    def pieces(self, sights: _Sights, requests: list[Runs]) -> list[list[Piece]]:
        return [
            list(_pieces(sights, segments, runs, is_joined=owner != self.rank))
            for owner, (segments, runs) in enumerate(zip(self.keys, requests, strict=True))
        ]


def _few_runs(spans: Iterable[Span]) -> Runs:
    runs: Runs = []
    for span in sorted(spans):
        if runs and span.start - runs[-1].stop < _SHORTEST_GAP:
            earlier = runs.pop()
            span = Span(earlier.start, max(earlier.stop, span.stop))
        runs.append(span)
    by_gap = sorted(range(1, len(runs)), key=lambda n: runs[n - 1].stop - runs[n].start)
    cuts = [0, *sorted(by_gap[: MAX_RUNS - 1]), len(runs)] if runs else []
    return [Span(runs[first].start, runs[end - 1].stop) for first, end in itertools.pairwise(cuts)]


def _pieces(
    sights: _Sights, segments: Sequence[Segment], runs: Runs, is_joined: bool
) -> Iterable[Piece]:
    joined_at = itertools.accumulate((run.length for run in runs), initial=0)
    for (run, at), segment, (queries, sight) in itertools.product(
        zip(runs, joined_at, strict=False), segments, sights
    ):
        offered = segment.to_positions(run & segment.stored)
        if offered.length and (seen := sight.keys_among(offered)):
            keys = Span(seen[0].start, seen[-1].stop)
            seeing = sight.queries_seeing(keys)
            columns = segment.to_stored(keys).moved(at - run.start if is_joined else 0)
            if seeing.length:
                yield Piece(seeing, keys, rows=queries.to_stored(seeing), columns=columns)


def check_lengths(args: ShardedArguments) -> None:
    sharding = parse_sharding(args.sharding)
    for name, dims, length in (
        ("query", sharding.query_dims, args.extents[2]),
        ("key", sharding.key_dims, args.extents[3]),
        ("value", sharding.key_dims, args.extents[3]),
    ):
        expected = sharding.span(dims, SEQUENCE, length, sharding.coordinate).length
        if (actual := getattr(args, name).shape[2]) != expected:
            raise ValueError(
                f"flex_attention: {name} has {actual} of its {length} positions on this rank, but "
                f"its placement gives it {expected}. Split it as torch.chunk does."
            )


def blind_plan(args: ShardedArguments) -> Plan:
    """Made without reading a tensor and without a message."""
    check_lengths(args)
    ring, visibility = _Ring(args), BlindVisibility(args)
    if not visibility.is_exact and len(ring.keys) > 1:
        warn_once(
            "flex_attention: a GE graph or an aclgraph cannot choose keys by the values of a mask, "
            "so each rank fetches all that the mask's band allows. To fetch fewer, pass a "
            "mask_mod= that is joined by & with a window, or use eager or Inductor."
        )
    sights = [ring.sights(visibility, rank) for rank in range(len(ring.keys))]
    requests = list(map(ring.requests, sights))
    pieces = ring.pieces(sights[ring.rank], requests[ring.rank])
    return Plan(ring.rank, requests, pieces, visibility.blocks)


def agreed_plan(args: ShardedArguments, failures: Failures) -> Plan:
    """Each rank reads the mask for its own queries, and tells the others what it needs."""
    ring = _Ring(args)
    nothing: list[list] = [[] for _ in ring.keys]
    own, pieces, blocks = nothing, nothing, None
    with failures.deferred():
        check_lengths(args)
        visibility = ReadVisibility(args)
        sights = ring.sights(visibility, ring.rank)
        own, blocks = ring.requests(sights), visibility.blocks
        pieces = ring.pieces(sights, own)
    requests = _everyones(args, own, failures) if len(own) > 1 else [own]
    if requests is None:
        return Plan(ring.rank, [nothing] * len(own), nothing, None)
    return Plan(ring.rank, requests, pieces, blocks)


def _everyones(
    args: ShardedArguments, own: list[Runs], failures: Failures
) -> list[list[Runs]] | None:
    """None if a rank has failed or has other shapes. A message of the wrong size would hang."""
    sharding, key, value = parse_sharding(args.sharding), args.key, args.value
    described = {
        "query's batch size, heads and length": args.extents[:3],
        "key's length": args.extents[3:],
        "key's local batch size, heads, head_dim and itemsize": _row_shape(key),
        "value's local batch size, heads, head_dim and itemsize": _row_shape(value),
        "balanced (as a number of ranks)": [sharding.balanced_over],
    }
    header = [failures.error is not None, *itertools.chain(*described.values())]
    padded = [[*runs, *[Span(0, 0)] * (MAX_RUNS - len(runs))] for runs in own]
    message = [*header, *(end for runs in padded for run in runs for end in run)]
    sent = torch.tensor(message, dtype=torch.int32, device=key.device)
    received = all_gather(sent, len(own), sharding.ring_group).cpu()
    headers = received[:, : len(header)]
    with failures.deferred():
        by_name = headers[:, 1:].split(list(map(len, described.values())), dim=1)
        for name, values in zip(described, by_name, strict=True):
            if (values != values[0]).any():
                raise ValueError(
                    f"flex_attention: the ranks disagree on {name}: {values.tolist()}. With uneven "
                    "shards, give DTensor.from_local the whole tensor's shape= and stride=."
                )
    if failures.error is not None or headers[:, 0].any():
        return None
    ends = received[:, len(header) :].reshape(len(own), len(own), MAX_RUNS, 2).tolist()
    return [[[Span(*run) for run in runs if run[1]] for runs in reader] for reader in ends]


def _row_shape(tensor: torch.Tensor) -> tuple[int, ...]:
    return *tensor.shape[:2], tensor.shape[3], tensor.element_size()

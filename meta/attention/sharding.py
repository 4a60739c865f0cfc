"""Which batch entries, heads and positions each rank of a mesh holds."""

import functools
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

BATCH, HEAD, SEQUENCE = range(3)
Coordinate = Sequence[int]


class Span(NamedTuple):
    start: int
    stop: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    def __and__(self, other: "Span") -> "Span":
        start = max(self.start, other.start)
        return Span(start, max(start, min(self.stop, other.stop)))

    def moved(self, distance: int) -> "Span":
        return Span(self.start + distance, self.stop + distance)


class Segment(NamedTuple):
    """Consecutive tokens that a rank stores side by side, from its row `stored_at` on."""

    positions: Span
    stored_at: int

    @property
    def stored(self) -> Span:
        return Span(self.stored_at, self.stored_at + self.positions.length)

    def to_stored(self, positions: Span) -> Span:
        return positions.moved(self.stored_at - self.positions.start)

    def to_positions(self, stored: Span) -> Span:
        return stored.moved(self.positions.start - self.stored_at)


def chunk(whole: Span, parts: int, number: int) -> Span:
    """The part that DTensor's Shard gives a rank, as torch.chunk does. The last may be empty."""
    size = (whole.length + parts - 1) // parts
    return Span(*(whole.start + min(size * n, whole.length) for n in (number, number + 1)))


def head_and_tail(length: int, ranks: int) -> list[Span]:
    """The positions in balanced order: each rank's shard is an early span and then a late one."""
    spans, left = [], Span(0, length)
    for rank in range(ranks):
        size = chunk(Span(0, length), ranks, rank).length
        middle = Span(left.start + size // 2, left.stop - (size - size // 2))
        spans += [Span(left.start, middle.start), Span(middle.stop, left.stop)]
        left = middle
    return spans


class Sharding(NamedTuple):
    """It travels as JSON in the op's `sharding` string. docs/parallel.md describes the fields."""

    mesh_shape: Sequence[int]
    coordinate: Coordinate
    groups: Sequence[str]
    query_dims: Sequence[int | None]
    key_dims: Sequence[int | None]
    ring_group: str
    ring: Sequence[Coordinate]
    balanced_over: int

    def __str__(self) -> str:
        return json.dumps(self._asdict(), separators=(",", ":"))

    def span(self, dims: Sequence[int | None], dim: int, size: int, at: Coordinate) -> Span:
        """What the rank `at` holds of one dimension of a tensor that is sharded by `dims`."""
        held = Span(0, size)
        for sharded, parts, number in zip(dims, self.mesh_shape, at, strict=True):
            if sharded == dim:
                held = chunk(held, parts, number)
        return held

    def own(self, dim: int, size: int) -> Span:
        """What this rank holds of the query."""
        return self.span(self.query_dims, dim, size, self.coordinate)

    def segments(self, dims: Sequence[int | None], length: int, at: Coordinate) -> list[Segment]:
        held, stored_at = self.span(dims, SEQUENCE, length, at), 0
        found: list[Segment] = []
        for positions in head_and_tail(length, self.balanced_over):
            whole = Segment(positions, stored_at)
            stored_at += positions.length
            if not (part := whole.stored & held).length:
                continue
            segment = Segment(whole.to_positions(part), part.start - held.start)
            if found and found[-1].positions.stop == segment.positions.start:
                earlier = found.pop()
                joined = Span(earlier.positions.start, segment.positions.stop)
                segment = Segment(joined, earlier.stored_at)
            found.append(segment)
        return found

    @property
    def splits_sequence(self) -> bool:
        return SEQUENCE in self.query_dims or self.balanced_over > 1


@functools.lru_cache(maxsize=256)
def parse_sharding(text: str) -> Sharding:
    fields: Any = json.loads(text)
    if not isinstance(fields, dict) or set(fields) != set(Sharding._fields):
        raise ValueError(
            f"flex_attention: sharding is {text!r}, which does not have the fields "
            f"{list(Sharding._fields)}. Upgrade torch_npu_ext, or export the program again."
        )
    return Sharding(**fields)

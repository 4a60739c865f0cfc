"""One rank's forward and backward. It holds its own keys, and those of one other rank at a time.

Backward fetches the keys again, and sends their gradients back to the owner after each step.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.meta.attention.arguments import is_on_npu
from torch_npu_ext.meta.attention.flex_attention import (
    UNWANTED_SHAPE,
    Gradients,
    Results,
    Upstream,
    Wanted,
    compute_dtype,
)
from torch_npu_ext.meta.attention.hints import parse_hints
from torch_npu_ext.meta.attention.sharded import ShardedArguments
from torch_npu_ext.meta.attention.sharding import Span, parse_sharding
from torch_npu_ext.mods.positions import faults_shifted_by
from torch_npu_ext.npu.targets.eager import is_capturing
from torch_npu_ext.parallel.failures import Failures
from torch_npu_ext.parallel.link import Link, joined
from torch_npu_ext.parallel.pieces import Piece, call_for, offsets_of, part_of, whole_sequences
from torch_npu_ext.parallel.plan import Runs, agreed_plan, blind_plan
from torch_npu_ext.parallel.totals import Softmax, Total
from torch_npu_ext.parallel.visibility import known_band


def _is_blind(args: ShardedArguments) -> bool:
    """Whether the host must not, or need not, wait for the device."""
    if not is_on_npu(args.query):
        return False
    return is_capturing() or (parse_hints(args.hints).in_graph and known_band(args) is not None)


def _length(runs: Runs) -> int:
    return sum(run.length for run in runs)


class _Walk:
    """The steps of one direction. The distance 0 stands for this rank's own keys."""

    def __init__(self, args: ShardedArguments, is_traced: bool) -> None:
        sharding, is_blind = parse_sharding(args.sharding), is_traced or _is_blind(args)
        self._args = args
        self.failures = Failures(sharding, args.query.device, is_shared=not is_blind)
        self._plan = blind_plan(args) if is_blind else agreed_plan(args, self.failures)
        self.link = Link(sharding.ring_group, self._plan.rank, len(sharding.ring), is_traced)

    def lent(self, distance: int) -> Runs:
        rank, requests, *_ = self._plan
        return requests[(rank + distance) % len(requests)][rank]

    def _fetch(self, own: Tensor, distance: int) -> Callable[[], Tensor | None]:
        rank, requests, *_ = self._plan
        parts = [part_of(own, run) for run in self.lent(distance)]
        rows = _length(requests[rank][rank - distance])
        return self.link.start(joined(parts, 2) if parts else None, own, rows, distance)

    def run(self, step: Callable[[int, Any, Any], None]) -> None:
        """Calls `step(distance, key, value)`. Keys and values are None if it needs none."""
        key, value = self._args.key, self._args.value
        step(0, key, value)
        for distance in self._plan.distances:
            # No name holds what is fetched, so it is freed before the next step's arrives.
            step(distance, self._fetch(key, distance)(), self._fetch(value, distance)())
        self.failures.raise_on_all_ranks()

    def compute(
        self, distance: int, key: Tensor, value: Tensor, work: Callable[[Piece, Any], Tensor]
    ) -> None:
        """`work` gets each piece and the arguments of its call, and returns one of its results."""
        for piece in self._plan.pieces[self._plan.rank - distance]:
            if self.failures.error is None:
                with self.failures.deferred(), faults_shifted_by(offsets_of(self._args, piece)):
                    local = call_for(self._args, self._plan.blocks, piece, key, value)
                    self.link.after(work(piece, local))


def _in_one_call(args: ShardedArguments, call: Callable[..., Any]) -> Any:
    """For whole sequences, where the ranks only have to learn of each other's errors."""
    may_wait = not (is_on_npu(args.query) and is_capturing())
    failures = Failures(parse_sharding(args.sharding), args.query.device, is_shared=may_wait)
    with failures.deferred(), faults_shifted_by(offsets_of(args, None)):
        results = call(*whole_sequences(args))
    failures.raise_on_all_ranks()
    return results


def forward(args: ShardedArguments, is_traced: bool = False) -> Results:
    attend = torch.ops.npu_ext.flex_attention.default
    if not parse_sharding(args.sharding).splits_sequence:
        return Results(*_in_one_call(args, attend))
    walk, softmax = _Walk(args, is_traced), Softmax(args.query, args.value, is_traced)

    def add(piece: Piece, local: Any) -> Tensor:
        softmax.add(piece.rows, part := Results(*attend(*local)))
        return part.row_sum

    walk.link.after(args.query)
    walk.run(lambda distance, key, value: walk.compute(distance, key, value, add))
    results = softmax.result()
    return results._replace(out=walk.link.before(results.out), lse=walk.link.before(results.lse))


def backward(
    args: ShardedArguments, upstream: Upstream, wanted: Wanted, is_traced: bool = False
) -> Gradients:
    """With the statistics of whole rows, a piece's backward gives its share of each gradient."""
    pull_back = torch.ops.npu_ext.flex_attention_backward.default
    if not parse_sharding(args.sharding).splits_sequence:
        return Gradients(*pull_back(*upstream, wanted.tensors, *whole_sequences(args)))
    walk = _Walk(args, is_traced)

    def total_for(tensor: Tensor) -> Total:
        return Total(tensor, *tensor.shape[2:], is_traced)

    totals = list(map(total_for, args.qkv))
    learned = [args.tensors[slot] for slot in wanted.tensors]
    of_captures = [t.new_zeros(t.shape, dtype=compute_dtype(t.dtype)) for t in learned]

    def step(distance: int, key: Any, value: Any) -> None:
        fetched = [None if each is None else total_for(each) for each in (key, value)]
        targets: list[Any] = [totals[0], *fetched] if distance else totals

        def add(piece: Piece, local: Any) -> Tensor:
            rows = (part_of(tensor, piece.rows) for tensor in upstream)
            part = Gradients(*pull_back(*rows, wanted.tensors, *local))
            spans = (piece.rows, piece.columns, piece.columns)
            for n in _positions(wanted):
                targets[n].add(spans[n], part.qkv[n])
            for n, gradient in enumerate(part.tensors):
                of_captures[n] = of_captures[n] + gradient
            return [*(part.qkv[n] for n in _positions(wanted)), *part.tensors][0]

        walk.compute(distance, key, value, add)
        for n in _positions(wanted) if distance else ():
            if n > 0:
                _hand_back(walk, distance, targets[n], args.qkv[n], totals[n])

    walk.link.after(upstream.grad_out)
    walk.link.after(upstream.grad_lse)
    walk.run(step)
    query, key, value = (
        walk.link.before(total.result()) if is_wanted else tensor.new_empty(UNWANTED_SHAPE)
        for total, tensor, is_wanted in zip(totals, args.qkv, wanted.qkv, strict=True)
    )
    tensors = [
        walk.link.before(total).reshape(tensor.shape).to(tensor.dtype)
        for total, tensor in zip(of_captures, learned, strict=True)
    ]
    return Gradients(query=query, key=key, value=value, tensors=tensors)


def _positions(wanted: Wanted) -> Iterator[int]:
    return (n for n, is_wanted in enumerate(wanted.qkv) if is_wanted)


def _hand_back(
    walk: _Walk, distance: int, fetched: Total | None, own: Tensor, total: Total
) -> None:
    """Sends the gradient of what was fetched to its owner, and adds that of what was lent."""
    runs, done = walk.lent(distance), 0
    sent = None if fetched is None else fetched.result()
    received = walk.link.start(sent, own, _length(runs), -distance)()
    for run in runs:
        assert received is not None
        total.add(run, part_of(received, Span(done, done + run.length)))
        done += run.length

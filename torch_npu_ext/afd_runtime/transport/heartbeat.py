"""Notices a peer that has stopped answering: it is frozen, out of reach, or dead behind a child.

A beat must not need Python, whose lock a busy rank may hold for minutes. Gloo holds back a send
until the peer posts the matching receive, and then its own thread carries it out. So each rank
keeps a reserve of sends posted, and a peer asks for a beat by posting a receive. The beats have a
Gloo group of their own, where they cannot queue behind a parcel.
"""

import array
import collections
import contextlib
import math
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import torch

from torch_npu_ext.afd_runtime.transport.link import NEVER, disconnect
from torch_npu_ext.afd_runtime.transport.meeting import Meeting

VARIABLE = "TORCH_NPU_EXT_AFD_PEER_TIMEOUT_S"
_DEFAULT_S, _LEAST_S, _MOST_S = 60.0, 1, 86400
_OFF = "off"
_ROUNDS = 10  # in one timeout
_NEARLY = 0.5  # Ranks count apart, so another may reach the timeout once this part of it is over.
_RESERVE = 100  # beats for each peer, which takes one in each round
_ENDING_PATIENCE_S = 3.0
_BEATS = 0  # a tag
# The words of a beat. Gloo reads them as it sends, so they are newer than the send's posting.
_TAKEN, _POSTED, _END = range(3)
_END_MARK = -1


def _read_timeout(op: str) -> float | str:
    text = os.environ.get(VARIABLE, "").strip()
    if text.lower() == _OFF:
        return _OFF
    try:
        timeout_s = float(text or _DEFAULT_S)
    except ValueError:
        timeout_s = math.nan
    if not _LEAST_S <= timeout_s <= _MOST_S:
        raise ValueError(
            f"{op}: {VARIABLE} is {text[:40]!r}, but it must be a number of seconds from "
            f"{_LEAST_S} to {_MOST_S}, or {_OFF!r}."
        )
    return timeout_s


class _Pulse:
    """The beats to and from one peer. Nothing here waits for that peer."""

    def __init__(self, gloo: Any, rank: int) -> None:
        self._gloo, self._rank = gloo, rank
        self._ours, self._theirs = array.array("q", [0, 0, _END_MARK]), array.array("q", [0] * 3)
        self._outgoing = torch.frombuffer(self._ours, dtype=torch.int64)
        self._incoming = torch.frombuffer(self._theirs, dtype=torch.int64)
        self._reserve: collections.deque[Any] = collections.deque()
        self._request: Any = None
        self._owes_a_beat = True
        self.silence_s = 0.0
        self._refill(taken=0)

    def take_beat(self, waited_s: float) -> bool:
        """Whether the requested beat has come. If it has, the next one is requested."""
        has_come = self._theirs[_END] == _END_MARK
        # Gloo raises once the connection has closed. The link tells why, or else the silence does.
        with contextlib.suppress(RuntimeError):
            if has_come:
                self._accept()
            elif self._owes_a_beat:
                self.silence_s += waited_s
            if self._request is None:
                self._request = self._gloo.recv([self._incoming], self._rank, _BEATS)
        return has_come

    def _accept(self) -> None:
        request, self._request = self._request, None
        self._theirs[_END], self.silence_s = 0, 0.0
        request.wait(NEVER)  # which returns at once, since the last word is here
        self._ours[_TAKEN] += 1
        # A peer that has held the GIL through its whole reserve cannot answer, and is not blamed.
        self._owes_a_beat = self._theirs[_POSTED] > self._ours[_TAKEN]
        self._refill(self._theirs[_TAKEN])

    def _refill(self, taken: int) -> None:
        while self._ours[_POSTED] < taken + _RESERVE:
            self._reserve.append(self._gloo.send([self._outgoing], self._rank, _BEATS))
            self._ours[_POSTED] += 1
            if len(self._reserve) > _RESERVE:
                self._reserve.popleft()


class Heartbeat:
    """Creating it is collective. From then on this rank answers, and after `start` it asks too."""

    def __init__(self, meeting: Meeting) -> None:
        meeting.agree(lambda: {VARIABLE: _read_timeout(meeting.op)})
        timeout_s = _read_timeout(meeting.op)
        self._timeout_s = math.inf if isinstance(timeout_s, str) else timeout_s
        self._pulses: dict[int, _Pulse] = {}
        self._ended = threading.Event()
        self._thread: threading.Thread | None = None
        self._round_at_s = time.monotonic()
        self._stall_s: dict[int, float] = {}  # this rank's own, by the peers not heard from since
        others = [rank for rank in range(meeting.world_size) if rank != meeting.rank]
        if others and timeout_s != _OFF:
            self._gloo = meeting.connect()
            meeting.run(lambda: self._pulses.update({r: _Pulse(self._gloo, r) for r in others}))

    def start(self, notice: Callable[[int, str], None]) -> None:
        """Calls `notice(rank, reason)` on a thread of its own, for as long as a rank is overdue."""
        if self._pulses:
            self._round_at_s = time.monotonic()
            self._thread = threading.Thread(
                target=self._watch, args=(notice,), name="afd-heartbeat", daemon=True
            )
            self._thread.start()

    def end(self) -> None:
        self._ended.set()
        if self._thread:
            self._thread.join(_ENDING_PATIENCE_S)

    def is_fading(self, rank: int) -> bool:
        """Whether that rank has been silent for so long that others may have given it up."""
        pulse = self._pulses.get(rank)
        return pulse is not None and pulse.silence_s >= _NEARLY * self._timeout_s

    def stall_unseen_by(self, rank: int) -> float | None:
        """How long this rank stood still, if `rank` may have given it up for that."""
        stall_s = max(time.monotonic() - self._round_at_s, self._stall_s.get(rank, 0.0))
        return stall_s if stall_s >= _NEARLY * self._timeout_s else None

    def _watch(self, notice: Callable[[int, str], None]) -> None:
        interval_s = self._timeout_s / _ROUNDS
        try:
            self._run_round(interval_s, notice)
            while not self._ended.wait(interval_s):
                self._run_round(interval_s, notice)
        finally:
            # First, because Gloo's thread spins if it is asked for a send that has been freed.
            disconnect(self._gloo, self._pulses)
            self._pulses, self._gloo = {}, None

    def _run_round(self, interval_s: float, notice: Callable[[int, str], None]) -> None:
        now_s = time.monotonic()
        gap_s = now_s - self._round_at_s
        has_stalled = gap_s >= _NEARLY * self._timeout_s
        if has_stalled:
            self._stall_s = dict.fromkeys(self._pulses, gap_s)
        self._round_at_s = now_s
        for rank, pulse in self._pulses.items():
            # After a long gap this rank was not listening, and the peer may have been stopped too.
            if pulse.take_beat(min(gap_s, 2 * interval_s)):
                if not has_stalled:
                    self._stall_s.pop(rank, None)
            elif pulse.silence_s >= self._timeout_s:
                notice(
                    rank,
                    f"rank {rank} has not answered for {self._timeout_s:g} s, so it is frozen, "
                    f"dead or out of reach ({VARIABLE} sets this time)",
                )

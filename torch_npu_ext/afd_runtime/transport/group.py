"""The open windows of one process group, as one rank sees them, and the state of its peers."""

import atexit
import functools
import os
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from torch_npu_ext.afd_runtime.transport import link
from torch_npu_ext.afd_runtime.transport.heartbeat import Heartbeat
from torch_npu_ext.afd_runtime.transport.link import Kind, Link, Message
from torch_npu_ext.afd_runtime.transport.meeting import describe
from torch_npu_ext.afd_runtime.transport.peer import NO_FLAG, HolderSizes, Peer
from torch_npu_ext.afd_runtime.transport.processes import ExitWatch, Process

Replay = Callable[[int, int, int, int], int]  # replay_parcel in parcel.h

_CLOSING_PATIENCE_S = 3.0
_open: dict[str, "WindowGroup"] = {}


class WindowGroup:
    """It stays open, and findable by its name, until `close()` or the end of the program."""

    def __init__(
        self, name: str, rank: int, window: Tensor, peers: Sequence[Peer], gloo: Any, replay: Replay
    ) -> None:
        self.name, self.rank, self.world_size = name, rank, len(peers)
        self.window, self.device = window, window.device
        self.address, self.window_bytes = window.data_ptr(), window.nbytes
        # close() replaces this, so a send that holds the old list keeps the windows mapped.
        self.peers = peers
        self.failure: str | None = None  # the first one, of any rank
        self.is_closed = False
        self.is_stopped = False  # by the holder on this window
        # Set by an FFN worker, which must go on serving the ranks that are left.
        self.drops_late_results = False
        self._gloo, self._replay = gloo, replay
        self._changed = threading.Condition()
        self._watcher: Callable[[], None] | None = None
        self._exits: ExitWatch | None = None
        self._heartbeat: Heartbeat | None = None
        _open[name] = self
        for peer in peers:
            if peer.rank != rank:
                receive, lose = (functools.partial(f, peer) for f in (self._receive, self._lose))
                peer.link = Link(gloo, peer.rank, receive, lose)
        for peer in peers:
            if peer.link:
                peer.link.start()

    def watch_processes(self, processes: Mapping[int, Process]) -> None:
        def notice(rank: int) -> None:
            if (peers := self.peers) and not peers[rank].has_closed:
                self._lose(peers[rank])

        self._exits = ExitWatch(processes, notice)

    def watch_beats(self, heartbeat: Heartbeat) -> None:
        def notice(rank: int, reason: str) -> None:
            if (peers := self.peers) and not peers[rank].has_closed:
                self._fail(reason)

        self._heartbeat = heartbeat
        heartbeat.start(notice)

    def announce(self, holder: HolderSizes) -> None:
        """Lets the peers send, now that a holder has reset the window."""
        self.is_stopped = False
        for peer in self.peers:
            if peer.rank == self.rank:
                peer.holder = holder
            peer.send(Message(Kind.HOLDER, holder))

    def watch(self, watcher: Callable[[], None]) -> None:
        """Calls `watcher` now and when a rank closes or fails, before any wait can notice that."""
        with self._changed:
            self._watcher = watcher
            watcher()

    def wait_for(self, condition: Callable[[], object], timeout_s: float | None = None) -> bool:
        with self._changed:
            return bool(self._changed.wait_for(condition, timeout_s))

    def await_holders(self, op: str) -> None:
        """Returns once every other rank has announced its holder."""
        for peer in [peer for peer in self.peers if peer.rank != self.rank]:
            with self._changed:
                while peer.holder is None:
                    if reason := self.why_unreachable([peer.rank]):
                        raise RuntimeError(f"{op}: {reason}.")
                    self._changed.wait()

    def why_unreachable(self, ranks: Iterable[int]) -> str | None:
        peers = self.peers
        if self.failure or self.is_closed:
            return self.failure or "this rank has closed its windows"
        for rank in ranks:
            if peers[rank].has_closed:
                return f"rank {rank} has closed its windows"
        return None

    def why_nothing_can_arrive(self) -> str | None:
        with self._changed:
            others = [peer for peer in self.peers if peer.rank != self.rank]
            if reason := self.why_unreachable(()):
                return reason
            if others and all(peer.has_closed for peer in others):
                return "every other rank has closed its windows"
            return None

    def close(self, error: BaseException | None = None) -> None:
        """Tells the peers, which raise if there is an `error`. It needs no call of theirs."""
        with self._changed:
            if self.is_closed:
                return
            if error is not None and self.failure is None:
                self.failure = f"rank {self.rank} failed with {describe(error)}"
            self.is_closed = True
            self._publish()
            self._watcher = None
            peers, self.peers = self.peers, ()
        _open.pop(self.name, None)
        links = [peer.link for peer in peers if peer.link]
        for each in links:
            if self.failure:
                # Passed on as it came, so that every rank names the cause and not a messenger.
                each.send_reason(self._gloo, self.failure)
                each.is_given_up = bool(self._heartbeat and self._heartbeat.is_fading(each.rank))
            each.send(Message(Kind.FAILED if self.failure else Kind.CLOSED))
        excuse = (
            f"rank {self.rank} has closed its windows, and its last messages were not taken "
            f"within {_CLOSING_PATIENCE_S:g} s"
        )
        link.finish(self._gloo, links, _CLOSING_PATIENCE_S, excuse)
        self._gloo = None
        if self._heartbeat:
            self._heartbeat.end()
        if self._exits:
            self._exits.end()

    def _receive(self, peer: Peer, message: Message) -> None:
        kind, numbers, payload = message
        if kind == Kind.PARCEL and payload is not None:
            self._take_parcel(peer, payload, record_flag=numbers[0])
        elif kind == Kind.ASK:
            peer.report_freed(self.address)
        elif kind in (Kind.FAILED, Kind.FAREWELL):
            self._lose(peer)  # A farewell is as expected, and ignored, once this rank has closed.
        else:
            with self._changed:
                if kind == Kind.HOLDER:
                    peer.holder = HolderSizes(*numbers)
                elif kind == Kind.FREED:
                    flag, count = numbers[:2]
                    peer.freed_there[flag] = max(count, peer.freed_there.get(flag, 0))
                elif kind == Kind.CLOSED:
                    peer.has_closed = True
                self._publish()

    def _take_parcel(self, peer: Peer, parcel: Tensor, record_flag: int) -> None:
        fits = self.window.is_cpu and NO_FLAG <= record_flag <= self.window_bytes - 4
        if not (
            fits and self._replay(self.address, self.window_bytes, parcel.data_ptr(), len(parcel))
        ):
            self._fail(
                f"rank {peer.rank} sent writes that do not fit the window of rank {self.rank}"
            )
        elif record_flag != NO_FLAG:
            peer.set_here[record_flag] = peer.set_here.get(record_flag, 0) + 1

    def _lose(self, peer: Peer) -> None:
        if peer.link and (reason := peer.link.reason):
            self._fail(reason)
        elif self._heartbeat and (stall_s := self._heartbeat.stall_unseen_by(peer.rank)):
            self._fail(
                f"rank {self.rank} stood still for {stall_s:.0f} s, and meanwhile rank {peer.rank} "
                "has given it up or ended"
            )
        else:
            self._fail(f"rank {peer.rank} has died, or its connection has broken")

    def _fail(self, reason: str) -> None:
        with self._changed:
            if not (self.failure or self.is_closed):
                self.failure = reason
                self._publish()

    def _publish(self) -> None:
        if self._watcher:
            self._watcher()
        self._changed.notify_all()


def find_group(name: str) -> WindowGroup | None:
    return _open.get(name)


def group_around(address: int, device_type: str) -> WindowGroup | None:
    """The open group whose window on this rank holds the address."""
    for group in list(_open.values()):
        if group.device.type == device_type and 0 <= address - group.address < group.window_bytes:
            return group
    return None


@atexit.register
def _close_all() -> None:
    uncaught = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None)
    for group in list(_open.values()):
        group.close(uncaught)


# A forked child has none of the links' threads, and is not the rank.
os.register_at_fork(after_in_child=_open.clear)

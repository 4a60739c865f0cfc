"""Notices the end of a peer's process on this host.

Its connections show that sooner, but not while a child that it forked holds them open.
"""

import os
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

_INTERVAL_S = 0.25
Process = tuple[int, str | None]  # its id, and when it started, since ids are used again


def own_process() -> Process:
    return os.getpid(), _start_time(os.getpid())


def _start_time(process_id: int) -> str | None:
    try:
        fields = Path(f"/proc/{process_id}/stat").read_bytes().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None
    return None if fields[0] in (b"Z", b"X") else fields[19].decode()


def _is_running(process: Process) -> bool:
    return process[1] is not None and _start_time(process[0]) == process[1]


class ExitWatch:
    """Calls `notice(rank)` on a thread of its own, for those processes that /proc shows."""

    def __init__(self, processes: Mapping[int, Process], notice: Callable[[int], None]) -> None:
        watched = {rank: process for rank, process in processes.items() if _is_running(process)}
        self._ended = threading.Event()
        self._thread = threading.Thread(
            target=self._watch, args=(watched, notice), name="afd-exits", daemon=True
        )
        self._thread.start()

    def end(self) -> None:
        self._ended.set()
        self._thread.join(_INTERVAL_S)

    def _watch(self, watched: dict[int, Process], notice: Callable[[int], None]) -> None:
        gone: list[int] = []
        while watched and not self._ended.wait(_INTERVAL_S):
            # An interval late, so that its link can first deliver what it said before it ended.
            for rank in gone:
                del watched[rank]
                notice(rank)
            gone = [rank for rank, process in watched.items() if not _is_running(process)]

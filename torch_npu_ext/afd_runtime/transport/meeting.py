"""The set-up that all ranks go through together, over a Gloo group of our own.

Our own, because its threads block in `recv` for as long as the windows are open, and because the
user's group may be HCCL's or have a timeout that an idle rank would reach.
"""

import ctypes
import datetime
import json
import os
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

# Ranks that load a checkpoint first can arrive far apart. This is torch's own default.
_TIMEOUT = datetime.timedelta(minutes=30)
_REPORT_BYTES, _PROBLEM_CHARACTERS = 4096, 600
_SET_UP_TAG = 3  # the links use those below
_gloo_groups: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _never_free_inherited_groups() -> None:
    """Freeing a Gloo group waits for its threads, which a forked child does not have."""
    for group in _gloo_groups:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(group))


os.register_at_fork(after_in_child=_never_free_inherited_groups)


def describe(error: BaseException) -> str:
    """Short enough to send, and valid UTF-8."""
    text = f"{type(error).__name__}: {error}".removesuffix(": ").removesuffix(".")[
        :_PROBLEM_CHARACTERS
    ]
    return text.encode(errors="replace").decode()


class Meeting:
    def __init__(self, op: str, process_group: Any) -> None:
        if process_group is None:
            if not (dist.is_available() and dist.is_initialized()):
                raise RuntimeError(
                    f"{op}: there is no process group. Start the program with torchrun, and call "
                    "torch.distributed.init_process_group() first."
                )
            process_group = dist.group.WORLD
        if not isinstance(process_group, dist.ProcessGroup):
            raise TypeError(
                f"{op}: process_group is {process_group!r}, but it must be None or a "
                "torch.distributed.ProcessGroup that this rank belongs to."
            )
        self.op, self.process_group = op, process_group
        self.rank, self.world_size = process_group.rank(), process_group.size()
        self.gloo = self.connect()

    def connect(self) -> Any:
        """Collective. A new Gloo group, with connections and a thread of its own."""
        store = self.process_group.get_group_store()
        number = store.add(f"torch_npu_ext/meetings/{self.rank}", 1)
        own_keys = dist.PrefixStore(f"torch_npu_ext/{number}", store)
        gloo = dist.ProcessGroupGloo(own_keys, self.rank, self.world_size, _TIMEOUT)
        _gloo_groups.add(gloo)
        return gloo

    def run(self, step: Callable[[], Any]) -> list[Any]:
        """Each rank's result of `step`, as JSON carries it. If one raises, then all do."""
        try:
            report = {"result": step()}
        except Exception as error:
            self._gather({"problem": describe(error)})
            raise
        reports = self._gather(report)
        for rank, report in enumerate(reports):
            if "problem" in report:
                raise RuntimeError(f"{self.op}: rank {rank} failed to set up: {report['problem']}")
        return [report["result"] for report in reports]

    def agree(self, settings: Callable[[], Mapping[str, Any]]) -> None:
        first, *others = self.run(settings)
        for rank, theirs in enumerate(others, start=1):
            for name in first | theirs:
                if theirs.get(name) != first.get(name):
                    raise ValueError(
                        f"{self.op}: {name} is {first.get(name)} on rank 0 and "
                        f"{theirs.get(name)} on rank {rank}, but it must be the same on all."
                    )

    def _gather(self, report: Any) -> list[Any]:
        text = json.dumps(report, ensure_ascii=False).encode().ljust(_REPORT_BYTES)
        own = torch.frombuffer(bytearray(text), dtype=torch.uint8)
        everyones = [own.clone() for _ in range(self.world_size)]
        # In pairs, because the error of an all_gather would not tell which rank is missing.
        others = [rank for rank in range(self.world_size) if rank != self.rank]
        started, lost = [], {}
        for rank in others:
            try:
                started.append((rank, self.gloo.recv([everyones[rank]], rank, _SET_UP_TAG)))
                started.append((rank, self.gloo.send([own], rank, _SET_UP_TAG)))
            except RuntimeError as error:
                lost[rank] = error
        for rank, work in started:
            try:
                if rank not in lost:
                    work.wait()
            except RuntimeError as error:
                lost[rank] = error
        for rank, cause in lost.items():
            raise RuntimeError(
                f"{self.op}: rank {rank} has died during set-up, or did not answer in time."
            ) from cause
        return [json.loads(bytes(theirs.tolist())) for theirs in everyones]

"""Records the tasks of an aclgraph, and replays them.

On the device, captured work does not run. Here it must, for its results' shapes. So it runs with
real values, and all that it wrote is put back when the capture ends.
"""

import collections
import ctypes
import enum
import functools
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from torch_npu_ext.compat.tracing import never_compiled
from torch_npu_ext.sim import cann, counting
from torch_npu_ext.sim.memory import host_arithmetic

_Notice = enum.IntEnum(
    "_Notice",
    "BEGIN END REPLAY DESTROY GROUP_BEGIN GROUP_END UPDATE_BEGIN UPDATE_END "
    "COPY SET WAIT WRITE JOB",
    start=0,
)


class Task(NamedTuple):
    """`run` returns False for as long as the task has to wait."""

    name: str
    run: Callable[[], object]


class Recording:
    """The tasks of a capture or of an update, in groups. An update replaces one group's tasks."""

    def __init__(self) -> None:
        self.groups: list[list[Task]] = [[]]
        self._undoing: list[Callable[[], object]] = []

    def add(self, task: Task) -> None:
        self.groups[-1].append(task)

    def will_write(self, tensor: Tensor) -> None:
        self._undoing.append(functools.partial(tensor.copy_, tensor.clone()))

    def has_made(self, tensor: Tensor) -> None:
        # Integers stay, as a later capture may have to index with them.
        if tensor.is_floating_point():
            self._undoing.append(functools.partial(tensor.fill_, torch.nan))

    def will_write_bytes(self, address: int, size: int) -> None:
        before = ctypes.string_at(address, size)
        self._undoing.append(functools.partial(ctypes.memmove, address, before, size))

    def undo(self) -> None:
        while self._undoing:
            self._undoing.pop()()


class _Device:
    def __init__(self) -> None:
        self.recording: Recording | None = None
        self.updated: list[Task] | None = None
        self.models: dict[int, list[list[Task]]] = {}
        self.groups: dict[int, list[Task]] = {}
        # A task is named by its place, because an update may replace it while it is queued.
        self.queue: collections.deque[tuple[list[Task], int]] = collections.deque()
        self.is_replaying = False

    def _open(self) -> Recording:
        if self.recording is None:
            raise RuntimeError("No aclgraph is being captured or updated.")
        return self.recording

    def _close(self) -> Recording:
        recording, self.recording = self._open(), None
        recording.undo()
        return recording

    def begin(self, *_: int) -> None:
        self.recording = Recording()

    def end(self, model: int, *_: int) -> None:
        self.models[model] = self._close().groups
        counting.count_graph_compiled()

    def destroy(self, model: int, *_: int) -> None:
        own = set(map(id, self.models.pop(model, ())))
        self.groups = {handle: g for handle, g in self.groups.items() if id(g) not in own}

    def group_begin(self, *_: int) -> None:
        self._open().groups.append([])

    def group_end(self, handle: int, *_: int) -> None:
        self.groups[handle] = self._open().groups[-1]
        self.group_begin()

    def update_begin(self, handle: int, *_: int) -> None:
        self.updated, self.recording = self.groups[handle], Recording()

    def update_end(self, *_: int) -> None:
        group, self.updated, (tasks,) = self.updated or [], None, self._close().groups
        old, new = ([task.name for task in each] for each in (group, tasks))
        if old != new:
            raise RuntimeError(f"An update has the tasks {new}, but its group has {old}.")
        group[:] = tasks

    def _write_bytes(self, name: str, write: Callable[..., object], *arguments: int) -> None:
        self._open().will_write_bytes(arguments[0], arguments[2])
        self._open().add(task := Task(name, functools.partial(write, *arguments)))
        task.run()

    def copy(self, *arguments: int) -> None:
        self._write_bytes("copy", ctypes.memmove, *arguments)

    def set(self, *arguments: int) -> None:
        self._write_bytes("set", ctypes.memset, *arguments)

    def wait(self, address: int, value: int, is_captured: int) -> None:
        task = Task("wait", lambda: ctypes.c_uint64.from_address(address).value == value)
        if is_captured:
            self._open().add(task)
        elif not task.run():
            raise RuntimeError("Outside an aclgraph, the simulated Ascend cannot wait for a value.")

    def write(self, address: int, value: int, is_captured: int) -> None:
        task = Task("write", lambda: setattr(ctypes.c_uint64.from_address(address), "value", value))
        if is_captured:
            self._open().add(task)
        else:
            task.run()
            self._resume()

    def job(self, model: int, index: int, _: int) -> None:
        """Unlike a kernel, a collective does not run during the capture."""
        place = ctypes.c_uint64(model), ctypes.c_uint64(index)
        self._open().add(Task("collective", lambda: cann.check(cann.runtime().sim_run_job(*place))))

    def replay(self, model: int, *_: int) -> None:
        counting.count_graph_run()
        self.queue += [(group, at) for group in self.models[model] for at in range(len(group))]
        self._resume()

    def _resume(self) -> None:
        waiting, self.queue = self.queue, collections.deque()  # A task that raises ends the replay.
        cann.runtime().sim_set_replay_stopped(False)
        self.is_replaying = True
        try:
            while waiting and waiting[0][0][waiting[0][1]].run() is not False:
                waiting.popleft()
        finally:
            self.is_replaying = False
        self.queue = waiting
        cann.runtime().sim_set_replay_stopped(bool(waiting))


_device = _Device()


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, *[ctypes.c_uint64] * 3)
@never_compiled
def _listener(notice: int, *arguments: int) -> int:
    """An exception cannot pass through torch_npu, so it becomes CANN's most recent error."""
    try:
        with host_arithmetic(), torch.inference_mode():
            getattr(_device, _Notice(notice).name.lower())(*arguments)
    except (RuntimeError, ValueError, LookupError, TypeError) as error:
        return int(cann.runtime().sim_fail(f"{type(error).__name__}: {error}".encode()))
    return 0


def install() -> None:
    cann.runtime().sim_listen(_listener)


def recording() -> Recording | None:
    """What records a launch on the current stream, or None if it is to run now."""
    if _device.updated is not None or (_device.recording is None and not _device.queue):
        return _device.recording
    npu = torch.get_device_module("npu")
    if npu.is_current_stream_capturing():
        return _device.recording
    if _device.queue:
        raise RuntimeError(
            "A replayed aclgraph waits for an event that has not been recorded. Reading its "
            "results would deadlock, and the simulated Ascend runs nothing else until then."
        )
    if npu.current_stream() == npu.default_stream():
        refuse("work on the default stream")
    return None


def is_replaying() -> bool:
    return _device.is_replaying


def refuse(what: str) -> NoReturn:
    raise RuntimeError(f"An aclgraph capture does not allow {what}.")

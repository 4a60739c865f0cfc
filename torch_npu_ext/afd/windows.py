"""Memory that the ranks of a process group write into."""

from types import TracebackType
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.afd_runtime.cpu.library import library
from torch_npu_ext.afd_runtime.transport.group import WindowGroup
from torch_npu_ext.afd_runtime.transport.meeting import Meeting
from torch_npu_ext.afd_runtime.transport.opening import open_group


class Windows:
    """One rank's part of `open_windows`. Leaving its block by an exception fails the peers."""

    def __init__(self, group: WindowGroup) -> None:
        self._group = group

    @property
    def name(self) -> str:
        """The `group` argument of the two sends."""
        return self._group.name

    @property
    def window(self) -> Tensor:
        """This rank's window, as int8. Create one holder on it."""
        return self._group.window

    def close(self) -> None:
        """Tells the peers that this rank is done. It does not wait for them to close as well."""
        self._group.close()

    def __enter__(self) -> "Windows":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._group.close(failure_in(error))


def open_windows(
    window_bytes: int,
    process_group: Any = None,
    device: torch.device | str = "cpu",
    transport: str | None = None,
) -> Windows:
    """Gives each rank of the group a window of its own size. All of them must call it.

    `transport` is "shm", "gloo" or "hccl". None takes shared memory for ranks of one host, Gloo for
    the others, and HCCL on the NPU.
    """
    return Windows(join(Meeting("open_windows", process_group), window_bytes, device, transport))


def join(
    meeting: Meeting, window_bytes: int, device: torch.device | str, transport: str | None
) -> WindowGroup:
    return open_group(meeting, window_bytes, device, transport, lambda: library().replay_parcel)


def failure_in(error: BaseException | None) -> BaseException | None:
    return None if isinstance(error, SystemExit) and not error.code else error

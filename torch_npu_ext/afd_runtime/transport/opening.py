"""Gives each rank a window, and chooses how each pair of ranks reaches the other's."""

import contextlib
import itertools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.afd_runtime.transport import segments
from torch_npu_ext.afd_runtime.transport.group import Replay, WindowGroup
from torch_npu_ext.afd_runtime.transport.heartbeat import Heartbeat
from torch_npu_ext.afd_runtime.transport.meeting import Meeting
from torch_npu_ext.afd_runtime.transport.peer import Peer
from torch_npu_ext.afd_runtime.transport.processes import own_process
from torch_npu_ext.compat.torch_npu import hccl_backend, open_hccl_window

TRANSPORTS = {"cpu": (None, "shm", "gloo"), "npu": (None, "hccl")}
_LARGEST_WINDOW = 2**62
_numbers = itertools.count()


def device_type(op: str, device: torch.device | str) -> str:
    if (kind := str(device).partition(":")[0]) not in TRANSPORTS:
        raise ValueError(f"{op}: device is {device!r}, but it must be the CPU or an NPU.")
    return kind


def open_group(
    meeting: Meeting,
    window_bytes: int,
    device: torch.device | str,
    transport: str | None,
    build_replay: Callable[[], Replay],
) -> WindowGroup:
    """Collective. Whatever is wrong on one rank raises on all."""
    meeting.agree(lambda: _checked_settings(meeting.op, device, transport))
    sizes = meeting.run(lambda: _checked_size(meeting.op, window_bytes))
    hosts, processes = meeting.run(segments.host_identity), meeting.run(own_process)
    heartbeat = Heartbeat(meeting)
    # Other threads write to the window, which they could not do to an inference tensor.
    with torch.inference_mode(False):
        if device_type(meeting.op, device) == "npu":
            group = _open_on_npu(meeting, max(sizes), torch.device(device))
        else:
            group = _open_on_cpu(meeting, sizes, hosts, transport, build_replay)
    group.watch_processes({rank: processes[rank] for rank in _neighbours(meeting.rank, hosts)})
    group.watch_beats(heartbeat)
    return group


def _neighbours(rank: int, hosts: list[str | None]) -> list[int]:
    return [r for r, host in enumerate(hosts) if host and host == hosts[rank] and r != rank]


def _checked_settings(op: str, device: torch.device | str, transport: str | None) -> dict[str, Any]:
    kind = device_type(op, device)
    if transport not in TRANSPORTS[kind]:
        choices = " or ".join(map(repr, TRANSPORTS[kind]))
        raise ValueError(f"{op}: transport is {transport!r}, but on {kind} it must be {choices}.")
    return {"device": kind, "transport": "hccl" if kind == "npu" else transport}


def _checked_size(op: str, window_bytes: Any) -> int:
    try:
        size = operator.index(window_bytes)
    except TypeError:
        message = f"{op}: window_bytes is {window_bytes!r}, but it must be an integer."
        raise TypeError(message) from None
    if not 1 <= size <= _LARGEST_WINDOW:
        raise ValueError(f"{op}: window_bytes is {size}, but it must be from 1 to 2**62.")
    return size


def _open_on_cpu(
    meeting: Meeting,
    sizes: list[int],
    hosts: list[str | None],
    transport: str | None,
    build_replay: Callable[[], Replay],
) -> WindowGroup:
    rank = meeting.rank
    if transport == "shm":
        for other, host in enumerate(hosts):
            if host is None or host != hosts[0]:
                raise ValueError(
                    f"{meeting.op}: transport is 'shm', but rank {other} cannot share memory with "
                    "rank 0. That takes Linux, one host and container, and one user."
                )
    neighbours = [] if transport == "gloo" else _neighbours(rank, hosts)
    mapped: dict[int, Tensor] = {}

    with contextlib.ExitStack() as handles:

        def allocate() -> tuple[int, ...] | None:
            build_replay()
            if not neighbours:
                mapped[rank] = torch.zeros(sizes[rank], dtype=torch.int8, device="cpu")
                return None
            segment = handles.enter_context(contextlib.closing(segments.Segment(sizes[rank])))
            mapped[rank] = segment.window
            return segment.locator

        def attach() -> None:
            mapped.update({r: segments.attach(locators[r], sizes[r]) for r in neighbours})

        locators = meeting.run(allocate)
        meeting.run(attach)

    # Through a storage that cannot be resized or moved, since peers keep writing to this address.
    window = torch.from_numpy(mapped[rank].numpy())
    peers = [Peer(other, size, mapped.get(other)) for other, size in enumerate(sizes)]
    return WindowGroup(f"afd{next(_numbers)}", rank, window, peers, meeting.gloo, build_replay())


def _open_on_npu(meeting: Meeting, window_bytes: int, device: torch.device) -> WindowGroup:
    """HCCL moves the data. The links still carry what the hosts tell each other."""
    backend: Any = None

    def find_backend() -> None:
        nonlocal backend
        backend = _hccl_backend(meeting, device)

    meeting.run(find_backend)
    others = [rank for rank in range(meeting.world_size) if rank != meeting.rank]
    name = backend.get_hccl_comm_name(meeting.rank)  # This also creates the communicator.
    window = open_hccl_window(backend, window_bytes, others)
    peers = [Peer(rank, window_bytes, None) for rank in range(meeting.world_size)]
    return WindowGroup(name, meeting.rank, window, peers, meeting.gloo, lambda *parcel: False)


def _hccl_backend(meeting: Meeting, device: torch.device) -> Any:
    if (backend := hccl_backend(meeting.process_group, device)) is None:
        raise RuntimeError(
            f"{meeting.op}: windows on the NPU are HCCL's, but the process group has no HCCL "
            "backend. Create it with backend='hccl'."
        )
    return backend

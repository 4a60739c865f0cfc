"""Gives each rank a window, and chooses how each pair of ranks reaches the other's."""

import contextlib
import itertools
import operator
import uuid
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from torch_npu_ext.afd_runtime.npu.cards import chosen_card
from torch_npu_ext.afd_runtime.npu.communicator import (
    Communicator,
    obstacles_to_windows,
    retired_among,
)
from torch_npu_ext.afd_runtime.transport import segments
from torch_npu_ext.afd_runtime.transport.group import Replay, WindowGroup
from torch_npu_ext.afd_runtime.transport.heartbeat import Heartbeat
from torch_npu_ext.afd_runtime.transport.meeting import Meeting
from torch_npu_ext.afd_runtime.transport.peer import Peer
from torch_npu_ext.afd_runtime.transport.processes import own_process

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
            group = _open_on_npu(meeting, max(sizes), device)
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


class _HcclGroup(WindowGroup):
    """HCCL moves the data. The links still carry what the hosts tell each other."""

    def __init__(self, meeting: Meeting, communicator: Communicator) -> None:
        self._communicator, window = communicator, communicator.window
        peers = [Peer(rank, window.nbytes, None) for rank in range(meeting.world_size)]
        super().__init__(
            communicator.name, meeting.rank, window, peers, meeting.gloo, lambda *parcel: False
        )

    def close(self, error: BaseException | None = None) -> None:
        super().close(error)
        self._communicator.retire()


def _open_on_npu(meeting: Meeting, window_bytes: int, device: torch.device | str) -> WindowGroup:
    def introduce() -> tuple[int | None, int, str]:
        if obstacles := obstacles_to_windows():
            raise RuntimeError(f"{meeting.op}: {obstacles[0]}.")
        global_rank = dist.get_rank() if dist.is_initialized() else meeting.rank
        return chosen_card(meeting.op, device).index, global_rank, f"afd_{uuid.uuid4().hex}"

    def settle() -> None:
        for each in retired:
            each.settle()

    def connect() -> None:
        store = dist.PrefixStore(names[0], meeting.process_group.get_group_store())
        card = torch.device("npu", cards[meeting.rank])
        made.append(Communicator(store, meeting.rank, global_ranks, names[0], card, window_bytes))

    made: list[Communicator] = []
    cards, global_ranks, names = zip(*meeting.run(introduce), strict=True)
    retired = retired_among(global_ranks)
    meeting.run(settle)
    for each in retired:
        each.free()
    meeting.run(connect)
    return _HcclGroup(meeting, made[0])

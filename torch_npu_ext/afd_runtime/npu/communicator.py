"""An HCCL communicator and its window, made for one exchange.

The vendor allows no collective beside the sends, and only one window in a communicator's life.
"""

import atexit
import math
import os
from collections.abc import Sequence
from typing import Any

import torch

from torch_npu_ext.afd_runtime.npu.cards import hccl_buffer_setting, made_current
from torch_npu_ext.compat.torch_npu import new_hccl_backend, open_hccl_window

_retired: list["Communicator"] = []


def obstacles_to_windows() -> list[str]:
    if os.environ.get("HCCL_ZERO_COPY") == "1":
        return ["HCCL_ZERO_COPY is 1, but torch_npu then registers no window"]
    return []


class Communicator:
    """Creating it is collective. Once retired, it is freed by a later set-up or at exit."""

    def __init__(
        self,
        store: Any,
        rank: int,
        global_ranks: Sequence[int],
        unique_name: str,
        card: torch.device,
        window_bytes: int,
    ) -> None:
        # The sends check their layout against HCCL's buffer, although they write to the window.
        needed_mb, setting = math.ceil(window_bytes / 2**20), hccl_buffer_setting()
        buffer_mb = needed_mb if setting.isdecimal() and needed_mb > int(setting) else None
        self._ranks, self._card = frozenset(global_ranks), card
        others = [other for other in range(len(global_ranks)) if other != rank]
        with made_current(card):
            self._backend = new_hccl_backend(store, rank, global_ranks, unique_name, buffer_mb)
            self.name: str = self._backend.get_hccl_comm_name(rank)  # This also connects the ranks.
            self.window = open_hccl_window(self._backend, window_bytes, others)

    def retire(self) -> None:
        """A peer's send may still be on its way, so the window must not yet hold anything else."""
        if self not in _retired:
            _retired.append(self)
            # Registered this late, it runs before torch_npu shuts the device down.
            atexit.register(self.free)

    def settle(self) -> None:
        torch.get_device_module("npu").synchronize(self._card)

    def free(self) -> None:
        atexit.unregister(self.free)
        if self in _retired:
            _retired.remove(self)
        self._backend = None


def retired_among(global_ranks: Sequence[int]) -> list[Communicator]:
    """Those that can be freed, once each of these ranks has settled its own."""
    return [each for each in _retired if each._ranks <= set(global_ranks)]

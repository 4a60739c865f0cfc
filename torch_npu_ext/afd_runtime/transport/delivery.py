"""Where one send's kernel writes for each rank, and the parcels that it leaves to be posted."""

import ctypes
from collections.abc import Iterable, Mapping, Sequence

import torch
from torch import Tensor

from torch_npu_ext.afd_runtime.transport.peer import NO_FLAG, Peer

ENTRY_BYTES = 16  # The size of Entry, in cpu/csrc/parcel.h.


class Destination(ctypes.Structure):
    """Mirrors Destination in cpu/csrc/parcel.h."""

    _fields_ = (
        ("window", ctypes.c_void_p),
        ("parcel", ctypes.c_void_p),
        ("parcel_bytes", ctypes.c_int64),
    )


def rows_by_rank(counts: Iterable[int]) -> dict[int, int]:
    return {rank: rows for rank, rows in enumerate(counts) if rows}


class Delivery:
    """A parcel has room for two entries and `row_bytes` for each row, and for a record's head."""

    def __init__(self, peers: Sequence[Peer], rows_to: Mapping[int, int], row_bytes: int) -> None:
        self._destinations = (Destination * len(peers))()
        self.address = ctypes.addressof(self._destinations)
        self._parcels: list[tuple[Peer, Tensor]] = []
        for rank, rows in rows_to.items():
            if (peer := peers[rank]).address:
                self._destinations[rank].window = peer.address
                continue
            size = rows * (2 * ENTRY_BYTES + row_bytes) + 3 * ENTRY_BYTES
            parcel = torch.empty(size, dtype=torch.uint8, device="cpu")
            self._destinations[rank].parcel = parcel.data_ptr()
            self._parcels.append((peer, parcel))

    def post(self, own_window: int, record_flag: int = NO_FLAG) -> None:
        for peer, parcel in self._parcels:
            size = self._destinations[peer.rank].parcel_bytes
            peer.send_parcel(parcel[:size], record_flag, own_window)

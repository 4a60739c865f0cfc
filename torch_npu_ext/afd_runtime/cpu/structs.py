"""The arguments of the kernels. Each structure mirrors its namesake in csrc/.

library.py has the compiler check both layouts against each other, so a change to one side alone
fails the build.
"""

import ctypes
from typing import Any, NoReturn

from torch_npu_ext.afd_runtime.transport.delivery import ENTRY_BYTES, Destination
from torch_npu_ext.meta.afd.schedulers import refuse

COUNT_BYTES = 8
# Python only makes room for arrays of these structs, so it needs no more than their sizes.
TOKEN_ROUTE_BYTES, RESULT_ROUTE_BYTES, ARRIVAL_BYTES = 12, 24, 20


def _pointers(names: str) -> list[tuple[str, Any]]:
    return [(name, ctypes.c_void_p) for name in names.split()]


def _integers(names: str) -> list[tuple[str, Any]]:
    return [(name, ctypes.c_int64) for name in names.split()]


class Fault(ctypes.Structure):
    _fields_ = (("name", ctypes.c_char_p), *_integers("position value lowest highest"))

    @property
    def what(self) -> str:
        return str(self.name.decode())

    def refuse(self, op: str, described: str, advice: str = "") -> NoReturn:
        refuse(
            op, described, self.value, f"it must be from {self.lowest} to {self.highest}{advice}"
        )


class Memory(ctypes.Structure):
    _fields_ = (
        *_integers("sessions micro_batches slots"),
        *_pointers("token_info layer_ids session_ids micro_batch_ids expert_ids"),
        ("stop_request", ctypes.c_int32),
    )


class TokenSend(ctypes.Structure):
    _fields_ = (
        ("fault", Fault),
        *_pointers("x expert_ids table smoothing active_mask"),
        *_integers("is_bfloat16 hidden batch routed slots experts table_width world_size"),
        *_integers("session layer record_offset rows_offset row_stride"),
        *_pointers("routes rows_to own_flags quantised"),
        *_integers("scale_offset active signals_all has_int64_ids shares_rows"),
        *_pointers("destinations"),
    )


class ResultSend(ctypes.Structure):
    _fields_ = (
        ("fault", Fault),
        *_pointers("x sessions micro_batch_ids token_ids slot_ids rank_table"),
        *_integers("rows row_bytes session_count micro_batches batch slots world_size"),
        *_integers("rows_offset row_stride"),
        *_pointers("routes rows_to"),
        *_integers("folded"),
        *_pointers("destinations"),
    )


class Batching(ctypes.Structure):
    _fields_ = (
        ("fault", Fault),
        *_pointers("memory context rows"),
        *_integers("row_stride row_bytes slots_per_token has_scale experts capacity"),
        *_integers("awaited records"),
        *_pointers("y group_list sessions micro_batches tokens slots scales row_count"),
        *_pointers("next_row arrived"),
        *_integers("shares_rows group_count"),
    )


class Combine(ctypes.Structure):
    _fields_ = (
        *_pointers("memory context rows weights layer"),
        *_integers("is_bfloat16 hidden tokens routed micro_batch waits"),
        *_pointers("y next_layer"),
        *_integers("obeys_stop tokens_done"),
    )


MIRRORED = (Fault, Memory, TokenSend, ResultSend, Batching, Combine, Destination)
SIZES = {
    "TokenRoute": TOKEN_ROUTE_BYTES,
    "ResultRoute": RESULT_ROUTE_BYTES,
    "Arrival": ARRIVAL_BYTES,
    "Entry": ENTRY_BYTES,
}


class Scratch:
    """Zeroed bytes. A ctypes array would make a new type for each size, and a tensor is slower."""

    __slots__ = ("address", "memory")

    def __init__(self, size: int) -> None:
        self.memory = bytearray(size or 1)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))

    def counts(self, length: int) -> memoryview:
        """The int64 values at its start."""
        return memoryview(self.memory)[: COUNT_BYTES * length].cast("q")

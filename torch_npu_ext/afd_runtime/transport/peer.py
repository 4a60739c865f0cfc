"""What this rank knows of another rank, or of itself."""

import collections
import ctypes
from typing import NamedTuple

from torch import Tensor

from torch_npu_ext.afd_runtime.transport.link import Kind, Link, Message
from torch_npu_ext.meta.afd.schedule_context import READY

NO_FLAG = -1


class HolderSizes(NamedTuple):
    """The fields of a context that decide where a sender writes."""

    schedule_mode: int
    session_num: int
    micro_batch_num: int
    micro_batch_size: int
    selected_expert_num: int
    attn_to_ffn_token_size: int


class Peer:
    """`mapped` is its window, if this process can write there. Otherwise it gets parcels.

    A sender must not overwrite a record whose flag is still set, and cannot read a flag in a window
    that is not mapped. So both ends count how often parcels have set each such flag, and the
    receiver reports its count when it finds the flag clear.
    """

    def __init__(self, rank: int, window_bytes: int, mapped: Tensor | None) -> None:
        self.rank, self.window_bytes = rank, window_bytes
        self._mapped = mapped
        self.address = 0 if mapped is None else mapped.data_ptr()
        self.link: Link | None = None  # none to this rank itself
        self.holder: HolderSizes | None = None
        self.has_closed = False
        # By the flag's offset. The first two are flags in its window, and the others in ours.
        self._set_there: collections.Counter[int] = collections.Counter()
        self.freed_there: dict[int, int] = {}
        self.set_here: dict[int, int] = {}
        self._reported: dict[int, int] = {}

    def send(self, message: Message) -> None:
        if self.link is not None:
            self.link.send(message)

    def send_parcel(self, parcel: Tensor, record_flag: int, own_window: int) -> None:
        # Results go back after their record was taken, so the peer seldom has to ask.
        self.report_freed(own_window)
        if record_flag != NO_FLAG:
            self._set_there[record_flag] += 1
        self.send(Message(Kind.PARCEL, (record_flag,), parcel))

    def holds(self, flag: int) -> bool:
        """Whether the record flag at this offset of its window may still be set."""
        if self.address:
            return _is_set(self.address + flag)
        return self._set_there[flag] > self.freed_there.get(flag, 0)

    def ask_about_flags(self) -> None:
        if self.link is not None and self.link.is_idle:
            self.link.send(Message(Kind.ASK))

    def report_freed(self, own_window: int) -> None:
        # Each count is read before its flag, so a parcel that comes between is not reported.
        for flag, count in self.set_here.copy().items():
            if count > self._reported.get(flag, 0) and not _is_set(own_window + flag):
                self._reported[flag] = count
                self.send(Message(Kind.FREED, (flag, count)))


def _is_set(address: int) -> bool:
    return ctypes.c_int32.from_address(address).value == READY

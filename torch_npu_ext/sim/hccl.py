"""The runtime's HCCL communicators, for the ops that name one."""

import ctypes
from collections import Counter

import torch
from torch import Tensor

from torch_npu_ext.sim import cann, devices
from torch_npu_ext.sim.memory import host_bytes

# In the order of HCCL's enums.
_DTYPES = (
    *(torch.int8, torch.int16, torch.int32, torch.float16, torch.float32, torch.int64),
    *(torch.uint64, torch.uint8, torch.uint16, torch.uint32, torch.float64, torch.bfloat16),
)
REDUCTIONS = ("sum", "prod", "max", "min")


class _Facts(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_uint64)
        for name in ("handle", "rank", "size", "buffer_bytes", "has_collectives")
    ]


class Communicator:
    """The open communicator of this name on the current device."""

    def __init__(self, op: str, name: str) -> None:
        facts, device = _Facts(), devices.current()
        if not cann.runtime().sim_find_communicator(name.encode(), device, ctypes.byref(facts)):
            raise RuntimeError(
                f"{op}: group is {name!r}, but npu:{device} has no HCCL communicator of that name. "
                "get_hccl_comm_name creates one, on the device that is current then."
            )
        self._handle = ctypes.c_void_p(facts.handle)
        self.rank: int = facts.rank
        self.size: int = facts.size
        self.buffer_bytes: int = facts.buffer_bytes
        self.has_collectives = bool(facts.has_collectives)

    def window(self, rank: int) -> Tensor | None:
        """The bytes of a rank's window, if this rank has exchanged windows with it."""
        address = ctypes.c_void_p()
        if not (size := cann.runtime().sim_window(self._handle, rank, ctypes.byref(address))):
            return None
        return host_bytes(address.value or 0, size)

    def note_afd_send(self, name: str, size: int) -> None:
        cann.runtime().sim_note_afd_send(self._handle, name.encode(), ctypes.c_size_t(size))

    def call(self, function: str, *arguments: Tensor | torch.dtype | int) -> None:
        """Runs one of HCCL's functions to its end. The last two arguments are left out."""
        cann.check(getattr(cann.runtime(), function)(*map(_for_c, arguments), self._handle, None))


def _for_c(argument: Tensor | torch.dtype | int) -> ctypes.c_uint64:
    if isinstance(argument, torch.dtype):
        return ctypes.c_uint64(_DTYPES.index(argument))
    return ctypes.c_uint64(argument.data_ptr() if isinstance(argument, Tensor) else argument)


def traffic() -> tuple[Counter[str], Counter[str]]:
    """The calls and the bytes of each kind of collective, since the process began."""
    calls: Counter[str] = Counter()
    sizes: Counter[str] = Counter()

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64)
    def note(name: bytes, count: int, size: int) -> None:
        calls[name.decode()], sizes[name.decode()] = count, size

    cann.runtime().sim_list_traffic(note)
    return calls, sizes

"""Memory for CPU kernels: allocated quickly, and kept in place while they run without the GIL."""

import ctypes
import threading
import weakref
from typing import NoReturn

import torch

CAN_LEND_POINTER = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
# Takes tuples of sizes and strides, and a dtype. It needs half the time of torch.empty.
empty_on_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
_MOVES = ("_share_fd_cpu_", "_share_filename_cpu_")


class Pin:
    """Inside its `with` block, resizing the storage raises, and moving it frees nothing.

    The storage is given a borrowed pointer to its own bytes, while the pin holds the real one.
    """

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self._storage, self._address = storage, storage.data_ptr()
        same_bytes = (ctypes.c_char * storage.nbytes()).from_address(self._address)
        self._other = torch.frombuffer(same_bytes, dtype=torch.uint8).untyped_storage()
        self._lock, self._holders, self._is_swapped = threading.Lock(), 0, False

    def __enter__(self) -> None:
        with self._lock:
            self._holders += 1
            if not self._is_swapped:
                self._swap_unless_moved()

    def __exit__(self, *_exception: object) -> None:
        with self._lock:
            self._holders -= 1
            if self._is_swapped and not self._holders:
                self._swap_unless_moved()

    def _swap_unless_moved(self) -> None:
        if self._storage.data_ptr() == self._address:
            self._storage._swap_data_ptr_(self._other)  # type: ignore[attr-defined]
            self._is_swapped = not self._is_swapped


class RefusingPin(Pin):
    """For the releases that cannot lend a pointer. Inside its block, moving the storage raises.

    From its first block on, so does resizing it: torch has no way to allow that again.
    """

    def _swap_unless_moved(self) -> None:
        self._is_swapped = not self._is_swapped
        # A storage has one Python object, and `share_memory_` and multiprocessing go through it.
        if self._is_swapped:
            _forbid_resizing(self._storage)
            vars(self._storage).update(dict.fromkeys(_MOVES, _refuse_to_move))
        else:
            for name in _MOVES:
                delattr(self._storage, name)


def _refuse_to_move(*_: object) -> NoReturn:
    raise RuntimeError(
        "This tensor cannot move to shared memory while a wait reads it as its window. "
        "Share it before you create its holder."
    )


def _forbid_resizing(storage: torch.UntypedStorage) -> None:
    torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()


# Two pins on one storage would hand each other's pointers back.
_pins: "weakref.WeakValueDictionary[tuple[int, int], Pin]" = weakref.WeakValueDictionary()
_finding = threading.Lock()


def pin_of(storage: torch.UntypedStorage) -> Pin | None:
    """None for shared memory, which is made to refuse resizing for good and cannot move.

    With a borrowed pointer it would no longer count as shared, and sending it would move it.
    """
    if storage.is_shared():
        _forbid_resizing(storage)
        return None
    pin = Pin(storage) if CAN_LEND_POINTER else RefusingPin(storage)
    with _finding:
        return _pins.setdefault((id(storage), storage.data_ptr()), pin)

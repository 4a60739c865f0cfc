"""Keeps a storage's memory in place while a kernel reads it without the GIL."""

import ctypes
import threading
import weakref

import torch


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


# Two pins on one storage would hand each other's pointers back.
_pins: "weakref.WeakValueDictionary[tuple[int, int], Pin]" = weakref.WeakValueDictionary()
_finding = threading.Lock()


def pin_of(storage: torch.UntypedStorage) -> Pin | None:
    """None for shared memory, which is made to refuse resizing for good and cannot move.

    With a borrowed pointer it would no longer count as shared, and sending it would move it.
    """
    if storage.is_shared():
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
        return None
    with _finding:
        return _pins.setdefault((id(storage), storage.data_ptr()), Pin(storage))

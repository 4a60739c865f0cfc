"""Asks Linux to back a large result with huge pages."""

import ctypes
import functools
import mmap
from typing import Any

from torch import Tensor

# From this size glibc maps every block anew, so each call would take a fault for each small page.
_ALWAYS_FRESH_BYTES = 32 << 20


def is_worth_huge_pages(tensor: Tensor) -> bool:
    return tensor.nbytes >= _ALWAYS_FRESH_BYTES and hasattr(mmap, "MADV_HUGEPAGE")


def in_huge_pages(untouched: Tensor) -> Tensor:
    """Returns the tensor, which must be dense. It is only advice, which the system may ignore."""
    if is_worth_huge_pages(untouched):
        skipped = -untouched.data_ptr() % mmap.PAGESIZE
        length = (untouched.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        _madvise()(untouched.data_ptr() + skipped, length, mmap.MADV_HUGEPAGE)
    return untouched


@functools.cache
def _madvise() -> Any:
    function = ctypes.CDLL(None).madvise
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return function

"""Lets torch_npu load into a CUDA build of torch, which it is not made for."""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from pathlib import Path

import torch

from torch_npu_ext.compat.torch_npu import rival_accelerator

# An empty list here hides every GPU.
VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
# c10's AcceleratorAllocatorConfig::getMutableKeys(). In torch 2.10 only its variable is exported.
_KEYS = "N3c1016CachingAllocator26AcceleratorAllocatorConfig14getMutableKeysB5cxx11Ev"
# The functions of torch._C with which nn.DataParallel moves tensors between cards.
_TRANSFERS = (
    *("_broadcast", "_broadcast_out", "_broadcast_coalesced"),
    *("_scatter", "_scatter_out", "_gather", "_gather_out"),
)


def hide_gpus() -> str | None:
    """Returns the device type that torch has found already: it counts them once, when asked."""
    visible = os.environ.get(VISIBLE_GPUS)
    os.environ[VISIBLE_GPUS] = ""
    if (rival := rival_accelerator()) is not None:
        del os.environ[VISIBLE_GPUS]
        os.environ.update({} if visible is None else {VISIBLE_GPUS: visible})
    return rival


def drop_transfers() -> None:
    """torch_npu binds these names too. Behind CUDA's, its own would be overloads that never run."""
    if torch.version.cuda:
        for name in _TRANSFERS:
            vars(torch._C).pop(name, None)


@contextlib.contextmanager
def allocator_keys_set_aside(runtime: ctypes.CDLL) -> Iterator[None]:
    """CUDA has claimed names of allocator settings. torch_npu aborts if it claims one again."""
    if not torch.version.cuda:
        yield
        return
    c10 = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    if (find_keys := getattr(c10, f"_Z{_KEYS}", None)) is not None:
        find_keys.restype = ctypes.c_void_p
        keys = ctypes.c_void_p(find_keys())
    else:
        keys = ctypes.cast(c10[f"_ZZ{_KEYS}E4keys"], ctypes.c_void_p)
    runtime.sim_set_keys_aside(keys)
    try:
        yield
    finally:
        runtime.sim_put_keys_back(keys)

"""Views the simulated device's memory as CPU tensors."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.sim import cann

_CPU = torch.device("cpu")
_Key: Any = torch._C.DispatchKey
_KeySet = torch._C.DispatchKeySet
_NOT_ARITHMETIC = (
    _KeySet(_Key.AutocastCPU)
    | _KeySet(_Key.AutocastPrivateUse1)
    | _KeySet(_Key.AutogradFunctionality)
    | _KeySet(_Key.ADInplaceOrView)
)


@contextlib.contextmanager
def host_arithmetic() -> Iterator[None]:
    """Hides the CPU ops that play a device kernel from autocast, autograd and all modes."""
    with (
        torch._C.DisableTorchFunction(),
        torch._C._ForceDispatchKeyGuard(_KeySet(_Key.BackendSelect), _NOT_ARITHMETIC),
    ):
        yield


def host_storage(address: int, size: int) -> Any:
    """It does not keep the memory alive."""
    return torch._C._construct_storage_from_data_pointer(address, _CPU, size)


def host_bytes(address: int, size: int) -> Tensor:
    """The uint8 tensor at any address of this process."""
    return torch.empty(0, dtype=torch.uint8, device=_CPU).set_(host_storage(address, size))


def on_host(tensor: Tensor, storage: torch.UntypedStorage | None = None) -> Tensor:
    """A CPU tensor over the same bytes. Give aliases one `storage`, so that ATen sees overlaps."""
    if storage is None:
        device_storage = tensor.untyped_storage()
        storage = host_storage(device_storage.data_ptr(), device_storage.nbytes())
    alias = torch.empty(0, dtype=tensor.dtype, device=_CPU)
    offset = tensor.storage_offset() if tensor.numel() else 0
    alias.set_(storage, offset, tensor.shape, tensor.stride())
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias


def to_device(tensor: Tensor) -> Tensor:
    """A copy on the current device, with the strides that `clone` gives. It is no launch."""
    strides = tensor.stride()
    if not tensor.is_contiguous():
        strides = torch.empty_like(tensor, device="meta").stride()
    copy = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device="npu")
    on_host(copy).copy_(tensor)
    return copy


def is_device_memory(alias: Tensor) -> bool:
    """Whether a kernel's CPU tensor stands for one on the device."""
    return bool(cann.runtime().sim_is_device_memory(alias.data_ptr(), alias.element_size()))


def device_bytes(address: int, size: int) -> Tensor:
    """The uint8 tensor at a device address."""
    in_range = 0 <= address < 2**64 and 0 <= size < 2**64
    if not (in_range and cann.runtime().sim_is_device_memory(address, size)):
        raise RuntimeError(
            f"The simulated Ascend has no memory for the {size} bytes at address {address:#x}."
        )
    return host_bytes(address, size)

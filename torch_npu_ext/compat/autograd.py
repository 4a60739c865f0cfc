"""Autograd and torch.func, as an op's own Autograd kernel needs them."""

import contextlib
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

# An autograd.Function that can be an op's Autograd kernel. torch.func calls such a kernel once
# for each of its levels, which the public Function refuses.
KernelFunction = _SingleLevelFunction

# None where `apply` is written in C++, and so has no frame.
APPLY_CODE = getattr(torch.autograd.Function.apply, "__code__", None)
# Each op that autograd records adds one to this count of the thread's, and so does each `apply`.
autograd_nodes_made = torch.autograd._get_sequence_nr


def autograd_function_applied_by(frame: FrameType) -> str | None:
    """The name of the autograd.Function, if this is the frame of its `apply`."""
    return str(frame.f_locals["cls"].__name__) if frame.f_code is APPLY_CODE else None


def may_be_differentiated(tensors: Sequence[Tensor]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                return True
    in_forward_mode = forward_ad._current_level >= 0
    return in_forward_mode and any(forward_ad.unpack_dual(t).tangent is not None for t in tensors)


def call_op(op: Any, args: Sequence[Any], tensors: Sequence[Tensor]) -> Any:
    """Skips the op's Autograd kernel, a round trip into Python, if it would have nothing to do."""
    if inside_transform() or may_be_differentiated(tensors):
        return op(*args)
    with torch._C._AutoDispatchBelowAutograd():
        return op(*args)


def apply_kernel_function(function: Any, *args: Any) -> Any:
    if not inside_transform():
        return function.apply(*args)
    with enable_single_level_autograd_function():
        return function.apply(*args)


def below_autograd(op: Any, keyset: Any, *args: Any) -> Any:
    with torch._C._AutoDispatchBelowAutograd():
        return op.redispatch(keyset & torch._C._after_autograd_keyset, *args)


@contextlib.contextmanager
def outer_transforms_recording() -> Iterator[None]:
    """Function.forward turns gradients off, also for the torch.func levels that come after it."""
    with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True):
        yield


def inside_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def is_mapped(tensor: Tensor) -> bool:
    return torch._C._functorch.is_batchedtensor(tensor)


@contextlib.contextmanager
def saved_tensor_hooks_while_tracing() -> Iterator[None]:
    """Dynamo suspends these hooks while it compiles, and a checkpoint then recomputes nothing."""
    suspend = torch._C._autograd._saved_tensors_hooks_set_tracing
    was_suspended = suspend(False)
    try:
        yield
    finally:
        suspend(was_suspended)


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or else itself. The two count their changes as one."""
    return tensor if tensor._base is None else tensor._base


def version_of(tensor: Tensor) -> int:
    """Counts the changes in place. An inference tensor keeps no such count."""
    return 0 if tensor.is_inference() else int(tensor._version)

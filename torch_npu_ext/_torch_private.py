"""The private torch APIs that we need, other than Dynamo's (see attention/dynamo.py)."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from types import FrameType
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction
from torch.nn.attention import flex_attention as torch_flex
from torch.utils import _pytree as pytree

Function = TypeVar("Function", bound=Callable[..., Any])

# An autograd.Function that can be an op's Autograd kernel. torch.func calls such a kernel once
# for each of its levels, which the public Function refuses.
KernelFunction = _SingleLevelFunction
tree_flatten = pytree.tree_flatten
tree_unflatten = pytree.tree_unflatten

_APPLY_CODE = torch.autograd.Function.apply.__func__.__code__  # type: ignore[attr-defined]


def never_compiled(function: Function) -> Function:
    """Keeps Dynamo out of a function that runs after a graph break, and out of all it calls.

    torch.compiler.disable does the same, but imports Dynamo, which takes seconds.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def autograd_function_applied_by(frame: FrameType) -> str | None:
    """The name of the autograd.Function, if this is the frame of its `apply`."""
    return str(frame.f_locals["cls"].__name__) if frame.f_code is _APPLY_CODE else None


def is_dtensor(tensor: Tensor) -> bool:
    kind = type(tensor)
    return kind is not Tensor and any(base.__name__ == "DTensor" for base in kind.__mro__)


def may_be_differentiated(tensors: Sequence[Tensor]) -> bool:
    if torch.is_grad_enabled():
        for tensor in tensors:
            if tensor.requires_grad:
                return True
    in_forward_mode = forward_ad._current_level >= 0
    return in_forward_mode and any(forward_ad.unpack_dual(t).tangent is not None for t in tensors)


def call_op(op: Any, args: Sequence[Any], differentiable: Sequence[Tensor]) -> Any:
    """Skips the op's Autograd kernel, a round trip into Python, if it would have nothing to do."""
    if inside_transform() or may_be_differentiated(differentiable):
        return op(*args)
    with torch._C._AutoDispatchBelowAutograd():
        return op(*args)


def _bits(*keys: str) -> int:
    sets = [torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key)) for key in keys]
    return functools.reduce(operator.or_, [each.raw_repr() for each in sets])


_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_UNUSUAL_TENSOR_KEYS = ~_bits("CPU", "ADInplaceOrView", "AutogradCPU", "AutocastCPU")
_UNUSUAL_THREAD_KEYS = ~_bits("BackendSelect", "ADInplaceOrView")


def is_plain_cpu_call(tensors: Sequence[Tensor]) -> bool:
    """Whether, autograd aside, an op on these would go straight to its kernel, seen by nobody.

    Every dispatch mode, transform, tracer and special kind of tensor sets a dispatch key.
    """
    keys_of = torch._C._dispatch_keys
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES or keys_of(tensor).raw_repr() & _UNUSUAL_TENSOR_KEYS:
            return False
    return not (
        torch._C._dispatch_tls_local_include_set().raw_repr() & _UNUSUAL_THREAD_KEYS
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_any_autocast_enabled()
        or torch._C._autograd._profiler_enabled()
    )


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


def without_dispatch_key(name: str) -> Any:
    return torch._C._ExcludeDispatchKeyGuard(
        torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name))
    )


def has_values(tensor: Tensor) -> bool:
    """Whether the host may read it, which it may not while a graph is being traced."""
    tracing = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    return not (tracing or torch._subclasses.fake_tensor.is_fake(tensor) or tensor.is_meta)


def known_true(condition: Any) -> bool:
    """Whether it holds at every size that a graph may see. Asking adds no guard."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # imports sympy

    return statically_known_true(condition)


def is_recording_graph() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


@contextlib.contextmanager
def saved_tensor_hooks_while_tracing() -> Iterator[None]:
    """Dynamo suspends these hooks while it compiles, and a checkpoint then recomputes nothing."""
    suspend = torch._C._autograd._saved_tensors_hooks_set_tracing
    was_suspended = suspend(False)
    try:
        yield
    finally:
        suspend(was_suspended)


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else int(tensor._version)


def assert_at_run_time(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)


def set_dq_write_order(mask: torch_flex.BlockMask, dq_kv_order: bool) -> None:
    orders = torch_flex._compute_dq_write_order_from_block_mask(mask, dq_kv_order=dq_kv_order)
    mask.dq_write_order, mask.dq_write_order_full = orders
    mask.dq_kv_order_spt = dq_kv_order

"""The dispatcher's keys, schemas and trees of arguments."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

tree_flatten = pytree.tree_flatten
tree_unflatten = pytree.tree_unflatten
# Older releases of torch have no such tag, and nothing that would read it.
IN_PLACE_TAGS = [torch.Tag.inplace] if hasattr(torch.Tag, "inplace") else []


def _key_set(name: str) -> Any:
    return torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, name))


def _bits(*names: str) -> int:
    return functools.reduce(operator.or_, [_key_set(name).raw_repr() for name in names])


PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_UNUSUAL_TENSOR_KEYS = ~_bits("CPU", "ADInplaceOrView", "AutogradCPU", "AutocastCPU")
_UNUSUAL_THREAD_KEYS = ~_bits("BackendSelect", "ADInplaceOrView")


def is_plain_cpu_call(tensors: Sequence[Tensor]) -> bool:
    """Whether, autograd aside, an op on these would go straight to its kernel, seen by nobody.

    Every dispatch mode, transform, tracer and special kind of tensor sets a dispatch key.
    """
    keys_of = torch._C._dispatch_keys
    for tensor in tensors:
        if type(tensor) not in PLAIN_TYPES or keys_of(tensor).raw_repr() & _UNUSUAL_TENSOR_KEYS:
            return False
    return not (
        torch._C._dispatch_tls_local_include_set().raw_repr() & _UNUSUAL_THREAD_KEYS
        or torch._C._is_torch_function_mode_enabled()
        or torch._C._is_any_autocast_enabled()
        or torch._C._autograd._profiler_enabled()
    )


def torch_functions_are_plain() -> bool:
    """Whether no mode or tracer changes what they do, and a new mode would see each of them."""
    return torch._C._is_torch_function_enabled() and not (
        torch._C._is_torch_function_mode_enabled() or torch._C._is_tracing()
    )


def without_dispatch_key(name: str) -> Any:
    return torch._C._ExcludeDispatchKeyGuard(_key_set(name))


def schema_of(op: Any) -> str:
    return str(op._schema)


def list_positions(op: Any) -> list[int]:
    """The positions of the op's arguments that are lists, and may not be None."""
    kinds = [argument.type for argument in op._schema.arguments]
    return [position for position, kind in enumerate(kinds) if isinstance(kind, torch.ListType)]


def is_dtensor(tensor: Tensor) -> bool:
    """Goes by the class's name, because importing the class takes most of a second."""
    kind = type(tensor)
    return kind is not Tensor and any(base.__name__ == "DTensor" for base in kind.__mro__)

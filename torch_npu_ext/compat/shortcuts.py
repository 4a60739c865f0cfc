"""Lets the Python code that Inductor writes call an op's CPU kernel without the dispatcher.

Tracing has already done the dispatcher's work, which takes as long as a short kernel does.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torch_npu_ext.compat.dispatcher import tree_flatten

_ATTRIBUTE = "npu_ext_shortcut"
_is_profiling = torch._C._autograd._profiler_enabled
_count_modes = torch._C._len_torch_dispatch_stack


class _Shortcuts(dict[str | None, Callable[..., Any]]):
    """By form. The code names no state of this process, so Inductor may keep it on disk."""

    def __init__(self, op: Any, kernel: Callable[..., Any]) -> None:
        self._op, self._kernel = op, kernel

    def __missing__(self, form: str | None) -> Callable[..., Any]:
        op, kernel = self._op, self._kernel

        def shortcut(*args: Any, **kwargs: Any) -> Any:
            if _is_profiling() or _count_modes():
                return op(*args, **kwargs)
            return kernel(args, kwargs, form)

        self[form] = shortcut
        return shortcut


def give_shortcut(op: Any, kernel: Callable[[Any, Any, str | None], Any]) -> None:
    """Inductor will call `kernel(args, kwargs, form)`, if functionalization.py lowers the op.

    Calls with the same `form` differ only in their tensors' addresses, strides and values. It is
    None where sizes are dynamic.
    """
    setattr(op, _ATTRIBUTE, _Shortcuts(op, kernel))


def take_shortcut(
    graph: Any, op: Any, operations: list[Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> None:
    """`operations` are what Inductor has just made of a call of the op."""
    if graph.cpp_wrapper or graph.fx_wrapper or not hasattr(op, _ATTRIBUTE):
        return
    for call in operations:
        if getattr(call, "op_overload", None) is op and call.get_device().type == "cpu":
            call.python_kernel_name += f".{_ATTRIBUTE}[{_form_of(args, kwargs)!r}]"
            # The kernel allocates what its fake does, and each assertion delays the next op.
            for output in call.outputs:
                if output is not None:
                    output.skip_size_stride_alignment_checks = True


def _form_of(args: Sequence[Any], kwargs: Mapping[str, Any]) -> str | None:
    def describe(value: Any) -> Any:
        return (value.get_dtype(), *value.get_size()) if hasattr(value, "get_size") else value

    form = [*map(describe, args), {name: describe(value) for name, value in kwargs.items()}]
    if any(getattr(leaf, "free_symbols", None) for leaf in tree_flatten(form)[0]):
        return None
    return hashlib.sha256(repr(form).encode()).hexdigest()[:32]

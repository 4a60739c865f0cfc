"""Ops whose effects no schema can show, such as consuming the flags in a window.

torch's effect tokens keep a compiler from dropping, merging or reordering them. torchair knows no
tokens, so it gets the bare op, and the op's converter adds control edges instead.

This module and in_place.py hold the private torch APIs that this takes.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch._library import simple_registry
from torch._library.effects import EffectType
from torch._subclasses.functional_tensor import FunctionalTensorMode, PythonFunctionalizeAPI

from torch_npu_ext import _torch_private

_ORDERED: set[Any] = set()


def define_without_gradient(
    library: torch.library.Library,
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    *tags: torch.Tag,
) -> Any:
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    op = getattr(getattr(torch.ops, library.ns), name).default
    library.impl(name, _torch_private.never_compiled(kernel), "CompositeExplicitAutograd")
    library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(op, fake, lib=library)
    return op


def keep_in_order(
    library: torch.library.Library, op: Any, check: Callable[[Any, Any, Any], None] | None = None
) -> None:
    """The op's schema must show no mutation: torch ignores the effects of one that does.

    `check` gets the functionalising mode and the arguments of each traced call.
    """

    def trace(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if check is not None:
            check(mode, args, kwargs)
        return trace_in_order(mode, op, types, args, kwargs)

    _ORDERED.add(op)
    simple_registry.singleton.find(op.name()).effect.register(EffectType.ORDERED)
    torch.library.register_torch_dispatch(op, FunctionalTensorMode, trace, lib=library)


def trace_in_order(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if not _is_torchair_tracing():
        return mode.__torch_dispatch__(op, types, args, kwargs)
    api = PythonFunctionalizeAPI(mode)
    args, kwargs = api.unwrap_tensors((args, kwargs))
    return api.wrap_tensors(op(*args, **kwargs))


def is_ordered(node: torch.fx.Node) -> bool:
    has_token = node.target is torch.ops.higher_order.with_effects
    return (node.args[1] if has_token else node.target) in _ORDERED


def _is_torchair_tracing() -> bool:
    """Nothing but the call stack says which backend asked for this trace."""
    frame = inspect.currentframe()
    while frame and not frame.f_globals.get("__name__", "").endswith(".npu_fx_compiler"):
        frame = frame.f_back
    return frame is not None

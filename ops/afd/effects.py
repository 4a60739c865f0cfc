"""Ops whose effects no schema can show, such as consuming the flags in a window.

torch's effect tokens keep a compiler from dropping, merging or reordering them. torchair knows no
tokens, so it gets the bare op, and the op's converter adds control edges instead.
"""

from collections.abc import Callable
from typing import Any

import torch

from torch_npu_ext.compat.functionalization import (
    functional_tensors,
    give_effect_token,
    op_called_by,
    register_functionalization,
)
from torch_npu_ext.compat.torchair import is_torchair_tracing

_ORDERED: set[Any] = set()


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
    give_effect_token(op)
    register_functionalization(library, op, trace)


def trace_in_order(mode: Any, op: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if not is_torchair_tracing():
        return mode.__torch_dispatch__(op, types, args, kwargs)
    api = functional_tensors(mode)
    args, kwargs = api.unwrap_tensors((args, kwargs))
    return api.wrap_tensors(op(*args, **kwargs))


def is_ordered(node: torch.fx.Node) -> bool:
    return op_called_by(node) in _ORDERED

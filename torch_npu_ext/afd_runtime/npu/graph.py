"""Keeps the attention/FFN ops of a GE graph alive and in order. GE sees only edges."""

from collections.abc import Callable
from typing import Any

from torch_npu_ext.compat.torchair import edge_from_latest, ge, keep_latest_node

# The vendor's own calls count too, so that a wait is never hoisted above its send.
_EXCHANGE_OPS = frozenset(
    {
        *("AttentionWorkerScheduler", "FfnWorkerScheduler"),
        *("AttentionToFFN", "FfnWorkerBatching", "FFNToAttention", "AttentionWorkerCombine"),
    }
)


def emit_in_order(ge_op: Callable[..., Any], *inputs: Any, after: Any = None, **attrs: Any) -> Any:
    """Adds a node that runs after the previous op of the exchange, and after the tensor `after`."""
    edges = [edge for edge in (edge_from_latest(_EXCHANGE_OPS), after) if edge is not None]
    result = ge_op(*inputs, dependencies=edges, **attrs)
    keep_latest_node()
    return result


def copy(tensor: Any) -> Any:
    return ge().TensorMove(tensor)

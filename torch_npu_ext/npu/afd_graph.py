"""Keeps the attention/FFN ops of a GE graph alive and in order. GE sees only edges."""

from collections.abc import Callable
from typing import Any

# The vendor's own calls count too, so that a wait is never hoisted above its send.
_EXCHANGE_OPS = frozenset(
    {
        *("AttentionWorkerScheduler", "FfnWorkerScheduler"),
        *("AttentionToFFN", "FfnWorkerBatching", "FFNToAttention", "AttentionWorkerCombine"),
    }
)


def emit_in_order(ge_op: Callable[..., Any], *inputs: Any, after: Any = None, **attrs: Any) -> Any:
    """Adds a node that runs after the previous op of the exchange, and after the tensor `after`."""
    from torchair.ge._ge_graph import ControlTensor, get_default_ge_graph

    graph = get_default_ge_graph()
    previous = next((op for op in reversed(graph.op) if op.type in _EXCHANGE_OPS), None)
    dependencies = [] if previous is None else [ControlTensor(previous)]
    if after is not None:
        dependencies.append(after)
    result = ge_op(*inputs, dependencies=dependencies, **attrs)
    graph.must_keep_ops.append(ControlTensor(graph.op[-1]))
    return result


def copy(tensor: Any) -> Any:
    from torchair._ge_concrete_graph import ge_apis as ge

    return ge.TensorMove(tensor)

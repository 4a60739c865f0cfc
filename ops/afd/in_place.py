"""Keeps an op in place in a compiled graph, for a tensor that other threads write to as well.

A compiler would run the op on a copy, and write the copy back when the graph ends. The op would
miss a stop request, the copy would overwrite it, and an exception would lose the op's progress.

So the graph gets a private twin of the op. Its schema shows no mutation, but it works on the
graph's input itself and returns that input, which leaves the final copy with nothing to do. To
keep that hidden write from showing, nodes that read the old value are given a snapshot of it.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.afd_runtime.npu import graph as afd_graph
from torch_npu_ext.compat.dispatcher import schema_of
from torch_npu_ext.compat.functionalization import (
    functional_tensors,
    inductor_can_call,
    lower_as_mutation,
    register_functionalization,
    traced_node,
)
from torch_npu_ext.compat.torchair import register_converter
from torch_npu_ext.ops.afd import effects
from torch_npu_ext.ops.library import LIBRARY, define

# Exported programs never hold these ops, so their schemas are free to change.
_PRIVATE = torch.library.Library("npu_ext_private", "DEF")
_IS_LIVE = "npu_ext_is_graph_input"


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone()


# Unlike a clone, a compiler cannot optimise this away.
_snapshot = define("snapshot(Tensor input) -> Tensor", _copy, _copy, library=_PRIVATE)
register_converter(_snapshot, afd_graph.copy)


def keep_in_place(in_place: Any, functional: Any, converter: Callable[..., Any]) -> Any:
    """Both ops take one tensor and then keywords. `converter` gets the twin's arguments.

    Returns the op that Inductor calls for `in_place`.
    """
    name = in_place.name().partition("::")[2]
    keywords = schema_of(in_place).partition("*")[2].partition(") ->")[0]

    def run(tensor: Tensor, snapshot: Tensor | None, **options: Any) -> Tensor:
        return in_place(tensor, **options)

    def fake(tensor: Tensor, snapshot: Tensor | None, **options: Any) -> Tensor:
        # A view tells compilers that a clone of the result is not redundant.
        return in_place(tensor, **options).view_as(tensor)

    schema = f"{name}live(Tensor input, Tensor? snapshot, *{keywords}) -> Tensor"
    twin = define(schema, run, fake, library=_PRIVATE)
    effects.keep_in_order(_PRIVATE, twin)
    register_converter(twin, converter)
    rule = functools.partial(_functionalize, twin, functional)
    register_functionalization(LIBRARY, in_place, rule)
    # Inductor manages memory itself, so it must know that the twin writes to its input.
    mutating = (
        in_place if inductor_can_call(in_place) else _without_result(in_place, name, keywords)
    )
    lower_as_mutation(twin, mutating)
    return mutating


def _without_result(in_place: Any, name: str, keywords: str) -> Any:
    def run(tensor: Tensor, **options: Any) -> None:
        in_place(tensor, **options)

    return define(f"{name}void(Tensor(a!) input, *{keywords}) -> ()", run, run, library=_PRIVATE)


def _functionalize(
    twin: Any, functional: Any, mode: Any, op: Any, types: Any, args: Any, kwargs: Any
) -> Tensor:
    (tensor,), api = args, functional_tensors(mode)
    node = traced_node(api.unwrap_tensors(tensor))
    # Anything but an input may share memory with a value that must not change: a compiler can
    # remove the clone that it came from.
    if torch.compiler.is_exporting() or node is None or not _is_input(node):
        result = api.unwrap_tensors(effects.trace_in_order(mode, functional, types, args, kwargs))
    else:
        snapshot = api.wrap_tensors(_move_readers_to_snapshot(api.unwrap_tensors(tensor), node))
        traced = effects.trace_in_order(mode, twin, types, (tensor, snapshot), kwargs)
        result = api.unwrap_tensors(traced)
        _recorded_node(result).meta[_IS_LIVE] = True
    api.replace(tensor, result)
    api.commit_update(tensor)
    api.sync(tensor)
    return tensor


def check_is_graph_input(op: str, mode: Any, context: Tensor) -> None:
    """For an op that advances the context unseen: on a copy, that would be lost or go astray."""
    node = traced_node(functional_tensors(mode).unwrap_tensors(context))
    if node is not None and not _is_input(node):
        raise RuntimeError(
            f"{op}: need_schedule=1 advances the context, so in a graph the context must be an "
            "input or a module's buffer, not a view or a copy. Pass it in, or call an in-place "
            "scheduler and then this op with need_schedule=0."
        )


def _is_input(node: torch.fx.Node) -> bool:
    return node.op == "placeholder" or _IS_LIVE in node.meta


def _recorded_node(tensor: Tensor) -> torch.fx.Node:
    node = traced_node(tensor)
    assert node is not None
    return node


def _move_readers_to_snapshot(tensor: Tensor, node: torch.fx.Node) -> Any:
    """The snapshot, or None if nothing needs one. The twin takes it, and so runs after it."""
    readers = [user for user in node.users if not effects.is_ordered(user)]
    if not readers:
        return None
    snapshot = _snapshot(tensor)
    snapshot_node = _recorded_node(snapshot)
    min(readers).prepend(snapshot_node)
    for reader in readers:
        reader.replace_input_with(node, snapshot_node)
    return snapshot

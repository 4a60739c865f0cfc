"""Effect tokens, functionalisation and lowering, for ops that a compiler must not move or copy."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import wrapt
from torch import Tensor
from torch._library import simple_registry
from torch._library.effects import EffectType
from torch._subclasses.functional_tensor import FunctionalTensorMode, PythonFunctionalizeAPI
from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

from torch_npu_ext.compat.shortcuts import take_shortcut

_CHAIN = "npu_ext"


def give_effect_token(op: Any) -> None:
    simple_registry.singleton.find(op.name()).effect.register(EffectType.ORDERED)


def op_called_by(node: torch.fx.Node) -> Any:
    """Looks through the wrapper that threads an effect token."""
    has_token = node.target is torch.ops.higher_order.with_effects
    return node.args[1] if has_token else node.target


def register_functionalization(
    library: torch.library.Library, op: Any, rule: Callable[..., Any]
) -> None:
    """`rule(mode, op, types, args, kwargs)` replaces what AOTAutograd would make of the op."""
    torch.library.register_torch_dispatch(op, FunctionalTensorMode, rule, lib=library)


def functional_tensors(mode: Any) -> Any:
    """Wraps, unwraps and updates the tensors of the mode that a rule was given."""
    return PythonFunctionalizeAPI(mode)


def traced_node(tensor: Tensor) -> torch.fx.Node | None:
    """The node that gives this unwrapped tensor, if a graph is being recorded."""
    proxy_mode = get_proxy_mode()
    slot = proxy_mode and get_proxy_slot(tensor, proxy_mode.tracer, None)
    return slot.proxy.node if slot else None


def inductor_can_call(in_place: Any) -> bool:
    """Older releases take an op that returns its changed input only if it is ATen's."""
    return bool(torch._library.utils.mutates_and_returns_first_arg(in_place))


def lower_as_mutation(op: Any, mutating: Any) -> None:
    """Has Inductor call `mutating` on the op's first argument, with the op's keywords."""

    def lower(call: Callable[..., Any], tensor: Any, *_: Any, **options: Any) -> Any:
        call(tensor, **options)
        return tensor

    _register_lowering(op, mutating, lower)


def lower_as_itself(op: Any) -> None:
    """What Inductor would do anyway, but in order, and in a form that AOTInductor can call."""
    _register_lowering(op, op, lambda call, *args, **options: call(*args, **options))


def _register_lowering(op: Any, called: Any, lower: Callable[..., Any]) -> None:
    # AOTInductor passes every int keyword to the op, but describes only those that the graph names.
    defaults = {
        argument.name: argument.default_value
        for argument in called._schema.arguments
        if argument.kwarg_only and isinstance(argument.default_value, int)
    }

    def register(lowering: ModuleType) -> None:
        call = lowering.fallback_handler(called, add_to_fallback_set=False)

        @lowering.register_lowering(op, type_promotion_kind=None)
        def lower_in_order(*args: Any, **options: Any) -> Any:
            graph = lowering.V.graph
            known = len(graph.operations)
            result = lower(call, *args, **(defaults | options))
            _chain(graph, graph.operations[known:])
            take_shortcut(graph, called, graph.operations[known:], args, options)
            return result

    wrapt.register_post_import_hook(register, "torch._inductor.lowering")


def _chain(graph: Any, operations: list[Any]) -> None:
    """Makes each of our ops wait for the one before.

    Inductor means to do this for effect tokens, but files the edge under the name of the op's
    buffer, where its scheduler never looks. It then reorders the ops to save memory.
    """
    previous = graph.effectful_ops.get(_CHAIN)
    for operation in operations if previous else ():
        graph.additional_star_deps[operation.get_operation_name()].add(previous.get_name())
    graph.effectful_ops[_CHAIN] = operations[-1]

"""What code that Dynamo traces can ask of it. Importing this imports no Dynamo."""

import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from torch_npu_ext.compat.tracing import Function, never_compiled

Result = TypeVar("Result")


@never_compiled
def outside_graph(reason: str, function: Callable[..., Result], *arguments: Any) -> Result:
    """Breaks the graph for this call. With `fullgraph=True`, the error quotes the reason."""
    if torch.compiler.is_dynamo_compiling():
        torch._dynamo.graph_break(msg=reason)
    return function(*arguments)


def with_own_code(method: Any) -> Callable[..., Any]:
    """A copy of a bound method. Dynamo keeps its graphs, and limits them, by code object."""
    shared = method.__func__
    own = types.FunctionType(
        shared.__code__.replace(), shared.__globals__, None, shared.__defaults__, shared.__closure__
    )
    return types.MethodType(own, method.__self__)


def mark_static(*tensors: Tensor) -> None:
    """With `dynamic=True`, a size of theirs would be tied to any input that first had the same."""
    for tensor in tensors:
        tensor._dynamo_static_indices = set(range(tensor.dim()))  # type: ignore[attr-defined]


def asked_while_tracing(function: Function) -> Function:
    """Dynamo calls it as it traces, and keeps the answer without a guard.

    torch.compiler.assume_constant_result does the same, but imports Dynamo.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@asked_while_tracing
def backend_name() -> str:
    """The name that `torch.compile` was given, or that of the function that it was given.

    Compiled code is cached by backend.
    """
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return str(getattr(InstructionTranslator.current_tx().output.compiler_fn, "__name__", ""))


@asked_while_tracing
def may_break_graph() -> bool:
    """False with `fullgraph=True`, and wherever else a break is an error."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx().output.current_tx
    return not (tracer.one_graph or tracer.error_on_graph_break)


@asked_while_tracing
def has_handler() -> bool:
    """Whether the traced code is in a `try` or `with` block, which no op's exception reaches."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer: Any = InstructionTranslator.current_tx().output.current_tx
    while tracer is not None:
        # Python has a stack of blocks up to 3.10, and a table of handlers from 3.11.
        if tracer.block_stack or tracer.current_instruction.exn_tab_entry:
            return True
        tracer = getattr(tracer, "parent", None)
    return False


def call_after_graph(function: Callable[[Any], None], argument: Tensor | None) -> None:
    """Has Python make the call each time that the graph has been launched.

    It comes before the traced code's changes to Python objects, which are lost if it raises.
    """
    from torch._dynamo.comptime import comptime

    comptime(_defer)


def _defer(context: Any) -> None:
    """Dynamo has this list for `print`, but reads it only in the outermost function."""
    function, argument = (
        context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker()
        for name in ("function", "argument")
    )
    tracer = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    tracer.output.root_tx.debug_locals.append((function, [argument]))

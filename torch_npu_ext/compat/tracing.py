"""What code may do and know while a graph is being traced. Importing it imports no Dynamo."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(function: Function) -> Function:
    """Keeps Dynamo out of a function that runs after a graph break, and out of all it calls.

    torch.compiler.disable does the same, but imports Dynamo, which takes seconds.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def has_values(tensor: Tensor) -> bool:
    """Whether the host may read it, which it may not while a graph is being traced."""
    tracing = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    return not (tracing or torch._subclasses.fake_tensor.is_fake(tensor) or tensor.is_meta)


def is_recording_graph() -> bool:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def known_true(condition: Any) -> bool:
    """Whether it holds at every size that a graph may see. Asking adds no guard."""
    if isinstance(condition, bool):
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # imports sympy

    return statically_known_true(condition)


def holds(condition: Any) -> bool:
    """Like bool(), guard included, but False where the answer depends on a tensor's values."""
    # Dynamo passes a symbolic condition off as a bool.
    if not torch.compiler.is_dynamo_compiling() and not isinstance(condition, torch.SymBool):
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import guard_or_false  # imports sympy

    return guard_or_false(condition)


def fixed_value(size: Any) -> int | None:
    """The number, if the graph is compiled for one value of this size. Asking adds no guard."""
    return int(size) if isinstance(size, int) or size.node.expr.is_number else None


def unassuming(size: Any) -> Any:
    """For a fake kernel: a stand-in for this symbolic size, of which tracing assumes nothing.

    Code that cannot go on without an answer gets the example's, and a check at run time.
    """
    stand_in = torch.library.get_ctx().new_dynamic_size(min=int(known_true(size > 0)))
    if (example := size.node.hint) is not None:
        sizes = size.node.shape_env
        give_example = getattr(sizes, "set_real_tensor_prop_unbacked_vals", None)
        (give_example or sizes.set_unbacked_var_to_val)(stand_in.node.expr, example)
    return stand_in


def assert_at_run_time(condition: Tensor, message: str) -> None:
    torch._assert_async(condition, message)

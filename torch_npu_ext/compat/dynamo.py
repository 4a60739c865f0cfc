"""Lets Dynamo trace a call that takes mods.

Dynamo cannot follow the recorder. Instead it sees a higher-order op, which it handles as it does
torch's flex_attention: each mod becomes a graph module, with its captures lifted to arguments.
Calling the op then records those modules like any other mod, so the graphs that reach a backend
hold only our custom ops.
"""

import contextlib
import itertools
from collections.abc import Callable
from typing import Any

import torch
import wrapt
from torch._functorch.autograd_function import autograd_function_apply
from torch._ops import HigherOrderOperator
from torch.overrides import TorchFunctionMode

from torch_npu_ext.compat.dispatcher import is_dtensor, tree_flatten, tree_unflatten
from torch_npu_ext.compat.torch_import import TORCH
from torch_npu_ext.compat.tracing import never_compiled

Mod = Callable[..., Any]
_VARIABLES_MODULE = "torch._dynamo.variables.higher_order_ops"
_POSITION_TYPES = (torch.int32, torch.int64)


class CallWithMods(HigherOrderOperator):
    """Calls `body(score_mod, mask_mod, *operands)`."""

    def __init__(self, name: str, body: Callable[..., Any], sees_dtensors: bool = False) -> None:
        super().__init__(name)
        self._body, self._sees_dtensors = body, sees_dtensors
        wrapt.register_post_import_hook(self._introduce_to_dynamo, _VARIABLES_MODULE)

    def _introduce_to_dynamo(self, variables: Any) -> None:
        variable_class = _variable_class(variables, self._sees_dtensors)
        variables._hop_name_to_variable_class[self.name()] = variable_class

    @never_compiled
    def __call__(  # The positions are those of torch's flex_attention op.
        self,
        score_like: torch.Tensor,
        operands: tuple[Any, ...],
        _value: None,
        score_mod: Mod,
        ends_in_mask_mod: tuple[Mod],
        _scale: None,
        _options: None,
        score_captures: tuple[Any, ...] = (),
        mask_captures: tuple[Any, ...] = (),
    ) -> Any:
        score, mask = _bound(score_mod, score_captures), _bound(ends_in_mask_mod[-1], mask_captures)
        return self._body(score, mask, *operands)


class _LookingUpByInts(TorchFunctionMode):
    """Gives Dynamo the type of `table[0, j]`, for which torch 2.10 would read `j` on the host."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__getitem__ and isinstance(args[1], tuple):
            table, parts = args
            if all(isinstance(part, (torch.Tensor, int)) for part in parts):
                indices = [torch.as_tensor(part, device=table.device) for part in parts]
                return torch.ops.aten.index(table, indices)
        return func(*args, **(kwargs or {}))


class _LookingUpBesideSlices(TorchFunctionMode):
    """Gives Dynamo the type of `table[i, :4]`, for which torch would read `i` on the host."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__getitem__ and isinstance(args[1], tuple):
            table, parts = args
            tensors = [part for part in parts if isinstance(part, torch.Tensor)]
            are_positions = all(t.dim() == 0 and t.dtype in _POSITION_TYPES for t in tensors)
            if tensors and are_positions and any(p is ... or isinstance(p, slice) for p in parts):
                return table[tuple(0 if isinstance(p, torch.Tensor) else p for p in parts)].clone()
        return func(*args, **(kwargs or {}))


class _SeeingWholeTensors(TorchFunctionMode):
    """A mod reads a captured DTensor by plain indices, which DTensor's own ops would refuse."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__getitem__" and is_dtensor(args[0]):
            args = (_whole(args[0]), *args[1:])
        leaves, structure = tree_flatten((args, kwargs or {}))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        if len({is_dtensor(tensor) for tensor in tensors}) == 2:
            leaves = [_whole(leaf) if is_dtensor(leaf) else leaf for leaf in leaves]
        args, kwargs = tree_unflatten(leaves, structure)
        return func(*args, **kwargs)


def _whole(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)


def _variable_class(variables: Any, sees_dtensors: bool) -> type:
    class CallWithModsVariable(variables.FlexAttentionHigherOrderVariable):
        def create_wrapped_node(self, tx: Any, *args: Any) -> Any:
            # Tracing a mod swaps Dynamo's table of side effects for a copy, but objects whose
            # attributes were set before keep writing to the old one. The caller's later writes,
            # such as `self.step = 2` after the attention, would be lost.
            table = tx.output.side_effects
            with contextlib.ExitStack() as modes:
                if TORCH < (2, 11):
                    modes.enter_context(_LookingUpByInts())
                modes.enter_context(_LookingUpBesideSlices())
                if sees_dtensors:
                    modes.enter_context(_SeeingWholeTensors())
                traced = super().create_wrapped_node(tx, *args)
            vars(table).update(vars(tx.output.side_effects))
            tx.output.side_effects = table
            return traced

    return CallWithModsVariable


def _bound(mod: Mod, captures: tuple[Any, ...]) -> Mod:
    if not isinstance(mod, torch.fx.GraphModule):  # After a graph break, it is the user's own.
        return mod
    if mod.graph.find_nodes(op="call_function", target=autograd_function_apply):
        return lambda *inputs: _WithMappableFunctions(mod).run(*inputs, *captures)
    # A graph module's __call__ prints each exception that passes, and OutsideClosedSet is routine.
    return lambda *inputs: mod.forward(*inputs, *captures)


class _WithMappableFunctions(torch.fx.Interpreter):
    """Dynamo's own stand-in for an autograd.Function does not work under vmap."""

    def __init__(self, module: torch.fx.GraphModule) -> None:
        super().__init__(module)
        self.extra_traceback = False

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        if target is not autograd_function_apply:
            return super().call_function(target, args, kwargs)
        forward_graph, backward_graph, *operands = args
        # The graphs of torch 2.10 begin with a context that they do not use.
        unused = (None,) if "args_tensor_mask" in kwargs else ()
        is_tensor = [isinstance(operand, torch.Tensor) for operand in operands]
        # Only tensors can be saved for backward. The rest are sizes.
        sizes = [None if t else operand for operand, t in zip(operands, is_tensor, strict=True)]

        class InsideTheMod(torch.autograd.Function):
            generate_vmap_rule = True

            @staticmethod
            def forward(*inputs: Any) -> Any:
                return forward_graph(*unused, *inputs)[0]

            @staticmethod
            def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
                ctx.save_for_backward(*itertools.compress(inputs, is_tensor))

            @staticmethod
            def backward(ctx: Any, *grads: Any) -> Any:
                tensors = iter(ctx.saved_tensors)
                inputs = [next(tensors) if size is None else size for size in sizes]
                found = backward_graph(*unused, *grads, *forward_graph(*unused, *inputs)[1])
                if not unused:
                    return found
                # They also give no entries for the values that the function captures.
                found = found if isinstance(found, (tuple, list)) else (found,)
                return *found, *[None] * (len(operands) - len(found))

        return InsideTheMod.apply(*operands)


def _unchanged_score(score: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    return score


def _everything(b: Any, h: Any, q_idx: Any, kv_idx: Any) -> Any:
    return b.new_ones((), dtype=torch.bool)


def _on_copies(mod: Mod) -> Mod:
    """Dynamo refuses `score += bias` on the score that it passes in."""
    return lambda *inputs: mod(*[value.clone() for value in inputs])


def call_traced(
    op: CallWithMods,
    score_mod: Mod | None,
    mask_mod: Mod | None,
    operands: tuple[Any, ...],
    score_dtype: torch.dtype,
) -> Any:
    """The first operand is a tensor on the device where the mods run."""
    like = operands[0]
    # If the score did not require grad, Dynamo would inline the forward of an autograd.Function
    # inside the mod, and drop its backward.
    needs_grad = score_mod is not None and torch.is_grad_enabled()
    score_like = like.new_empty((), dtype=score_dtype, requires_grad=needs_grad)
    score_mod = _unchanged_score if score_mod is None else _on_copies(score_mod)
    mask_mod = _everything if mask_mod is None else _on_copies(mask_mod)
    return op(score_like, operands, None, score_mod, (mask_mod,), None, None)

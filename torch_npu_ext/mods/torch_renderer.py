"""Evaluates a lowered graph with torch ops, over index tensors that broadcast to a tile."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.mods.graph import Captures, Node, needed_for
from torch_npu_ext.mods.lowering import LoweredMod
from torch_npu_ext.mods.operations import COMPARISONS, DTYPES, FLOAT_FUNCTIONS, INDICES, ROUNDINGS


def _truncated_quotient(a: Tensor, b: Tensor) -> Tensor:
    if a.is_floating_point():
        return torch.div(a, b, rounding_mode="trunc")
    # Dividing the most negative integer by -1 is a hardware trap.
    flips = b == -1
    return torch.where(flips, -a, torch.div(a, b.masked_fill(flips, 1), rounding_mode="trunc"))


_SAME_NAME = (
    *("neg", "abs", "add", "sub", "mul", "div", "pow", "minimum", "maximum", "remainder", "fmod"),
    *("atan2", "where", "detach", *COMPARISONS, *FLOAT_FUNCTIONS, *ROUNDINGS),
)
FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME},
    **{name: getattr(torch, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "floor_div": torch.floor_divide,
    "trunc_div": _truncated_quotient,
    "shift_left": torch.bitwise_left_shift,
    "shift_right": torch.bitwise_right_shift,
    "round_bfloat16": lambda x: x.bfloat16().float(),
    "round_float16": lambda x: x.half().float(),
}


class TorchRenderer:
    """Evaluates graphs over the captures of one call."""

    def __init__(self, captures: Captures, device: torch.device) -> None:
        self.captures = captures
        self._device = device
        # Inside a graph most nodes are numbers, and making a tensor of one is not free.
        self._numbers: dict[Node, Tensor] = {}

    def evaluate(
        self, nodes: tuple[Node, ...], outputs: Sequence[int], inputs: Mapping[str, Tensor]
    ) -> list[Tensor]:
        values: dict[int, Tensor] = {}
        for position, last_used_here in _schedule(nodes, tuple(outputs)):
            node = nodes[position]
            args = [values[arg] for arg in node.args]
            values[position] = inputs[node.op] if node.op in inputs else self._compute(node, args)
            for done in last_used_here:
                del values[done]
        return [values[output] for output in outputs]

    def _compute(self, node: Node, args: list[Tensor]) -> Tensor:
        dtype = DTYPES[node.dtype]
        if node.op in FUNCTIONS:
            return FUNCTIONS[node.op](*args)
        if node.op == "cast":
            return args[0].to(dtype)
        if node.op == "load":
            tensor = readable(self.captures.tensors[node.attr]).to(self._device)
            return tensor[tuple(args)].to(dtype)
        if node not in self._numbers:
            number = self._number(node)
            exact = torch.float64 if isinstance(number, float) else torch.int64
            self._numbers[node] = torch.tensor(number, dtype=exact).to(self._device, dtype)
        return self._numbers[node]

    def _number(self, node: Node) -> Any:
        if node.op == "size":
            tensor, dim = node.attr
            return self.captures.tensors[tensor].shape[dim]
        if node.op == "constant":
            return node.attr
        return (self.captures.ints if node.op == "int" else self.captures.floats)[node.attr]

    def fault_error(self, mod: LoweredMod, position: Sequence[int]) -> Exception:
        """The error to raise for a fault at (batch, head, query, key). It keeps that `position`."""
        error: Any = self._explained_fault(mod, position)
        error.position = tuple(position)
        return error

    def _explained_fault(self, mod: LoweredMod, position: Sequence[int]) -> Exception:
        inputs = {
            name: torch.tensor(index, device=self._device)
            for name, index in zip(INDICES, position, strict=True)
        }
        if mod.role == "score_mod":
            dtype = DTYPES[mod.nodes[mod.result].dtype]
            inputs["score"] = torch.zeros((), dtype=dtype, device=self._device)
        place = describe_position(position)
        for check in mod.checks:
            failed, operand = self.evaluate(mod.nodes, [check.failed, check.operand], inputs)
            if not failed:
                continue
            if check.tensor is None:
                return ZeroDivisionError(
                    f"flex_attention: {mod.role} divides an integer by 0 at {place}. "
                    "Hide that position, or clamp the divisor."
                )
            shape = tuple(self.captures.tensors[check.tensor].shape)
            return IndexError(
                f"flex_attention: {mod.role} reads index {int(operand)} in dimension {check.dim} "
                f"of a captured tensor of shape {shape}, at {place}. "
                "Enlarge the tensor, clamp the index, or hide that position."
            )
        return IndexError(
            f"flex_attention: {mod.role} computes an index or a divisor from the score, and it is "
            f"out of range at {place}. Clamp it."
        )


def describe_position(position: Sequence[int]) -> str:
    return "b={}, h={}, q_idx={}, kv_idx={}".format(*position)


def readable(tensor: Tensor) -> Tensor:
    """A tensor in which index 0, where a load that is out of range is sent, exists."""
    return (
        tensor if tensor.numel() else tensor.new_zeros(()).expand([max(n, 1) for n in tensor.shape])
    )


@functools.lru_cache(maxsize=1024)
def _schedule(nodes: tuple[Node, ...], outputs: tuple[int, ...]) -> list[tuple[int, list[int]]]:
    """Each node to evaluate, with the values that can be freed after it."""
    order = needed_for(nodes, outputs)
    last_use = {arg: position for position in order for arg in nodes[position].args}
    freed: dict[int, list[int]] = {position: [] for position in order}
    for value, position in last_use.items():
        if value not in outputs:
            freed[position].append(value)
    return list(freed.items())

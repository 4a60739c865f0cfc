"""Evaluates a lowered graph with torch ops, over index tensors that broadcast to a tile."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.mods.graph import Captures, Node, needed_for
from torch_npu_ext.mods.lowering import LoweredMod
from torch_npu_ext.mods.operations import (
    COMPARISONS,
    DTYPES,
    FLOAT_FUNCTIONS,
    FLOATS,
    INDICES,
    ROUNDINGS,
)
from torch_npu_ext.mods.products import KEY_AXIS, QUERY_AXIS, Factor, Product, with_products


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
        for position, node, last_used_here in _schedule(nodes, tuple(outputs), is_grid(inputs)):
            if node.op in inputs:
                values[position] = inputs[node.op]
            elif node.op == "product":
                values[position] = self._product(node.attr, values)
            else:
                values[position] = self._compute(node, [values[arg] for arg in node.args])
            for done in last_used_here:
                del values[done]
        return [values[output] for output in outputs]

    def row_indices(self, row: Factor, values: Mapping[int, Tensor]) -> list[Tensor]:
        """They span `[B, H, queries, n]` or `[B, H, n, keys]`, and may have 1 for any but n."""
        indices, size = [values[arg] for arg in row.unit.args], len(row.loads)
        shape = (1, 1, 1, size) if row.axis == QUERY_AXIS else (1, 1, size, 1)
        indices[row.dim] = self._arange(size).reshape(*shape) * indices[row.dim]
        return indices

    def row(self, row: Factor, values: Mapping[int, Tensor]) -> Tensor:
        return self._compute(row.unit, self.row_indices(row, values))

    def _product(self, product: Product, values: Mapping[int, Tensor]) -> Tensor:
        left, right = (self.row(factor, values) for factor in product)
        # GE's product does not broadcast.
        planes = [b if _is_one(a) else a for a, b in zip(left.shape, right.shape[:2], strict=False)]
        return left.expand(*planes, *left.shape[2:]) @ right.expand(*planes, *right.shape[2:])

    def _arange(self, size: int) -> Tensor:
        return torch.arange(size, device=self._device)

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


def _is_one(size: Any) -> bool:
    return type(size) is int and size == 1


def is_grid(inputs: Mapping[str, Tensor]) -> bool:
    """Whether only `q_idx` varies along the queries' axis, and only `kv_idx` along the keys'."""
    return all(
        name in inputs
        and len(shape := inputs[name].shape) == 4
        and (name == "q_idx" or _is_one(shape[QUERY_AXIS]))
        and (name == "kv_idx" or _is_one(shape[KEY_AXIS]))
        for name in INDICES
    )


def describe_position(position: Sequence[int]) -> str:
    return "b={}, h={}, q_idx={}, kv_idx={}".format(*position)


def readable(tensor: Tensor) -> Tensor:
    """A tensor in which index 0, where a load that is out of range is sent, exists."""
    return (
        tensor if tensor.numel() else tensor.new_zeros(()).expand([max(n, 1) for n in tensor.shape])
    )


@functools.lru_cache(maxsize=1024)
def _schedule(
    nodes: tuple[Node, ...], outputs: tuple[int, ...], on_grid: bool
) -> list[tuple[int, Node, list[int]]]:
    """Each node to evaluate, with its position and the values that can be freed after it."""
    # A mask keeps its order of summation, so that all routes hide the same keys.
    if on_grid and any(nodes[output].dtype in FLOATS for output in outputs):
        nodes = with_products(nodes)
    order = needed_for(nodes, outputs)
    last_use = {arg: position for position in order for arg in nodes[position].args}
    freed: dict[int, list[int]] = {position: [] for position in order}
    for value, position in last_use.items():
        if value not in outputs:
            freed[position].append(value)
    return [(position, nodes[position], freed[position]) for position in order]

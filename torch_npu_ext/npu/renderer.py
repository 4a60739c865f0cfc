"""Evaluates a mod's graph with the operations of a Target."""

from collections.abc import Mapping, Sequence

import torch

from torch_npu_ext.meta.attention.block_lists import MAX_LENGTH
from torch_npu_ext.mods.graph import Captures, Node
from torch_npu_ext.mods.operations import DTYPES, INDICES
from torch_npu_ext.mods.ranges import ANY, Range, ranges_of
from torch_npu_ext.mods.torch_renderer import TorchRenderer
from torch_npu_ext.npu.targets.interface import Array, Size, Target, is_static

# In int64 these leave the AI cores for the device's slow CPU.
_SLOW_IN_INT64 = frozenset({"fmod", "pow", "shift_left", "shift_right"})


class Renderer(TorchRenderer):
    def __init__(
        self, captures: Captures, device: torch.device, target: Target, extents: Sequence[Size]
    ) -> None:
        """`extents` are the numbers of batch entries, heads, queries and keys."""
        super().__init__(captures, device)
        self.target, self._extents = target, extents
        self._in_int32: set[Node] = set()

    def evaluate(
        self, nodes: tuple[Node, ...], outputs: Sequence[int], inputs: Mapping[str, Array]
    ) -> list[Array]:
        slow = [n for n, node in enumerate(nodes) if node.op in _SLOW_IN_INT64]
        ranges = ranges_of(nodes, self._leaf_range) if slow else []
        self._in_int32 = {
            nodes[n] for n in slow if all(ranges[at] != ANY for at in (n, *nodes[n].args))
        }
        return super().evaluate(nodes, outputs, inputs)

    def _leaf_range(self, node: Node) -> Range:
        """What is known without reading the device."""
        if node.op in INDICES:
            extent = self._extents[INDICES.index(node.op)]
            return 0, extent if is_static(extent) else MAX_LENGTH
        if node.op == "load":
            limits = torch.iinfo(self.captures.tensors[node.attr].dtype)
            return limits.min, limits.max
        number = self._number(node)
        return (number, number) if is_static(number) else ANY

    def _arange(self, size: int) -> Array:
        return self.target.arange(0, size)

    def _compute(self, node: Node, args: list[Array]) -> Array:
        target, dtype = self.target, DTYPES[node.dtype]
        if node.op == "load":
            return target.cast(target.lookup(self.captures.tensors[node.attr], args), dtype)
        if node.op == "cast":
            return target.cast(args[0], dtype)
        if node in self._in_int32:
            return target.apply(node.op, *(arg.to(torch.int32) for arg in args)).to(dtype)
        if args:
            return target.apply(node.op, *args)
        number = self._number(node)
        # Each scalar is a launch, so equal ones share it. Their text tells 0.0 from -0.0.
        if isinstance(number, (int, float)):
            node = Node("constant", node.dtype, attr=repr(number))
        if node not in self._numbers:
            self._numbers[node] = target.scalar(number, dtype)
        return self._numbers[node]

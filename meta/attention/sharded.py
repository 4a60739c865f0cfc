"""The arguments and the fake kernels of sharded_flex_attention, which takes one rank's shards."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torch_npu_ext.meta.attention import flex_attention as flex
from torch_npu_ext.meta.attention.arguments import Arguments, OpArguments


class _ShardedFields(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    extents: Sequence[int]
    sharding: str
    mods: str
    tensors: Sequence[Tensor]
    ints: Sequence[int]
    floats: Sequence[float]
    block_lists: Sequence[Tensor]
    block_grid: Sequence[int]
    scale: float | None
    route: str
    hints: str = ""
    dropout_p: float = 0.0
    dropout_seed: Tensor | None = None


class ShardedArguments(_ShardedFields, OpArguments):
    """`extents` is `[B, H, Sq, Skv]` of the whole call, to which mods and block lists refer."""

    __slots__ = ()

    def for_flex(self, **changes: Any) -> Arguments:
        return Arguments(**{name: getattr(self, name) for name in Arguments._fields} | changes)


def fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    args = ShardedArguments(*arguments)
    return tuple(flex.empty_results(args.query, args.value))


def fake_backward(*arguments: Any) -> tuple[Any, ...]:
    _, wanted, args = flex.BackwardArguments.of(*arguments, kind=ShardedArguments)
    return tuple(flex.empty_gradients(args, wanted))

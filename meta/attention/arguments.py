"""The arguments of the attention op, listed once.

The schema, what autograd saves and the key of a prepared call all derive from `Arguments`.
"""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torch_npu_ext.meta.attention.hints import parse_hints
from torch_npu_ext.mods.graph import Captures

_SCHEMA_TYPE_OF: dict[Any, str] = {
    Tensor: "Tensor",
    Sequence[Tensor]: "Tensor[]",
    str: "str",
    Sequence[int]: "SymInt[]",
    Sequence[float]: "float[]",
    float | None: "float?",
}


class Arguments(NamedTuple):
    """Exported programs hold these, so a new field goes at the end and needs a default."""

    query: Tensor
    key: Tensor
    value: Tensor
    mods: str
    tensors: Sequence[Tensor]
    ints: Sequence[int]
    floats: Sequence[float]
    block_lists: Sequence[Tensor]
    block_grid: Sequence[int]
    scale: float | None
    route: str
    hints: str = ""

    @property
    def qkv(self) -> tuple[Tensor, Tensor, Tensor]:
        return self.query, self.key, self.value

    @property
    def captures(self) -> Captures:
        return Captures(tensors=self.tensors, ints=self.ints, floats=self.floats)

    def all_tensors(self) -> list[Tensor]:
        """The tensors of every field, in the order of the fields."""
        found: list[Any] = []
        for position, is_list in _TENSOR_FIELDS:
            found += self[position] if is_list else (self[position],)  # type: ignore[arg-type]
        return found

    def with_tensors(self, replacements: Iterable[Any]) -> "Arguments":
        """The reverse of `all_tensors`. The replacements may be anything, such as flags or None."""
        values: list[Any] = list(self)
        take = iter(replacements).__next__
        for position, is_list in _TENSOR_FIELDS:
            values[position] = [take() for _ in values[position]] if is_list else take()
        return Arguments._make(values)

    def with_hints(self, **changes: Any) -> "Arguments":
        """For the hints that only the Ascend routes read. Other devices' calls carry none."""
        if not is_on_npu(self.query):
            return self
        return self._replace(hints=str(parse_hints(self.hints)._replace(**changes)))

    def needing_gradients(self, query: bool, key: bool, value: bool) -> "Arguments":
        if query and key and value:
            return self
        hints = parse_hints(self.hints)._replace(
            no_query_grad=not query, no_key_grad=not key, no_value_grad=not value
        )
        return self._replace(hints=str(hints))

    def for_training(self, learned: bool) -> "Arguments":
        """Forward then takes the route that backward will, so that their scores agree."""
        return self.with_hints(learned=learned, ignores_row_max=False)


SCHEMA_TYPES = {name: _SCHEMA_TYPE_OF[kind] for name, kind in Arguments.__annotations__.items()}
_TENSOR_FIELDS = [
    (position, kind.endswith("[]"))
    for position, kind in enumerate(SCHEMA_TYPES.values())
    if kind.startswith("Tensor")
]


def schema_parameters() -> str:
    defaults = {name: f"={value!r}" for name, value in Arguments._field_defaults.items()}
    return ", ".join(
        f"{kind} {name}{defaults.get(name, '')}" for name, kind in SCHEMA_TYPES.items()
    )


def is_on_npu(tensor: Tensor) -> bool:
    # Reading device.type is slow, so CPU tensors are ruled out first.
    return not tensor.is_cpu and tensor.device.type == "npu"

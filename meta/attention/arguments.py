"""The arguments of each attention op, listed once.

The schema and what autograd saves derive from these classes.
Exported programs hold them, so a new field goes at the end and needs a default.
"""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

from torch import Tensor

from torch_npu_ext.meta.attention.hints import parse_hints
from torch_npu_ext.mods.graph import Captures

_SCHEMA_TYPE_OF: dict[Any, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    Sequence[Tensor]: "Tensor[]",
    str: "str",
    int: "int",
    float: "float",
    Sequence[int]: "SymInt[]",
    Sequence[float]: "float[]",
    float | None: "float?",
}
Same = TypeVar("Same", bound="OpArguments")


class _FlexFields(NamedTuple):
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
    dropout_p: float = 0.0
    dropout_seed: Tensor | None = None


class _VarlenFields(NamedTuple):
    query: Tensor
    key: Tensor
    value: Tensor
    cu_seq_q: Tensor
    cu_seq_k: Tensor | None
    seqused_k: Tensor | None
    block_table: Tensor | None
    longest: Sequence[int]
    mods: str
    tensors: Sequence[Tensor]
    ints: Sequence[int]
    floats: Sequence[float]
    scale: float | None
    num_splits: int
    route: str
    hints: str = ""
    dropout_p: float = 0.0
    dropout_seed: Tensor | None = None


class OpArguments:
    """What both ops do with their fields. A subclass also derives from a NamedTuple of those."""

    __slots__ = ()
    SCHEMA_TYPES: ClassVar[dict[str, str]]
    _TENSOR_FIELDS: ClassVar[list[tuple[int, bool]]]

    def __init_subclass__(cls) -> None:
        fields = cls.__bases__[0].__annotations__
        cls.SCHEMA_TYPES = {name: _SCHEMA_TYPE_OF[kind] for name, kind in fields.items()}
        cls._TENSOR_FIELDS = [
            (position, kind.endswith("[]"))
            for position, kind in enumerate(cls.SCHEMA_TYPES.values())
            if kind.startswith("Tensor")
        ]

    @classmethod
    def schema_parameters(cls: Any) -> str:
        defaults = {name: f"={value!r}" for name, value in cls._field_defaults.items()}
        return ", ".join(
            f"{kind} {name}{defaults.get(name, '')}" for name, kind in cls.SCHEMA_TYPES.items()
        )

    @property
    def qkv(self: Any) -> tuple[Tensor, Tensor, Tensor]:
        return self.query, self.key, self.value

    @property
    def captures(self: Any) -> Captures:
        return Captures(tensors=self.tensors, ints=self.ints, floats=self.floats)

    def all_tensors(self: Any) -> list[Tensor]:
        """The tensors of every field that is not None, in the order of the fields."""
        found: list[Any] = []
        for position, is_list in self._TENSOR_FIELDS:
            if (value := self[position]) is not None:
                found += value if is_list else (value,)
        return found

    def with_tensors(self: Same, replacements: Iterable[Any]) -> Same:
        """The reverse of `all_tensors`. The replacements may be anything, such as flags."""
        values: list[Any] = list(self)  # type: ignore[call-overload]
        take = iter(replacements).__next__
        for position, is_list in self._TENSOR_FIELDS:
            if (value := values[position]) is not None:
                values[position] = [take() for _ in value] if is_list else take()
        return type(self)(*values)

    def with_hints(self: Same, **changes: Any) -> Same:
        """For the hints that only the Ascend routes read. Other devices' calls carry none."""
        return _hinted(self, **changes) if is_on_npu(self.qkv[0]) else self

    def needing_gradients(self: Same, query: bool, key: bool, value: bool) -> Same:
        if query and key and value:
            return self
        return _hinted(self, no_query_grad=not query, no_key_grad=not key, no_value_grad=not value)

    def for_training(self: Same, learned: bool) -> Same:
        """Forward then takes the route that backward will, so that their scores agree."""
        return self.with_hints(learned=learned, ignores_row_max=False)


def _hinted(args: Any, **changes: Any) -> Any:
    return args._replace(hints=str(parse_hints(args.hints)._replace(**changes)))


class Arguments(_FlexFields, OpArguments):
    __slots__ = ()


class VarlenArguments(_VarlenFields, OpArguments):
    """`longest` is `[max_q, max_k]`, and a `num_splits` of 0 leaves the choice to the kernel."""

    __slots__ = ()

    @property
    def index_tensors(self) -> dict[str, Tensor]:
        names = ("cu_seq_q", "cu_seq_k", "seqused_k", "block_table")
        return {name: tensor for name in names if (tensor := getattr(self, name)) is not None}


def is_on_npu(tensor: Tensor) -> bool:
    # Reading device.type is slow, so CPU tensors are ruled out first.
    return not tensor.is_cpu and tensor.device.type == "npu"

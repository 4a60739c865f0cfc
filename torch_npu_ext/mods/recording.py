"""Stand-ins for the 0-dim tensors that a mod receives. Using one appends to a graph.

This file knows values, dtypes and captures. `vocabulary` says what each torch function means.
"""

import inspect
import numbers
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_npu_ext.compat import autograd
from torch_npu_ext.mods import callers
from torch_npu_ext.mods.graph import MAX_OPERATIONS, MAX_TENSOR_RANK, Captures
from torch_npu_ext.mods.operations import DTYPE_NAMES, ELEMENT_TYPES, INDICES

GRAPH_TYPES = {dtype: ELEMENT_TYPES[name] for dtype, name in DTYPE_NAMES.items()}
_WIDTH_ORDER = {dtype: rank for rank, dtype in enumerate(DTYPE_NAMES)}
_MIXED = {
    frozenset({torch.uint8, torch.int8}): torch.int16,
    frozenset({torch.float16, torch.bfloat16}): torch.float32,
}
_INTS = (int, torch.SymInt, numbers.Integral)
_FLOATS = (float, torch.SymFloat, numbers.Real)

# Some mods are recorded on every call, and a plain tuple is far quicker to make than a Node.
NodeFields = tuple[str, str, tuple[int, ...], Any]
_INDEX_NODES: list[NodeFields] = [(index, "int64", (), None) for index in INDICES]

# Both are filled by `vocabulary`.
MEANING_OF_NAME: dict[str, Callable[..., Any]] = {}
MEANING_OF_FUNCTION: dict[Any, Callable[..., Any]] = {}


class OutsideClosedSet(Exception):
    """The mod does something that a graph cannot hold. The message names it."""


class NotAScalar(OutsideClosedSet):
    """An operand has dimensions. Operations that can unroll a row catch this."""


class Recording:
    """The graph of one mod as it grows. The mods of one call share their captures."""

    def __init__(self, role: str, device: torch.device, captures: Captures) -> None:
        """Appends to `captures`, which must hold lists."""
        self.role = role
        self.device = device
        self.nodes = _INDEX_NODES.copy()
        self.tensors: list[Tensor]
        self.ints: list[int]
        self.floats: list[float]
        self.tensors, self.ints, self.floats = captures  # type: ignore[assignment]
        self.tracks_gradients = torch.is_grad_enabled()
        self._row_positions: tuple[int, ...] = ()  # the nodes of 0, 1, 2 and so on

    @property
    def has_rows(self) -> bool:
        return bool(self._row_positions)

    def indices(self) -> list["Traced"]:
        return [Traced(self, node, torch.int64) for node in range(len(INDICES))]

    def emit(
        self, op: str, dtype: torch.dtype, args: tuple[int, ...] = (), attr: Any = None
    ) -> "Traced":
        nodes = self.nodes
        if len(nodes) >= MAX_OPERATIONS:
            if self.has_rows:
                raise OutsideClosedSet(f"rows that unroll to more than {MAX_OPERATIONS} operations")
            raise ValueError(
                f"flex_attention: {self.role} has more than {MAX_OPERATIONS} operations, which is "
                "the limit. Compute the repeated part beforehand and look it up in a tensor."
            )
        nodes.append((op, GRAPH_TYPES[dtype], args, attr))
        if self.tracks_gradients and dtype.is_floating_point and not torch.is_grad_enabled():
            nodes.append(("detach", GRAPH_TYPES[dtype], (len(nodes) - 1,), None))
        return Traced(self, len(nodes) - 1, dtype)

    def operand(self, value: Any, dtype: torch.dtype) -> int:
        """The node that holds `value` in the graph type of `dtype`.

        Numbers become run-time arguments, and equal ones are not merged: the graph, and with it
        the built kernel, must not depend on their values.
        """
        if type(value) is not Traced:
            if isinstance(value, bool):
                return self.emit("constant", dtype, attr=int(value)).node
            if (isinstance(value, _INTS) and not dtype.is_floating_point) or type(
                value
            ) is torch.SymInt:
                value = self._integer(value)
            elif type(value) is torch.SymFloat:
                # Compilers keep a float dynamic only where it is an operand of arithmetic.
                value = self.index(self._one(dtype) * value, ())
            elif isinstance(value, _FLOATS):
                self.floats.append(float(value))
                held_as = dtype if dtype.is_floating_point else torch.float64
                value = self.emit("float", held_as, attr=len(self.floats) - 1)
            else:
                value = self.scalar(value)
        if value.recording is not self:
            raise ValueError(
                f"flex_attention: {self.role} uses a value kept from another call of a mod. "
                "A mod must compute its result from its arguments and captured tensors alone."
            )
        if GRAPH_TYPES[value.dtype] == GRAPH_TYPES[dtype]:
            return int(value.node)
        return self.emit("cast", dtype, (value.node,)).node

    def _one(self, dtype: torch.dtype) -> Any:
        if self.device.type != "npu":
            return torch.ones((), dtype=torch.float64, device="cpu")
        # GE returns what it saves for backward on the device, and would refuse it as a CPU input.
        return torch.ones((), dtype=torch.promote_types(dtype, torch.float32), device=self.device)

    def _integer(self, value: Any) -> "Traced":
        if type(value) is not torch.SymInt:
            value = int(value)
            if not -(2**63) <= value < 2**63:
                raise ValueError(
                    f"flex_attention: {self.role} uses the integer {value}, which does not fit "
                    "in 64 bits. Use a smaller one, or a float."
                )
        self.ints.append(value)
        return self.emit("int", torch.int64, attr=len(self.ints) - 1)

    def scalar(self, value: Any) -> Any:
        """`value` as a Traced, or unchanged if it is a Python number."""
        if type(value) is Traced or isinstance(value, (*_INTS, *_FLOATS)):
            return value
        if isinstance(value, torch.SymBool):
            return bool(value)
        if type(value) is Slice or type(value) is Row:
            raise NotAScalar(f"a slice of shape {tuple(value.shape)} in place of a scalar")
        if not isinstance(value, Tensor):
            raise OutsideClosedSet(f"an operand of type {type(value).__name__}")
        if value.numel() != 1:
            raise NotAScalar(f"a whole tensor of shape {tuple(value.shape)} in place of a scalar")
        return self.index(value, [0] * value.dim())

    def index(self, tensor: Tensor, indices: Sequence[Any]) -> "Traced | Slice":
        """An index of None leaves its dimension, as do those that are missing at the end."""
        if tensor.dtype not in GRAPH_TYPES or tensor.dim() > MAX_TENSOR_RANK:
            raise OutsideClosedSet(f"a captured {tensor.dim()}-dim tensor of {tensor.dtype}")
        if len(indices) > tensor.dim():
            raise IndexError(
                f"flex_attention: {self.role} uses {len(indices)} indices on a captured tensor of "
                f"shape {tuple(tensor.shape)}. Use at most {tensor.dim()}."
            )
        if len(indices) < tensor.dim():
            return Slice(self, tensor, indices)
        for index in indices:
            if index is None:
                return Slice(self, tensor, indices)
        args = tuple([self._position(index) for index in indices])
        return self.emit("lookup", tensor.dtype, args, self._slot(tensor))

    def elements(self, row: "Slice", size: int) -> list["Traced"]:
        """A lookup for each position along the one dimension that `row` has left."""
        while (position := len(self._row_positions)) < size:
            # Unlike a captured int, a constant is known to the passes. The stored format has
            # none for integers above 1, so it is a float's conversion, which `lowering` folds.
            self.nodes.append(("constant", "float32", (), float(position)))
            self._row_positions += (len(self.nodes),)
            self.emit("cast", torch.int64, (len(self.nodes) - 1,))
        args = [None if index is None else self._position(index) for index in row.indices]
        dim, slot = args.index(None), self._slot(row.tensor)
        before, after = args[:dim], args[dim + 1 :]
        return [
            self.emit("lookup", row.dtype, (*before, position, *after), slot)  # type: ignore[arg-type]
            for position in self._row_positions[:size]
        ]

    def _slot(self, tensor: Tensor) -> int:
        for slot, known in enumerate(self.tensors):
            if known is tensor:
                return slot
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def _position(self, index: Any) -> int:
        index = self.scalar(index)
        dtype = promoted_dtype([index])
        if dtype.is_floating_point:
            raise IndexError(
                f"flex_attention: {self.role} indexes a captured tensor with a {dtype} value. "
                "Divide with // or convert the index with .long()."
            )
        if dtype in (torch.bool, torch.uint8):
            raise OutsideClosedSet(f"indexing with {dtype}, which selects instead of looking up")
        return self.operand(index, torch.int64)


def promoted_dtype(values: Sequence[Any]) -> torch.dtype:
    """torch's promotion rule for 0-dim tensors and Python numbers."""
    dtype = torch.bool
    has_int = has_float = False
    for value in values:
        if type(value) is Traced:
            if dtype is torch.bool:
                dtype = value.dtype
            elif value.dtype is not dtype:
                wider = max(dtype, value.dtype, key=_WIDTH_ORDER.__getitem__)
                dtype = _MIXED.get(frozenset((dtype, value.dtype)), wider)
        elif isinstance(value, _INTS):
            has_int = has_int or not isinstance(value, bool)
        else:
            has_float = True
    if has_float and not dtype.is_floating_point:
        return torch.get_default_dtype()
    return torch.int64 if has_int and dtype is torch.bool else dtype


def python_branch_error(role: str) -> TypeError:
    return TypeError(
        f"flex_attention: {role} needs an index or the score as a Python value (if, and, or, not, "
        "min, max, math functions, indexing a list), but they stand for all positions at once. "
        "Use torch.where(condition, a, b), the operators & | ~, torch's functions, and tensors."
    )


def accepts(function: Callable[..., Any], *args: Any, **kwargs: Any) -> bool:
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def _apply_meaning(meaning: Callable[..., Any], name: str, args: Any, kwargs: Any) -> Any:
    try:
        return meaning(*args, **kwargs)
    except TypeError:
        if accepts(meaning, *args, **kwargs):
            raise
        raise OutsideClosedSet(f"{name} with these arguments") from None


class StandIn:
    """What a mod sees in place of a tensor."""

    __slots__ = ("dtype", "recording")
    __array_ufunc__ = None  # numpy scalars then defer to our reflected operators
    recording: Recording
    dtype: torch.dtype
    shape = torch.Size()

    @property
    def device(self) -> torch.device:
        return self.recording.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dim(self) -> int:
        return len(self.shape)

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # isinstance() lands here. Claiming to be a Tensor would make torch's C++ unpack us.
        if reason := callers.needs_real_tensor(sys._getframe(1), outermost=run_mod.__code__):
            raise OutsideClosedSet(reason)
        return type(self)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", str(func))
        if func not in MEANING_OF_FUNCTION:
            raise OutsideClosedSet(name)
        return _apply_meaning(MEANING_OF_FUNCTION[func], name, args, kwargs or {})

    def __getattr__(self, name: str) -> Any:
        if name in MEANING_OF_NAME:
            meaning = MEANING_OF_NAME[name]
            return lambda *args, **kwargs: _apply_meaning(meaning, name, (self, *args), kwargs)
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"'Tensor' object has no attribute {name!r}")
        raise OutsideClosedSet(name)

    def __len__(self) -> int:
        raise OutsideClosedSet("a conversion to a sequence or a new tensor")

    def __iter__(self) -> Iterator[Any]:
        if not self.shape:
            raise TypeError(f"flex_attention: {self.recording.role} iterates over a 0-dim tensor.")
        return (self[position] for position in range(self.shape[0]))  # type: ignore[index]

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise OutsideClosedSet("an assignment to an element")

    def item(self) -> NoReturn:
        raise python_branch_error(self.recording.role)

    __bool__ = __index__ = __int__ = __float__ = tolist = item


class Traced(StandIn):
    """A scalar. `dtype` is what torch would report, which may be narrower than the node's."""

    __slots__ = ("node",)

    def __init__(self, recording: Recording, node: int, dtype: torch.dtype) -> None:
        self.recording = recording
        self.node = node
        self.dtype = dtype

    def clone(self) -> "Traced":
        return Traced(self.recording, self.node, self.dtype)


class Slice(StandIn):
    """A captured tensor with some indices chosen, as in `table[b]` of `table[b][i]`.

    `indices` has an entry for each dimension of the tensor, which is None if it is left.
    """

    __slots__ = ("indices", "tensor")

    def __init__(self, recording: Recording, tensor: Tensor, indices: Sequence[Any]) -> None:
        self.recording = recording
        self.dtype = tensor.dtype
        # The lookups come later, perhaps after the torch.no_grad() has ended.
        is_cut = recording.tracks_gradients and not torch.is_grad_enabled()
        self.tensor = tensor.detach() if is_cut else tensor
        self.indices = [i.clone() if type(i) is Traced else i for i in indices]
        self.indices += [None] * (tensor.dim() - len(indices))

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        sizes = zip(self.tensor.shape, self.indices, strict=True)
        return torch.Size([size for size, index in sizes if index is None])

    def placed(self, parts: Sequence[Any]) -> list[Any]:
        """`indices`, with `parts` in the first dimensions that are left. Any spare ones follow."""
        rest = iter(parts)
        return [*[next(rest, None) if index is None else index for index in self.indices], *rest]


class Row(StandIn):
    """A 1-D value, as its scalars. They all have one dtype, and there is at least one."""

    __slots__ = ("elements", "shape")

    def __init__(self, elements: list[Traced]) -> None:
        self.recording = elements[0].recording
        self.dtype = elements[0].dtype
        self.elements = elements
        self.shape = torch.Size([len(elements)])

    def clone(self) -> "Row":
        return Row([element.clone() for element in self.elements])


class _RefusingRandomness(TorchFunctionMode):
    """A mod runs once for all positions, so one random number would serve them all."""

    _FACTORIES = frozenset({torch.rand, torch.randn, torch.randint, torch.normal, torch.bernoulli})

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._FACTORIES:
            raise ValueError(
                f"flex_attention: a mod calls torch.{func.__name__}, but mods cannot be random. "
                "Draw the numbers beforehand and look them up, or hash the indices."
            )
        return func(*args, **(kwargs or {}))


class _NoticingFunctions(_RefusingRandomness):
    """Finds an autograd.Function that `callers` cannot see, by the node that no op accounts for."""

    def __enter__(self) -> None:
        self._accounted_for = autograd.autograd_nodes_made()
        super().__enter__()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._accounted_for -= autograd.autograd_nodes_made()
        try:
            return super().__torch_function__(func, types, args, kwargs)
        finally:
            self._accounted_for += autograd.autograd_nodes_made()

    def __exit__(self, *exception: Any) -> None:
        super().__exit__(*exception)
        # Its forward has run on stand-ins, so any error may be due to that alone.
        if autograd.autograd_nodes_made() > self._accounted_for:
            raise OutsideClosedSet("an autograd.Function")


def run_mod(
    mod: Callable[..., Any], inputs: Sequence[Traced], mode: TorchFunctionMode | None
) -> Any:
    """`mode` is for a mod that is known to draw no random numbers and to apply no Function."""
    role = inputs[0].recording.role
    try:
        with mode or (_RefusingRandomness() if autograd.APPLY_CODE else _NoticingFunctions()):
            return mod(*inputs)
    except TypeError as error:
        if callable(mod) and accepts(mod, *inputs):
            raise
        expected = ("score", "b", "h", "q_idx", "kv_idx")[-len(inputs) :]
        raise TypeError(
            f"flex_attention: {role} must be a function of ({', '.join(expected)}), "
            f"but calling it so failed: {error}"
        ) from None

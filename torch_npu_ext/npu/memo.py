"""Keeps what is worked out from a mod, so that every layer and backward can use it.

A memo belongs to a graph, its numbers and its tensors. It is dropped when one of those tensors is
edited or freed. A mod without tensors has nothing to follow, so its memo lasts as long as the
Python function does, or a forward that awaits its backward. A compiled graph has no such function,
so there only newer memos push it out.
"""

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from torch_npu_ext.compat.autograd import base_of, inside_transform, version_of
from torch_npu_ext.compat.torch_npu import aclgraph_replays, count_aclgraph_replays
from torch_npu_ext.compat.tracing import has_values
from torch_npu_ext.mods.graph import Captures, Graph
from torch_npu_ext.npu.budget import budget_bytes

Value = TypeVar("Value")
_MAX_MEMOS, _BUDGETS_KEPT = 32, 2

# The most recently used comes last.
_kept: dict[Any, "Memo"] = {}
# An aclgraph holds the addresses of these, and nothing tells us when it is freed.
_in_aclgraphs: dict[Hashable, dict[Hashable, Any]] = {}
_vouched_versions = WeakIdKeyDictionary()
_functions: contextvars.ContextVar[Sequence[Any]] = contextvars.ContextVar("mods", default=())
count_aclgraph_replays()


class Memo:
    """Without a key it serves one call."""

    def __init__(self, key: Hashable = None, tensors: Sequence[Tensor] = ()) -> None:
        self.key, self.device_bytes = key, 0
        self._values: dict[Hashable, Any] = {}
        self._watched = [
            (weakref.ref(base, _forgetter(key)), _state(base)) for base in map(base_of, tensors)
        ]
        self._holders: dict[int, weakref.ref[Any]] = {}

    def get(self, name: Hashable, make: Callable[[], Value]) -> Value:
        if name in self._values:
            found: Value = self._values[name]
            return found
        value = make()
        size = _device_bytes(value)
        # The strips of a mask beyond the budget must not add up to a whole matrix here.
        if not size or self.device_bytes < budget_bytes():
            self._values[name] = value
            self.device_bytes += size
            _trim(sparing=self)
        return value

    def is_current(self, tensors: Sequence[Tensor]) -> bool:
        """`tensors` may be aliases of the watched ones, as checkpointing makes them."""
        return all(
            (base := watched()) is not None
            and _state(base) == state
            and version_of(tensor) == state[0]
            for (watched, state), tensor in zip(self._watched, tensors, strict=True)
        )

    def keep_for(self, holder: Any) -> None:
        """Keeps a memo that watches no tensor until `holder` is freed."""
        is_weakly_referable = type(holder).__weakrefoffset__
        if self.key is None or self._watched or not is_weakly_referable:
            return
        key, identity = self.key, id(holder)
        if identity not in self._holders:
            self._holders[identity] = weakref.ref(holder, lambda _: _release(key, identity))
        _keep(self)


def _state(tensor: Tensor) -> tuple[int, int, object, int]:
    # Assigning to `.data` keeps the version, and the new storage may get the address of an old one.
    storage = weakref.ref(tensor.untyped_storage())
    return version_of(tensor), tensor.data_ptr(), storage, aclgraph_replays()


def _device_bytes(value: Any) -> int:
    if isinstance(value, Tensor):
        return 0 if value.is_cpu else value.nbytes
    return sum(map(_device_bytes, value)) if isinstance(value, tuple) else 0


def _forgetter(key: Hashable) -> Callable[[Any], Any]:
    # A callback that held the memo itself would leave its tensors to the cycle collector.
    return lambda _: _kept.pop(key, None)


def _release(key: Hashable, holder: int) -> None:
    if (memo := _kept.get(key)) is not None:
        memo._holders.pop(holder, None)
        if not memo._holders:
            _kept.pop(key, None)


def _keep(memo: Memo) -> None:
    _kept.pop(memo.key, None)
    _kept[memo.key] = memo
    _trim(sparing=memo)


def _trim(sparing: Memo) -> None:
    memos = list(_kept.values())
    count, size = len(memos), sum(memo.device_bytes for memo in memos)
    for memo in memos:
        if count <= _MAX_MEMOS and size <= _BUDGETS_KEPT * budget_bytes():
            return
        if memo is not sparing:
            _kept.pop(memo.key, None)
            count, size = count - 1, size - memo.device_bytes


@contextlib.contextmanager
def kept_for(*mods: Any) -> Iterator[None]:
    """The memos of the calls in this block last as long as these functions."""
    token = _functions.set([getattr(mod, "__self__", mod) for mod in mods if mod is not None])
    try:
        yield
    finally:
        _functions.reset(token)


def vouch_for(tensors: Sequence[Tensor]) -> None:
    """Notes that eager code holds these tensors, so that their versions count every edit.

    A compiled graph writes to its own buffers again and again, and counts none of that.
    """
    for tensor in tensors:
        if has_values(tensor) and not (tensor.is_inference() or inside_transform()):
            _vouched_versions[base_of(tensor)] = _state(base_of(tensor))


def of_tensors(
    tensors: Sequence[Tensor], setting: Hashable, in_graph: bool = False, stream: int | None = None
) -> Memo:
    return memo_of(None, Captures((), (), ()), tensors, setting, in_graph, stream)


def with_version(tensor: Tensor) -> Tensor:
    """The tensor, or a copy if it is an inference tensor, whose edits nothing counts."""
    if not torch.is_inference_mode_enabled():
        return tensor
    with torch.inference_mode(False):
        return tensor.clone()


def _identity(
    graph: Graph | None, captures: Captures, lists: Sequence[Tensor], setting: Hashable
) -> tuple[Hashable, list[Tensor]]:
    """All that a memo's values depend on, and the device's tensors among that."""
    slots = {
        op: sorted({node.attr for node in graph or () if node.op == op})
        for op in ("int", "float", "lookup")
    }
    used = [*(captures.tensors[slot] for slot in slots["lookup"]), *lists]
    tensors = [tensor for tensor in used if not tensor.is_cpu]
    numbers = (
        *(captures.ints[slot] for slot in slots["int"]),
        *(captures.floats[slot] for slot in slots["float"]),
        *(tensor.item() for tensor in used if tensor.is_cpu),
    )
    views = tuple((t.data_ptr(), t.dtype, t.shape, t.stride()) for t in tensors)
    # Unlike ==, the text of a number tells 0.0 from -0.0, and finds a NaN again.
    places = tuple(t.is_cpu for t in used)
    return (graph, repr(numbers), places, views, setting, budget_bytes()), tensors


def memo_of(
    graph: Graph | None,
    captures: Captures,
    lists: Sequence[Tensor],
    setting: Hashable,
    in_graph: bool,
    stream: int | None,
) -> Memo:
    """`setting` is all else that the remembered values depend on."""
    identity, tensors = _identity(graph, captures, lists, setting)
    if any(tensor.is_inference() for tensor in tensors):
        return Memo()  # It has no version by which an edit would show.
    if not in_graph:
        vouch_for(tensors)
    elif any(_vouched_versions.get(base) != _state(base) for base in map(base_of, tensors)):
        return Memo()
    key = (identity, stream)
    memo = _kept.get(key)
    if memo is None or not memo.is_current(tensors):
        memo = Memo(key, tensors)
    if tensors or key in _kept or in_graph:
        _keep(memo)
    for function in _functions.get():
        memo.keep_for(function)
    return memo


def memo_in_capture(
    graph: Graph | None, captures: Captures, lists: Sequence[Tensor], setting: Hashable
) -> Memo:
    """It has the masks that a warm-up made from no tensor, on any stream, and serves one call.

    What a capture itself makes is only filled by a replay, and so cannot be kept.
    """
    identity, tensors = _identity(graph, captures, lists, setting)
    memo = Memo()
    if not tensors:
        constants = _in_aclgraphs.setdefault(identity, {})
        for (of_kept, _), kept in list(_kept.items()):
            for name, value in kept._values.items() if of_kept == identity else ():
                if _device_bytes(value):
                    constants.setdefault(name, value)
        memo._values.update(constants)
    return memo

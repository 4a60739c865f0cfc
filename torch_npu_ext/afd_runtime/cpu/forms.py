"""Checks and packs the arguments of a data op once for each form of call.

Both take several times as long as a small batch's copying, and depend only on a call's form: all
but its timeout, and the addresses, strides and values of its tensors. A form cannot go stale.
Contexts, holders and groups can, so each run looks at them anew.
"""

import itertools
import marshal
import operator
import typing
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor

from torch_npu_ext.meta.afd.schedulers import check_timeout

MAX_FORMS = 64
# marshal makes lists hashable quickly. From version 3 on, its bytes depend on reference counts.
_MARSHAL_VERSION = 2
_describe = operator.attrgetter("dtype", "shape", "is_cpu")


class Prepared(Protocol):
    """It keeps no tensor, holder or group alive, and serves one call at a time."""

    op: str

    @property
    def run(self) -> Callable[..., Any]:
        """Takes the op's arguments, and ignores those that the form has settled."""


class Forms:
    """One op's prepared calls. `arguments` is a class from meta/, which starts with a tensor."""

    def __init__(self, arguments: type, prepare: Callable[[Any], Prepared]) -> None:
        self._arguments, self._prepare = arguments, prepare
        self._idle: dict[Hashable, list[Prepared]] = {}
        kinds = typing.get_type_hints(arguments)
        self._is_tensor = [kind in (Tensor, Tensor | None) for kind in kinds.values()]
        # Whatever else an op gains is part of its form.
        others = [
            n for n, name in enumerate(kinds) if not self._is_tensor[n] and name != "timeout_s"
        ]
        self._others_of = operator.itemgetter(*others)

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any], form: Hashable = None) -> Any:
        """A caller that knows the form beforehand, as a compiler can, may give it a name."""
        if form is None:
            call = self._arguments(*args, **kwargs)
            tensors = itertools.compress(call, self._is_tensor)
            described = [None if tensor is None else _describe(tensor) for tensor in tensors]
            form = marshal.dumps(self._others_of(call), _MARSHAL_VERSION), *described
        try:
            # Taking it out leaves it to this call alone. Another thread prepares its own.
            prepared = (idle := self._idle[form]).pop()
        except LookupError:
            idle = None
        if idle is None:
            (call := self._arguments(*args, **kwargs)).check()
            prepared = self._prepare(call)
            if len(self._idle) >= MAX_FORMS:
                self._idle.clear()
            idle = self._idle.setdefault(form, [])
        if "timeout_s" in kwargs:
            check_timeout(prepared.op, args[0], kwargs["timeout_s"])
        results = prepared.run(*args, **kwargs)
        idle.append(prepared)  # Not after an exception, which may have left it half changed.
        return results

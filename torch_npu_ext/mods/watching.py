"""Notices a mod that computes on captured tensors alone, as in `t * 2`, `t[0]` or `if t:`.

What it records then depends on their contents, which may change at any time.
"""

from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from torch_npu_ext.mods.recording import StandIn

_PROPERTIES = ("dtype", "shape", "ndim", "device")
_METHODS = ("dim", "size", "numel", "is_floating_point", "__len__")
# All follow from what a fingerprint lists of a tensor.
METADATA = (*_PROPERTIES, *_METHODS)
_READERS_OF_METADATA = frozenset(
    (
        *(getattr(Tensor, name).__get__ for name in _PROPERTIES),
        *(getattr(Tensor, name) for name in _METHODS),
    )
)


class Watch(TorchFunctionMode):
    saw_more = False  # than metadata and operations on stand-ins

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for kind in types:
            if not issubclass(kind, StandIn):
                continue
            if func is Tensor.__getitem__:  # A lookup reads nothing, and watching it is slow.
                return StandIn.__torch_function__(func, types, args, kwargs)
            # torch has suspended the mode, but a meaning may read a tensor, such as for `dim=`.
            with self:
                return StandIn.__torch_function__(func, types, args, kwargs)
        kwargs = kwargs or {}
        options = (*args[1:], *kwargs.values())  # `t.size(dim)` reads a `dim` that is a tensor.
        if func not in _READERS_OF_METADATA or any(isinstance(each, Tensor) for each in options):
            self.saw_more = True
        return func(*args, **kwargs)

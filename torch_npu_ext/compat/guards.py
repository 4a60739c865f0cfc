"""The quickest ways to tell that an eager call is like an earlier one, and to allocate its result.

They are what torch.compile's own code uses. None of them imports Dynamo.
"""

import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

_TensorGuards: Any = torch._C._dynamo.guards.TensorGuards
_has_function_mode = torch._C._is_torch_function_mode_enabled
_count_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_profiling = torch._C._autograd._profiler_enabled

# Takes sizes, strides and dtype. It skips the dispatcher, which halves the time.
empty_on_cpu: Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor] = (
    torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
)
# For a variable that is not set, os.environ.get raises and catches, and takes 30 times as long.
raw_variable: Callable[[bytes], bytes | None] = os.environ._data.get  # type: ignore[attr-defined]


def is_observed() -> bool:
    """Whether a mode, the profiler or forward-mode AD is on. A TensorGuard notices all else."""
    return (
        _has_function_mode()
        or _count_dispatch_modes() > 0
        or _is_profiling()
        or forward_ad._current_level >= 0
    )


class TensorGuard:
    """Admits tensors that are like these and need no gradient. It keeps none of them alive.

    It compares class, dtype, device, rank, sizes and strides, and the dispatch keys together with
    the thread's. So autocast, transforms, tracers and inference mode count too.
    """

    def __init__(self, tensors: Sequence[Tensor], free_dims: Sequence[Sequence[int]]) -> None:
        """A tensor with any free dimensions may have other sizes in those, and other strides."""
        sizes: list[list[int | None]] = []
        strides: list[list[int | None]] = []
        for tensor, free in zip(tensors, free_dims, strict=True):
            sizes.append([None if dim in free else size for dim, size in enumerate(tensor.shape)])
            strides.append([None if free else stride for stride in tensor.stride()])

        def check_of(part: slice) -> Any:
            return _TensorGuards(
                *tensors[part], dynamic_dims_sizes=sizes[part], dynamic_dims_strides=strides[part]
            ).check

        self._check_all = check_of(slice(None))
        self._checks = [check_of(slice(at, at + 1)) for at in range(len(tensors))]
        self._may_need_gradient = any(tensor.requires_grad for tensor in tensors)

    def admits(self, *values: Any) -> bool:
        for value in values:
            # torch's check would end the process. Of an fx Proxy, any attribute is a Proxy too.
            if getattr(value, "is_nested", True) is not False:
                return False
        if self._may_need_gradient and torch.is_grad_enabled():
            return False
        if self._check_all(*values):
            return True
        # That check also refuses a tensor that is given twice.
        return all(check(value) for check, value in zip(self._checks, values, strict=True))

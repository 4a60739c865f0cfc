"""The one way to define an op, and the autocast and vmap rules that ops can share."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.compat.dispatcher import (
    list_positions,
    tree_flatten,
    tree_unflatten,
    without_dispatch_key,
)
from torch_npu_ext.compat.tracing import never_compiled

# torch.library.custom_op would import Dynamo on the first call.
LIBRARY = torch.library.Library("npu_ext", "DEF")

_AUTOCAST_KEYS = (
    "AutocastCPU",
    "AutocastCUDA",
    "AutocastXPU",
    "AutocastMPS",
    "AutocastPrivateUse1",
)


def define(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    has_gradient: bool = False,
    tags: Sequence[torch.Tag] = (),
    library: torch.library.Library = LIBRARY,
) -> Any:
    """Defines an op with one kernel for all devices.

    With `has_gradient`, the caller must register the op's Autograd kernel.
    """
    name = library.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))
    op = getattr(getattr(torch.ops, library.ns), name).default
    library.impl(name, restoring_empty_lists(op, kernel), "CompositeExplicitAutograd")
    if not has_gradient:
        library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(op, fake, lib=library)
    return op


def restoring_empty_lists(
    op: Any, kernel: Callable[..., Any], leading: int = 0
) -> Callable[..., Any]:
    """AOTInductor passes None for an empty list. `leading` arguments come before the op's own."""
    positions = [leading + position for position in list_positions(op)]
    if not positions:
        return never_compiled(kernel)

    lists_among = operator.itemgetter(*positions, positions[0])  # Always a tuple.

    @never_compiled
    def restoring(*args: Any, **kwargs: Any) -> Any:
        if None in lists_among(args):
            args = tuple(
                [] if arg is None and n in positions else arg for n, arg in enumerate(args)
            )
        return kernel(*args, **kwargs)

    return restoring


def register_autograd_kernel(op: Any, kernel: Callable[..., Any]) -> None:
    """`kernel` gets the dispatch keys first."""
    LIBRARY.impl(op, restoring_empty_lists(op, kernel, leading=1), "Autograd", with_keyset=True)


def register_vmap_by_loop(op: Any) -> None:
    torch.library.register_vmap(op, functools.partial(_map_by_loop, op), lib=LIBRARY)


def _is_autocast(tensor: Tensor) -> bool:
    device = tensor.device.type
    if not torch.amp.is_autocast_available(device) or not torch.is_autocast_enabled(device):
        return False
    # float8 is left alone, since the ops read it as it is and a cast would only copy it.
    return tensor.dtype in (torch.float32, torch.float16, torch.bfloat16)


def autocast_input(tensor: Tensor) -> Tensor:
    """`tensor` in the dtype of the autocast that is active on its device, if there is one."""
    if not _is_autocast(tensor):
        return tensor
    return tensor.to(torch.get_autocast_dtype(tensor.device.type))


def autocast_to(dtype: torch.dtype, tensor: Tensor) -> Tensor:
    """`tensor` in this floating dtype, if an autocast is active on its device."""
    return tensor.to(dtype) if dtype.is_floating_point and _is_autocast(tensor) else tensor


def register_autocast_rule(op: Any, cast: Callable[..., tuple[Any, ...]]) -> None:
    """`cast` maps the positional arguments. torch.library.register_autocast would fix one dtype."""

    def kernel(key: str, *args: Any, **kwargs: Any) -> Any:
        args = cast(*args)
        with without_dispatch_key(key):
            return op(*args, **kwargs)

    restoring = restoring_empty_lists(op, kernel, leading=1)
    for key in _AUTOCAST_KEYS:
        LIBRARY.impl(op, functools.partial(restoring, key), key)


def _map_by_loop(op: Any, info: Any, in_dims: Any, *args: Any) -> tuple[Any, Any]:
    """Mods see the batch index, so a mapped dimension cannot be folded into the batch."""

    def entry(arg: Any, dim: Any, number: int) -> Any:
        if isinstance(dim, (list, tuple)):
            return [entry(*pair, number) for pair in zip(arg, dim, strict=True)]
        if dim is None:
            return arg
        return arg.select(dim, number) if info.batch_size else arg.sum(dim, dtype=arg.dtype)

    # Mapping over nothing still takes one call, on zeros, to learn the shapes.
    calls = [op(*entry(args, in_dims, number)) for number in range(max(info.batch_size, 1))]
    leaves, structures = zip(*map(tree_flatten, calls), strict=True)
    stacked = [torch.stack(parts)[: info.batch_size] for parts in zip(*leaves, strict=True)]
    structure = structures[0]
    return tree_unflatten(stacked, structure), tree_unflatten([0] * len(stacked), structure)

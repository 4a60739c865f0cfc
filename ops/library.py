"""What registering an op takes beyond torch.library's own helpers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import wrapt
from torch import Tensor

from torch_npu_ext import _torch_private

# torch.library.custom_op would import Dynamo on the first call.
LIBRARY = torch.library.Library("npu_ext", "DEF")

_AUTOCAST_KEYS = (
    "AutocastCPU",
    "AutocastCUDA",
    "AutocastXPU",
    "AutocastMPS",
    "AutocastPrivateUse1",
)


def define(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Defines an op with one kernel for all devices, which also serves vmap."""
    name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    op = getattr(torch.ops.npu_ext, name).default
    LIBRARY.impl(name, _torch_private.never_compiled(kernel), "CompositeExplicitAutograd")
    torch.library.register_fake(op, fake, lib=LIBRARY)
    torch.library.register_vmap(op, functools.partial(_map_by_loop, op), lib=LIBRARY)
    return op


def register_converter(op: Any, converter: Callable[..., Any]) -> None:
    """Gives torchair the op's GE converter, whether it is imported before us, later or never."""
    # sys.modules["torchair"] may be torch_npu's lazy stand-in, so its presence proves nothing.
    wrapt.register_post_import_hook(
        lambda module: module.register_fx_node_ge_converter(op)(converter),
        "torchair._ge_concrete_graph.fx2ge_converter",
    )


def autocast_input(tensor: Tensor) -> Tensor:
    """`tensor` in the dtype of the autocast that is active on its device, if there is one."""
    device = tensor.device.type
    if not torch.amp.is_autocast_available(device) or not torch.is_autocast_enabled(device):
        return tensor
    is_eligible = tensor.is_floating_point() and tensor.dtype is not torch.float64
    return tensor.to(torch.get_autocast_dtype(device)) if is_eligible else tensor


def register_autocast(op: Any, cast_first: int) -> None:
    """Casts the leading arguments. torch.library.register_autocast would fix one dtype."""

    def cast(*args: Any) -> tuple[Any, ...]:
        return *map(autocast_input, args[:cast_first]), *args[cast_first:]

    register_autocast_rule(op, cast)


def register_autocast_rule(op: Any, cast: Callable[..., tuple[Any, ...]]) -> None:
    """`cast` maps the positional arguments."""

    def kernel(key: str, *args: Any, **kwargs: Any) -> Any:
        args = cast(*args)
        with _torch_private.without_dispatch_key(key):
            return op(*args, **kwargs)

    _torch_private.never_compiled(kernel)
    for key in _AUTOCAST_KEYS:
        LIBRARY.impl(op, functools.partial(kernel, key), key)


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
    leaves, structures = zip(*map(_torch_private.tree_flatten, calls), strict=True)
    stacked = [torch.stack(parts)[: info.batch_size] for parts in zip(*leaves, strict=True)]
    unflatten = _torch_private.tree_unflatten
    return unflatten(stacked, structures[0]), unflatten([0] * len(stacked), structures[0])

"""Replaces each kernel that torch_npu registers with a simulation or a refusal."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

from torch_npu_ext.compat.tracing import never_compiled
from torch_npu_ext.sim import aten, missing, plumbing, vendor
from torch_npu_ext.sim.launch import Kernel

# These keep torch_npu's kernel. They compute nothing themselves: they allocate, describe or view
# memory, or call other ops. Where one does reach for CANN, the stand-in refuses.
KEPT = frozenset(
    f"aten::{name}"
    for name in (
        *("empty", "empty_like", "empty_strided", "new_empty_strided", "resize_", "resize_as_"),
        *("set_", "is_set_to", "_pin_memory", "is_pinned", "record_stream", "_lazy_clone"),
        *("view", "_reshape_alias", "as_strided", "as_strided_", "squeeze", "unsqueeze", "unfold"),
        *("view_as_complex", "view_as_real", "contiguous", "_to_copy"),
        *("scaled_dot_product_attention", "_fused_sdp_choice"),
    )
) | frozenset(
    f"npu::{name}"
    for name in ("get_npu_format", "get_storage_size", "npu_format_cast", "_npu_format_cast")
)
_KERNELS = {**plumbing.KERNELS, **vendor.KERNELS}
_HOST_ARGUMENTS = {**aten.HOST_ARGUMENTS, **vendor.HOST_ARGUMENTS}
_HOST_RESULTS = {**aten.HOST_RESULTS, **vendor.HOST_RESULTS}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# A library takes its kernels back when it is collected.
_libraries: dict[str, torch.library.Library] = {}


def _vendor_ops(key: str) -> list[Any]:
    """The ops whose kernel at `key` is to go. torch_npu also names hundreds that have no schema."""
    found = []
    for qualified in torch._C._dispatch_get_registrations_for_dispatch_key(key):
        namespace, _, rest = qualified.partition("::")
        name, _, overload = rest.partition(".")
        if namespace in ("aten", "npu") and f"{namespace}::{name}" not in KEPT:
            packet = getattr(getattr(torch.ops, namespace), name, None)
            if (op := getattr(packet, overload or "default", None)) is not None:
                found.append(op)
    return found


def _simulation_of(op: Any) -> Callable[..., Any] | None:
    if op.name() in _KERNELS:
        return _KERNELS[op.name()]
    return functools.partial(aten.run_cpu_kernel, op) if aten.has_cpu_kernel(op) else None


@never_compiled
def _refuse(name: str, /, *args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        f"The simulated Ascend does not simulate the operator {name}. {missing.ADD_IT}"
    )


@never_compiled
def _copy_and_resize(source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """How torch_npu's fallback to the CPU hands back a result."""
    return target.resize_(source.shape).copy_(source)


def _kernel(op: Any) -> Callable[..., Any]:
    if op is torch.ops.aten._copy_from_and_resize.default:
        return _copy_and_resize
    if (simulation := _simulation_of(op)) is None:
        return functools.partial(_refuse, op.name())
    return _launching(op, simulation)


def _launching(op: Any, simulation: Callable[..., Any]) -> Kernel:
    name = op._schema.name
    on_host = _HOST_ARGUMENTS.get(name, ()), _HOST_RESULTS.get(name, ())
    return Kernel(op, simulation, *on_host, is_launch=name not in vendor.ON_HOST_ONLY)


def _computes_at_autograd_key(op: Any) -> bool:
    """torch_npu replaces some composite ops there, with code that calls CANN directly."""
    return "RegisterAutogradNPU" in torch._C._dispatch_dump(op.name())


def _composite_kernel(op: Any) -> Callable[..., Any]:
    if op.has_kernel_for_dispatch_key(_COMPOSITE):
        return functools.partial(op._op_dk, _COMPOSITE)
    return functools.partial(_refuse, op.name())


@contextlib.contextmanager
def _overriding() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        yield


def _replace(op: Any, key: str, kernel: Callable[..., Any]) -> None:
    if op.namespace not in _libraries:
        _libraries[op.namespace] = torch.library.Library(op.namespace, "IMPL")
    _libraries[op.namespace].impl(op, kernel, key, allow_override=True)


def simulate_with(op: Any, function: Callable[..., Any]) -> None:
    """`function` is called as torch calls a kernel: by position, up to the `*` of the schema."""
    positional = [each.name for each in op._schema.arguments if not each.kwarg_only]

    def call(**arguments: Any) -> Any:
        return function(*[arguments.pop(name) for name in positional], **arguments)

    with _overriding():
        _replace(op, "PrivateUse1", _launching(op, call))


def install() -> None:
    with _overriding():
        for op in _vendor_ops("PrivateUse1"):
            _replace(op, "PrivateUse1", _kernel(op))
        for op in _vendor_ops("AutogradPrivateUse1"):
            if op.namespace == "aten" and _computes_at_autograd_key(op):
                _replace(op, "AutogradPrivateUse1", _composite_kernel(op))

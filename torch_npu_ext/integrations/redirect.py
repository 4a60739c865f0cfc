"""`patch` and `unpatch`: torch's flex_attention, create_block_mask and varlen_attn run ours.

Rebinding the names in torch's modules would miss code that has already imported them. So the
function objects stay, and their code is swapped for a forwarder's. Dynamo keys its cache and its
guards on code objects, so compiled callers follow each swap.
"""

import inspect
import threading
from collections.abc import Callable
from types import CodeType, FunctionType
from typing import Any

import torch
from torch.nn.attention import flex_attention as torch_flex

from torch_npu_ext.attention.block_mask import create_block_mask
from torch_npu_ext.attention.flex import flex_attention
from torch_npu_ext.attention.varlen import varlen_attn
from torch_npu_ext.compat.checkpoint import stand_in_for
from torch_npu_ext.compat.torch_flex import FORWARD_OP
from torch_npu_ext.compat.torch_npu import with_streaming_mask_switch
from torch_npu_ext.integrations.model_converters import supply_model_converters
from torch_npu_ext.ops.attention import flex_attention as ops

_OUR_DEVICES = ("cpu", "npu")


def _copy_of(function: Any) -> FunctionType:
    copy = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    copy.__kwdefaults__ = function.__kwdefaults__
    return copy


def flex_attention_for(query: Any) -> Any:
    is_ours = isinstance(query, torch.Tensor) and query.device.type in _OUR_DEVICES
    return flex_attention if is_ours else _unpatched_flex_attention


def _varlen_attn(is_causal: bool = False, **arguments: Any) -> Any:
    """In torch 2.10 it has `is_causal` in place of `window_size`."""
    if is_causal:
        arguments["window_size"] = (-1, 0)
    return varlen_attn(**arguments)


def varlen_attn_for(query: Any) -> Any:
    return _varlen_attn if flex_attention_for(query) is flex_attention else _unpatched_varlen_attn


def create_block_mask_for(device: Any) -> Any:
    if device is None:
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    is_ours = torch.device(device).type in _OUR_DEVICES
    return create_block_mask if is_ours else _unpatched_create_block_mask


def _forwarder(function: Any, chooser: Callable[[Any], Any], deciding: str) -> CodeType:
    """Code with the parameters of this release's `function`, which passes them all on.

    It runs with the globals and the defaults of `function`, so only an import reaches this module.
    """
    code = function.__code__
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    parameters = list(names)
    if code.co_kwonlyargcount:
        parameters.insert(code.co_argcount, "*")
    source = (
        f"def forward_{function.__name__}({', '.join(parameters)}):\n"
        f"    from {__package__} import redirect\n"
        f"    chosen = redirect.{chooser.__name__}({deciding})\n"
        f"    return chosen({', '.join(f'{name}={name}' for name in names)})\n"
    )
    (forwarder,) = filter(inspect.iscode, compile(source, "<patch()>", "exec").co_consts)
    return forwarder


def _never_stream(*args: Any, **kwargs: Any) -> bool:
    return False


# torch_npu's Inductor backend puts wrappers under these names. Those call the functions inside.
_torch_flex_attention = inspect.unwrap(torch_flex.flex_attention)
_torch_create_block_mask = inspect.unwrap(torch_flex.create_block_mask)
_unpatched_flex_attention: Any = None
_unpatched_create_block_mask: Any = None
_unpatched_varlen_attn: Any = None

_lock = threading.RLock()
_replacements: dict[Any, CodeType] = {}
_originals: dict[Any, CodeType] = {}
# Blocks in different threads need not end in the reverse of the order in which they began.
_holds: set["_Hold"] = set()


class _Hold:
    """One call of `patch`. torch stays patched while any is held."""

    def __enter__(self) -> None:
        with _lock:
            _holds.add(self)
            _swap()

    def __exit__(self, *_exception: object) -> None:
        with _lock:
            _holds.discard(self)
            _swap()


def patch() -> _Hold:
    """Makes torch's flex_attention, create_block_mask and varlen_attn run ours.

    It holds on the CPU and the NPU, for the whole process, and for names imported before. It lasts
    until `unpatch()`, or, as `with patch():`, until the block ends. Blocks may be nested.
    """
    global _unpatched_flex_attention, _unpatched_create_block_mask, _unpatched_varlen_attn
    from torch.nn.attention import varlen as torch_varlen  # Importing it defines ops.

    with _lock:
        if _unpatched_flex_attention is None:
            _check_is_torchs(torch_flex, "flex_attention", _torch_flex_attention)
            _check_is_torchs(torch_flex, "create_block_mask", _torch_create_block_mask)
            torch_varlen_attn = inspect.unwrap(torch_varlen.varlen_attn)
            _check_is_torchs(torch_varlen, "varlen_attn", torch_varlen_attn)
            for function, chooser, deciding in (
                (_torch_flex_attention, flex_attention_for, "query"),
                (_torch_create_block_mask, create_block_mask_for, "device"),
                (torch_varlen_attn, varlen_attn_for, "query"),
            ):
                _replacements[function] = _forwarder(function, chooser, deciding)
            _unpatched_flex_attention = _copy_of(_torch_flex_attention)
            _unpatched_create_block_mask = _copy_of(_torch_create_block_mask)
            _unpatched_varlen_attn = _copy_of(torch_varlen_attn)
            with_streaming_mask_switch(_include_vendor_masks)
            supply_model_converters()
            stand_in_for(ops.flex_attention, FORWARD_OP, while_true=lambda: bool(_holds))
        hold = _Hold()
        hold.__enter__()
    return hold


def unpatch() -> None:
    """Gives torch its own functions back, however many calls of `patch` are in force."""
    with _lock:
        _holds.clear()
        _swap()


def state() -> str:
    return "installed" if _holds else "off until patch() is called"


def _check_is_torchs(module: Any, name: str, function: Any) -> None:
    if getattr(function, "__globals__", None) is not vars(module):
        raise RuntimeError(
            f"patch: torch's {name} had been replaced by {function!r} when torch_npu_ext was "
            "imported. Import torch_npu_ext before the code that replaces it."
        )


def _include_vendor_masks(switch: Any) -> None:
    """torch_npu's wrapper of create_block_mask builds `npu` masks itself unless this says no."""
    with _lock:
        _replacements[switch] = _never_stream.__code__
        _swap()


def _swap() -> None:
    for function, replacement in _replacements.items():
        if _holds:
            _originals.setdefault(function, function.__code__)
            function.__code__ = replacement
        elif function in _originals:
            function.__code__ = _originals.pop(function)

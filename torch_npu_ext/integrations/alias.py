"""Offers our public names as `torch_npu._ext`, whichever package is imported first."""

import importlib
import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import Any

import wrapt

from torch_npu_ext import afd
from torch_npu_ext.attention.block_mask import create_block_mask
from torch_npu_ext.attention.explanation import explain
from torch_npu_ext.attention.flex import flex_attention
from torch_npu_ext.attention.kv_cache import write_kv_cache
from torch_npu_ext.attention.sharded.balance import balanced_order
from torch_npu_ext.attention.varlen import varlen_attn
from torch_npu_ext.compat.torch_npu import VENDOR_AFD
from torch_npu_ext.integrations.moe.split import split_moe
from torch_npu_ext.integrations.sharded_batch import shard_batch

_ALIASED: list[Any] = [
    *(balanced_order, create_block_mask, explain),
    *(flex_attention, shard_batch, split_moe, varlen_attn, write_kv_cache),
]
# What the vendor's own module holds in the releases that have it all.
_VENDOR_AFD_NAMES = [
    *("ScheduleContextHolder", "create_schedule_context_holder"),
    *("attention_worker_scheduler", "attention_worker_scheduler_"),
    *("ffn_worker_scheduler", "ffn_worker_scheduler_"),
]
_OFFERS: dict[str, dict[str, Any]] = {
    "torch_npu._ext": {
        **{function.__name__: function for function in _ALIASED},
        **{name: getattr(afd, name) for name in afd.__all__},
    },
    VENDOR_AFD: {name: getattr(afd, name) for name in _VENDOR_AFD_NAMES},
}


def install_with_torch_npu() -> None:
    wrapt.register_post_import_hook(install, "torch_npu")


def install(torch_npu: ModuleType) -> None:
    """Adds only the names that the installed release lacks."""
    for name, values in _OFFERS.items():
        _add_missing(_submodule(torch_npu, name), values)


def states() -> dict[str, str]:
    return {f"our names in {name}": _state(name) for name in _OFFERS}


def _state(module_name: str) -> str:
    if module_name not in sys.modules:
        return "waits for torch_npu"
    present, offered = vars(sys.modules[module_name]), _OFFERS[module_name]
    ours = [name for name, value in offered.items() if present.get(name) is value]
    if len(ours) == len(offered):
        return "installed"
    return f"installed: {', '.join(ours)}" if ours else "not needed, already provided"


def _submodule(torch_npu: ModuleType, name: str) -> ModuleType:
    """The vendor's module if this release has one, and otherwise a new, empty one."""
    if importlib.util.find_spec(name) is not None:
        return importlib.import_module(name)
    # An import statement looks in sys.modules again after it has imported the parent, so even
    # `import torch_npu._ext` may be what first imports torch_npu.
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
    vars(module).update(__doc__="Added by torch_npu_ext.", __all__=[])
    sys.modules[name] = module
    setattr(torch_npu, name.rpartition(".")[2], module)
    return module


def _add_missing(module: ModuleType, values: dict[str, Any]) -> None:
    missing = {name: value for name, value in values.items() if not hasattr(module, name)}
    vars(module).update(missing)
    vars(module).get("__all__", []).extend(missing)

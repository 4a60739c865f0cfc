"""Offers our public names as `torch_npu._ext`, whichever package is imported first."""

import importlib
import importlib.machinery
import importlib.util
import sys
from types import ModuleType
from typing import Any

import wrapt

from torch_npu_ext.attention.block_mask import create_block_mask
from torch_npu_ext.attention.explanation import explain
from torch_npu_ext.attention.flex import flex_attention

ALIAS = "torch_npu._ext"
ALIASED: list[Any] = [create_block_mask, explain, flex_attention]


def install_with_torch_npu() -> None:
    wrapt.register_post_import_hook(install, "torch_npu")


def install(torch_npu: ModuleType) -> None:
    _add_missing(_submodule(torch_npu, ALIAS), {value.__name__: value for value in ALIASED})


def state() -> str:
    if ALIAS not in sys.modules:
        return "waits for torch_npu"
    offered = vars(sys.modules[ALIAS])
    taken = [value.__name__ for value in ALIASED if offered.get(value.__name__) is not value]
    return f"installed, but for {', '.join(taken)}" if taken else "installed"


def _submodule(torch_npu: ModuleType, name: str) -> ModuleType:
    """The vendor's module if this release has one, and otherwise a new, empty one."""
    if importlib.util.find_spec(name) is not None:
        return importlib.import_module(name)
    # An import statement looks in sys.modules again after it has imported the parent, so even
    # `import torch_npu._ext` may be what first imports torch_npu.
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
    vars(module).update(__doc__="The public names of torch_npu_ext.", __all__=[])
    sys.modules[name] = module
    setattr(torch_npu, name.rpartition(".")[2], module)
    return module


def _add_missing(module: ModuleType, values: dict[str, Any]) -> None:
    missing = {name: value for name, value in values.items() if not hasattr(module, name)}
    vars(module).update(missing)
    vars(module).get("__all__", []).extend(missing)

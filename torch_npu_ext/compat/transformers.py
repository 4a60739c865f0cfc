"""What differs between releases of transformers. Importing this imports no transformers."""

import dataclasses
import weakref
from types import ModuleType
from typing import Any

import torch
import wrapt

from torch_npu_ext.compat.torch_import import torch_npu_cannot_load

_IMPORT_UTILS = "transformers.utils.import_utils"
_was_hidden = False


def cache_name() -> str:
    """The keyword and the output for a model's KV cache. A model ignores keywords that it lacks."""
    from transformers.modeling_outputs import CausalLMOutputWithPast

    outputs = {field.name for field in dataclasses.fields(CausalLMOutputWithPast)}
    return "cache" if "cache" in outputs else "past_key_values"


def let_generate_take(block_mask: Any) -> None:
    """With a static cache, some releases call `contiguous()` on a mask, whatever its type."""
    if not torch.compiler.is_compiling():
        block_mask.contiguous = weakref.ref(block_mask)


def hide_unloadable_torch_npu() -> None:
    """transformers imports torch_npu wherever it is installed, and does not survive a failure."""
    if torch_npu_cannot_load():
        wrapt.register_post_import_hook(_hide, _IMPORT_UTILS)


def was_told_of_no_torch_npu() -> bool:
    """transformers keeps that answer, in constants of its modules too."""
    return _was_hidden


def _hide(import_utils: ModuleType) -> None:
    def is_package_available(usual: Any, _: None, args: Any, kwargs: Any) -> Any:
        global _was_hidden
        available, version = answer = usual(*args, **kwargs)
        # The simulator may have made torch_npu loadable since the hook was registered.
        if args[:1] == ("torch_npu",) and available and torch_npu_cannot_load():
            _was_hidden = True
            return False, version
        return answer

    wrapt.wrap_function_wrapper(import_utils, "_is_package_available", is_package_available)

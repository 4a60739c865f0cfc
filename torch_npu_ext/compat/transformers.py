"""What differs between releases of transformers. Importing this imports no transformers."""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import wrapt

from torch_npu_ext._warnings import warn_once
from torch_npu_ext.compat import releases
from torch_npu_ext.compat.torch_import import torch_npu_cannot_load

_IMPORT_UTILS = "transformers.utils.import_utils"
_was_hidden = False


def import_transformers(op: str) -> Any:
    """The package, if its release will do. `op` is the function that the user has called."""
    try:
        import transformers
    except ModuleNotFoundError as missing:
        if missing.name != "transformers":
            raise
        raise ModuleNotFoundError(
            f"{op}: transformers is not installed. "
            "Install this package's hf extra, or run: pip install transformers",
            name=missing.name,
        ) from None
    if (refusal := releases.transformers_too_old(transformers.__version__)) is not None:
        raise ImportError(f"{op}: {refusal}")
    if (doubt := releases.transformers_untested(transformers.__version__)) is not None:
        warn_once(f"torch_npu_ext: {doubt}, and will be tried.")
    return transformers


def find_checkpoint_file(name_or_folder: str, file_name: str, revision: str | None) -> str | None:
    """As `cached_file`, but None if the checkpoint has no such file."""
    from transformers.utils import cached_file

    return cached_file(
        name_or_folder, file_name, revision=revision, _raise_exceptions_for_missing_entries=False
    )


def cache_name() -> str:
    """The keyword and the output for a model's KV cache. A model ignores keywords that it lacks."""
    from transformers.modeling_outputs import CausalLMOutputWithPast

    outputs = {field.name for field in dataclasses.fields(CausalLMOutputWithPast)}
    return "cache" if "cache" in outputs else "past_key_values"


def let_generate_take(block_mask: Any) -> None:
    """With a static cache, some releases call `contiguous()` on a mask, whatever its type."""
    if not torch.compiler.is_compiling():
        block_mask.contiguous = weakref.ref(block_mask)


@functools.cache
def allow_continuous_batching(name: str, attention: Callable[..., Any]) -> None:
    """Lets `generate_batch` call this attention, with the keys that the cache has gathered."""
    import transformers
    from transformers.generation.continuous_batching import ContinuousBatchingManager as Manager

    def keep_ours(usual: Any, _: Any, args: Any, kwargs: Any) -> Any:
        model = args[0] if args else kwargs["model"]
        return None if model.config._attn_implementation == name else usual(*args, **kwargs)

    if hasattr(Manager, "switch_to_cb_friendly_attn"):  # It refuses names that it does not list.
        wrapt.wrap_function_wrapper(Manager, "switch_to_cb_friendly_attn", keep_ours)
    else:  # These releases put a prefix before the name, and some never take it off again.
        masks = transformers.AttentionMaskInterface
        transformers.AttentionInterface.register(f"paged|{name}", _updating_cache(attention))
        masks.register(f"paged|{name}", masks()[name])


def gathered_keys(module: Any, key: Any, value: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """In `generate_batch`, some releases leave it to the attention to update the cache."""
    if isinstance(kwargs["cu_seq_lens_k"], dict) and (cache := kwargs.get("cache")) is not None:
        key, value = cache.update(key, value, module.layer_idx, kwargs)  # It edits `kwargs` too.
    return key, value


def _updating_cache(attention: Callable[..., Any]) -> Callable[..., Any]:
    """Does what the cache and the model do in later releases."""

    def attend(module: Any, query: Any, key: Any, value: Any, *args: Any, **kwargs: Any) -> Any:
        if (cache := kwargs.pop("cache", None)) is not None:
            indices = kwargs["read_index"], kwargs["write_index"]
            gathered = cache.update(key, value, module.layer_idx, *indices)
            key, value = (rows.transpose(0, 1)[None] for rows in gathered)
            kwargs["max_length_q"] = kwargs["max_seqlen_q"]
            kwargs["max_length_k"] = kwargs["max_seqlen_k"]
            is_full = cache.sliding_windows[module.layer_idx] == 1
            for name in ("cu_seq_lens_k", "max_length_k"):
                if isinstance(by_kind := kwargs[name], dict):
                    kwargs[name] = by_kind["full_attention" if is_full else "sliding_attention"]
            if not is_full and kwargs["max_length_k"] >= cache.sliding_windows[module.layer_idx]:
                raise ValueError(
                    "generate_batch: a request has filled its sliding window, after which the "
                    "cache of this release of transformers gives the wrong keys to any attention. "
                    "Upgrade to transformers 5.20 or later, or use generate."
                )
        return attention(module, query, key, value, *args, **kwargs)

    return attend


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


def attention_of(config: Any) -> str:
    return str(config._attn_implementation)

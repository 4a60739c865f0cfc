"""Finds out which form of mask a transformers model can carry to the attention."""

import functools
import inspect
import sys
from collections.abc import Iterator
from typing import Any, Literal

MaskForm = Literal["function", "bool", "additive", "unsupported"]


def mask_form(config_module: str) -> MaskForm:
    """Judges by the model classes that are defined beside the config's class."""
    return _mask_form(config_module)  # Dynamo can treat only a plain function as a constant


@functools.cache
def _mask_form(config_module: str) -> MaskForm:
    from transformers import PreTrainedModel

    package = _package(config_module)
    models = [
        kind for kind in _descendants(PreTrainedModel) if _package(kind.__module__) == package
    ]
    sources = [_source(name) for name in {kind.__module__ for kind in models}]
    known = [source for source in sources if source is not None]
    if (
        known
        and len(known) == len(sources)
        and not any(m._can_set_attn_implementation() for m in models)
    ):
        return "unsupported"
    # A model that looks for flex attention by name or by its mask's type would mistake us: Doge
    # drops a BlockMask, and Gemma 4 slices one.
    singles_out_flex = any('"flex_attention"' in text or "BlockMask" in text for text in known)
    if any(kind._supports_flex_attn for kind in models) and not singles_out_flex:
        return "function"
    return "bool" if any(kind._supports_sdpa for kind in models) else "additive"


def _package(module: str) -> str:
    return module.rpartition(".")[0] or module


def _descendants(kind: Any) -> Iterator[Any]:
    for child in kind.__subclasses__():
        yield child
        yield from _descendants(child)


def _source(module: str) -> str | None:
    try:
        return inspect.getsource(sys.modules[module])
    except (KeyError, OSError, TypeError):  # defined in a notebook
        return None

"""Builds or loads a transformers model, and makes up inputs for it."""

import re
import sys
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.models.auto import modeling_auto

from torch_npu_ext.bench.models.built_in import BUILT_IN
from torch_npu_ext.bench.models.job import BadRequest, Settings, Source
from torch_npu_ext.bench.models.workload import Workload
from torch_npu_ext.integrations.transformers import register_transformers

_PRETRAINED_LENGTH = 128
_DEFAULT_IMAGE_SIZE = 224
_ATTENTION_DROPOUT = re.compile(r"(attention|attn).*drop|drop.*(attention|attn)")
_TAKES_LABELS = {
    *modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values(),
    *modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES.values(),
    *modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES.values(),
    *modeling_auto.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING_NAMES.values(),
}


def transformers_workload(source: Source, settings: Settings) -> Workload:
    register_transformers()
    if source.kind == "built_in":
        entry = BUILT_IN[source.name]
        config = transformers.AutoConfig.for_model(entry.model_type, **entry.config)
        _prepare(config)
        kind = getattr(transformers, entry.architecture)
        model = kind._from_config(config, **_attention_option(kind, settings))
        length, documents = entry.length, entry.documents
    else:
        config = transformers.AutoConfig.from_pretrained(source.location, trust_remote_code=False)
        _prepare(config)
        kind = _architecture(config)
        options = {"dtype": torch.float32, **_attention_option(kind, settings)}
        model = kind.from_pretrained(source.location, config=config, **options)
        longest = getattr(config, "max_position_embeddings", None) or _PRETRAINED_LENGTH
        length, documents = min(_PRETRAINED_LENGTH, longest), ()
    _stop_shared_dropout(model)

    labelled = settings.training and kind.__name__ in _TAKES_LABELS
    if model.main_input_name == "pixel_values":
        batch_size = settings.batch_size or 8
        inputs = _images(model.config, batch_size, labelled)
        return Workload(model, (), inputs, batch_size, 2e-2 if settings.training else 1e-3)
    if model.main_input_name == "input_ids":
        batch_size = settings.batch_size or 1
        inputs = _text(config, (batch_size, length), documents, labelled)
        return Workload(model, (), inputs, batch_size, 1e-2 if settings.training else 1e-3)
    raise BadRequest(
        f"--only {source.name!r} takes {model.main_input_name}, and only text and images can be "
        "made up. Wrap it in a class with get_example_inputs(), and pass path:<file>,class:<Name>."
    )


def _architecture(config: Any) -> Any:
    """The class that the weights were saved from, or else the model without a head."""
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    return transformers.MODEL_MAPPING[type(config)]


def _attention_option(kind: Any, settings: Settings) -> dict[str, str]:
    """A convolutional network has no attention to pick, and would refuse `sdpa`."""
    names = vars(sys.modules[kind.__module__])
    has_attention = any("Attention" in name and "Output" not in name for name in names)
    return {"attn_implementation": settings.attention} if has_attention else {}


def _prepare(config: Any) -> None:
    """Turns off attention dropout, and the cache, which a single step never reads."""
    for name, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            _prepare(value)
        elif isinstance(value, float) and _ATTENTION_DROPOUT.search(name):
            setattr(config, name, 0.0)
    config.use_cache = False


def _stop_shared_dropout(model: torch.nn.Module) -> None:
    """T5 and its kin have one rate in the config for attention and for everything else."""
    for module in model.modules():
        if "Attention" in type(module).__name__ and isinstance(vars(module).get("dropout"), float):
            vars(module)["dropout"] = 0.0


def _images(config: Any, batch_size: int, labelled: bool) -> dict[str, Tensor]:
    size = getattr(config, "image_size", _DEFAULT_IMAGE_SIZE)
    sides = (size, size) if isinstance(size, int) else size
    inputs = {"pixel_values": torch.randn(batch_size, getattr(config, "num_channels", 3), *sides)}
    if labelled:
        # Left unset, the first step would set it, and the second would compile again.
        config.problem_type = "single_label_classification"
        inputs["labels"] = torch.randint(config.num_labels, (batch_size,))
    return inputs


def _text(
    config: Any, shape: tuple[int, int], documents: tuple[int, ...], labelled: bool
) -> dict[str, Tensor]:
    vocabulary = config.get_text_config().vocab_size
    inputs = {"input_ids": torch.randint(vocabulary, shape)}
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = torch.randint(vocabulary, shape)
    if documents:
        # transformers starts a new document wherever the positions start again.
        positions = torch.cat([torch.arange(length) for length in documents])
        inputs["position_ids"] = positions.repeat(shape[0], 1)
    if labelled:
        inputs["labels"] = torch.randint(vocabulary, shape)
    return inputs

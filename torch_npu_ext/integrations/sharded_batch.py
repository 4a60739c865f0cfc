"""shard_batch: context parallelism for a transformers model. Each rank gets part of each row."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.attention.sharded.balance import balanced_order
from torch_npu_ext.compat.transformers import attention_of
from torch_npu_ext.integrations import sharded_attention
from torch_npu_ext.integrations.packed_documents import document_ids
from torch_npu_ext.integrations.transformers import NAME
from torch_npu_ext.integrations.transformers_models import mask_form
from torch_npu_ext.npu.memo import with_version

_IGNORED_LABEL = -100
_BY_TOKEN = (
    "input_ids",
    "inputs_embeds",
    "position_ids",
    "attention_mask",
    "labels",
    "shift_labels",
)
# DataCollatorWithFlattening adds the last three for flash attention.
_OTHERS = ("num_items_in_batch", "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")
_LAYER_TYPES = {"full_attention", "sliding_attention"}
# These choose their frequencies by the highest position in the call, which differs between ranks.
_ADAPTIVE_ROPES = {"dynamic", "longrope"}


def shard_batch(
    model: torch.nn.Module, batch: Mapping[str, Any], mesh: Any, *, balanced: bool = False
) -> dict[str, Any]:
    """This rank's arguments for `model`, with its share of the tokens of every row.

    Args:
        model: A decoder with `attn_implementation="npu_ext"`. It may be inside DDP or compiled.
        batch: The whole batch, the same on every rank of the mesh, on the model's device.
        mesh: A `DeviceMesh` of one dimension: the ranks that share the sequences.
        balanced: Deals the tokens out in `balanced_order`, so that causal work is even.

    Returns:
        Keyword arguments. The mean over the ranks of the loss, and of each gradient, is that of the
        whole batch, which is what DDP and FSDP compute.
    """
    _check_model(_unwrapped(model), batch)
    tokens = _checked_tokens(batch, mesh)
    (rows, length), ranks, device = tokens.shape[:2], mesh.size(), tokens.device
    order = balanced_order(length, ranks if balanced else 1, device)
    own = order.chunk(ranks)[mesh.get_local_rank()]
    whole = {name: batch[name] for name in ("input_ids", "inputs_embeds") if name in batch}
    whole["position_ids"] = batch.get("position_ids", torch.arange(length, device=device)[None])
    is_token = batch.get("attention_mask")
    arguments = {
        "attention_mask": sharded_attention.marked_mask(rows, len(own), device),
        "use_cache": False,
        sharded_attention.KEYWORD: sharded_attention.Sequences(
            mesh=mesh,
            length=length,
            balanced=balanced,
            documents=_documents(batch, rows, length, device),
            is_token=None if is_token is None else with_version(is_token.bool()),
        ),
    }
    if (targets := _targets(batch)) is not None:
        whole["labels"] = whole["shift_labels"] = targets
        count = batch.get("num_items_in_batch", (targets != _IGNORED_LABEL).sum())
        arguments["num_items_in_batch"] = count / ranks
    return {name: tensor.index_select(1, own) for name, tensor in whole.items()} | arguments


def _targets(batch: Mapping[str, Any]) -> Tensor | None:
    """Shifted before the split, since a rank's last token predicts another rank's first."""
    if "shift_labels" in batch or "labels" not in batch:
        return batch.get("shift_labels")
    return torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=_IGNORED_LABEL)


def _documents(
    batch: Mapping[str, Any], rows: int, length: int, device: torch.device
) -> Tensor | None:
    """An id for each token, by the rules of the unsplit call."""
    if (offsets := batch.get("cu_seq_lens_q")) is not None:
        return document_ids("cu_seq_lens_q", offsets, rows, length, device)
    if "position_ids" not in batch or "attention_mask" in batch:
        return None
    positions = batch["position_ids"].expand(rows, -1)
    restarts = positions.diff(prepend=positions[:, :1] - 1) != 1
    return with_version(restarts.cumsum(1, dtype=torch.int32))


def _checked_tokens(batch: Mapping[str, Any], mesh: Any) -> Tensor:
    from torch.distributed.device_mesh import DeviceMesh

    if not isinstance(mesh, DeviceMesh) or mesh.ndim != 1:
        raise ValueError(f"shard_batch: mesh is {mesh!r}. Pass a DeviceMesh of one dimension.")
    if unknown := [name for name in batch if name not in _BY_TOKEN + _OTHERS]:
        raise ValueError(
            f"shard_batch: batch has {unknown}, which it cannot split. Pass the model what is the "
            f"same on all ranks yourself. It takes {', '.join(_BY_TOKEN + _OTHERS)}."
        )
    if (tokens := batch.get("input_ids", batch.get("inputs_embeds"))) is None:
        raise ValueError("shard_batch: batch has neither input_ids nor inputs_embeds.")
    for name in filter(batch.__contains__, _BY_TOKEN):
        given, rank = batch[name], 3 if name == "inputs_embeds" else 2
        if not isinstance(given, Tensor):
            raise TypeError(f"shard_batch: {name} is {type(given).__name__}. Pass a tensor.")
        rows = (len(tokens), 1) if name == "position_ids" else (len(tokens),)
        if given.dim() != rank or given.shape[1] != tokens.shape[1] or len(given) not in rows:
            raise ValueError(
                f"shard_batch: {name} has shape {tuple(given.shape)}. Give it an entry for each "
                "token of the whole batch: [rows, length]."
            )
    length, ranks = tokens.shape[1], mesh.size()
    if -(-length // ranks) * (ranks - 1) >= length:
        raise ValueError(
            f"shard_batch: rows of {length} tokens would leave one of {ranks} ranks none. Pad them "
            f"to a multiple of {ranks}."
        )
    return tokens


def _unwrapped(model: torch.nn.Module) -> Any:
    from transformers import PreTrainedModel

    found = (module for module in model.modules() if isinstance(module, PreTrainedModel))
    if (inner := next(found, None)) is None:
        raise TypeError(f"shard_batch: model is {type(model).__name__}. Pass a transformers model.")
    return inner


def _check_model(model: Any, batch: Mapping[str, Any]) -> None:
    """Each of these would make a rank compute on its own tokens alone, with no error."""
    config = model.config.get_text_config()
    if (implementation := attention_of(config)) != NAME:
        raise ValueError(
            f"shard_batch: the model's attention is {implementation!r}. Load it with "
            f'attn_implementation="{NAME}".'
        )
    other_layers = set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES
    rope = getattr(config, "rope_parameters", None) or {}
    ropes = {each.get("rope_type") for each in (rope, *rope.values()) if isinstance(each, dict)}
    convolves = any(isinstance(module, torch.nn.Conv1d) for module in model.modules())
    has_labels = "labels" in batch or "shift_labels" in batch
    # RoBERTa's family counts from its padding token's id.
    counts_itself = "position_ids" not in batch and any(
        hasattr(module, "create_position_ids_from_input_ids") for module in model.modules()
    )
    tunes = getattr(config, "attn_temperature_tuning", False)
    for is_so, reason in (
        (model.config.is_encoder_decoder, "it has an encoder and a decoder"),
        (not model.is_backend_compatible(), "it may not hand its keywords on to the attention"),
        (mask_form(type(config).__module__) != "function", "it builds its mask as a tensor"),
        (other_layers, f"it has layers of type {sorted(other_layers)}"),
        (convolves, "it has a convolution along the sequence"),
        (ropes & _ADAPTIVE_ROPES, "its rotary embedding adapts to the length of the call"),
        (counts_itself, "it numbers its tokens in its own way, and the batch has no position_ids"),
        (tunes, "attn_temperature_tuning goes by a token's place in the call"),
        (has_labels and model.loss_type != "ForCausalLM", "its loss is not a causal model's"),
    ):
        if is_so:
            raise ValueError(
                f"shard_batch: {type(model).__name__} cannot have its sequences split, as {reason}."
            )

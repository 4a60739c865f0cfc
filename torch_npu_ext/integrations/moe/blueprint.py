"""What a checkpoint's model consists of, found without reading any weight."""

from typing import Any

import torch
from torch import nn

from torch_npu_ext.integrations.moe.checkpoint import Checkpoint

# Their experts are all gated MLPs without a bias, which some other families' are not.
FAMILIES = ("deepseek_v2", "deepseek_v3", "mixtral", "olmoe", "qwen2_moe", "qwen3_moe")
# The children of an MoE block that make up its shared expert. Only Qwen2's has a gate.
SHARED_MLPS, SHARED_GATE = ("shared_expert", "shared_experts"), "shared_expert_gate"
_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Blueprint:
    """`model` is transformers' own, on the meta device. `blocks` are its MoE blocks, by name."""

    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype | None) -> None:
        from transformers import AutoModelForCausalLM

        # From the file itself, because transformers would offer to run an unknown family's code.
        _check_settings(checkpoint.name, checkpoint.settings())
        config = checkpoint.config()
        self.dtype = dtype or config.dtype or checkpoint.stored_dtype()
        if self.dtype not in _DTYPES:
            raise ValueError(
                f"split_moe: dtype is {self.dtype!r}, but it must be one of "
                f"{', '.join(map(str, _DTYPES))}."
            )
        with torch.device("meta"):
            self.model = AutoModelForCausalLM.from_config(config, dtype=self.dtype)
        self.blocks: dict[str, Any] = {
            name: module
            for name, module in self.model.named_modules()
            if isinstance(getattr(module, "experts", None), nn.Module)
        }
        if not self.blocks:
            raise ValueError(f"split_moe: no layer of {checkpoint.name} has experts.")
        first = next(iter(self.blocks.values()))
        self.experts = len(first.experts.down_proj)
        self.shared_parts = [name for name in (*SHARED_MLPS, SHARED_GATE) if hasattr(first, name)]


def _check_settings(name: str, settings: dict[str, Any]) -> None:
    if (family := settings.get("model_type")) not in FAMILIES:
        raise ValueError(
            f"split_moe: the model_type of {name} is {family!r}, but it must be one of "
            f"{', '.join(FAMILIES)}. For another, use afd.AttentionWorker and afd.FfnWorker."
        )
    if quantization := settings.get("quantization_config"):
        raise ValueError(
            f"split_moe: {name} is quantised with {quantization.get('quant_method', quantization)}"
            ". Use a checkpoint in bfloat16, float16 or float32."
        )

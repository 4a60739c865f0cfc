"""`split_moe`: the steps that all ranks take together, and what each of them gets."""

import dataclasses
import os
from types import TracebackType
from typing import Any

import torch

from torch_npu_ext.afd import AttentionWorker, Config, FfnWorker
from torch_npu_ext.afd_runtime.npu.cards import chosen_card
from torch_npu_ext.afd_runtime.transport.meeting import Meeting
from torch_npu_ext.afd_runtime.transport.opening import device_type
from torch_npu_ext.compat.transformers import import_transformers
from torch_npu_ext.integrations.moe.attention_side import connect, load_without_experts
from torch_npu_ext.integrations.moe.blueprint import Blueprint
from torch_npu_ext.integrations.moe.checkpoint import Checkpoint
from torch_npu_ext.integrations.moe.ffn_side import OwnExperts


@dataclasses.dataclass(frozen=True)
class Part:
    """One rank's part of a model. Leaving its `with` block closes the worker.

    On an attention rank, `model` is the transformers model. On an FFN rank it is a module with
    that rank's experts, which `worker.serve()` runs.
    """

    model: Any
    worker: Any
    config: Config
    is_attention: bool

    def __enter__(self) -> "Part":
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.worker.__exit__(kind, error, traceback)


def split_moe(
    name_or_folder: str | os.PathLike[str],
    process_group: Any = None,
    *,
    attention_ranks: int | None = None,
    batch_size: int = 64,
    micro_batches: int = 2,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | None = None,
    attn_implementation: str | None = None,
    revision: str | None = None,
    transport: str | None = None,
    timeout_s: float | None = None,
) -> Part:
    """Loads this rank's part of a transformers MoE model, and connects it to the other ranks.

    All ranks of the group must call it, and whatever is wrong on one raises on all. The first
    `attention_ranks` of them, by default half, run all of the model but its experts.
    """
    meeting = Meeting("split_moe", process_group)
    checkpoint: Checkpoint
    blueprint: Blueprint
    config: Config
    place: torch.device
    model: Any

    def plan() -> dict[str, str]:
        nonlocal checkpoint, blueprint, config, place
        import_transformers("split_moe")
        is_on_npu = device_type("split_moe", device) == "npu"
        place = chosen_card("split_moe", device) if is_on_npu else torch.device("cpu")
        ranks = _attention_ranks(attention_ranks, meeting.world_size)
        checkpoint = Checkpoint(name_or_folder, revision)
        blueprint = Blueprint(checkpoint, dtype)
        config = _config(blueprint, ranks, meeting.world_size - ranks, batch_size, micro_batches)
        # The workers check this too, but only after minutes of loading.
        if is_on_npu and (broken := config.check_npu(place)):
            raise ValueError(f"split_moe: the model does not fit the NPU: {'; '.join(broken)}.")
        settings = {"model_type": blueprint.model.config.model_type, **vars(config)}
        return {name: str(value) for name, value in (settings | {"dtype": blueprint.dtype}).items()}

    def load() -> None:
        nonlocal model
        if own := config.experts_of(meeting.rank):
            model = OwnExperts(checkpoint, blueprint, own, place)
        else:
            model = load_without_experts(
                checkpoint, blueprint, batch_size, place, attn_implementation
            )

    meeting.agree(plan)
    meeting.run(load)
    placed: dict[str, Any] = {"device": place, "transport": transport}
    worker: AttentionWorker | FfnWorker
    if is_attention := meeting.rank < config.attention_ranks:
        worker = AttentionWorker(config, process_group, timeout_s=timeout_s, **placed)
        connect(model, worker)
    else:
        worker = FfnWorker(config, model, process_group, **placed)
    return Part(model=model, worker=worker, config=config, is_attention=is_attention)


def _attention_ranks(wanted: int | None, ranks: int) -> int:
    if ranks < 2:
        raise ValueError(
            "split_moe: the process group has 1 rank, but attention and the experts need one each. "
            "Raise torchrun's --nproc-per-node."
        )
    if wanted is not None and wanted not in range(1, ranks):
        raise ValueError(
            f"split_moe: attention_ranks is {wanted!r}, but it must be from 1 to {ranks - 1}, to "
            "leave ranks for the experts."
        )
    return wanted or ranks // 2


def _config(
    blueprint: Blueprint, attention_ranks: int, ffn_ranks: int, batch_size: int, micro_batches: int
) -> Config:
    return Config(
        hidden_size=blueprint.model.config.hidden_size,
        experts=blueprint.experts,
        top_k=blueprint.model.config.num_experts_per_tok,
        batch_size=batch_size,
        layers=len(blueprint.blocks),
        shared_expert=bool(blueprint.shared_parts),
        attention_ranks=attention_ranks,
        ffn_ranks=ffn_ranks,
        micro_batches=micro_batches,
        # Tokens travel in 16 bits, and float16 keeps the most digits of a float32.
        dtype=torch.bfloat16 if blueprint.dtype is torch.bfloat16 else torch.float16,
    )

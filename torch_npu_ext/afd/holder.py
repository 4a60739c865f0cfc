"""The owner of a schedule context."""

import torch
from torch import Tensor

from torch_npu_ext.afd.context import read_context
from torch_npu_ext.afd.holder_arguments import HOLDER, checked_group, checked_sizes, checked_window
from torch_npu_ext.afd_runtime.cpu.registry import Registration
from torch_npu_ext.afd_runtime.npu.holder import NpuHolder
from torch_npu_ext.afd_runtime.transport.group import WindowGroup
from torch_npu_ext.afd_runtime.transport.peer import HolderSizes
from torch_npu_ext.meta.afd.schedule_context import info_string


class ScheduleContextHolder:
    """Owns a schedule context and its workspace. Keep it for as long as you use the context.

    `schedule_mode` is 0 for an FFN worker, which needs `ffn_window`, and 1 for an attention
    worker, which needs `attention_window`. A window is a tensor, which the holder keeps alive and
    whose size may be left out, or an address, whose memory the caller must keep alive. An address
    is on the NPU unless `device` says otherwise. Nothing is checked or written before `init()`.
    """

    def __init__(
        self,
        schedule_mode: int,
        session_num: int,
        micro_batch_num: int,
        micro_batch_size: int,
        selected_expert_num: int,
        expert_num: int,
        attn_to_ffn_token_size: int,
        ffn_to_attn_token_size: int,
        ffn_window: Tensor | int = 0,
        ffn_window_size: int = 0,
        attention_window: Tensor | int = 0,
        attention_window_size: int = 0,
        *,
        device: torch.device | str | None = None,
    ) -> None:
        self._sizes = {
            "schedule_mode": schedule_mode,
            "session_num": session_num,
            "micro_batch_num": micro_batch_num,
            "micro_batch_size": micro_batch_size,
            "selected_expert_num": selected_expert_num,
            "expert_num": expert_num,
            "attn_to_ffn_token_size": attn_to_ffn_token_size,
            "ffn_to_attn_token_size": ffn_to_attn_token_size,
        }
        self._windows_by_mode = (
            (ffn_window, ffn_window_size),
            (attention_window, attention_window_size),
        )
        self._device = device
        self._owner: Registration | NpuHolder | None = None
        self._group: WindowGroup | None = None

    def init(self) -> None:
        """Builds the context, and resets the window's token info. A second call does nothing."""
        if self._owner is not None:
            return
        sizes = checked_sizes(self._sizes)
        window = checked_window(sizes, *self._windows_by_mode[sizes.schedule_mode], self._device)
        group = self._group = checked_group(sizes, window)
        # Another thread could not write a stop request into an inference tensor.
        with torch.inference_mode(False):
            if window.device.type == "cpu":
                self._owner = Registration(
                    sizes, window.address, window.size, window.storage, group
                )
            else:
                self._owner = NpuHolder(
                    sizes,
                    window=window.address,
                    window_bytes=window.size,
                    storage=window.storage,
                    device=window.device,
                )
        if group is not None:
            group.announce(HolderSizes(*(getattr(sizes, name) for name in HolderSizes._fields)))

    def get_schedule_context_tensor(self) -> Tensor:
        """The live context, int8 [1024], on the window's device."""
        return self._initialised("get_schedule_context_tensor").context

    def stop_schedule(self) -> None:
        """Ends the present wait and every later one. Any thread may call it."""
        self._initialised("stop_schedule").stop()
        if self._group is not None:
            self._group.is_stopped = True

    def get_schedule_context_info(self) -> str:
        if self._owner is None:
            return "Error: schedule context is not inited!"
        return info_string(read_context(self._owner.context))

    def _initialised(self, method: str) -> Registration | NpuHolder:
        if self._owner is None:
            raise RuntimeError(f"{HOLDER}.{method}: there is no context yet. Call init() first.")
        return self._owner


def create_schedule_context_holder(
    schedule_mode: int,
    session_num: int,
    micro_batch_num: int,
    micro_batch_size: int,
    selected_expert_num: int,
    expert_num: int,
    attn_to_ffn_token_size: int,
    ffn_to_attn_token_size: int,
    ffn_window: Tensor | int = 0,
    ffn_window_size: int = 0,
    attention_window: Tensor | int = 0,
    attention_window_size: int = 0,
    *,
    device: torch.device | str | None = None,
) -> ScheduleContextHolder:
    """A `ScheduleContextHolder` on which `init()` has been called."""
    holder = ScheduleContextHolder(
        schedule_mode,
        session_num,
        micro_batch_num,
        micro_batch_size,
        selected_expert_num,
        expert_num,
        attn_to_ffn_token_size,
        ffn_to_attn_token_size,
        ffn_window,
        ffn_window_size,
        attention_window,
        attention_window_size,
        device=device,
    )
    holder.init()
    return holder

"""torch_npu's AFD module, HCCL windows and profiler. Importing this module imports no torch_npu."""

import importlib
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
import wrapt
from torch import Tensor

VENDOR_AFD = "torch_npu._afd"
_INDUCTOR_FLEX = "torch_npu._inductor.kernel.flex_attention"


def create_vendor_holder(**arguments: int) -> Any:
    return importlib.import_module(VENDOR_AFD).create_schedule_context_holder(**arguments)


def hccl_backend(process_group: Any, device: torch.device) -> Any:
    """The group's backend for the NPU, or None unless it has one with windows."""
    has_backend = any(served.type == "npu" for served in process_group._device_types)
    backend = process_group._get_backend(device) if has_backend else None
    return backend if hasattr(backend, "_window_register_and_exchange") else None


def open_hccl_window(backend: Any, window_bytes: int, peers: Sequence[int]) -> Tensor:
    """Collective. Returns this rank's window as int8."""
    backend._window_register_and_exchange(window_bytes, peers)
    window: Tensor = backend._get_window_mem().view(torch.int8)
    return window


def with_streaming_mask_switch(use: Callable[[Any], None]) -> None:
    """Calls `use` with the function by which torch_npu decides to build a BlockMask itself.

    That function belongs to torch_npu's Inductor backend, so the call waits until it is imported.
    """

    def on_import(module: ModuleType) -> None:
        if (switch := getattr(module, "_should_use_streaming_block_mask", None)) is not None:
            use(switch)

    wrapt.register_post_import_hook(on_import, _INDUCTOR_FLEX)


def profiler_config(level: int) -> Any:
    profiler = importlib.import_module("torch_npu").profiler
    npu_level = getattr(profiler.ProfilerLevel, f"Level{level}")
    return profiler._ExperimentalConfig(profiler_level=npu_level)

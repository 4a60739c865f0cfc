"""torch_npu's AFD module, windows, graphs and profiler. Importing this imports no torch_npu."""

import importlib
import os
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import torch
import wrapt
from torch import Tensor

from torch_npu_ext.compat.torch_import import TORCH

VENDOR_AFD = "torch_npu._afd"
_INDUCTOR_FLEX = "torch_npu._inductor.kernel.flex_attention"
_replays = 0


def aclgraph_replays() -> int:
    """How often any aclgraph has been replayed. A replay edits tensors but not their versions."""
    return _replays


def count_aclgraph_replays() -> None:
    def counting(replay: Any, _instance: Any, args: Any, kwargs: Any) -> Any:
        global _replays
        _replays += 1
        return replay(*args, **kwargs)

    wrapt.register_post_import_hook(
        lambda module: wrapt.wrap_function_wrapper(module, "NPUGraph.replay", counting),
        "torch_npu.npu.graphs",
    )


def cann_release() -> str:
    """Such as "9.1.0", or "" if torch_npu cannot tell."""
    return str(importlib.import_module("torch_npu.npu.utils").get_cann_version("CANN"))


def rival_accelerator() -> str | None:
    """The device type beside which torch_npu refuses to be imported, if there is one."""
    found = torch._C._get_accelerator().type
    return None if found in ("cpu", "npu") else found


def create_vendor_holder(**arguments: int) -> Any:
    return importlib.import_module(VENDOR_AFD).create_schedule_context_holder(**arguments)


def new_hccl_backend(
    store: Any, rank: int, global_ranks: Sequence[int], name: str, buffer_mb: int | None
) -> Any:
    """A group that torch.distributed does not know of, so that only its members have to call.

    `new_group` would need every rank of the program, or equally many earlier groups on each member.
    """
    hccl = importlib.import_module("torch_npu._C._distributed_c10d").ProcessGroupHCCL
    options = hccl.Options()
    # Without these ranks, torch_npu would take it for the default group.
    options.global_ranks_in_group, options.group_id = list(global_ranks), name
    if buffer_mb is not None:
        options.hccl_config = {"hccl_buffer_size": buffer_mb}
    return hccl(store, rank, len(global_ranks), options)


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


def keep_inductor_from_triton() -> None:
    """Inductor and torch_npu then act as if there were no Triton. Others can still import it.

    torch_npu takes any Triton for triton-ascend, and dies when it asks that one for its device.
    """
    importlib.import_module("torch.utils._triton").has_triton_package = lambda: False  # type: ignore[attr-defined]
    if TORCH >= (2, 13):
        return

    # Older releases may need Triton before they ask whether it is there.
    def unless_for_triton(register: Any, _instance: Any, _args: Any, _kwargs: Any) -> Any:
        if os.environ.get("TORCHINDUCTOR_NPU_BACKEND", "default") != "default":
            register()

    wrapt.wrap_function_wrapper(
        "torch_npu.utils._dynamo", "register_inductor_npu", unless_for_triton
    )


def profiler_config(level: int) -> Any:
    profiler = importlib.import_module("torch_npu").profiler
    npu_level = getattr(profiler.ProfilerLevel, f"Level{level}")
    return profiler._ExperimentalConfig(profiler_level=npu_level)

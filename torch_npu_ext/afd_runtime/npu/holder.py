"""A schedule context on an NPU. The vendor's holder builds it, as it can write to an address."""

import importlib
from typing import Any

import torch

from torch_npu_ext.compat.torch_npu import create_vendor_holder
from torch_npu_ext.meta.afd.schedule_context import COMMON, RUN_FLAG, SIDES, ContextFields


class NpuHolder:
    def __init__(
        self,
        sizes: ContextFields,
        window: int,
        window_bytes: int,
        storage: torch.UntypedStorage | None,
        device: torch.device,
    ) -> None:
        torch_npu: Any = importlib.import_module("torch_npu")
        self._streams = torch_npu.npu
        self._storage = storage
        side = SIDES[sizes.schedule_mode].name
        arguments = {name: getattr(sizes, name) for name in COMMON if name != "run_flag"}
        arguments |= {f"{side}_window": window, f"{side}_window_size": window_bytes}
        with self._streams.device(device):
            # The holder writes to the window at once, so a queued fill must not come after it.
            self._streams.synchronize()
            self._vendor = create_vendor_holder(**arguments)
            self.context: torch.Tensor = self._vendor.get_schedule_context_tensor()
            self._stop_stream = self._streams.Stream()
            self._streams.synchronize()

    def stop(self) -> None:
        """On the caller's stream, the copy would queue behind the wait that it is meant to end."""
        with self._streams.device(self.context.device), self._streams.stream(self._stop_stream):
            flag = self.context[RUN_FLAG.span]
            flag.copy_(torch.zeros_like(flag, device="cpu"))

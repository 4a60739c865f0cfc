"""What the attention and the FFN worker share: their set-up, their wait and their end."""

import dataclasses
import time
from collections.abc import Callable
from types import TracebackType
from typing import Any, TypeVar

import torch

from torch_npu_ext.afd import direct, on_device
from torch_npu_ext.afd.config import Config
from torch_npu_ext.afd.engine import Engine, Place
from torch_npu_ext.afd.holder import create_schedule_context_holder
from torch_npu_ext.afd.layout import Layout
from torch_npu_ext.afd.windows import failure_in, join
from torch_npu_ext.afd_runtime.npu.cards import chosen_card
from torch_npu_ext.afd_runtime.transport.meeting import Meeting
from torch_npu_ext.afd_runtime.transport.opening import device_type
from torch_npu_ext.meta.afd.schedule_context import COMMON

Self = TypeVar("Self", bound="Worker")
Result = TypeVar("Result")
ENGINES: dict[str, Engine] = {"cpu": direct.ENGINE, "npu": on_device.ENGINE}


class Worker:
    """Only a stop can end a wait in GE's graphs, so that is how every worker is ended."""

    def __init__(
        self,
        config: Config,
        process_group: Any,
        device: torch.device | str,
        transport: str | None,
        needs_ops: bool = False,
    ) -> None:
        self._name = type(self).__name__
        meeting = Meeting(self._name, process_group)
        meeting.agree(lambda: self._settings(config))
        self._config, self._layout, self._rank = config, Layout(config), meeting.rank
        meeting.run(lambda: self._check_place(meeting.world_size, device))
        # The direct engine packs its rows in a way of its own, so all ranks use it or none does.
        through_ops = any(meeting.run(lambda: needs_ops))
        self._group = join(meeting, self._layout.window_bytes(self._rank), device, transport)
        self._device = self._group.device
        self._waited_s = 0.0
        self._is_over = False
        try:
            sizes, window = self._layout.holder_sizes(self._rank), self._group.window
            self._holder = create_schedule_context_holder(
                **{name: getattr(sizes, name) for name in COMMON if name != "run_flag"},
                ffn_window=window,
                attention_window=window,
            )
            context = self._holder.get_schedule_context_tensor()
            self._place = Place(self._layout, self._group, context)
            with torch.inference_mode(False):
                self._prepare(on_device.ENGINE if through_ops else ENGINES[self._device.type])
            self._group.await_holders(self._name)
            self._group.watch(self._stop_if_over)
        except BaseException as error:
            self._group.close(error)
            raise

    @property
    def waited_s(self) -> float:
        """The seconds spent so far in waiting for the other side."""
        return self._waited_s

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if failure_in(error) is None:
            self.close()
        else:
            self._group.close(error)

    def _check_own_arguments(self, is_attention_rank: bool) -> None:
        raise NotImplementedError

    def _prepare(self, engine: Engine) -> None:
        raise NotImplementedError

    def _why_over(self) -> str | None:
        raise NotImplementedError

    def _stop_if_over(self) -> None:
        if not self._is_over and self._why_over():
            self._is_over = True
            self._holder.stop_schedule()

    def _timed(self, wait: Callable[..., Result], *arguments: Any) -> Result:
        start_s = time.perf_counter()
        try:
            return wait(*arguments)
        finally:
            self._waited_s += time.perf_counter() - start_s

    def _settings(self, config: Config) -> dict[str, str]:
        if not isinstance(config, Config):
            raise TypeError(f"{self._name}: config is {config!r}, but it must be an afd.Config.")
        return {f.name: str(getattr(config, f.name)) for f in dataclasses.fields(config)}

    def _check_place(self, world_size: int, device: torch.device | str) -> None:
        config = self._config
        if world_size != self._layout.world_size:
            raise ValueError(
                f"{self._name}: attention_ranks is {config.attention_ranks} and ffn_ranks is "
                f"{config.ffn_ranks}, but the process group has {world_size} ranks."
            )
        is_on_npu = device_type(self._name, device) == "npu"
        self._check_own_arguments(self._rank < config.attention_ranks)
        if is_on_npu and (broken := config.check_npu(chosen_card(self._name, device))):
            raise ValueError(f"{self._name}: the config does not fit the NPU: {'; '.join(broken)}.")

"""The one description of an exchange that all its ranks share."""

import dataclasses

import torch

from torch_npu_ext.afd.layout import Layout
from torch_npu_ext.afd.sizes import Sizes
from torch_npu_ext.afd_runtime.npu import cards
from torch_npu_ext.afd_runtime.npu.communicator import obstacles_to_windows
from torch_npu_ext.meta.afd.exchange import HALVES
from torch_npu_ext.meta.afd.npu_limits import broken_limits
from torch_npu_ext.meta.afd.schedule_context import LOWEST_EMPTY_ID
from torch_npu_ext.meta.afd.sends import SCALE_ALIGNMENT

_LARGEST_COUNT = 2**24


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config(Sizes):
    """The first `attention_ranks` ranks of the process group run attention, the rest experts.

    `experts` counts one layer's routed experts. `batch_size` is the most tokens in one micro-batch,
    and `micro_batches` how many of them each attention rank can have under way. Tokens travel as
    `dtype`, or on the way out as int8 with one scale each if `quantize` is set.
    """

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, kind = getattr(self, field.name), field.type
            if type(value) is not kind:
                name = getattr(kind, "__name__", kind)
                raise TypeError(
                    f"Config: {field.name} is {value!r}, but it must be of type {name}."
                )
            if kind is int and not 1 <= value <= _LARGEST_COUNT:
                self._refuse(field.name, f"it must be from 1 to {_LARGEST_COUNT}")
        if self.dtype not in HALVES:
            self._refuse("dtype", "tokens travel as torch.float16 or torch.bfloat16")
        for name in ("top_k", "ffn_ranks"):
            if getattr(self, name) > self.experts:
                self._refuse(name, f"there are only {self.experts} experts")
        if self.quantize and self.hidden_size % SCALE_ALIGNMENT:
            self._refuse("hidden_size", f"quantize needs a multiple of {SCALE_ALIGNMENT}")
        if (layout := Layout(self)).most_local_ids > LOWEST_EMPTY_ID:
            self._refuse("layers", f"an FFN rank can hold {LOWEST_EMPTY_ID} experts in all layers")
        if self.batch_size * layout.slots >= 2**31:
            self._refuse("batch_size", "times the slots of a token it must be below 2**31")

    def check_npu(self, device: torch.device | str = "npu") -> list[str]:
        """A sentence for each limit of the NPU that this breaks. Empty if the exchange fits.

        Where there is an NPU, that includes the chip of `device` and the release of CANN.
        """
        layout = Layout(self)
        own = ("hidden_size", "batch_size", "top_k", "experts")
        values = {name: getattr(self, name) for name in own}
        if self.micro_batches > 1:
            values["micro_batches times batch_size"] = self.micro_batches * self.batch_size
        values["ranks"] = layout.world_size
        values["layers times experts on one FFN rank"] = layout.most_local_ids
        broken = broken_limits(values)
        setting = cards.hccl_buffer_setting()
        size = max(map(layout.window_bytes, (0, self.attention_ranks)))
        if not setting.isdecimal():
            broken.append(f"HCCL_BUFFSIZE is {setting!r}, but it must be a number of MB")
        elif size > int(setting) << 20:
            broken.append(f"a window takes {size} bytes, but HCCL_BUFFSIZE is {setting} MB")
        if cards.has_npu():
            broken += cards.obstacles_to_sending(cards.chosen_card("check_npu", device))
        return broken + obstacles_to_windows()

    def _refuse(self, name: str, rule: str) -> None:
        raise ValueError(f"Config: {name} is {getattr(self, name)}, but {rule}.")

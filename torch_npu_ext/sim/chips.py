"""The chips that the simulator can play, and the faults of each that it repeats."""

import os
from typing import NamedTuple

VARIABLE = "TORCH_NPU_EXT_SIM_CHIP"


class Chip(NamedTuple):
    soc_name: str
    cann: str
    has_attention_v3: bool = True
    has_slow_int64: bool = True  # fmod, pow and the shifts then run on the device's CPU
    has_afd_sends: bool = False
    has_active_num: bool = True  # MoE routing can then make fewer copies than there are choices
    has_plain_group_pairs: bool = True  # a group list of type 2 then needs no quantisation
    has_float8: bool = False
    draws_inside_attention: bool = False  # its dropout then needs no mask in memory

    @property
    def decodes_with_shared_mask(self) -> bool:
        """Whether the inference op, at one query, may take one mask for the whole batch."""
        return not self.cann.startswith("8.")


CHIPS = {
    "910B": Chip(soc_name="Ascend910B3", cann="8.5.0"),
    "A3": Chip(soc_name="Ascend910_9382", cann="9.0.0", has_afd_sends=True),
    "950": Chip(
        soc_name="Ascend950PR_9579",
        cann="9.0.0",
        has_attention_v3=False,
        has_slow_int64=False,
        has_active_num=False,
        has_plain_group_pairs=False,
        has_float8=True,
        draws_inside_attention=True,
    ),
}
DEFAULT = "910B"


def requested_name() -> str:
    return os.environ.get(VARIABLE) or DEFAULT

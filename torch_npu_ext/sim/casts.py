"""The casts that a chip lacks."""

import torch

from torch_npu_ext.sim import chips, state

_FLOAT8 = (torch.float8_e4m3fn, torch.float8_e5m2)
_ON_NO_CHIP = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)


def check_cast(source: torch.dtype, target: torch.dtype) -> None:
    """For a cast on the device. The host does those of a copy to it or from it."""
    for dtype in (source, target) if source != target else ():
        if dtype in _ON_NO_CHIP:
            raise RuntimeError(f"No Ascend can cast {source} to {target}.")
        if dtype in _FLOAT8 and not state.chip.has_float8:
            raise RuntimeError(
                f"An {state.chip.soc_name} cannot cast {source} to {target}. "
                f"Only a 950 computes with float8 ({chips.VARIABLE}=950)."
            )

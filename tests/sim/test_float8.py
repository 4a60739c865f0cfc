"""Which chips cast float8."""

import pytest
import torch
import torchair

from torch_npu_ext.sim import chips, state

pytestmark = pytest.mark.simulator

VALUES = [0.3, -1.6, 105.0]
# The nearest numbers with three bits of mantissa, and with two.
ROUNDED = {torch.float8_e4m3fn: [0.3125, -1.625, 104.0], torch.float8_e5m2: [0.3125, -1.5, 112.0]}
each_dtype = pytest.mark.parametrize("dtype", ROUNDED, ids=str)
each_mode = pytest.mark.parametrize(
    "mode", ["eager", pytest.param("GE", marks=pytest.mark.compiles)]
)


def cast(mode, tensor, dtype):
    def function(x):
        return x.to(dtype)

    if mode == "GE":
        function = torch.compile(function, backend=torchair.get_npu_backend(), fullgraph=True)
    return function(tensor)


@each_mode
@each_dtype
def test_the_950_casts_both_ways(npu, monkeypatch, mode, dtype):
    monkeypatch.setattr(state, "chip", chips.CHIPS["950"])
    narrow = cast(mode, torch.tensor(VALUES).to(npu), dtype)
    assert narrow.dtype == dtype
    assert cast(mode, narrow, torch.bfloat16).tolist() == ROUNDED[dtype]


@each_mode
@pytest.mark.parametrize(("chip", "dtype"), [*zip(["910B", "A3"], ROUNDED, strict=True)], ids=str)
def test_the_others_cast_neither_way(npu, monkeypatch, mode, chip, dtype):
    monkeypatch.setattr(state, "chip", chips.CHIPS[chip])
    wide = torch.tensor(VALUES)
    for source, target in ((wide, dtype), (wide.to(dtype), torch.float16)):
        with pytest.raises(RuntimeError, match="Only a 950 computes with float8"):
            cast(mode, source.to(npu), target)


def test_no_chip_casts_the_types_without_a_negative_zero(npu, monkeypatch):
    monkeypatch.setattr(state, "chip", chips.CHIPS["950"])
    with pytest.raises(RuntimeError, match="No Ascend can cast"):
        torch.tensor(VALUES).to(npu).to(torch.float8_e5m2fnuz)


@each_dtype
def test_every_chip_holds_float8_that_the_host_casts(npu, dtype):
    held = torch.tensor(VALUES).to(npu, dtype)
    assert held.to("cpu", torch.float32).tolist() == ROUNDED[dtype]

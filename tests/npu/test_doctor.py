"""What `npu-ext doctor` says about the device and the patches."""

from importlib import metadata

import pytest
import torch
from click.testing import CliRunner

import torch_npu_ext as ext
from torch_npu_ext.cli import doctor
from torch_npu_ext.compat.torch_import import TORCH
from torch_npu_ext.sim import start

pytestmark = pytest.mark.simulator


def report():
    return " ".join(CliRunner().invoke(doctor.doctor, catch_exceptions=False).stdout.split())


def test_it_names_the_simulator_and_lists_each_patch():
    with ext.patch():
        text = report()
    state = "not needed" if TORCH >= (2, 13) else "installed"
    for fact in (
        f"fits: torch_npu {metadata.version('torch_npu')} is built for torch",
        "npu simulated",
        "simulator running",
        "torch_npu._ext: installed",
        f"autocast of torch's flex_attention: {state}",
        f"autocast of torch's flex_attention_backward: {state}",
        f"device check of torch's flex_attention: {state}",
        "redirect of torch's flex_attention: installed",
        "routes fused_decode, fused_band, fused_documents, fused_alibi, fused_gathered, "
        "fused_strips, triton if TORCH_NPU_EXT_TRITON=1 (NPU), cpp (CPU), portable (any device)",
    ):
        assert fact in text


@pytest.mark.parametrize(
    ("has_cann", "has_device", "obstacle", "expected"),
    [
        (False, False, None, "npu absent: CANN is not installed simulator can start"),
        (True, False, "why", "npu absent: CANN finds no device simulator cannot start: why"),
        (True, True, "why", "npu hardware: 1 x Ascend910B3"),
    ],
)
def test_it_tells_other_machines_apart(monkeypatch, has_cann, has_device, obstacle, expected):
    monkeypatch.setattr(start, "is_enabled", lambda: False)
    monkeypatch.setattr(start, "obstacle", lambda: obstacle)
    monkeypatch.setattr("torch_npu_ext.check.device.torch_npu_lacks_cann", lambda: not has_cann)
    monkeypatch.setattr(torch.npu, "is_available", lambda: has_device)
    monkeypatch.setattr(torch.npu, "device_count", lambda: 1)
    text = report()
    assert expected in text
    assert ("fused" in text) == has_device

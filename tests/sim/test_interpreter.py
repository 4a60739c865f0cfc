"""Triton kernels on the simulated device."""

import pytest
import torch
import triton
import triton.language as tl
from harness import run_python

from torch_npu_ext import sim

pytestmark = pytest.mark.simulator


@triton.jit
def product(a, b, out):
    places = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(out + places, tl.dot(tl.load(a + places), tl.load(b + places)).to(tl.bfloat16))


@triton.jit
def quotients(x, divisor):
    tl.store(x + tl.arange(0, 2), tl.load(x + tl.arange(0, 2)) // divisor)


def test_bfloat16_is_multiplied_and_rounded_as_on_a_device_in_one_launch(npu):
    a, b = torch.randint(-99, 99, (2, 16, 16)).bfloat16()
    tensors = [each.to(npu) for each in (a, b, torch.empty_like(a))]
    with sim.counters() as counted:
        product[(1,)](*tensors)
    assert (counted.launches, counted.host_reads) == ({"triton::product": 1}, 0)
    assert torch.equal(tensors[2].cpu(), (a.double() @ b.double()).bfloat16())


def test_integers_are_divided_as_floats(npu):
    x = torch.tensor([-7, 2**24 + 1], dtype=torch.int32, device=npu)
    quotients[(1,)](x, 1)
    assert x.tolist() == [-7, 2**24]


def test_a_cpu_tensor_and_an_access_outside_the_arguments_are_refused(npu):
    with pytest.raises(ValueError, match="runs on npu, but got a tensor on cpu"):
        quotients[(1,)](torch.ones(2, dtype=torch.int32), 1)
    with pytest.raises(triton.TritonError, match="outside the tensors that it got"):
        quotients[(1,)](torch.ones(2, dtype=torch.int32, device=npu)[:1], 1)


@pytest.mark.processes
def test_triton_that_was_imported_too_early_is_named(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET")
    code = """
        import triton
        import torch_npu_ext as ext
        from torch_npu_ext import sim
        sim.enable()
        import torch
        x = torch.ones(1, 1, 8, 16, device="npu")
        ext.flex_attention(x, x, x, kernel_options={"route": "triton"})
    """
    assert "Triton was imported before the simulator started" in run_python(code, status=1).stderr

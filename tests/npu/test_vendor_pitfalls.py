"""Where the vendor's kernels differ from their documents, and how the routes avoid each place."""

import pytest
import torch
from harness import (
    GE,
    GE_DYNAMIC,
    NPU,
    NPU_INDUCTOR,
    assert_close,
    causal,
    check,
    every_npu_mode,
    in_modes,
    make_qkv,
    routes_taken,
    run_python,
)
from oracle import reference

from torch_npu_ext import sim
from torch_npu_ext.check import outcome, routes
from torch_npu_ext.npu import vendor_attention
from torch_npu_ext.sim import chips, start, state

pytestmark = pytest.mark.simulator
HALF = torch.float16


@pytest.mark.quick
@in_modes(NPU, GE)
@pytest.mark.parametrize(
    "depths", [(192, 128), (24, 24), (200, 200), (448, 448), (16, 40)], ids=str
)
def test_head_dims_that_the_eager_wrapper_would_pad(mode, depths):
    qkv = make_qkv(20, depth=depths[0], value_depth=depths[1], dtype=HALF)
    with routes_taken() as taken:
        check(mode.attention(), qkv, None, causal)
    assert taken == (["fused_band"], ["fused_band"])


@pytest.mark.compiles
@pytest.mark.parametrize("case", routes.PITFALLS[:3], ids=lambda case: case.name)
def test_the_doctor_sees_a_node_that_is_not_padded(case, monkeypatch):
    def unpadded(job, query, value):
        return max(query.shape[3], value.shape[3]), value.shape[3]

    monkeypatch.setattr(vendor_attention, "_launch_depths", unpadded)
    checks = {check.name: check for check in routes.pitfall_checks()}
    assert outcome.run(checks[f"fused, eager: {case.name}"]).status == outcome.OK
    assert outcome.run(checks[f"fused, torchair static: {case.name}"]).status == outcome.MISMATCH


@pytest.mark.parametrize(
    ("chip", "kv_heads", "depth", "is_refused"),
    [("910B", 1, 32, True), ("A3", 2, 32, False), ("A3", 1, 256, False), ("A3", 2, 256, True)],
)
def test_the_inference_op_may_refuse_a_shared_mask(
    npu, monkeypatch, chip, kv_heads, depth, is_refused
):
    monkeypatch.setattr(state, "chip", chips.CHIPS[chip])
    qkv = make_qkv(1, 9, batch=2, kv_heads=kv_heads, depth=depth, dtype=HALF, grad=False)

    def call():
        return torch.ops.npu.npu_fused_infer_attention_score(
            *(tensor.to(npu) for tensor in qkv),
            atten_mask=torch.zeros(1, 1, 1, 9, dtype=torch.bool, device=npu),
            num_heads=2,
            num_key_value_heads=kv_heads,
            scale=depth**-0.5,
            input_layout="BNSD",
        )[0]

    if is_refused:
        with pytest.raises(RuntimeError, match="first size of atten_mask with Sq = 1 is 1"):
            call()
    else:
        assert_close(call().cpu(), reference(*qkv)[0])


@every_npu_mode
def test_a_batch_decodes_under_one_mask_that_hides_late_keys(mode):
    qkv = make_qkv(1, 1500, batch=2, depth=256, dtype=HALF, grad=False)
    with routes_taken() as taken:
        check(mode.attention(), qkv, None, lambda b, h, i, j: (j < 1100) | (j % 9 == 0))
    assert taken.forward == ["fused_decode"]


@in_modes(NPU, GE, NPU_INDUCTOR)
@pytest.mark.parametrize("mask_mod", [lambda b, h, i, j: j >= i - 9, lambda b, h, i, j: j <= i + 9])
def test_backward_still_skips_keys_when_a_band_has_an_open_side(mode, mask_mod):
    qkv = make_qkv(100, dtype=HALF)
    with sim.counters() as forward:
        out = mode.attention()(*qkv, mask_mod=mask_mod)
    with sim.counters() as backward:
        out.sum().backward()
    assert backward.score_pairs == forward.score_pairs == 2 * (100 * 100 - 90 * 91 // 2)


def test_no_call_waits_for_the_hosts_queue(npu):
    with sim.counters() as counted:
        hash(torch.npu.current_stream())
    assert counted.queue_waits == 1
    with sim.counters() as counted:
        check(NPU.attention(), make_qkv(dtype=HALF), None, causal)
        with torch.npu.stream(torch.npu.Stream()):
            check(NPU.attention(), make_qkv(dtype=HALF), None, causal)
    assert counted.queue_waits == 0


@in_modes(NPU, GE, GE_DYNAMIC, NPU_INDUCTOR)
@pytest.mark.parametrize(
    ("mask_mod", "is_proved"),
    [
        (lambda b, h, i, j: torch.fmod((i >> 1) + ((j % 8) ** 5 << 1), 3) > 0, True),
        (lambda b, h, i, j: torch.fmod((i + 1) << 33, j + 2) > 0, False),
    ],
    ids=["small", "large"],
)
def test_slow_int64_operations_run_in_int32_where_that_is_the_same(mode, mask_mod, is_proved):
    with sim.counters() as counted:
        check(mode.attention(), make_qkv(40, dtype=HALF), None, mask_mod)
    assert (counted.ai_cpu_launches == 0) == is_proved


def test_an_unknown_chip_is_refused(monkeypatch):
    monkeypatch.setenv(chips.VARIABLE, "910C")
    assert "TORCH_NPU_EXT_SIM_CHIP is '910C'. Set it to one of 910B, A3, 950" in start.obstacle()


@pytest.mark.processes
@pytest.mark.parametrize(
    ("chip", "expected"),
    [
        ("A3", "Ascend910_9382 9.0.0 npu::npu_fusion_attention_v3"),
        pytest.param(
            "950", "Ascend950PR_9579 9.0.0 npu::npu_fusion_attention", marks=pytest.mark.quick
        ),
    ],
)
def test_each_chip_gets_the_op_that_the_vendors_sdpa_takes(chip, expected):
    code = """
        from torch_npu_ext import sim
        sim.enable()
        import torch, torch_npu
        from harness import GE, NPU, causal, check, make_qkv

        def first_attention(work):
            with sim.counters() as counted:
                work()
            return next(name for name in counted.launches if "attention" in name)

        qkv = make_qkv(40, dtype=torch.float16)
        ours = first_attention(lambda: check(NPU.attention(), qkv, None, causal))
        sdpa = torch.nn.functional.scaled_dot_product_attention
        assert ours == first_attention(lambda: sdpa(*(tensor.npu() for tensor in qkv)))
        check(GE.attention(), qkv, None, causal)
        print(torch.npu.get_device_name(), torch_npu.npu.utils.get_cann_version(), ours)
    """
    assert run_python(code, TORCH_NPU_EXT_SIM_CHIP=chip).stdout.strip() == expected


def test_torch_npu_sees_the_default_chip_and_its_cann(npu):
    seen = torch.npu.get_device_name(), torch.npu.utils.get_cann_version()
    assert seen == ("Ascend910B3", "8.5.0")


def test_the_950_has_no_v3(npu, monkeypatch):
    monkeypatch.setattr(state, "chip", chips.CHIPS["950"])
    x = torch.ones(1, 1, 4, 16, dtype=HALF, device=npu)
    with pytest.raises(RuntimeError, match="the chip is Ascend950PR_9579, but it has no such op"):
        torch.ops.npu.npu_fusion_attention_v3(x, x, x, 1, "BNSD")

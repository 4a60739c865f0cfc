"""The eight devices of the simulated server, and whole training runs on two of them."""

import functools
import os
import re
import sys

import pytest
import torch
import torch_npu
from harness import (
    GE,
    NPU,
    NPU_PORTABLE,
    ROOT,
    TRITON,
    causal,
    check,
    in_modes,
    make_qkv,
    moved,
    run,
    run_python,
)
from npu_server import on_server

import torch_npu_ext as ext

pytestmark = pytest.mark.simulator


def test_each_device_computes_and_counts_its_own_memory():
    assert torch.npu.device_count() == 8
    before = [torch.npu.memory_allocated(index) for index in range(1, 8)]
    x = torch.arange(128.0, device="npu:5")
    rise = [torch.npu.memory_allocated(index) - before[index - 1] for index in range(1, 8)]
    assert [size > 0 for size in rise] == [index == 5 for index in range(1, 8)]
    made = [
        x + 1,
        x.sort().indices,
        x.new_ones(2),
        torch.rand_like(x),
        x[x > 3],
        x * torch.tensor(2),
    ]
    assert {tensor.device for tensor in made} == {torch.device("npu:5")}
    assert torch.npu.current_device() == 0
    with torch.npu.device(7):
        assert (
            torch.ones(1, device="npu").device
            == torch.ones(1).npu().device
            == torch.device("npu:7")
        )
        assert torch.ones(1, device=0).device == torch.device("npu:0")


def test_copies_and_their_gradients_cross_devices():
    weight = torch.arange(3.0, device="npu:2", requires_grad=True)
    copy = weight.to("npu:6")
    assert (copy.device, copy.tolist()) == (torch.device("npu:6"), [0, 1, 2])
    copy.square().sum().backward()
    assert (weight.grad.device, weight.grad.tolist()) == (weight.device, [0, 2, 4])


@pytest.mark.parametrize(
    "mix",
    [
        torch.add,
        torch.matmul,
        lambda x, y: x * y[0, 0],
        lambda x, y: torch.cat([x, y]),
        lambda x, y: torch.exp(x, out=y),
        lambda x, y: x[y.long()],
        lambda x, y: torch_npu.npu_rms_norm(x, y[0]),
    ],
)
def test_tensors_of_two_devices_do_not_mix(mix):
    with pytest.raises(RuntimeError, match="at least two devices, npu:1 and npu:2"):
        mix(torch.ones(2, 2, device="npu:1"), torch.ones(2, 2, device="npu:2"))


def test_each_device_has_its_own_generator():
    torch.manual_seed(3)
    first, second = (torch.rand(4, device="npu:1").cpu() for _ in range(2))
    assert torch.equal(torch.rand(4, device="npu:2").cpu(), first)
    assert not torch.equal(first, second)


@in_modes(NPU, NPU_PORTABLE, TRITON)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_attention_runs_on_a_device_that_is_not_the_current_one(mode, dtype):
    def attend(device, *args, **kwargs):
        options = {"kernel_options": {"route": mode.route}}
        results = ext.flex_attention(*moved(args, device), **kwargs, **options)
        assert {result.device for result in results} == {torch.device(device)}
        return moved(results, "cpu")

    for device in ("npu:0", "npu:3"):  # The second must not get the first one's masks.
        check(functools.partial(attend, device), make_qkv(dtype=dtype), mask_mod=causal)


@pytest.mark.compiles
def test_a_ge_graph_runs_on_the_current_device():
    double = GE.compile_in_place(lambda x: x + x)
    with pytest.raises(RuntimeError, match="current device, npu:0, but got a tensor on npu:4"):
        double(torch.ones(2, device="npu:4"))


def with_settings(rank):
    x = torch.ones(2**23, device="npu")
    assert all(segment["is_expandable"] for segment in torch.npu.memory_snapshot())
    assert x.sum() == 2**23
    held = torch.npu.mem_get_info()[0]
    del x
    torch.npu.empty_cache()
    assert torch.npu.mem_get_info()[0] >= held + 2**25
    assert torch.empty(2**23, device="npu").isnan().all()


@pytest.mark.processes
def test_expandable_segments():
    on_server(1, with_settings, PYTORCH_NPU_ALLOC_CONF="expandable_segments:True")


def write_in_a_fork(rank):
    x = torch.zeros(2, device="npu")
    if (child := os.fork()) == 0:
        try:
            x.add_(1)
        finally:
            os._exit("forked" in str(sys.exc_info()[1]))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1
    assert x.tolist() == [0, 0]


@pytest.mark.processes
def test_a_forked_child_cannot_use_its_parents_device():
    on_server(1, write_in_a_fork)


def cast_to_nz(rank):
    x = torch.randn(32, 32, device="npu").half()
    assert torch.equal(torch_npu.npu_format_cast(x[3:9], 29), x[3:9])  # torch_npu keeps it plain
    torch.npu.config.allow_internal_format = True
    with pytest.raises(RuntimeError, match="internal formats such as FRACTAL_NZ"):
        torch_npu.npu_format_cast(x, 29)


@pytest.mark.processes
def test_an_internal_format_is_refused_by_name():
    on_server(1, cast_to_nz)


@pytest.mark.processes
def test_only_the_visible_cards_are_devices():
    code = """
        import os, torch_npu_ext.sim as sim
        sim.enable()
        os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "2, 5,9"
        import torch
        print(torch.npu.device_count(), torch.ones(1, device="npu:1").item())
        torch.ones(1, device="npu:2")
    """
    done = run_python(code, status=1)
    assert done.stdout.startswith("2 1.0")
    assert "This process sees 2 of its 8 cards" in done.stderr


@pytest.mark.processes
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_training_under_torchrun_ends_at_the_weights_of_one_process(strategy, tmp_path):
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", 2)
    example = (ROOT / "examples" / "train_distributed.py", strategy)
    done = run(sys.executable, "-m", "torch_npu_ext", "sim", *torchrun, *example, cwd=tmp_path)
    moved_by, apart = re.search(r"up to (\S+), and end within (\S+)", done.stdout).groups()
    assert float(moved_by) > 0.1
    assert float(apart) < 2e-6

"""The device as a program sees it: memory, randomness, streams, and what it refuses."""

import ctypes
import gc
import io
import threading

import pytest
import torch
import torch.nn.functional as F
import torch_npu
from harness import IS_FIRST_TORCH_NPU
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from torch_npu_ext import sim


def test_views_share_the_memory_of_their_base(npu):
    base, expected = torch.arange(24.0).to(npu), torch.arange(24.0)
    for tensor in (base, expected):
        tensor.view(2, 3, 4)[1, :, ::2].t().mul_(-1)
        tensor.unfold(0, 2, 6).add_(0.5)
        tensor.view(torch.int32)[:2].zero_()
    assert_close(base.cpu(), expected)
    assert base[5:].data_ptr() == base.data_ptr() + 20
    assert base.device == torch.ones(1).npu().device == npu


@pytest.mark.simulator
def test_data_ptr_is_where_the_values_are_and_new_memory_is_nan(npu):
    tensor = torch.tensor([1.5, 2.5], device=npu)
    assert list((ctypes.c_float * 2).from_address(tensor.data_ptr())) == [1.5, 2.5]
    torch.npu.empty_cache()
    more_than_is_cached = torch.npu.memory_reserved() // 4 + 2**20
    assert torch.empty(more_than_is_cached, device=npu)[::1000].isnan().all()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x % 2,
        lambda x: x.half() * 1e-3 + 70000 / x.half(),
        lambda x: torch.where(x > 1, x, 0.25),
        lambda x: x.long() % 2.5,
        lambda x: x.to(torch.int8) & 3,
        lambda x: torch.add(x, torch.tensor(2.0)),
        lambda x: x[torch.tensor([2, 0])],
        lambda x: torch.mul(x, 2, out=x.new_empty(0)),
        lambda x: torch.cat([x, x], out=x.new_empty(2, 6).t()[:, 0]),
        lambda x: x[:0].sum(),
        lambda x: torch.complex(x, x).conj().imag + 0,
    ],
)
def test_numbers_outputs_and_host_scalars_behave_as_on_the_cpu(npu, function):
    x = torch.tensor([1.0, 2.0, 7.0])
    assert_close(function(x.to(npu)).cpu(), function(x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x @ x[0],
        lambda x: x.expand(2, 3, 3) @ x,
        lambda x: x.gather(1, torch.zeros(3, 2, dtype=torch.long, device=x.device)),
        lambda x: x.repeat_interleave(2, 0),
        lambda x: x.repeat_interleave(torch.tensor([1, 0, 2], device=x.device), 1),
        lambda x: F.l1_loss(x, x.t().detach() + 0.1),
        lambda x: F.kl_div(x, x.exp(), reduction="sum"),
        lambda x: F.binary_cross_entropy_with_logits(x, torch.ones_like(x)),
        lambda x: x.renorm(2, 0, 0.5),
        lambda x: x.half().float(),
        lambda x: checkpoint(lambda y: (y @ y).sin(), x, use_reentrant=False),
    ],
)
def test_the_vendors_own_backward_formulas_give_torchs_gradients(npu, function):
    on_cpu = torch.randn(3, 3, requires_grad=True)
    on_npu = on_cpu.detach().to(npu).requires_grad_()
    for x in (on_cpu, on_npu):
        function(x).square().sum().backward()
    assert_close(on_npu.grad.cpu(), on_cpu.grad)


@pytest.mark.parametrize(
    "mix",
    [
        lambda there, here: there + here,
        lambda there, here: here @ there,
        lambda there, here: torch.cat([there, here]),
        lambda there, here: here.add_(there),
        lambda there, here: torch.neg(there, out=here),
        lambda there, here: F.embedding(here.long(), there),
        lambda there, here: here[there.long()],
    ],
)
def test_mixing_cpu_and_npu_tensors_fails(npu, mix):
    with pytest.raises(RuntimeError, match=r"same device|on cpu"):
        mix(torch.ones(2, 2, device=npu), torch.ones(2, 2))


def test_the_device_has_its_own_seed_and_state(npu):
    def draw():
        return torch.cat([torch.randn(8, device=npu), F.dropout(torch.ones(64, device=npu))]).cpu()

    torch.manual_seed(1)
    cpu_state, state = torch.get_rng_state(), torch.npu.get_rng_state()
    first, second = draw(), draw()
    assert not torch.equal(first[:8], second[:8])
    assert not torch.equal(first[8:], second[8:])
    assert torch.equal(torch.get_rng_state(), cpu_state)
    torch.npu.set_rng_state(state)
    assert torch.equal(draw(), first)
    torch.npu.manual_seed(2)
    assert not torch.equal(draw(), first)
    torch.npu.manual_seed(1)
    assert torch.equal(draw(), first)


def test_a_generator_must_be_of_the_device(npu):
    draws = [torch.rand(4, device=npu, generator=torch.Generator(npu).manual_seed(3)) for _ in "ab"]
    assert torch.equal(*draws)
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.rand(4, device=npu, generator=torch.Generator())


def test_streams_and_events_keep_the_order(npu):
    x, side = torch.zeros(4, device=npu), torch.npu.Stream()
    start, end = (torch.npu.Event(enable_timing=True) for _ in "ab")
    start.record()
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        assert torch.npu.current_stream() == side != torch.npu.default_stream()
        x.add_(1).record_stream(side)
        end.record()
    torch.npu.current_stream().wait_event(end)
    pinned = torch.empty(4).pin_memory().copy_(x * 3, non_blocking=True)
    torch.npu.synchronize()
    assert pinned.is_pinned()
    assert pinned.tolist() == [3] * 4
    assert end.query()
    assert side.query()
    assert start.elapsed_time(end) > 0


def test_tensors_are_saved_and_loaded(npu):
    file = io.BytesIO()
    torch.save(torch.arange(6.0, device=npu).view(2, 3).t(), file)
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert loaded.device == npu
    assert loaded.tolist() == [[0, 3], [1, 4], [2, 5]]


def test_the_vendors_test_helpers_work(npu):
    from torch_npu.testing.common_utils import create_common_tensor
    from torch_npu.testing.testcase import TestCase

    on_cpu, on_npu = create_common_tensor(["float32", 0, (3, 4)], -1, 1)
    TestCase().assertRtolEqual(on_npu.exp().cpu().numpy(), on_cpu.exp().numpy())
    with pytest.raises(AssertionError):
        TestCase().assertRtolEqual(on_npu.exp().cpu().numpy(), on_cpu.numpy())


def test_an_op_that_the_vendor_lacks_takes_the_vendors_fallback_to_the_cpu(npu):
    a, b = torch.randn(4, 3), torch.randn(4, 2)
    solution = torch.linalg.lstsq(a.to(npu), b.to(npu)).solution
    assert solution.device == npu
    assert_close(solution.cpu(), torch.linalg.lstsq(a, b).solution)


def test_torch_func_differentiates_a_matmul_and_histc_counts_integers(npu):
    gradient = torch.func.grad(lambda x: (x @ x).sum())(torch.ones(2, 2, device=npu))
    assert gradient.tolist() == [[4, 4], [4, 4]]
    assert torch.tensor([0, 2, 2], device=npu).int().histc(3, 0, 2).tolist() == [1, 0, 2]


@pytest.mark.compiles
def test_ops_run_after_a_graph_break(npu):
    import torchair

    @torch.compile(backend=torchair.get_npu_backend())
    def branch(x):
        return x + 1 if x.sum() > 0 else x - 1

    assert branch(torch.ones(2, device=npu)).tolist() == [2, 2]


def in_data_parallel():
    torch.nn.DataParallel(torch.nn.Linear(2, 2).npu(), [0, 1])(torch.ones(4, 2).npu())


@pytest.mark.simulator
@pytest.mark.parametrize(
    ("action", "name"),
    [
        (torch.npu.init_dump, "dumping the data of operators"),
        (torch.npu.utilization, "the utilisation of a device"),
        (lambda: torch.ones(1, device="npu:8"), "has no npu:8. This process sees 8 of its 8 cards"),
        (lambda: torch_npu.fast_gelu(torch.ones(2).npu()), "fast_gelu. You can add it with"),
        (lambda: torch.ones(2).npu().untyped_storage()._share_npu_(), "between processes"),
        (
            lambda: torch_npu.npu_dropout_gen_mask([8], 0.5, device="npu"),
            "operator .*DropOutGenMask",
        ),
        (in_data_parallel, "DataParallel. Use DistributedDataParallel"),
        (lambda: torch.nn.GRU(4, 4).npu()(torch.ones(2, 1, 4).npu()), "_thnn_fused_gru_cell"),
        *[(lambda: torch.ones(2).npu().to_sparse(), "aten::_to_sparse")] * (not IS_FIRST_TORCH_NPU),
    ],
)
def test_what_is_not_simulated_raises_and_is_named(npu, action, name):
    with pytest.raises(RuntimeError, match=name):
        action()
    assert (torch.ones(2, device=npu) + 1).tolist() == [2, 2]


@pytest.mark.simulator
class TestCounters:
    def test_launches_are_counted_by_op_in_each_open_block_and_thread(self, npu):
        x = torch.ones(4, device=npu)
        with sim.counters() as outer:
            x.view(2, 2).t().exp()
            with sim.counters() as inner:
                worker = threading.Thread(target=lambda: x.exp().sum())
                worker.start()
                worker.join()
        x.exp()
        assert outer.launches == {"aten::exp": 2, "aten::sum": 1}
        assert inner.launches == {"aten::exp": 1, "aten::sum": 1}
        assert outer.host_reads == 0

    def test_a_call_that_the_op_refuses_is_counted(self, npu):
        x = torch.ones(1, 2, 3, 16, device=npu)
        with sim.counters() as counted, pytest.raises(RuntimeError, match="keep_prob"):
            torch_npu.npu_fusion_attention(x, x, x, 2, "BNSD", keep_prob=0.0)
        assert counted.launches == {"npu::npu_fusion_attention": 1}

    @pytest.mark.parametrize(
        ("action", "reads"),
        [
            (lambda x: x[0].item(), 1),
            (lambda x: x.cpu(), 1),
            (lambda x: x.tolist(), 1),
            (lambda x: bool(x.any()), 1),
            (lambda x: torch.equal(x, x), 1),
            (lambda x: x.nonzero(), 1),
            (lambda x: x[x > 0], 1),
            (lambda x: x.masked_select(x > 0), 1),
            (lambda x: x.repeat_interleave(x), 1),
            (lambda x: x.repeat_interleave(x, output_size=4), 0),
            (lambda x: F.one_hot(x, 3), 0),
            (lambda x: x[x], 0),
            (lambda x: torch.ones(4).to(x.device), 0),
        ],
    )
    def test_host_reads(self, npu, action, reads):
        x = torch.ones(4, dtype=torch.long, device=npu)
        with sim.counters() as counted:
            action(x)
        assert counted.host_reads == reads

    def test_peak_bytes_is_the_rise_and_leaves_the_allocators_own_peak(self, npu):
        # From 1 MiB on, the allocator may hand out a larger block that earlier tests left behind.
        small = torch.ones(2**16, device=npu)
        torch.empty(2**24, device=npu)
        gc.collect()  # garbage that is freed inside the block would lower the peak
        users_peak = torch.npu.max_memory_allocated()
        with sim.counters() as counted:
            (small + 1).exp().sum()
        assert 2 * 2**18 <= counted.peak_bytes <= 2 * 2**18 + 4096
        assert torch.npu.max_memory_allocated() == users_peak

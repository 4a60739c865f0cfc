"""torch.compile with torchair's backend, as its users call it."""

import pytest
import torch
import torch.nn.functional as F
import torchair
from harness import run_python
from torchair.core import _backend, _torchair
from torchair.ge import attr

from torch_npu_ext import sim

aten = torch.ops.aten


def compiled(function, config=None, **options):
    backend = torchair.get_npu_backend(compiler_config=config)
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, check_device=False)


@pytest.mark.quick
@pytest.mark.compiles
@pytest.mark.simulator
def test_one_dynamic_graph_serves_every_size(npu):
    def function(x, n):
        positions = torch.arange(x.shape[1], device=x.device)
        return (x + positions).transpose(0, 1).reshape(-1)[:n] * x.shape[0], x.shape[1] + n

    graph = compiled(function, dynamic=True)
    with sim.counters() as counted:
        for x, n in [(torch.randn(3, 5), 4), (torch.randn(7, 4), 9)]:
            assert_close(graph(x.to(npu), n), function(x, n))
    assert (counted.graphs_compiled, counted.graph_runs) == (1, 2)


@pytest.mark.compiles
@pytest.mark.parametrize("mode", ["static", "dynamic", "ref_data"])
def test_mutated_inputs_are_written_back(npu, mode):
    def function(total, strided, x):
        before = total.clone().view(-1)
        total.add_(x)
        strided.mul_(total)
        return before, total * 2

    config = torchair.CompilerConfig()
    config.experimental_config.enable_ref_data = mode == "ref_data"
    graph = compiled(function, config, dynamic=mode == "dynamic")
    on_cpu = [torch.randn(2, 3), torch.randn(3, 2), torch.randn(2, 3)]
    on_npu = [tensor.to(npu) for tensor in on_cpu]
    for _ in range(2):
        expected = function(on_cpu[0], on_cpu[1].T, on_cpu[2])
        assert_close(graph(on_npu[0], on_npu[1].T, on_npu[2]), expected)
        assert_close(on_npu, on_cpu)


@pytest.mark.compiles
def test_a_vendor_ref_op_updates_its_input(npu):
    @compiled
    def store(cache, positions, rows):
        torch.ops.npu.npu_scatter_nd_update_(cache, positions, rows)

    cache = torch.zeros(3, 2, device=npu)
    store(cache, torch.tensor([[2]], device=npu), torch.ones(1, 2, device=npu))
    assert cache.tolist() == [[0, 0], [0, 0], [1, 1]]


@pytest.mark.compiles
def test_frozen_parameters_are_read_at_their_address(npu):
    config = torchair.CompilerConfig()
    config.experimental_config.frozen_parameter = True
    layer, x = torch.nn.Linear(3, 2).to(npu).requires_grad_(False), torch.randn(4, 3)
    graph = compiled(layer, config)
    for _ in range(2):
        assert_close(graph(x.to(npu)), F.linear(x, layer.weight.cpu(), layer.bias.cpu()))
        layer.weight.add_(1)


@pytest.mark.compiles
def test_host_and_empty_tensors_are_inputs_too(npu):
    def function(x, scale, empty):
        return torch.cat([x * scale, empty]), empty + 1

    x, scale, empty = torch.randn(2, 3), torch.tensor(0.5), torch.ones(0, 3)
    assert_close(compiled(function)(x.to(npu), scale, empty.to(npu)), function(x, scale, empty))


@pytest.mark.compiles
def test_the_callers_autocast_does_not_reach_the_graphs_arithmetic(npu):
    x = torch.randn(4, 4)
    with torch.autocast("cpu", torch.bfloat16):
        product = compiled(lambda x: torch.mm(x, x))(x.to(npu))
    assert_close(product, x @ x)


@pytest.mark.processes
@pytest.mark.simulator
def test_dropout_drops_the_same_elements_in_backward():
    # In a new process: torch_npu's Inductor backend replaces the fake kernel that torchair needs.
    code = """
        from torch_npu_ext import sim
        sim.enable()
        import torch, torchair
        x = torch.ones(5, 41, device="npu", requires_grad=True)
        drop = lambda x: torch.nn.functional.dropout(x, 0.5)
        y = torch.compile(drop, backend=torchair.get_npu_backend(), fullgraph=True)(x)
        y.sum().backward()
        print(sorted(set(y.flatten().tolist())), torch.equal(x.grad, y))
    """
    assert run_python(code).stdout == "[0.0, 2.0] True\n"


def op_with_converter(name, converter):
    """Gives a function that calls a new custom op, which only GE can run."""

    @torch.library.custom_op(f"ge_test::{name}", mutates_args=())
    def op(x: torch.Tensor) -> torch.Tensor:
        raise AssertionError("only the converter may run")

    op.register_fake(torch.empty_like)
    torchair.register_fx_node_ge_converter(getattr(torch.ops.ge_test, name).default)(converter)
    return lambda x: op(x)


@pytest.mark.quick
@pytest.mark.compiles
def test_custom_op_finds_an_ops_definition(npu):
    def converter(x):
        tripled = torchair.ge.custom_op("Muls", x, 3.0)
        flat = torchair.ge.custom_op("Unsqueeze", tripled, [0])
        attrs = {"axis": attr.ListInt([0])}
        return torchair.ge.custom_op("Squeeze", inputs={"x": flat}, outputs=["y"], attrs=attrs)

    triple = compiled(op_with_converter("triple", converter))
    assert triple(torch.ones(2, device=npu)).tolist() == [3, 3]


def test_custom_op_names_an_op_that_has_no_definition():
    with pytest.raises(RuntimeError, match="NoSuchOp"):
        torchair.ge.custom_op("NoSuchOp", inputs={}, outputs=["y"])


@pytest.mark.simulator
def test_the_compatibility_check_answers_from_the_definitions():
    check = _torchair.check_cann_compat
    assert check("MatMul", ("bias",), ("transpose_x1",)) == ""
    assert "MatMul lacks scale, adj" in check("MatMul", ("scale",), ("adj",))
    assert "no definition of the GE op NoSuchOp" in check("NoSuchOp", (), ())


@pytest.mark.compiles
@pytest.mark.simulator
def test_an_op_with_no_row_is_named_at_every_call(npu):
    graph = compiled(lambda x: F.mish(F.hardswish(x)))
    for _ in range(2):
        with pytest.raises(NotImplementedError, match="does not have: HardSwish, Mish"):
            graph(torch.ones(2, device=npu))


@pytest.mark.quick
@pytest.mark.compiles
@pytest.mark.simulator
def test_the_rest_of_the_engine_raises(npu, tmp_path):
    layer, x = torch.nn.Linear(2, 2).to(npu), torch.ones(1, 2, device=npu)
    with pytest.raises(NotImplementedError, match=r"AOE.* is not simulated"):
        _backend.TorchNpuGraph().auto_tune([x])
    with pytest.raises(RuntimeError, match="does not simulate GE outside"):
        torchair.dynamo_export(x, model=layer, export_path=str(tmp_path))
    with pytest.raises(RuntimeError, match="does not simulate printing from the device"):
        _backend.init_device_stdout_channel()


@pytest.mark.simulator
class TestVendorFaultsStayVisible:
    """The simulator must not mend torchair. test_ge_models.py shows the ways around these."""

    @pytest.mark.compiles
    def test_converters_that_only_raise(self, npu):
        x = torch.ones(2, device=npu)
        with pytest.raises(RuntimeError, match=r"silu_backward.* is not implemented"):
            compiled(lambda x: aten.silu_backward(x, x))(x)

    @pytest.mark.compiles
    def test_matmul_backward_does_not_sum_over_the_batch(self, npu):
        weight = torch.ones(4, 3, device=npu, requires_grad=True)
        y = compiled(lambda x, weight: x @ weight)(
            torch.ones(2, 5, 4, device=npu).requires_grad_(), weight
        )
        with pytest.raises(RuntimeError, match=r"as float32\[4, 3\], but is float32\[2, 4, 3\]"):
            y.sum().backward()

    @pytest.mark.compiles
    def test_select_backward_leaves_the_other_elements_unwritten(self, npu):
        x = torch.ones(2, device=npu)
        gradient = compiled(lambda x: aten.select_backward(x, [2, 2], 0, 1))(x).cpu()
        assert gradient[0].isnan().all()
        assert gradient[1].tolist() == [1, 1]

    @pytest.mark.compiles
    def test_training_batch_norm_swaps_its_running_and_batch_statistics(self, npu):
        norm, x = torch.nn.BatchNorm2d(2).to(npu), torch.randn(3, 2, 4, 4)
        compiled(norm)(x.to(npu))
        assert_close(norm.running_mean, x.mean((0, 2, 3)))  # it should be a tenth of that

    @pytest.mark.compiles
    def test_a_graph_keeps_the_seed_that_it_was_compiled_with(self, npu):
        draw = compiled(lambda x: x + torch.randint(2**31, (2,), device=x.device))
        zeros, drawn = torch.zeros(2, dtype=torch.int64, device=npu), []
        for seed in (1, 2):
            torch.manual_seed(seed)
            drawn.append([draw(zeros).tolist() for _ in range(2)])
        assert drawn[0] == drawn[1]
        assert drawn[0][0] != drawn[0][1]

    @pytest.mark.compiles
    def test_gelu_is_always_the_tanh_form(self, npu):
        x = torch.linspace(-3, 3, 13)
        assert_close(compiled(lambda x: F.gelu(x))(x.to(npu)), F.gelu(x, approximate="tanh"))

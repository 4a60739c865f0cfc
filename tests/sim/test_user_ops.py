"""sim.register_op. A registration lasts, so each test that makes one has a process of its own."""

import pytest
import torch
import torch_npu
from harness import GE, NPU, ROOT
from npu_server import on_server

from torch_npu_ext import sim

pytestmark = pytest.mark.simulator


def the_manuals_example(rank):
    manual = (ROOT / "docs" / "simulator.md").read_text().partition("## Adding an op")[2]
    x = torch.randn(3, 4)

    def gelu(x):
        return torch_npu.npu_fast_gelu(x)

    for mode in (NPU, GE):
        with pytest.raises(NotImplementedError, match=r"(?i)fast_?gelu.*sim\.register_op"):
            mode.compile(gelu)(x)
    exec(manual.split("```python\n")[1].split("```")[0], {})
    torch.compiler.reset()
    with sim.counters() as counted:
        for mode in (NPU, GE):
            torch.testing.assert_close(mode.compile(gelu)(x), x / (1 + torch.exp(-1.702 * x)))
    assert counted.launches["npu::npu_fast_gelu"] == counted.launches["ge::FastGelu"] == 1


@pytest.mark.processes
def test_a_vendors_op_can_be_added_in_eager_and_under_ge():
    on_server(1, the_manuals_example)


def an_op_of_the_users(rank):
    import torchair

    torch.library.define("mine::axpy", "(Tensor x, Tensor y, int n=2, *, float a=0.5) -> Tensor")
    torch.library.define("mine::bump_", "(Tensor(a!) x) -> ()")
    torch.library.register_fake("mine::axpy", lambda x, y, n=2, *, a=0.5: torch.empty_like(x))
    sim.register_op("mine::axpy")(lambda first, second, n, *, a: n * a * first + second)
    sim.register_op("mine::bump_")(lambda x: x.add_(1))
    definition = """
        REG_OP(Axpy2).INPUT(x, TensorType({DT_FLOAT})).INPUT(y, TensorType({DT_FLOAT}))
            .OUTPUT(z, TensorType({DT_FLOAT})).ATTR(a, Float, 1.0)
            .OP_END_FACTORY_REG(Axpy2)
    """
    sim.register_op("ge::Axpy2", definition=definition)(lambda x, y, *, a: a * x + y)

    @torchair.register_fx_node_ge_converter(torch.ops.mine.axpy.default)
    def convert(x, y, n=2, *, a=0.5, meta_outputs=None):
        attributes = {"a": torchair.ge.attr.Float(n * a)}
        inputs = {"x": x, "y": y}
        return torchair.ge.custom_op("Axpy2", inputs=inputs, outputs=["z"], attrs=attributes)

    x, y = torch.arange(3.0), torch.ones(3)
    for mode in (NPU, GE):
        assert mode.compile(lambda x, y: torch.ops.mine.axpy(x, y, a=2.0))(x, y).tolist() == [
            1,
            5,
            9,
        ]
    with pytest.raises(RuntimeError, match="definition allows float32"):
        GE.compile(lambda x, y: torch.ops.mine.axpy(x, y))(x.half(), y.half())
    with pytest.raises(RuntimeError, match="at least two devices"):
        torch.ops.mine.axpy(x.npu(), y)

    on_device, graph = x.npu(), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        torch.ops.mine.bump_(on_device)
    graph.replay()
    graph.replay()
    assert on_device.tolist() == [2, 3, 4]


@pytest.mark.quick
@pytest.mark.processes
def test_a_users_own_op_runs_in_eager_under_ge_and_in_an_aclgraph():
    on_server(1, an_op_of_the_users)


@pytest.mark.parametrize(
    ("name", "definition", "message"),
    [
        ("npu_gelu", None, "must be like 'npu::npu_gelu' or 'ge::Gelu'"),
        (len, None, "must be like"),
        ("ge::Gelu.out", None, "must be like"),
        ("npu::no_such_op", None, "torch has no op npu::no_such_op. Define it first"),
        ("aten::add.nothing", None, "Its overloads are Tensor, Scalar"),
        ("aten::add", None, "Its overloads are Tensor, Scalar"),
        ("npu::npu_gelu", "REG_OP(Gelu)", "only a GE op takes a definition"),
        ("ge::Mine", "REG_OP(Other)", r"lacks REG_OP\(Mine\)"),
    ],
)
def test_a_bad_registration_is_refused(name, definition, message):
    with pytest.raises(ValueError, match=message):
        sim.register_op(name, definition=definition)(lambda x: x)

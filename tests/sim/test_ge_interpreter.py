"""Every row of the GE op table against eager torch, and the interpreter's rules on small graphs."""

import gc
import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import torchair
from harness import IS_FIRST_TORCH_NPU
from torchair._ge_concrete_graph import ge_apis as ge
from torchair._ge_concrete_graph.compat_ir import ge_op
from torchair.ge import DataType, attr
from torchair.ge._ge_graph import GeGraph, torch_type_to_ge_type

from torch_npu_ext import sim
from torch_npu_ext.sim.ge import amendments
from torch_npu_ext.sim.ge.definitions import find_definition
from torch_npu_ext.sim.ge.dump import dump_graphs
from torch_npu_ext.sim.ge.table import ROWS, row

pytestmark = pytest.mark.simulator
aten = torch.ops.aten
ANY_SHAPE = [-2]


def load(build, inputs, dtypes, *, name="built", shape=ANY_SHAPE):
    """Builds a graph as a converter would. `build` gives outputs, or (outputs, kept nodes)."""
    with GeGraph(name=name) as graph:
        data = [
            ge.Data(
                index=index,
                dtype=torch_type_to_ge_type(tensor.dtype),
                shape=list(tensor.shape),
                placement=tensor.device.type.upper(),
                node_name=f"in{index}",
            )
            for index, tensor in enumerate(inputs)
        ]
        built = build(*data)
        outputs, kept = built if isinstance(built, tuple) else (built, [])
        ge.NetOutput(outputs if isinstance(outputs, list) else [outputs], dependencies=kept)
    for desc in graph.op[-1].input_desc:
        desc.shape.dim[:] = shape
    graph.attr["_output_dtypes"].list.i.extend(map(torch_type_to_ge_type, dtypes))
    graph.load({})
    return graph


def run(build, *inputs, dtypes=(torch.float32,)):
    inputs = [tensor.npu() for tensor in inputs]
    graph = load(build, inputs, dtypes)
    graph.compile()
    return [output.cpu() for output in graph.run(inputs)]


def floats(values):
    return ge.Const(values, DataType.DT_FLOAT)  # a bare list would become float64


def make_operands():
    return {
        "x": torch.randn(3, 4) * 2,
        "y": torch.randn(3, 4),
        "unit": torch.rand(3, 4) * 0.9 + 0.05,
        "odd": torch.tensor([math.nan, math.inf, -math.inf, 0.5, 1.5, -2.5, 0.0]),
        "half": torch.randn(3, 4).bfloat16(),
        "i": torch.tensor([7, -7, 12, -1]),
        "j": torch.tensor([2, 2, -5, 3]),
        "picks": torch.tensor([2, 0, 2]),
        "columns": torch.tensor([[3, 0], [1, 2], [0, 3]]),
        "flags": torch.tensor([[True, False, True, True]] * 2 + [[False] * 4]),
        "batch": torch.randn(2, 3, 4),
        "image": torch.randn(2, 4, 6, 7),
        "other_image": torch.randn(2, 4, 6, 7),
        "filters": torch.randn(4, 2, 3, 3),
        "gain": torch.rand(4) + 0.5,
        "offset": torch.randn(4),
    }


CONVOLUTION = ([2, 1], [1, 2], [1, 2], False, [0, 0], 2)
POOL = ([3, 2], [2, 2], [1, 0], [1, 1], True)


def convolution_gradients(t):
    gradient = t.other_image[:, :, :3]
    return aten.convolution_backward(gradient, t.image, t.filters, [4], *CONVOLUTION, [True] * 3)


def layer_norm_gradients(t):
    _, mean, rstd = aten.native_layer_norm(t.x, [4], t.gain, t.offset, 1e-3)
    arguments = (t.y, t.x, [4], mean, rstd, t.gain, t.offset, [True] * 3)
    return aten.native_layer_norm_backward(*arguments)


def frozen_batch_norm_gradients(t):
    statistics = (t.offset, t.gain * 2, None, None)
    arguments = (t.other_image, t.image, t.gain, *statistics, False, 1e-3, [True] * 3)
    return aten.native_batch_norm_backward(*arguments)


def max_pool_gradient(t):
    pooled, indices = aten.max_pool2d_with_indices(t.image, *POOL)
    return aten.max_pool2d_with_indices_backward(pooled, t.image, *POOL, indices)


def nll_gradient(t):
    loss, total = aten.nll_loss_forward(t.x, t.picks, t.gain, 1, 0)
    return aten.nll_loss_backward(loss, t.x, t.picks, t.gain, 1, 0, total)


def same_name(operand, *op_types):
    def case(function):
        return lambda t: function(getattr(t, operand))

    return {op_type: case(getattr(torch, op_type.lower())) for op_type in op_types}


# torch code that torchair's own converters turn into the named ops. Eager torch is the oracle.
CONVERTED = {
    **same_name("x", "Abs", "Neg", "Sign", "Exp", "Expm1", "Sin", "Cos", "Tan", "Atan", "Sinh"),
    **same_name("x", "Cosh", "Tanh", "Asinh", "Erf", "Sigmoid", "Floor", "Ceil", "Relu"),
    **same_name("unit", "Sqrt", "Rsqrt", "Reciprocal", "Log1p", "Asin", "Acos", "Atanh"),
    **same_name("odd", "Round", "IsInf"),
    "Acosh": lambda t: torch.acosh(t.unit + 1),
    "Log": lambda t: (t.unit.log(), t.unit.log2(), t.unit.log10()),
    "Add Sub Mul RealDiv": lambda t: (t.x + t.gain, t.x - t.y, t.x * t.y, t.x / t.unit),
    "FloorDiv": lambda t: (t.i // t.j, t.x // t.unit),
    "TruncateDiv": lambda t: torch.div(t.i, t.j, rounding_mode="trunc"),
    "FloorMod": lambda t: (t.i % t.j, t.x % t.unit),
    "Pow": lambda t: t.unit**t.x,
    "Minimum Maximum": lambda t: (torch.minimum(t.x, t.y), torch.maximum(t.x, t.y)),
    "Equal NotEqual Less LessEqual": lambda t: (t.j == 2, t.j != 2, t.j < 2, t.j <= 2),
    "Greater GreaterEqual": lambda t: (t.j > 2, t.j >= 2),
    "LogicalAnd LogicalOr LogicalNot": lambda t: (t.flags & (t.x > 0), ~t.flags | (t.x > 0)),
    "BitwiseAnd BitwiseOr Invert": lambda t: (t.i & t.j, t.i | t.j, ~t.i),
    "Cast": lambda t: (t.x.int(), t.x.bfloat16(), t.flags.float()),
    "Muls": lambda t: t.half * 0.3,
    "AxpyV2": lambda t: torch.add(t.x, t.y, alpha=3),
    "Sxpy": lambda t: torch.rsub(t.x, 2.0, alpha=3),
    "NanToNum": lambda t: t.odd.nan_to_num(1.0, 2.0, 3.0),
    "SelectV2": lambda t: torch.where(t.flags, t.x, t.gain),
    "MaskedFill": lambda t: (t.x.masked_fill(t.flags, -3.0), t.half[:, :1].logsumexp(1)),
    "Mul": lambda t: torch.baddbmm(t.x[:, :3], t.batch, t.batch.mT, alpha=2, beta=3),
    "ClipByValueV2": lambda t: t.x.clamp(-1, 0.5),
    "Identity": lambda t: t.half.clone(),
    "ZerosLike OnesLike": lambda t: (torch.zeros_like(t.x), torch.ones_like(t.i)),
    "Fill": lambda t: torch.full((2, 3), 1.5, device=t.x.device),
    "Range": lambda t: (torch.arange(5, device=t.x.device), torch.arange(9, 1, -3).to(t.x.device)),
    "Reshape Transpose": lambda t: (t.batch * 2).permute(2, 0, 1).reshape(4, 6),
    "Squeeze Unsqueeze": lambda t: (t.x * 2).unsqueeze(-1).unsqueeze(0).squeeze(3),
    "BroadcastTo": lambda t: (t.gain * 2).expand(2, -1).clone(),
    "Bitcast": lambda t: (t.x * 2).view(torch.int32),
    "ReverseV2": lambda t: t.batch.flip(0, 2),
    "Tile": lambda t: t.x.repeat(2, 1, 3),
    "Tril Triu": lambda t: (t.x.tril(-1), t.flags.triu(1)),
    "ConcatV2 Pack": lambda t: (torch.cat([t.x, t.y], -1), torch.stack([t.x, t.y], 1)),
    "SplitV": lambda t: [part * 2 for part in t.image.split(3, 3)],
    "StridedSliceV2": lambda t: t.image[:, 1:, -5:-1, ::3] * 2,
    "PadV3": lambda t: aten.constant_pad_nd(t.batch, [1, 2, 0, 3], 0.5),
    "AsStrided": lambda t: t.x.as_strided((2, 2), (5, 2), 1) * 2,
    "ViewCopy": lambda t: torch.as_strided_scatter(t.x * 3, t.gain, (4,), (2,), 3),
    "GatherV2": lambda t: (F.embedding(t.picks, t.x), t.batch[:, -1] * 2),
    "GatherElements": lambda t: t.x.gather(1, t.columns),
    "IndexByTensor": lambda t: (t.image[:, t.picks, :, -t.picks], t.flags[t.picks]),
    "ScatterElements": lambda t: t.x.scatter_add(1, t.columns // 2, t.y[:, :2]),
    "ExpandDims Shape": lambda t: t.x.select_scatter(t.gain, 0, -1),
    "Expand": lambda t: aten.slice_backward(t.x, [3, 8], 1, 1, 8, 2),
    "InplaceIndexAdd TensorMove Gather": lambda t: t.x.index_add(0, t.picks, t.y, alpha=2),
    "EmbeddingDenseGrad": lambda t: aten.embedding_dense_backward(t.x, t.picks, 5, 0, False),
    "ReduceSum": lambda t: (t.batch.sum((0, -1), keepdim=True), t.i.sum(), t.x.sum().sum()),
    "ReduceMean": lambda t: t.batch.mean(1),
    "ReduceMeanWithCast": lambda t: t.half.mean(1, dtype=torch.float32),
    "ReduceMax ReduceLogSumExp": lambda t: (t.x.max(), (t.x * 100).logsumexp(1)),
    "ReduceAny ReduceAll": lambda t: (t.flags.any(1), t.flags.all()),
    "LpNormV2": lambda t: [torch.linalg.vector_norm(t.x, p, 1) for p in (1, 2, math.inf)],
    "ArgMaxV2 ArgMin": lambda t: (t.x.argmax(1), t.x.argmin()),
    "ArgMaxWithValue ArgMinWithValue": lambda t: (*t.x.max(0), t.x.argmin(1, keepdim=True)),
    "Cumsum": lambda t: t.x.cumsum(1),
    "Sort TopKV2": lambda t: (*t.x.sort(0, descending=True), *t.x.topk(2, largest=False)),
    "MatMul": lambda t: torch.mm(t.x, t.y.T),
    "MatMulV2": lambda t: torch.addmm(t.half[0], t.half.T, t.half),
    "BatchMatMul": lambda t: torch.bmm(t.batch, t.batch.mT),
    "ReluGrad": lambda t: aten.threshold_backward(t.y, t.x, 0),
    "LeakyRelu": lambda t: F.leaky_relu(t.x, 0.2),
    "LeakyReluGrad": lambda t: aten.leaky_relu_backward(t.y, t.x, 0.2, False),
    "Swish": lambda t: F.silu(t.x),
    "SigmoidGrad": lambda t: aten.sigmoid_backward(t.y, t.unit),
    "TanhGrad": lambda t: aten.tanh_backward(t.y, t.unit),
    "Gelu": lambda t: F.gelu(t.x, approximate="tanh"),
    "GeluGrad": lambda t: aten.gelu_backward(t.y, t.x, approximate="tanh"),
    "SoftmaxV2 LogSoftmaxV2": lambda t: (t.x.softmax(0), t.x.log_softmax(-1)),
    "SoftmaxGrad": lambda t: aten._softmax_backward_data(t.y, t.unit, 0, torch.float32),
    "LogSoftmaxGrad": lambda t: aten._log_softmax_backward_data(t.y, -t.unit, 1, torch.float32),
    "NLLLoss NLLLossGrad": nll_gradient,
    "MseLoss": lambda t: F.mse_loss(t.x, t.y),
    "MseLossGrad": lambda t: aten.mse_loss_backward(t.unit, t.x, t.y, 0),
    "LayerNormV4": lambda t: aten.native_layer_norm(t.batch, [3, 4], t.x, t.y, 1e-2),
    "LayerNormGradV3": layer_norm_gradients,
    "BNInfer": lambda t: F.batch_norm(t.image, t.offset, t.gain, t.gain * 2, -t.offset),
    "BNInferGrad BNTrainingUpdateGrad": frozen_batch_norm_gradients,
    "Conv2D": lambda t: aten.convolution(t.image, t.filters, t.offset, *CONVOLUTION),
    "Conv2DBackpropInput Conv2DBackpropFilter FlattenV2": convolution_gradients,
    "MaxPoolWithArgmaxV1 MaxPoolGradWithArgmaxV1": max_pool_gradient,
    "AdaptiveAvgPool2d": lambda t: aten._adaptive_avg_pool2d(t.image, [2, 3]),
    "AdaptiveAvgPool2dGrad": lambda t: aten._adaptive_avg_pool2d_backward(
        t.other_image[:, :, :2, :3], t.image
    ),
}


def batch_norm_nodes(g):
    statistics = ge.TensorMove(g.offset), ge.TensorMove(g.gain)
    y, *running, mean, variance = ge.BatchNormV3(
        g.image, g.gain, g.offset, *statistics, epsilon=0.01, momentum=0.25
    )
    sums = ge.BNTrainingUpdateGrad(g.other_image, g.image, mean, variance, epsilon=0.01)
    dx = ge.BNTrainingReduceGrad(
        g.other_image, g.image, *sums, g.gain, mean, variance, epsilon=0.01
    )
    return [y, *running, dx]


def batch_norm_in_torch(t):
    running, image = [t.offset.clone(), t.gain.clone()], t.image.clone().requires_grad_()
    y = F.batch_norm(image, *running, t.gain, t.offset, True, 0.25, 0.01)
    return [y, *running, *torch.autograd.grad(y, image, t.other_image)]


# Ops and attributes that only a converter of one's own emits: the nodes, and the same in torch.
BUILT = {
    "Square": (lambda g: ge.Square(g.i), lambda t: t.i**2),
    "Erfc": (lambda g: ge.Erfc(g.x), lambda t: 1 - t.x.erf()),
    "Rint": (lambda g: ge.Rint(g.odd), lambda t: t.odd.round()),
    "Trunc": (lambda g: ge.Trunc(g.x), lambda t: t.x.int().float()),
    "IsNan": (lambda g: ge.IsNan(g.odd), lambda t: t.odd != t.odd),
    "IsFinite": (lambda g: ge.IsFinite(g.odd), lambda t: t.odd.abs() < math.inf),
    "Exp": (lambda g: ge.Exp(g.x, base=2, scale=0.5, shift=1), lambda t: 2 ** (t.x / 2 + 1)),
    "Div": (
        lambda g: [ge.Div(g.x, g.unit), ge.Div(g.i, g.j)],
        lambda t: [t.x / t.unit, (t.i / t.j).long()],
    ),
    "Mod": (lambda g: ge.Mod(g.i, g.j), lambda t: torch.tensor([1, -1, 2, -1])),
    "TruncateMod": (lambda g: ge.TruncateMod(g.x, g.unit), lambda t: t.x.fmod(t.unit)),
    "Atan2": (lambda g: ge.Atan2(g.x, g.y), lambda t: torch.complex(t.y, t.x).angle()),
    "BitwiseXor": (lambda g: ge.BitwiseXor(g.i, g.j), lambda t: t.i ^ t.j),
    "LeftShift": (lambda g: ge.LeftShift(g.i, 2), lambda t: t.i * 4),
    "RightShift": (lambda g: ge.RightShift(g.i, 2), lambda t: t.i // 4),
    "Adds": (lambda g: ge.Adds(g.x, value=1.5), lambda t: t.x + 1.5),
    "ClipByValue": (lambda g: ge.ClipByValue(g.i, -2, 8), lambda t: t.i.clamp(-2, 8)),
    "Size": (lambda g: ge.Size(g.batch), lambda t: torch.tensor(24).int()),
    "Empty": (
        lambda g: [
            ge.Empty(ge.Shape(g.x), dtype=DataType.DT_FLOAT),
            ge.Empty(ge.Shape(g.i), dtype=DataType.DT_INT8),
            ge.Empty(ge.Shape(g.i), dtype=DataType.DT_INT64, init=True),
        ],
        lambda t: [t.x * math.nan, torch.full((4,), 127).to(torch.int8), t.i * 0],
    ),
    "Assign": (lambda g: ge.Assign(ge.TensorMove(g.x), g.y), lambda t: t.y),
    "Unpack": (lambda g: ge.Unpack(g.x, num=4, axis=1), lambda t: list(t.x.T)),
    "Slice": (lambda g: ge.Slice(g.batch, [1, 0, 1], [1, -1, 2]), lambda t: t.batch[1:, :, 1:3]),
    "StridedSlice": (
        lambda g: ge.StridedSlice(g.x, [0, -1], [9, 0], [2, -2]),
        lambda t: t.x[::2, [3, 1]],
    ),
    "ScatterElements": (
        lambda g: ge.ScatterElements(g.gain, g.picks, floats([2, 3, 4]), reduction="mul"),
        lambda t: t.gain * torch.tensor([3, 1, 8, 1]),
    ),
    "ScatterNdUpdate": (
        lambda g: ge.ScatterNdUpdate(ge.TensorMove(g.x), [[2], [0], [1]], g.y),
        lambda t: t.y[[1, 2, 0]],
    ),
    "UnsortedSegmentSum": (
        lambda g: ge.UnsortedSegmentSum(g.x, g.picks, 4),
        lambda t: F.one_hot(t.picks, 4).T.float() @ t.x,
    ),
    "ReduceMin": (lambda g: ge.ReduceMin(g.x, [1]), lambda t: t.x.min(1).values),
    "ReduceProd": (
        lambda g: ge.ReduceProd(g.batch, [0, 2], keep_dims=True),
        lambda t: t.batch.prod(0, True).prod(2, True),
    ),
    "ReduceProdD": (lambda g: ge.ReduceProdD(g.x, axes=[0]), lambda t: t.x.prod(0)),
    "ReduceSum": (lambda g: ge.ReduceSum(g.x, []), lambda t: t.x),
    "Cumsum": (
        lambda g: ge.Cumsum(g.i, 0, exclusive=True, reverse=True),
        lambda t: torch.tensor([4, 11, -1, 0]),
    ),
    "MatMul": (lambda g: ge.MatMul(g.x, g.y, None, transpose_x1=True), lambda t: t.x.T @ t.y),
    "BatchMatMulV2": (
        lambda g: ge.BatchMatMulV2(g.batch, g.y, g.gain, None, adj_x1=True),
        lambda t: t.batch.mT @ t.y + t.gain,
    ),
    "GeluV2": (lambda g: ge.GeluV2(g.x), lambda t: F.gelu(t.x)),
    "GeluGradV2": (lambda g: ge.GeluGradV2(g.y, g.x), lambda t: aten.gelu_backward(t.y, t.x)),
    "BatchNormV3 BNTrainingReduceGrad": (batch_norm_nodes, batch_norm_in_torch),
}

# torch code that draws 4096 numbers or more through the named ops, with their mean and deviation.
RANDOM = {
    "StatelessRandomUniformV2": (lambda x: torch.rand(x.shape, device=x.device), 0.5, 12**-0.5),
    "StatelessRandomNormalV2": (lambda x: torch.randn(x.shape, device=x.device), 0, 1),
    "StatelessBernoulli": (lambda x: torch.bernoulli(x * 0.2), 0.2, 0.4),
    "StatelessRandperm": (lambda x: torch.randperm(4096, device=x.device) / 4096, 0.5, 12**-0.5),
    "StatelessDropOutGenMask DropOutDoMask": (
        lambda x: aten.native_dropout(x, 0.2, True)[0],
        1,
        0.5,
    ),
}


def op_types(*tables):
    return {op_type for table in tables for names in table for op_type in names.split()}


def launched(counted):
    return {name.removeprefix("ge::") for name in counted.launches}


def test_every_row_has_a_case():
    # The vendor's fused ops and the collectives have test files of their own.
    own_files = ("vendor", "language", "communication")
    ordinary = {op for op, each in ROWS.items() if not each.compute.__module__.endswith(own_files)}
    assert ordinary == op_types(CONVERTED, BUILT, RANDOM)


@pytest.mark.quick
@pytest.mark.compiles
def test_rows_compute_what_torchairs_converters_mean(npu):
    lacking = {"Bitcast", "TruncateDiv"} if IS_FIRST_TORCH_NPU else set()
    cases = {names: case for names, case in CONVERTED.items() if names not in lacking}

    def all_cases(t):
        return {names: case(t) for names, case in cases.items()}

    operands = make_operands()
    compiled = torch.compile(all_cases, backend=torchair.get_npu_backend(), fullgraph=True)
    on_device = {name: tensor.to(npu) for name, tensor in operands.items()}
    with sim.counters() as counted:
        actual = compiled(SimpleNamespace(**on_device))
    expected = all_cases(SimpleNamespace(**operands))
    torch.testing.assert_close(actual, expected, equal_nan=True, check_device=False)
    assert op_types(cases) - launched(counted) == set()
    torch.testing.assert_close(on_device, operands, equal_nan=True, check_device=False)


@pytest.mark.parametrize("names", BUILT)
def test_rows_compute_what_their_definitions_say(names):
    nodes, in_torch = BUILT[names]
    operands = make_operands()
    expected = in_torch(SimpleNamespace(**operands))
    expected = expected if isinstance(expected, list) else [expected]
    with sim.counters() as counted:
        actual = run(
            lambda *data: nodes(SimpleNamespace(**dict(zip(operands, data, strict=True)))),
            *operands.values(),
            dtypes=[tensor.dtype for tensor in expected],
        )
    torch.testing.assert_close(actual, expected, equal_nan=True)
    assert op_types([names]) <= launched(counted)


@pytest.mark.quick
@pytest.mark.compiles
def test_random_rows_follow_their_distributions_and_the_seed(npu):
    @torch.compile(backend=torchair.get_npu_backend(), fullgraph=True)
    def draw(x):
        return [case(x) for case, _, _ in RANDOM.values()]

    ones = torch.ones(65, 65, device=npu)
    torch.manual_seed(3)
    with sim.counters() as counted:
        first, second = draw(ones), draw(ones)
    torch.manual_seed(3)
    torch.testing.assert_close(draw(ones), first, rtol=0, atol=0)
    assert op_types(RANDOM) <= launched(counted)
    for one, other, (_, mean, deviation) in zip(first, second, RANDOM.values(), strict=True):
        assert not torch.equal(one, other)
        assert one.cpu().mean() == pytest.approx(mean, abs=0.06 * deviation)
        assert one.cpu().std() == pytest.approx(deviation, rel=0.05)


def test_a_row_is_registered_once():
    with pytest.raises(ValueError, match="Add already has a row"):
        row("Add")(lambda x1, x2: x1)


def test_every_amendment_names_a_real_port():
    for dtype, ops in amendments.EXTRA_DTYPES.items():
        for op_type, names in ops.items():
            inputs, outputs, _ = find_definition(op_type)
            assert all(dtype in (inputs | outputs)[name].dtypes for name in names.split())


def node(op_type, attrs=None, **inputs):
    return ge_op(op_type, inputs=inputs, outputs=["y"], attrs=attrs)


def cast(x, dtype):
    return ge.Cast(x, dst_type=torch_type_to_ge_type(dtype))


def image(x):
    return ge.Reshape(x, [1, 1, 3, 4])


def convolve(x, *, strides=(1, 1, 1, 1), pads=(0, 0, 0, 0), data_format="NCHW"):
    return ge.Conv2D(x, x, None, None, strides=strides, pads=pads, data_format=data_format)


def uniform(algorithm):
    state = cast([0], torch.uint64)
    return ge.StatelessRandomUniformV2([2], state, state, cast(algorithm, torch.int32))


# Each takes a float32[3, 4].
INVALID = {
    r"Sin \(node Sin\): the input x is int32, but .* allows bf": lambda x: ge.Sin(ge.Shape(x)),
    "the output y is float64": lambda x: ge.Shape(x, dtype=DataType.DT_DOUBLE),
    "x1, x2 must have one dtype, but have float16, float32": lambda x: ge.Add(
        x, cast(x, torch.float16)
    ),
    "Mul.*must have one dtype": lambda x: ge.Mul(x, cast(x, torch.int64)),
    "Pack.*x must have one dtype": lambda x: ge.Pack([x, cast(x, torch.int32)], N=2),
    "Add.* needs the input x2": lambda x: node("Add", x1=x),
    "has no input 'other'. Its inputs are x1, x2": lambda x: node("Add", x1=x, other=x),
    "must come in the order x1, x2": lambda x: node("Sub", x2=x, x1=x),
    "has no output 'y'": lambda x: node("Trunc", input_x=x),
    "gives 1 outputs, but has 2": lambda x: ge_op("Neg", inputs={"x": x}, outputs=["y", "y"])[0],
    "needs the attribute value": lambda x: node("Muls", x=x),
    "value must be Float, but is Int": lambda x: node("Muls", {"value": attr.Int(2)}, x=x),
    "has no attribute 'alpha'": lambda x: node("Neg", {"alpha": attr.Int(2)}, x=x),
    r"GatherV2.*index 3 is outside \[0, 3\)": lambda x: ge.GatherV2(x, [0, 3], 0),
    r"GatherV2.*index -1 is outside \[0, 3\)": lambda x: ge.GatherV2(x, [-1], 0),
    r"index -4 is outside \[-3, 3\)": lambda x: ge.Gather(x, [-4], negative_index_support=True),
    "GatherElements.*index 4": lambda x: ge.GatherElements(x, [[4]], dim=1),
    "IndexByTensor.*index 3": lambda x: ge.IndexByTensor(x, [ge.Const([3])], indices_mask=[1]),
    "ScatterElements.*index -4": lambda x: ge.ScatterElements(x, [[-4]], floats([[1]])),
    "ScatterNdUpdate.*index 4": lambda x: ge.ScatterNdUpdate(x, [[0, 4]], floats([1])),
    "UnsortedSegmentSum.*index 2": lambda x: ge.UnsortedSegmentSum(x, [0, 1, 2], 2),
    "NLLLoss.*index 4": lambda x: ge.NLLLoss(x, [0, -100, 4], None)[0],
    r"updates must be \[1, 1\], not \[3, 4\]": lambda x: ge.ScatterElements(x, [[0]], x),
    "axis 2 is out of range for 2 dimensions": lambda x: ge.ReduceSum(x, [2]),
    "expected a list of integers": lambda x: ge.Reshape(x, [[12]]),
    "expected one element": lambda x: ge.Fill([2], x),
    "must not be negative": lambda x: ge.Fill([-1], 0.0),
    "Reshape.*invalid for input of size 12": lambda x: ge.Reshape(x, [5]),
    "cannot squeeze axis 0": lambda x: ge.Squeeze(x, axis=[0]),
    "N is 3, but there are 2 parts": lambda x: ge.ConcatV2([x, x], 0, N=3),
    "the offset -1 is negative": lambda x: ge.Slice(x, [-1, 0], [1, 1]),
    "paddings needs 4 elements": lambda x: ge.PadV3(x, [1, 1], None),
    "covers elements 1 to 12 of a tensor that has 12": lambda x: ge.AsStrided(x, [12], [1], 1),
    r"cannot assign \[\] to \[3, 4\]": lambda x: ge.Assign(x, 1.0),
    "base must be positive": lambda x: ge.Exp(x, base=-2),
    "only the last axis can be sorted": lambda x: ge.Sort(x, axis=0)[0],
    "must be matrices": lambda x: ge.MatMul(image(x), x, None),
    "need two dimensions or more": lambda x: ge.BatchMatMul(x, ge.Reshape(x, [12])),
    "bias must be one row of 4": lambda x: ge.MatMul(x, x, x, transpose_x1=True),
    "x must have four dimensions": convolve,
    "N and C steps must be 1": lambda x: convolve(image(x), strides=[2, 1, 1, 1]),
    r"must be \[1, h, w, 1\]": lambda x: ge.MaxPoolWithArgmaxV1(
        image(x), ksize=[1, 1, 2, 2], strides=[1] * 4, pads=[1] * 4
    )[0],
    "one value for each channel": lambda x: ge.BNInferGrad(image(x), x, x),
    "mask must have 16 bytes, not 12": lambda x: ge.DropOutDoMask(x, cast(x, torch.uint8), 0.5),
}
NOT_SIMULATED = {
    "does not have: Elu, Mish": lambda x: ge.Mish(ge.Neg(ge.Elu(x))),
    "the input offset_w is not": lambda x: ge.MatMulV2(x, x, None, cast(x, torch.int8)),
    "batch_dims=1 is not": lambda x: ge.GatherV2(x, [0], 1, batch_dims=1),
    "mode='reflect' is not": lambda x: ge.PadV3(x, [0, 0, 1, 1], None, mode="reflect"),
    "reduction='max' is not": lambda x: ge.ScatterElements(
        x, [[0]], floats([[1]]), reduction="max"
    ),
    "reduction='median' is not": lambda x: ge.MseLoss(x, x, reduction="median"),
    "data_format='NHWC' is not": lambda x: convolve(image(x), data_format="NHWC"),
    "uneven pads": lambda x: convolve(image(x), pads=[0, 1, 0, 0]),
    "quantized convolution": lambda x: convolve(cast(image(x), torch.int8)),
    "quantized product": lambda x: ge.MatMulV2(*[cast(x, torch.int8)] * 2, None, None),
    "softmax over the axes": lambda x: ge.SoftmaxV2(x, axes=[0, 1]),
    "change of the element size": lambda x: ge.Bitcast(x, type=DataType.DT_INT8),
    "data type 29 is not": lambda x: ge.Cast(x, dst_type=DataType.DT_INT4),
    "alg=2 is not": lambda x: uniform(2),
    "type list_list_float": lambda x: node("Neg", {"a": attr.ListListFloat([[1.0]])}, x=x),
}


@pytest.mark.parametrize("message", INVALID)
def test_a_node_that_breaks_its_definition_fails(message):
    with pytest.raises(RuntimeError, match=message) as raised:
        run(INVALID[message], torch.ones(3, 4))
    assert not isinstance(raised.value, NotImplementedError)


@pytest.mark.parametrize("message", NOT_SIMULATED)
def test_what_is_not_simulated_is_refused(message):
    with pytest.raises(NotImplementedError, match=message):
        run(NOT_SIMULATED[message], torch.ones(3, 4))


def test_a_missing_op_is_refused_when_the_graph_is_compiled(npu):
    graph = load(ge.Mish, [torch.ones(2, device=npu)], [torch.float32])
    with pytest.raises(NotImplementedError, match="does not have: Mish"):
        graph.compile()


def test_a_row_needs_a_definition(monkeypatch):
    monkeypatch.setitem(ROWS, "Invented", ROWS["Neg"])
    with pytest.raises(RuntimeError, match="torchair has no definition of it"):
        run(lambda x: node("Invented", x=x), torch.ones(2))


def test_a_graph_must_be_loaded_first():
    with pytest.raises(RuntimeError, match="must be loaded"):
        GeGraph().compile()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda ops: ops[1].input.append("Abs:-1"), "cycle through the node Abs"),
        (lambda ops: ops[1].input.append("gone:-1"), "Neg reads gone:-1, which does not exist"),
        (lambda ops: setattr(ops[1], "name", "Abs"), "one name to several nodes"),
        (lambda ops: ops.pop(), "0 NetOutput nodes"),
    ],
)
def test_a_malformed_graph_is_refused(npu, damage, message):
    def reload_and_compile():
        graph.load({})
        graph.compile()

    graph = load(lambda x: ge.Abs(ge.Neg(x)), [torch.ones(2, device=npu)], [torch.float32])
    damage(graph.op)
    with pytest.raises(RuntimeError, match=message):
        reload_and_compile()


def test_inputs_and_outputs_are_held_to_their_declarations(npu):
    x = torch.ones(2, 2, device=npu)
    graph = load(ge.Neg, [x], [torch.float32])
    for arguments, message in [
        (([],), "takes 1 inputs, not 0"),
        (([x.cpu()],), "input in0 must be on npu, not cpu"),
        (([x.half()],), r"in0 is declared as float32\[2, 2\], but is float16\[2, 2\]"),
        (([x[:1]],), r"but is float32\[1, 2\]"),
        (([x.T],), "in0 is not contiguous"),
        (([x], [None, None]), "1 outputs, but 2 are assigned"),
        (([x], [x[0]]), r"assigned to output 0 is declared as float32\[2, 2\]"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            graph.run(*arguments)
    with pytest.raises(RuntimeError, match="input in0 must be on cpu, not npu"):
        load(ge.Neg, [x.cpu()], [torch.float32]).run([x])
    with pytest.raises(RuntimeError, match=r"output 0 \(Neg:0\) is declared as int32"):
        load(ge.Neg, [x], [torch.int32]).run([x])
    with pytest.raises(RuntimeError, match=r"declared as float32\[-1, 3\], but is float32\[2, 2\]"):
        load(ge.Neg, [x], [torch.float32], shape=[-1, 3]).run([x])


def test_only_edges_decide_what_runs_and_when(npu):
    def build(a, b, c):
        ge.Mish(a)  # unreachable, so it needs no row
        ge.Assign(a, c)  # unreachable
        read = ge.Neg(b)
        ge_op("NoOp", inputs=None, outputs=None, node_name="gate", dependencies=[read])
        write = ge.Assign(b, c, dependencies=[SimpleNamespace(controller="gate:-1")])
        return [ge.Abs(b, dependencies=[write]), read], [ge.Assign(c, a, dependencies=[write])]

    inputs = [torch.tensor(value, device=npu) for value in (1.0, 2.0, 3.0)]
    graph = load(build, inputs, [torch.float32] * 2)
    graph.op.reverse()
    graph.load({})
    assert [output.item() for output in graph.run(inputs)] == [3, -2]
    assert [tensor.item() for tensor in inputs] == [1, 3, 1]


def test_outputs_are_read_before_any_input_is_written_back(npu):
    a, b = torch.tensor([1.0, 2.0], device=npu), torch.tensor([3.0, 4.0], device=npu)
    graph = load(lambda a, b: [b, ge.Reshape(a, [2]), ge.Reshape(a, [1, 2])], [a, b], [a.dtype] * 3)
    first, second, old_a = graph.run([a, b], [a, b, None])
    assert (first is a, second is b) == (True, True)
    assert (a.tolist(), b.tolist(), old_a.tolist()) == ([3, 4], [1, 2], [[1, 2]])


def test_a_ref_op_changes_neither_a_constant_nor_the_source_of_a_copy(npu):
    def build(x):
        targets = [floats([5]), ge.Transpose(x, [0]), cast(x, torch.float32)]
        return [ge.InplaceIndexAdd(target, [0], floats([1]), None, axis=0) for target in targets]

    x = torch.zeros(1, device=npu)
    graph = load(build, [x], [x.dtype] * 3)
    for _ in range(2):
        assert [output.item() for output in graph.run([x])] == [6, 1, 1]
    assert x.item() == 0


def test_counters_see_each_node_and_the_live_intermediates(npu):
    def build(x):
        large = ge.BroadcastTo(x, [256, 1024])
        for _ in range(5):
            large = ge.Reshape(ge.Neg(large), [-1])
        return ge.ReduceSum(large, [0])

    x = torch.ones(1024, device=npu)
    graph = load(build, [x], [x.dtype])
    gc.collect()  # garbage that is freed inside the block would lower the peak
    with sim.counters() as counted:
        graph.compile()
        graph.run([x])
        graph.run([x])
    per_run = {"ge::BroadcastTo": 1, "ge::Neg": 5, "ge::Reshape": 5, "ge::ReduceSum": 1}
    assert counted.launches == {name: 2 * count for name, count in per_run.items()}
    assert (counted.graphs_compiled, counted.graph_runs, counted.host_reads) == (1, 2, 0)
    assert counted.peak_bytes == 2 * 2**20


def test_a_dump_has_one_line_for_each_node(npu, tmp_path):
    def build(x, size):
        summed = ge.ReduceSum(x, [1], keep_dims=True)
        return ge.Add(summed, floats([0] * 17), dependencies=[size])

    with dump_graphs(tmp_path / "new" / "folder") as paths:
        load(build, [torch.ones(2, 3, device=npu), torch.tensor(4)], [torch.float32]).compile()
    assert [path.read_text().splitlines() for path in paths] == [
        [
            "graph built",
            "in0 = Data() {index=0} -> float32[2, 3] on device",
            "in1 = Data() {index=1} -> int64[] on host",
            "Const = Const() {value=int64[1] [1]}",
            "ReduceSum = ReduceSum(x=in0:0, axes=Const:0) {keep_dims=True}",
            "Const_1 = Const() {value=float32[17] ...}",
            "Add = Add(x1=ReduceSum:0, x2=Const_1:0) after in1",
            "NetOutput = NetOutput(input0=Add:0) -> (float32[-2])",
        ]
    ]


def test_dumps_stay_in_their_folder_and_overwrite_nothing(npu, tmp_path):
    def compile_graph(build=ge.Neg):
        load(build, [torch.ones(1, device=npu)], [torch.float32], name="../a b").compile()

    taken = tmp_path / "000____a_b.txt"
    taken.write_text("mine")
    with dump_graphs(str(tmp_path)) as paths:
        compile_graph()
        with pytest.raises(NotImplementedError, match="Mish"):
            compile_graph(ge.Mish)
    compile_graph()
    assert [path.name for path in paths] == ["001____a_b.txt", "002____a_b.txt"]
    assert sorted(tmp_path.iterdir()) == [taken, *paths]
    assert taken.read_text() == "mine"
    assert "Mish(x=in0:0)" in paths[1].read_text()

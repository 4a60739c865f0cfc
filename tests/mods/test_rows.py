"""Reductions over small rows, which the recorder unrolls."""

import json
import math

import pytest
import torch
import varlen_oracle
from harness import (
    AOT_DYNAMIC,
    CPP,
    GE,
    MODES,
    NPU,
    PORTABLE,
    assert_close,
    assert_same_gradients,
    check,
    in_modes,
    make_qkv,
    may_take_portable,
)
from oracle import over_all_pairs, reference
from torch import linalg

import torch_npu_ext as ext
from torch_npu_ext.mods.lowering import lower
from torch_npu_ext.mods.serialization import parse
from torch_npu_ext.mods.tracer import trace
from torch_npu_ext.npu import budget

pytestmark = may_take_portable
# A mod that fell back to Python would give the right values too.
stays_in_the_set = pytest.mark.usefixtures("_without_the_python_path")


@pytest.fixture
def _without_the_python_path(monkeypatch):
    def refuse(operands, outside):
        pytest.fail(outside)

    monkeypatch.setattr("torch_npu_ext.attention.flex.choose_for_python", refuse)


LENGTH = 20
generator = torch.Generator().manual_seed(0)
x, y = (torch.randn(2, LENGTH, 5, generator=generator).requires_grad_() for _ in range(2))
weight = torch.randn(5, generator=generator).requires_grad_()
# Few distinct values, so rows have ties and some are equal.
coarse = torch.randint(2, (LENGTH, 3), generator=generator).float().requires_grad_()
picks = torch.randint(LENGTH, (2, LENGTH, 5), generator=generator)
small = torch.randint(256, (LENGTH, 5), generator=generator).to(torch.uint8)
short = torch.randn(LENGTH, 5, generator=generator).bfloat16()
edges, offset = torch.tensor([1, 2, 4, 8, 300]), torch.tensor(200)
LEARNED = [x, y, weight, coarse]


def rotary(query_rope, key_rope, group):
    """The positional term of latent attention, as attention-gym spells it."""
    scale = 0.125

    def score_mod(score, b, h, q_idx, kv_idx):
        return score + (scale * torch.dot(query_rope[b, h, q_idx], key_rope[b, h // group, kv_idx]))

    return score_mod


def ropes(batch, heads, key_heads, queries, keys, size=64):
    shapes = ((batch, heads, queries, size), (batch, key_heads, keys, size))
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


@in_modes(*MODES)
@pytest.mark.long_with("inductor", "aot_eager")
@stays_in_the_set
def test_the_rotary_mod_trains(mode):
    qkv, learned = make_qkv(40, 150, batch=2, heads=4, kv_heads=1), ropes(2, 4, 1, 40, 150)
    check(mode.attention(), qkv, rotary(*learned, 4), learned=learned, enable_gqa=True)


@pytest.mark.parametrize(
    ("queries", "kv_heads", "group", "threads"),
    [(1, 1, 4, 1), (3, 1, 2, 2), (300, 1, 1, 3), (300, 2, 4, 2), (130, 4, 2, 1)],
)
def test_heads_that_share_a_tile_of_keys_each_get_their_own_rows(queries, kv_heads, group, threads):
    torch.set_num_threads(threads)
    qkv = make_qkv(queries, 260, batch=2, heads=4, kv_heads=kv_heads)
    learned = ropes(2, 4, 4 // group, queries, 260)
    check(CPP.attention(), qkv, rotary(*learned, group), learned=learned, enable_gqa=True)


@in_modes(CPP, PORTABLE, NPU)
@stays_in_the_set
def test_hidden_rows_may_hold_anything_and_a_batch_may_share_its_keys(mode):
    (query, *_), (_, key, value) = make_qkv(LENGTH, batch=2), make_qkv(LENGTH)
    query_rope, key_rope = learned = ropes(2, 2, 2, LENGTH, LENGTH)
    spoilt = key_rope.masked_fill(torch.arange(LENGTH)[:, None] >= 12, math.nan)

    def early(b, h, i, j):
        return j < 12

    out = mode.attention()(query, key, value, rotary(query_rope, spoilt, 1), mask_mod=early)
    expected = reference(query, key, value, rotary(*learned, 1), early)[0]
    assert_close(out, expected)
    assert_same_gradients([out], [expected], [query, key, value, *learned])


@in_modes(CPP, PORTABLE, NPU, GE)
def test_the_rotary_mod_in_varlen_attn(mode):
    batch, learned = varlen_oracle.packed([(4, 37), (0, 5), (19, 140)]), ropes(3, 4, 2, 140, 140)
    attend = varlen_oracle.attention(mode)
    varlen_oracle.check(attend, batch, learned, score_mod=rotary(*learned, 2))


@in_modes(PORTABLE, NPU)
def test_ordinary_ops_take_a_dot_product_in_as_many_steps_at_any_size(mode):
    def steps(size):
        qkv, learned = make_qkv(), ropes(1, 2, 1, 8, 8, size)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            mode.attention()(*qkv, rotary(*learned, 2)).sum().backward()
        return sum(event.name in ("aten::index", "aten::mul") for event in profile.events())

    assert 0 < steps(64) == steps(32)


def test_the_memory_budget_counts_the_values_of_a_row_unless_it_is_in_a_product():
    def bytes_per_pair(score_mod):
        program = parse(trace(score_mod, None, torch.float32, x.device)[0])
        return budget.bytes_per_pair(lower(program).score, (1, 2, LENGTH, LENGTH))

    assert bytes_per_pair(lambda s, b, h, i, j: s + x[h, i] @ y[h, j]) == 2 * 4
    assert bytes_per_pair(lambda s, b, h, i, j: s + (x[h, i] - y[h, j]).norm()) == 2 * 4 * 5


class Latent(torch.nn.Module):
    def forward(self, query, key, value, query_rope, key_rope):
        return ext.flex_attention(query, key, value, rotary(query_rope, key_rope, 2))


def latent_inputs(length, size=64):
    return (*make_qkv(length), *ropes(1, 2, 1, length, length, size))


def assert_is_latent(module, inputs):
    out, expected = module(*inputs), reference(*inputs[:3], rotary(*inputs[3:], 2))[0]
    assert_close(out, expected)
    assert_same_gradients([out], [expected], inputs)


@pytest.mark.compiles
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_the_op_in_format_1(strict):
    lengths = [{2: torch.export.Dim.DYNAMIC}] * 5
    program = torch.export.export(Latent(), latent_inputs(9), dynamic_shapes=lengths, strict=strict)
    program = program.run_decompositions({})
    op = torch.ops.npu_ext.flex_attention.default
    (call,) = program.graph.find_nodes(op="call_function", target=op)
    assert json.loads(call.args[3])["version"] == 1
    assert_is_latent(program.module(), latent_inputs(30))


@pytest.mark.compiles
def test_export_keeps_a_row_dynamic_that_is_declared_so():
    sizes = [None] * 3 + [{3: torch.export.Dim.DYNAMIC}] * 2
    program = torch.export.export(Latent(), latent_inputs(9, 5), dynamic_shapes=sizes)
    inputs = latent_inputs(9, 7)
    assert_close(program.module()(*inputs), reference(*inputs[:3], rotary(*inputs[3:], 2))[0])


@pytest.mark.compiles
@stays_in_the_set
def test_a_dynamic_graph_serves_every_length_and_follows_the_size_of_the_row():
    compiled = AOT_DYNAMIC.compile(Latent())
    assert_is_latent(compiled, latent_inputs(9))
    with torch.compiler.set_stance("fail_on_recompile"):
        assert_is_latent(compiled, latent_inputs(30))
    assert_is_latent(compiled, latent_inputs(30, size=3))


# Spellings


def products(s, b, h, i, j):
    left, right = x[h, i], y[h][j]
    functions = torch.inner(left, right) - linalg.vecdot(right, y[b, i]) + torch.vdot(left, weight)
    return s + (left @ right + weight @ right - left.dot(x[b, i - j]) + functions) / 4


def sums(s, b, h, i, j):
    product = x[h, i] * y[h, j]
    kept = product.sum(-1, keepdim=True) * torch.mean(product - s, dim=0)
    return (kept[0] + torch.sum(weight * s, (0,)) + (x[b, j] / 2).mean(dtype=torch.float64)) / 4


def arithmetic(s, b, h, i, j):
    row = alias = torch.where(x[h, i] > 0, y[h, j].tanh(), 0.5) + (weight * j).cos() ** 2
    before = row.clone()
    alias *= torch.relu(1 - x[h, j]).clamp(max=i / 9)
    first, second, *_ = row
    chosen = torch.where(i > j, before, torch.ones_like(before))
    return s + (row - chosen).sum() + first * second - row[-1]


def norms(s, b, h, i, j):
    gap, tied = x[h, i] - x[h, j], coarse[i] - coarse[j]
    orders = gap.norm(p=1) - linalg.norm(tied, math.inf) + linalg.vector_norm(gap, 2, dim=-1)
    return s - (gap.norm() + torch.norm(tied, dim=0) + linalg.norm(y[h, j]) + orders) / 4


def extremes(s, b, h, i, j):
    return s + coarse[j].amax() - torch.amin(coarse[i] * s, -1) + x[h, j].max() * y[h, j].min()


def integers(s, b, h, i, j):
    bucket = (abs(i - j) >= edges).sum()
    wrapped = (small[j] + offset).sum() + small[i] @ small[j] + (small[j] < edges).sum()
    return s + x[h, bucket, 0] + wrapped / 500 + (small[j] / 256).sum() + picks[h, j].amax() / 9


def cut_gradients(s, b, h, i, j):
    with torch.no_grad():
        frozen = x[h, i]
    return s + frozen @ y[h, j] + x[h, j].detach() @ weight


def selected(b, h, i, j):
    near = (x[h, i] - x[h, j]).norm() < 2
    return (picks[h, i] == j).any(-1) | (near & ~torch.all(picks[h, j] > 2)) | (small[j] > 60).all()


SCORE_MODS = [products, sums, arithmetic, norms, extremes, integers, cut_gradients]


def everything(s, b, h, i, j):
    at = (s, b, h, i, j)
    floats = products(*at) + sums(*at) + arithmetic(*at) + norms(*at) + extremes(*at)
    return (floats + integers(*at) + cut_gradients(*at)) / 4


@pytest.mark.parametrize("score_mod", SCORE_MODS)
@stays_in_the_set
def test_spellings(score_mod):
    check(PORTABLE.attention(), make_qkv(LENGTH, batch=2), score_mod, learned=LEARNED)


@in_modes(CPP, AOT_DYNAMIC, NPU, GE)
@stays_in_the_set
def test_all_spellings_at_once(mode):
    check(mode.attention(), make_qkv(LENGTH, batch=2), everything, selected, learned=LEARNED)


@in_modes(CPP, AOT_DYNAMIC, NPU, GE)
@pytest.mark.long_with("torchair")
@stays_in_the_set
def test_slices(mode):
    def sliced(s, b, h, i, j):
        rows = x[h, i, :] @ y[h, j, ...] + x[h, i, 1:3] @ y[h][j][-2:] + y[h, j][..., ::2].sum()
        rows = rows + (x[h, i] * y[h, j])[1::2].sum()
        rows = rows + x[:, j, 0].norm()
        return s + rows + x[h, :3, 4].sum() * y[:, j, 2][h] + y[:, 1:][h, 0, 0]

    def whole(s, b, h, i, j):
        return s + bias[h, i, j]

    bias = x @ y.mT + x[..., 1:3] @ y[..., -2:].mT + y[:, None, :, ::2].sum(-1)
    bias = bias + x[..., 0].norm(dim=0) + (x[:, :3, 4].sum(1, True) * y[..., 2])[:, None]
    bias = bias + y[:, 1, 0, None, None] + x[..., 1::2] @ y[..., 1::2].mT
    qkv = make_qkv(LENGTH)
    out, expected = mode.attention()(*qkv, sliced), reference(*qkv, whole)[0]
    assert_close(out, expected)
    assert_same_gradients([out], [expected], [*qkv, x, y])


@stays_in_the_set
def test_a_row_of_one_value_may_be_the_result():
    qkv = make_qkv()
    out = PORTABLE.attention()(*qkv, lambda s, b, h, i, j: (s * x[h, j]).sum(0, keepdim=True))
    assert_close(out, reference(*qkv, lambda s, b, h, i, j: (s * x[h, j]).sum())[0])


@pytest.mark.filterwarnings("error:.*outside the closed set")
def test_a_block_mask_from_rows():
    mask = ext.create_block_mask(selected, 1, 2, LENGTH, LENGTH, "cpu", 2)
    visible = over_all_pairs(selected, (1, 2, LENGTH, LENGTH))
    assert torch.equal(mask.to_dense().bool(), visible.view(1, 2, 10, 2, 10, 2).any(5).any(3))


# Types


@pytest.mark.parametrize(
    "value",
    [
        lambda s, j: short[j] * s,
        lambda s, j: short[j] * x[0, j],
        lambda s, j: small[j] * j,
        lambda s, j: small[j] * s,
        lambda s, j: small[j] * 0.5,
        lambda s, j: small[j] + edges,
        lambda s, j: (small[j] > 0) * j,
        lambda s, j: x[0, j] * s.double(),
        lambda s, j: torch.where(small[j] > 0, short[j], s),
        lambda s, j: torch.where(small[j] > 0, j, s),
        lambda s, j: small[j].sum(),
        lambda s, j: small[j].sum(dtype=torch.int16),
        lambda s, j: small[j].any(),
        lambda s, j: small[j] @ small[j],
        lambda s, j: short[j].norm(),
        lambda s, j: short[j].mean(0, keepdim=True),
    ],
)
def test_dtypes_and_shapes_are_those_of_torch(value):
    found = []
    trace(lambda s, b, h, i, j: found.append(value(s, j)) or s, None, torch.float32, x.device)
    expected = value(torch.tensor(1.0), torch.tensor(1))
    assert (found[0].dtype, found[0].shape) == (expected.dtype, expected.shape)


@stays_in_the_set
def test_16_bit_rows_are_reduced_in_float32_and_only_a_mask_rounds_the_result():
    def biased(table):
        return lambda s, b, h, i, j: s + table[i] @ table[j] + (table[j] * s).mean()

    def mask_mod(b, h, i, j):
        return short[j].sum().float() == totals[j]

    qkv, totals = make_qkv(LENGTH), short.sum(1).float()
    assert (totals != short.float().sum(1)).any()
    out = PORTABLE.attention()(*qkv, biased(short), mask_mod=mask_mod)
    assert_close(out, reference(*qkv, biased(short.double()))[0])


# Limits and errors


def test_a_row_beyond_the_limit_runs_as_python():
    qkv, learned = make_qkv(), ropes(1, 2, 1, 8, 8, size=129)
    assert ext.explain(*qkv, rotary(*(rope[..., :128] for rope in learned), 2)).route == "cpp"
    assert "a row of more than 128 values" in ext.explain(*qkv, rotary(*learned, 2)).reason
    check(ext.flex_attention, qkv, rotary(*learned, 2), learned=learned)


def many_rows(s, b, h, i, j):
    return sum((x[h, i] - y[h, j]).norm() for _ in range(80)) / 80 + s


def assigns(s, b, h, i, j):
    row = x[h, j] * 2
    row[0] = 0.0
    return s + row.sum()


@pytest.mark.parametrize(
    ("score_mod", "reason"),
    [
        (many_rows, "rows that unroll to more than 2048 operations"),
        (assigns, "an assignment to an element"),
        (lambda s, b, h, i, j: s + x[h].sum() * j / 99, r"a tensor of shape (20, 5)"),
        (lambda s, b, h, i, j: s + x[h, j].norm(p=3), "order is not 1, 2 or inf"),
        (lambda s, b, h, i, j: s + (2 * x[h, j])[h], "an index that is not a constant"),
        (lambda s, b, h, i, j: s + coarse[picks[h, j], 0].sum(), "in place of a scalar"),
        (lambda s, b, h, i, j: s + (torch.ones(0) * j).sum(), "an empty row"),
        (lambda s, b, h, i, j: s + (x[h, j] > 0).sign().sum(), "sub on torch.bool"),
    ],
)
def test_what_cannot_be_unrolled_runs_as_python(score_mod, reason):
    qkv = make_qkv(grad=False)
    assert reason in ext.explain(*qkv, score_mod).reason
    with torch.no_grad():
        assert_close(ext.flex_attention(*qkv, score_mod), reference(*qkv, score_mod)[0])


@pytest.mark.parametrize(
    ("term", "error", "message"),
    [
        (lambda j: x[0, j] @ coarse[j], RuntimeError, "size|shapes"),
        (lambda j: (x[0, j] + coarse[j]).sum(), RuntimeError, "must match the size"),
        (lambda j: picks[0, j].mean(), RuntimeError, "floating point"),
        (lambda j: x[0, j].sum(1), IndexError, "out of range"),
        (lambda j: x[0, j], ValueError, r"returned a tensor of shape \(5,\)"),
    ],
)
def test_what_torch_refuses_is_refused(term, error, message):
    with pytest.raises(error, match=message):
        ext.flex_attention(*make_qkv(), lambda s, b, h, i, j: s + term(j))


@in_modes(CPP, PORTABLE)
@stays_in_the_set
def test_a_row_past_the_end_faults_only_where_it_is_visible(mode):
    qkv, learned = make_qkv(), ropes(1, 2, 1, 8, 5)
    out = mode.attention()(*qkv, rotary(*learned, 2), mask_mod=lambda b, h, i, j: j < 5)
    assert_close(out, reference(qkv[0], *(t[:, :, :5] for t in qkv[1:]), rotary(*learned, 2))[0])
    with pytest.raises(IndexError, match=r"index 5 in dimension 2 .* \(1, 1, 5, 64\)"):
        mode.attention()(*qkv, rotary(*learned, 2))


@pytest.mark.parametrize("route", ["cpp", "portable"])
def test_the_op_refuses_rows_that_are_shorter_than_its_graph_reads(route):
    qkv, learned = make_qkv(grad=False), ropes(1, 2, 1, 8, 8)
    mods, (tensors, ints, floats) = trace(rotary(*learned, 2), None, torch.float32, x.device)
    tensors[1] = tensors[1][..., :63].clone()
    with pytest.raises(IndexError, match="index 63 in dimension 3"):
        torch.ops.npu_ext.flex_attention(*qkv, mods, tensors, ints, floats, [], [], None, route)

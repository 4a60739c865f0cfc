"""Eager calls that need no gradient reuse the packed arguments of an earlier call of their form."""

import inspect
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import assert_close, causal, make_qkv
from oracle import reference
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import torch_npu_ext as ext
from torch_npu_ext.attention import flex
from torch_npu_ext.cpu import launch, route
from torch_npu_ext.meta.attention.arguments import Arguments
from torch_npu_ext.mods import tracer
from torch_npu_ext.mods.graph import Captures
from torch_npu_ext.mods.serialization import parse
from torch_npu_ext.ops.attention import direct_forward
from torch_npu_ext.ops.attention.direct_forward import Form

OP = torch.ops.npu_ext.flex_attention.default


def attend(*qkv):
    return ext.flex_attention(*qkv, mask_mod=causal)


@pytest.fixture
def qkv():
    """Inputs of a form that has been called before."""
    attend(*make_qkv(grad=False))
    return make_qkv(grad=False)


def test_a_repeat_goes_past_the_op_and_gives_its_results(qkv, monkeypatch):
    options = {"mask_mod": causal, "return_lse": True}
    of_the_op = ext.flex_attention(qkv[0].clone().requires_grad_(), *qkv[1:], **options)
    monkeypatch.setattr(route, "launch", lambda *_: pytest.fail("the op was called"))
    assert all(map(torch.equal, ext.flex_attention(*qkv, **options), of_the_op))
    assert torch.equal(attend(*qkv), of_the_op[0])


@pytest.mark.parametrize(
    "change",
    [
        lambda tensor: tensor.transpose(1, 2).contiguous().transpose(1, 2),
        lambda tensor: tensor[:, :, :5],
        lambda tensor: torch.complex(tensor, tensor).conj().imag,  # negated by a flag alone
        torch.Tensor.double,
    ],
    ids=["strides", "length", "negative view", "dtype"],
)
def test_changed_inputs_are_not_taken_for_the_last_ones(qkv, change):
    attend(*(torch.complex(tensor, tensor).imag for tensor in qkv))
    changed = [change(tensor) for tensor in qkv]
    assert_close(attend(*changed), reference(*changed, None, causal)[0])


def test_changed_captures_and_scales_are_never_stale(qkv):
    positions = torch.arange(8)

    def score_mod(score, b, h, i, j):
        return score * factor + (positions[j] + shift > 5)

    for factor, shift, scale, step in (  # noqa: B007
        *((1.0, 0, None, 0), (2.0, 0, None, 0), (2.0, 3, None, 0), (2.0, 3, 0.5, 0)),
        *((2.0, 3, 2, 0), (2.0, 3, 0.5, 1), (2.0, 3, 0.5, 2**31)),
    ):
        positions += step
        expected = reference(*qkv, score_mod, None, scale)[0]
        assert_close(ext.flex_attention(*qkv, score_mod, scale=scale), expected)


def test_block_lists_are_read_and_checked_on_every_call(qkv):
    mask = ext.create_block_mask(causal, None, None, 8, 8)
    assert ext.flex_attention(*qkv, block_mask=mask).any()
    mask.kv_num_blocks.zero_()
    assert not ext.flex_attention(*qkv, block_mask=mask).any()
    mask.kv_num_blocks.fill_(2)
    with pytest.raises(ValueError, match=r"kv_num_blocks\[0, 0, 0\] is 2"):
        ext.flex_attention(*qkv, block_mask=mask)


def test_modes_tracers_profilers_and_autocast_still_get_the_op(qkv):
    seen = []

    def note(self, func, types, args=(), kwargs=None):
        seen.append(func)
        return func(*args, **(kwargs or {}))

    for base, hook in ((TorchFunctionMode, "function"), (TorchDispatchMode, "dispatch")):
        seen.clear()
        with type("Noting", (base,), {f"__torch_{hook}__": note})():
            attend(*qkv)
        assert OP in seen
    assert OP in [node.target for node in make_fx(attend)(*qkv).graph.nodes]
    with torch.autograd.profiler.profile() as profile:
        attend(*qkv)
    assert "npu_ext::flex_attention" in {event.name for event in profile.function_events}
    with torch.autocast("cpu"):
        assert attend(*qkv).dtype is torch.bfloat16
    with forward_ad.dual_level(), pytest.raises(NotImplementedError):
        attend(forward_ad.make_dual(qkv[0], qkv[0]), *qkv[1:])
    assert attend(qkv[0].requires_grad_(), *qkv[1:]).requires_grad


def test_no_tensor_is_kept_alive():
    qkv = make_qkv(11, grad=False)
    references = [weakref.ref(tensor) for tensor in (*qkv, attend(*qkv))]
    del qkv
    assert [reference() for reference in references] == [None] * 4


def test_every_argument_of_the_op_is_accounted_for():
    """A new one must join a form's setting or its guards, or else send the call to the op."""
    passed_on = {*inspect.signature(Form.run).parameters, *Captures._fields}
    assert set(Arguments._fields) - passed_on == {
        *("block_lists", "block_grid"),  # as `lists` and `grid`
        *("hints", "dropout_p", "dropout_seed"),  # Hints are the NPU's, and dropout takes the op.
    }


@pytest.fixture
def work(monkeypatch):
    """Has a word for each time that a call is checked, is packed or runs a mod."""
    done = []

    def note(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: done.append(name) or real(*a, **k))

    for owner, name in ((flex, "prepare"), (direct_forward, "eager_job"), (tracer, "run_mod")):
        note(owner, name)
    return done


@pytest.mark.parametrize("with_lists", [False, True])
@pytest.mark.parametrize("batch", [1, 2], ids=["own keys", "shared keys"])
def test_decoding_is_checked_once_and_records_once_for_each_position(work, batch, with_lists):
    query = make_qkv(1, batch=batch, heads=4, grad=False)[0]
    _, *caches = make_qkv(1, 300, kv_heads=2, grad=False)
    for keys in (5, 6, 7, 130, 129, 300):

        def mask_mod(b, h, i, j, position=keys - 2):
            return i + position >= j

        views = [cache[:, :, :keys] for cache in caches]
        expected = reference(query, *views, None, mask_mod)[0]
        options = {"mask_mod": mask_mod}
        if with_lists:
            mask = ext.create_block_mask(mask_mod, None, None, 1, keys, "cpu", BLOCK_SIZE=512)
            options = {"block_mask": mask}
        work.clear()
        for layer in (views, [view.contiguous() for view in views], views):
            assert_close(ext.flex_attention(query, *layer, enable_gqa=True, **options), expected)
        assert keys == 5 or work in ([], ["run_mod"])


def test_a_captured_table_may_grow_move_and_outgrow_32_bits(qkv, work):
    def score_mod(score, b, h, i, j):
        return score * factor + (positions[j] + shift > 5)

    factor, shift = 1.0, 0
    for positions in (torch.arange(8), torch.arange(9), torch.arange(16)[::2]):  # noqa: B007
        work.clear()
        assert_close(ext.flex_attention(*qkv, score_mod), reference(*qkv, score_mod)[0])
    assert "eager_job" not in work
    for shift in (2**32, 1):  # noqa: B007
        assert_close(ext.flex_attention(*qkv, score_mod), reference(*qkv, score_mod)[0])
    for positions, error in ((torch.arange(7), "7"), (torch.arange(0), "0")):  # noqa: B007
        with pytest.raises(IndexError, match=rf"shape \({error},\)"):
            ext.flex_attention(*qkv, score_mod)


@pytest.mark.parametrize("bits", range(11, 33, 3))
@pytest.mark.parametrize("sign", [1, -1])
def test_the_quick_proof_of_32_bits_admits_no_product_that_overflows(bits, sign):
    def fits(number, table, keys):
        def mask_mod(b, h, i, j):
            return (j + number) * (table[0 * i] + j) > 0

        mods, captures = tracer.trace(None, mask_mod, torch.float32, table.device)
        return launch.integers_fit_32_bits(parse(mods), captures, (1, 1, 1, keys))

    large, small = sign * 2**bits, 2**12
    assert fits(large, torch.tensor([small]), 1) == (bits + 12 < 31)
    assert fits(small, torch.tensor([large]), 1) == (bits + 12 < 31)
    assert fits(0, torch.tensor([0]), 2**bits) == (2 * bits < 31)


def test_a_mod_with_an_effect_runs_once_for_each_call(qkv):
    calls = []
    for count, scale in enumerate((None, None, 0.123, 0.123), 1):
        ext.flex_attention(*qkv, scale=scale, mask_mod=lambda b, h, i, j: calls.append(1) or i >= j)
        assert len(calls) == count


def test_one_tensor_may_be_given_three_times(qkv, work):
    assert_close(attend(*[qkv[0]] * 3), reference(*[qkv[0]] * 3, None, causal)[0])
    assert work == []


def test_a_tensor_that_comes_to_need_a_gradient_gets_it(qkv):
    bias = torch.randn(8)

    def is_learned():
        return ext.flex_attention(*qkv, lambda score, b, h, i, j: score + bias[j]).requires_grad

    for tensor in (bias, qkv[2]):
        assert not is_learned()
        tensor.requires_grad_()
        with torch.no_grad():
            assert not is_learned()
        assert is_learned()
        tensor.requires_grad_(False)


def test_a_repeat_has_the_strides_of_the_first_call():
    query, key, value = make_qkv(batch=2, grad=False)
    for order in ((0, 2, 1, 3), (2, 0, 1, 3)):
        stored = query.permute(order).contiguous().permute([*map(order.index, range(4))])
        assert [attend(stored, key, value).stride() for _ in range(2)] == [stored.stride()] * 2


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_bad_input_meets_the_same_error_in_a_repeat(monkeypatch):
    query, key, value = make_qkv(batch=2, heads=4, kv_heads=2, grad=False)
    mask = ext.create_block_mask(causal, None, None, 8, 8, "cpu")
    nested = torch.nested.nested_tensor([key[0], key[1, :, :3]])
    shared = {"key": key[:1], "value": value[:1]}
    good = {"query": query, "key": key, "value": value, "enable_gqa": True, "block_mask": mask}
    changes = [
        *({name: bad} for name in ("query", "key") for bad in (None, nested, key.to_sparse())),
        *({"value": bad} for bad in (value[:, :, :7], value[0], value.double(), value.to("meta"))),
        {"key": torch.fx.Proxy(torch.fx.Graph().placeholder("key"))},
        {"key": key[:, :, :7], "value": value[:, :, :7]},
        {**shared, "block_mask": None},
        *({"enable_gqa": False}, {"scale": "1"}, {"dropout_p": None}, {"dropout_p": 2}),
        *({"block_mask": causal}, {"mask_mod": causal}, {"score_mod": causal}, {"score_mod": 1}),
        *({"kernel_options": bad} for bad in (1, {"typo": 1}, {"route": "fused"})),
    ]

    def error_of(change):
        with pytest.raises((TypeError, ValueError), match="flex_attention") as raised:
            ext.flex_attention(**good | change)
        return raised.type, str(raised.value)

    monkeypatch.setattr(direct_forward, "_forms", {})
    at_first = [*map(error_of, changes)]
    ext.flex_attention(**good)
    ext.flex_attention(**good | shared)
    assert [*map(error_of, changes)] == at_first


def test_threads_share_a_form_at_different_lengths(qkv):
    query, key, value = qkv

    def is_right(keys):
        inputs = (query, key[:, :, :keys], value[:, :, :keys])
        expected = reference(*inputs, None, causal)[0].float()
        return all(torch.allclose(attend(*inputs), expected, atol=1e-5) for _ in range(100))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, (2, 4, 6, 8)))


def test_a_compiler_that_goes_missing_is_noticed_by_a_repeat(qkv, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.warns(UserWarning, match="no C\\+\\+ compiler"):
        attend(*qkv)

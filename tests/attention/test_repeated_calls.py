"""Eager calls that need no gradient reuse the packed arguments of an earlier call of their form."""

import weakref

import pytest
import torch
from harness import assert_close, causal, make_qkv
from oracle import reference
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import torch_npu_ext as ext
from torch_npu_ext.cpu import route
from torch_npu_ext.meta.attention.arguments import Arguments
from torch_npu_ext.ops.attention.direct_forward import form_of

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
    assert attend(qkv[0].requires_grad_(), *qkv[1:]).requires_grad


def test_no_tensor_is_kept_alive():
    qkv = make_qkv(11, grad=False)
    references = [weakref.ref(tensor) for tensor in (*qkv, attend(*qkv))]
    del qkv
    assert [reference() for reference in references] == [None] * 4


def every_field():
    """Arguments in which no field is empty, and a second value for each that is of another form."""
    tensor, lists = torch.zeros(1, 1, 2, 4), [torch.zeros(1, 1, 1, dtype=torch.int32)]
    by_type = {
        "Tensor": (tensor, tensor.mT),
        "Tensor[]": (lists, lists * 2),
        "str": ("one", "other"),
        "SymInt[]": ([1], [True]),
        "float[]": ([0.0], [-0.0]),
        "float?": (None, 0.0),
        "float": (0.0, 0.5),
        "Tensor?": (None, tensor),
    }
    first, second = zip(*map(by_type.__getitem__, Arguments.SCHEMA_TYPES.values()), strict=True)
    return Arguments(*first), Arguments(*second)


@pytest.mark.parametrize("field", Arguments._fields)
def test_every_argument_is_part_of_a_calls_form(field):
    args, others = every_field()
    changed = args._replace(**{field: getattr(others, field)})
    assert form_of(args, args.all_tensors()) != form_of(changed, changed.all_tensors())


def test_a_compiler_that_goes_missing_is_noticed_by_a_repeat(qkv, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.warns(UserWarning, match="no C\\+\\+ compiler"):
        attend(*qkv)

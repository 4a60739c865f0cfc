"""The output has the query's order of strides."""

import itertools

import pytest
import torch
from harness import (
    MODES,
    ROUTES,
    assert_close,
    assert_same_gradients,
    causal,
    in_modes,
    may_take_portable,
)
from oracle import reference
from torch.nn.attention import flex_attention as torch_flex

import torch_npu_ext as ext
from torch_npu_ext.compat.torch_import import TORCH

SHAPE = (3, 2, 10, 16)


def laid_out(order, device="cpu"):
    """`order` lists the dimensions from the outermost."""
    stored = torch.randn([SHAPE[dim] for dim in order]).half().to(device)
    return stored.permute([order.index(dim) for dim in range(4)])


@pytest.mark.compiles
@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
def test_the_strides_are_those_of_torch():
    for order in itertools.permutations(range(4)):
        x = laid_out(order)
        torch.compiler.reset()
        ours, theirs = (module.flex_attention(x, x, x).stride() for module in (ext, torch_flex))
        # Older releases follow the query even if that does not leave the head dim innermost.
        assert ours == theirs or (TORCH < (2, 13) and ours[-1] == 1 != theirs[-1])


@may_take_portable
@in_modes(*ROUTES)
@pytest.mark.parametrize("score_mod", [None, lambda s, b, h, i, j: s.sum()], ids=["op", "python"])
def test_every_order_is_kept(mode, score_mod):
    route = "portable" if score_mod else mode.route
    for order in itertools.permutations(range(3)):
        x = laid_out((*order, 3), mode.device)
        out = ext.flex_attention(x, x, x, score_mod, kernel_options={"route": route})
        assert out.stride() == x.stride()
        assert_close(out.cpu(), reference(*[x.cpu()] * 3)[0])


@in_modes(*MODES)
def test_a_model_with_the_length_first_can_view_the_output(mode):
    def layer(attend, x):
        heads = x.permute(1, 2, 0, 3)
        return attend(heads).permute(2, 0, 1, 3).reshape(x.shape[0], -1)

    def ours(x):
        heads = x.permute(1, 2, 0, 3)
        options = {"route": mode.route}
        out = ext.flex_attention(heads, heads, heads, mask_mod=causal, kernel_options=options)
        return out.permute(2, 0, 1, 3).view(x.shape[0], -1)

    x = torch.randn(10, 3, 2, 16).half().requires_grad_()
    out = mode.compile(ours)(x)
    expected = layer(lambda heads: reference(heads, heads, heads, None, causal)[0], x)
    assert_close(out, expected)
    assert_same_gradients([out], [expected], [x])


def test_a_reordered_output_is_no_view_and_works_under_transforms():
    x = laid_out((2, 0, 1, 3)).float()

    def attend(x):
        return ext.flex_attention(x, x, x)

    assert attend(x).detach_()._base is None
    expected = torch.func.grad(lambda x: reference(x, x, x)[0].sum())(x)
    gradients = torch.vmap(torch.func.grad(lambda x: attend(x).sum()))(x.expand(2, *SHAPE))
    assert_close(gradients[1], expected)


def test_queries_that_a_batch_shares_give_a_contiguous_output():
    key = torch.randn(SHAPE)
    assert ext.flex_attention(key[:1].expand(SHAPE), key, key).is_contiguous()

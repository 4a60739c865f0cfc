"""create_block_mask against torch's, and explain."""

import inspect

import pytest
import torch
from harness import (
    AOT,
    AOT_DYNAMIC,
    CPP,
    GE,
    GE_DYNAMIC,
    INDUCTOR,
    NPU,
    NPU_INDUCTOR,
    PORTABLE,
    Mode,
    assert_close,
    causal,
    in_modes,
    make_qkv,
)
from oracle import reference
from torch.nn.attention import flex_attention as torch_flex

import torch_npu_ext as ext
from torch_npu_ext.compat.torch_import import TORCH

ids = torch.arange(3000).view(2, 1500) // 211
MASKS = {
    "causal": causal,
    "documents": lambda b, h, i, j: (ids[b, i] == ids[b, j]) & ((i - j).abs() < 90 * (h + 1)),
    "everything": torch_flex.noop_mask,
    "floats": lambda b, h, i, j: i * 0.1 + 0.3 > j * 0.1,
}


def assert_same_mask(ours, theirs):
    assert type(ours) is torch_flex.BlockMask
    for mine, right in zip(ours.as_tuple(), theirs.as_tuple(), strict=True):
        if isinstance(right, torch.Tensor):
            assert mine.is_contiguous()
            torch.testing.assert_close(mine, right, rtol=0, atol=0)
        else:
            assert mine == right


def test_signatures_start_with_torchs():
    def parameters(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    ours = parameters(ext.create_block_mask)
    assert parameters(torch_flex.create_block_mask) == (ours if TORCH >= (2, 13) else ours[:-3])
    assert parameters(ext.flex_attention) == [
        *parameters(torch_flex.flex_attention),
        ("mask_mod", None),
        ("dropout_p", 0.0),
        ("balanced", False),
    ]
    assert parameters(ext.explain) == [*parameters(ext.flex_attention), ("mode", "eager")]


@pytest.mark.parametrize("name", MASKS)
@pytest.mark.parametrize("lengths", [(70, 300), (1000, 1300)], ids=["aten", "kernel"])
@pytest.mark.parametrize("block_size", [128, (32, 50), 700], ids=str)
def test_masks_equal_torchs(name, lengths, block_size):
    args = (MASKS[name], 2, 2, *lengths, "cpu", block_size)
    assert_same_mask(ext.create_block_mask(*args), torch_flex.create_block_mask(*args))


@pytest.mark.parametrize("block_size", [128, (32, 50), 700], ids=str)
def test_a_mask_outside_the_closed_set_is_built_in_tiles(block_size):
    def mask_mod(b, h, i, j):
        return torch.stack([i >= j, ids[b, i] == ids[b, j]]).all()

    args = (mask_mod, 2, 2, 1000, 1300, "cpu", block_size)
    with pytest.warns(UserWarning, match="mask_mod uses stack"):
        assert_same_mask(ext.create_block_mask(*args), torch_flex.create_block_mask(*args))


def test_full_blocks_need_not_be_separate():
    args = (causal, None, None, 300, 300, "cpu")
    ours = ext.create_block_mask(*args, separate_full_blocks=False)
    assert ours.full_kv_indices is ours.full_q_indices is None
    assert ours.kv_num_blocks.tolist() == [[[1, 2, 3]]]
    assert torch.equal(ours.to_dense(), torch_flex.create_block_mask(*args).to_dense())
    if TORCH >= (2, 13):
        assert_same_mask(ours, torch_flex.create_block_mask(*args, separate_full_blocks=False))


def test_the_write_order_of_dq_is_torchs_or_refused():
    def made_by(module):
        return module.create_block_mask(causal, 1, 1, 300, 300, "cpu", compute_dq_write_order=True)

    if TORCH >= (2, 13):
        assert_same_mask(made_by(ext), made_by(torch_flex))
    else:
        with pytest.raises(ValueError, match=r"compute_dq_write_order needs torch 2\.13"):
            made_by(ext)


@in_modes(AOT_DYNAMIC, INDUCTOR, NPU, GE, GE_DYNAMIC, NPU_INDUCTOR)
def test_compiled(mode):
    args = (MASKS["documents"], 2, 3, 300, 500)
    ours = mode.compile(ext.create_block_mask)(*args, mode.device)
    ours.mask_mod = args[0]
    assert_same_mask(ours, torch_flex.create_block_mask(*args, "cpu"))


@pytest.mark.parametrize("sizes", [(0, 2, 8, 8), (1, 2, 0, 8), (1, 2, 8, 0)], ids=str)
def test_empty_masks_can_be_used(sizes):
    qkv = make_qkv(*sizes[2:], batch=sizes[0])
    out = ext.flex_attention(*qkv, block_mask=ext.create_block_mask(causal, *sizes))
    assert torch.equal(out, torch.zeros_like(qkv[0]))


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((None, 1, 1, 8, 8), TypeError, "mask_mod is NoneType"),
        ((causal, 1, 1, -8, 8), ValueError, "Q_LEN is -8"),
        ((causal, 1, 1, 8, 8.0), TypeError, r"KV_LEN is 8\.0"),
        ((causal, 1, 1, 8, 2**31), ValueError, "at most 1073741824"),
        ((causal, 1, 1, 8, 8, "cpu", 0), ValueError, r"BLOCK_SIZE\[0\] is 0"),
        ((causal, 1, 1, 8, 8, "cpu", (1, 2, 3)), ValueError, "one or two ints"),
        ((MASKS["documents"], 3, 1, 8, 8), IndexError, "index 2 in dimension 0"),
        ((MASKS["documents"], 3, 1, 1500, 1500), IndexError, "index 2 in dimension 0"),
    ],
)
def test_bad_input(args, error, message):
    with pytest.raises(error, match=message):
        ext.create_block_mask(*args)


def window(b, h, i, j):
    return (i >= j) & (i - j < 256)


@in_modes(CPP, PORTABLE)
@pytest.mark.parametrize("given_as", ["block_mask", "mask_mod"])
def test_hidden_blocks_are_not_computed(mode, given_as):
    def pairs_per_query(length):
        mask = ext.create_block_mask(window, None, None, length, length)
        options = {given_as: mask if given_as == "block_mask" else window}
        explained = ext.explain(*make_qkv(length), kernel_options={"route": mode.route}, **options)
        assert explained.route == mode.route
        return explained.computed_share * length

    most = 256 + 64 if mode == CPP else 2 * 512
    assert 200 < pairs_per_query(1024) < most
    assert 250 < pairs_per_query(10240) < most


def test_explain_is_printable():
    explained = ext.explain(*make_qkv())
    assert (explained.route, explained.computed_share) == ("cpp", 1.0)
    assert str(explained) == f"route cpp: {explained.reason}; computes 100.0% of the score pairs"


def test_a_tensor_as_dq_kv_order_is_refused():
    with pytest.raises(ValueError, match=r"dq_kv_order is a tensor. Pass a bool"):
        ext.create_block_mask(
            causal, 1, 1, 8, 8, compute_dq_write_order=True, dq_kv_order=torch.arange(2)
        )


class MaskedInside(torch.nn.Module):
    def forward(self, x):
        mask = ext.create_block_mask(causal, None, None, x.shape[2], x.shape[2], x.device)
        return ext.flex_attention(x, x, x, block_mask=mask)


@in_modes(Mode(), NPU)
@pytest.mark.compiles
@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("dim", [torch.export.Dim.AUTO, torch.export.Dim("n", min=2, max=999)])
def test_an_export_that_builds_its_mask_takes_one_block_too(mode, strict, dim):
    example = (torch.randn(1, 2, 300, 16).half().to(mode.device),)
    shapes = ({2: dim},)
    program = torch.export.export(MaskedInside(), example, dynamic_shapes=shapes, strict=strict)
    for module in (program.module(), program.run_decompositions().module()):
        for length in (2, 128, 129, 700):
            x = torch.randn(1, 2, length, 16).half()
            assert_close(module(x.to(mode.device)).cpu(), reference(x, x, x, None, causal)[0])


@pytest.mark.parametrize("length", [torch.export.Dim.AUTO, torch.export.Dim("n", min=256, max=999)])
def test_an_exported_program_can_return_its_blocks(length):
    class Blocks(torch.nn.Module):
        def forward(self, x):
            return ext.create_block_mask(causal, 1, 1, x.shape[0], x.shape[0], "cpu").to_dense()

    program = torch.export.export(Blocks(), (torch.ones(300),), dynamic_shapes=({0: length},))
    assert torch.equal(program.module()(torch.ones(400))[0, 0], torch.ones(4, 4).tril().int())


data_dependent = in_modes(AOT, INDUCTOR, NPU_INDUCTOR, Mode(backend="aot_eager", device="npu"))


@data_dependent
def test_a_length_may_be_read_from_a_tensor(mode):
    def count_blocks(is_token):
        length = is_token.sum().item()
        return ext.create_block_mask(
            causal, 1, 1, length, length, is_token.device
        ).full_kv_num_blocks

    compiled = mode.compile(count_blocks)
    assert compiled(torch.arange(500) < 384).tolist() == [[[0, 1, 2]]]
    assert compiled(torch.arange(500) < 9).tolist() == [[[0]]]


@data_dependent
def test_a_length_may_depend_on_data(mode):
    def attend(x, is_token):
        return MaskedInside()(x.index_select(2, is_token.nonzero()[:, 0]))

    compiled, x = mode.compile(attend), torch.randn(1, 2, 300, 16).half()
    for length in (300, 100, 1):
        tokens = x[:, :, :length]
        expected = reference(tokens, tokens, tokens, None, causal)[0]
        assert_close(compiled(x, torch.arange(300) < length), expected)

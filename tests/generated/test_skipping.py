"""Which tiles the generated kernels visit, and where they evaluate the mask."""

import collections
import importlib

import pytest
import torch
import varlen_oracle as varlen
from harness import TRITON, causal, check, make_qkv
from triton_variants import documents, soft_cap

import torch_npu_ext as ext
from torch_npu_ext import sim
from torch_npu_ext.triton import launch

pytestmark = pytest.mark.simulator
LENGTH = 192


@pytest.fixture
def calls(monkeypatch):
    """How often the kernels call each generated function."""
    counts = collections.Counter()
    function = importlib.import_module("triton.runtime.interpreter").InterpretedFunction
    real = function.__call__

    def counted(self, *args, **kwargs):
        counts[self.fn.__name__] += 1
        return real(self, *args, **kwargs)

    monkeypatch.setattr(function, "__call__", counted)
    return counts


def window(b, h, i, j):
    return (i >= j) & (i - j < 30)


def in_blocks(b, h, i, j):
    return (i // 64 == j // 64) | ((j < 64) & (i >= 160))


def lists(mask_mod, size):
    return ext.create_block_mask(mask_mod, 1, None, LENGTH, LENGTH, "cpu", BLOCK_SIZE=size)


@pytest.mark.parametrize(
    ("mask_mod", "block_size", "tiles", "partial"),
    [
        (causal, None, 6, 3),
        (causal, 128, 6, 3),
        (window, None, 5, 5),
        (in_blocks, 64, 4, 1),
        (in_blocks, (128, 64), 6, 6),
        (in_blocks, 32, 14, 0),
        (in_blocks, 8, 4, 4),
        (documents, None, 7, 7),
        (lambda b, h, i, j: (j % 3 > 0) & window(b, h, i, j), None, 5, 5),
    ],
)
def test_hidden_tiles_are_skipped_and_full_ones_skip_the_mask(
    calls, mask_mod, block_size, tiles, partial
):
    qkv = make_qkv(LENGTH, heads=1)
    masking = {"block_mask": lists(mask_mod, block_size)} if block_size else {}
    check(TRITON.attention(), qkv, soft_cap, mask_mod, **masking)
    # Forward and both kernels of backward.
    assert (calls["score_mod"], calls["mask_mod"]) == (3 * tiles, 3 * partial)
    explained = TRITON.explain(*qkv, soft_cap, **masking or {"mask_mod": mask_mod})
    side = 32 if block_size == 32 else 64
    assert explained.computed_share == tiles * side * side / LENGTH**2


@pytest.mark.parametrize("mask_mod", [None, lambda b, h, i, j: j % 2 == 0])
def test_a_sequence_costs_only_the_tiles_in_its_window(calls, mask_mod):
    batch = varlen.paged([(1, 640), (0, 640), (64, 128)], heads=1, kv_heads=1, page_size=64)
    options = {"window_size": (63, 0), "score_mod": soft_cap, "mask_mod": mask_mod}
    varlen.check(varlen.attention(TRITON), batch, **options)
    assert calls["score_mod"] == 1 + 2
    explained = ext.explain(**batch.on("npu"), **options, kernel_options={"route": "triton"})
    assert explained.exact_route == "triton"
    assert 0 < explained.computed_share < 1


def test_new_sizes_and_values_need_no_new_kernel_and_a_known_mask_no_other_launch(npu):
    def step(length, cap, mask):
        qkv = [tensor.detach().to(npu).requires_grad_() for tensor in make_qkv(length, heads=1)]
        upstream = torch.randn_like(qkv[0])
        with sim.counters() as counted:
            out = ext.flex_attention(
                *qkv,
                lambda s, b, h, i, j: cap * torch.tanh(s / cap),
                mask,
                kernel_options={"route": "triton"},
            )
            torch.autograd.grad(out, qkv, upstream)
        return counted

    def mask_of(length):
        ids = torch.randint(3, (length,), device=npu)
        return ext.create_block_mask(lambda b, h, i, j: ids[i] == ids[j], 1, 1, length, length, npu)

    step(30, 2.0, mask_of(30))
    built, mask = launch._module.cache_info().misses, mask_of(75)
    step(75, 5.0, mask)
    counted = step(75, 7.0, mask)
    assert launch._module.cache_info().misses == built
    # The fifth is the zeros that autograd gives for lse.
    assert (counted.launches.total(), counted.host_reads) == (5, 0)

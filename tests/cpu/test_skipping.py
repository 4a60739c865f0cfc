"""Interval arithmetic hides tiles without evaluating the mask, whatever the integers are."""

import functools

import pytest
import torch
from harness import CPP, check, make_qkv

import torch_npu_ext as ext
from torch_npu_ext.cpu import launch

LENGTH, DOCUMENT = 8192, 200


@pytest.fixture(scope="module")
def counting_kernel():
    """Kernels that count the rows of tiles at which they evaluate the mask, in place of pairs."""
    render = launch.render_source

    def counting(spec):
        source = render(spec)
        row, pairs = "const Mask::Row row{", "worker.pairs, __ATOMIC"
        assert source.count(row) == source.count(pairs) == 1
        count = "__atomic_fetch_add(&runtime_.report->pairs, 1, __ATOMIC_RELAXED);"
        return source.replace(row, count + row).replace(pairs, "0, __ATOMIC")

    return counting, functools.cache(launch.kernel_function.__wrapped__)


@pytest.mark.parametrize("ids", ["small", "large", "hashes"])
def test_the_mask_of_documents_is_evaluated_only_near_the_diagonal(
    ids, counting_kernel, monkeypatch
):
    monkeypatch.setattr(launch, "render_source", counting_kernel[0])
    monkeypatch.setattr(launch, "kernel_function", counting_kernel[1])
    number = torch.arange(LENGTH) // DOCUMENT
    hashes = torch.randint(-(2**63), 2**63 - 1, (LENGTH,))[number]
    table = {"small": number, "large": number + 2**40, "hashes": hashes}[ids]
    qkv = make_qkv(LENGTH, heads=1, grad=False)
    explained = ext.explain(*qkv, mask_mod=lambda b, h, i, j: (table[i] == table[j]) & (i >= j))
    tiles_for_each_row = explained.computed_share * LENGTH
    assert 1 <= tiles_for_each_row < 3  # of 64


@pytest.mark.parametrize(
    "mask_mod",
    [
        lambda b, h, i, j: j + (2**63 - 100) > i,
        lambda b, h, i, j: j * 2**56 > i,
        lambda b, h, i, j: (j // 200 + -(2**63)).abs() < i,
        lambda b, h, i, j: -(j // 200 + -(2**63)) < i,
        lambda b, h, i, j: (j + (2**31 - 100)).int() > i,
        lambda b, h, i, j: j.int() * 2**24 > i,
    ],
    ids=["add", "mul", "abs", "neg", "cast", "int32"],
)
def test_integers_that_wrap_inside_a_tile_are_not_misjudged(mask_mod):
    check(CPP.attention(), make_qkv(20, 400, grad=False), None, mask_mod)

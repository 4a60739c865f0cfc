"""What is worked out from a mask serves later calls, is never stale, and is freed with the mask."""

import gc

import pytest
import torch
from harness import NPU, NPU_INDUCTOR, assert_close, in_modes, make_qkv, moved
from oracle import reference

import torch_npu_ext as ext
from torch_npu_ext import sim
from torch_npu_ext.npu import memo

LENGTH = 64
RUNS, OTHER_RUNS, RETURNING = (
    torch.arange(LENGTH) // 20,
    torch.arange(LENGTH) // 9,
    torch.arange(LENGTH) // 9 % 2,
)


def same_document(ids):
    return lambda b, h, i, j: (ids[i] == ids[j]) & (i >= j)


def assert_right(out, qkv, ids):
    assert_close(out.cpu(), reference(*qkv, None, same_document(ids))[0])


EDITS = {
    "copy_": lambda ids, new: ids.copy_(new),
    "through a view": lambda ids, new: ids.view(2, -1).copy_(new.view(2, -1)),
    "through a detached alias": lambda ids, new: ids.detach().copy_(new),
    "out=": lambda ids, new: torch.add(new, 0, out=ids),
    "new storage": lambda ids, new: setattr(ids, "data", new),
}


@in_modes(NPU, NPU_INDUCTOR)
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_in_place_is_seen(mode, npu, edit):
    qkv, ids = make_qkv(LENGTH, grad=False), RUNS.to(npu)
    mask_mod, on_device = same_document(ids), moved(qkv, npu)
    ext.flex_attention(*on_device, mask_mod=mask_mod)
    attend = mode.compile_in_place(lambda *qkv: ext.flex_attention(*qkv, mask_mod=mask_mod))
    for new in (RETURNING, RETURNING.flip(0), OTHER_RUNS, RUNS):
        EDITS[edit](ids, new.to(npu))
        for _ in range(2):
            assert_right(attend(*on_device), qkv, new)


def test_an_edit_of_an_inference_tensor_is_seen(npu):
    qkv = make_qkv(LENGTH, grad=False)
    with torch.inference_mode():
        ids = RUNS.to(npu)
        mask_mod = same_document(ids)
        for new in (RUNS, OTHER_RUNS):
            ids.copy_(new)
            assert_right(ext.flex_attention(*moved(qkv, npu), mask_mod=mask_mod), qkv, new)


@in_modes(NPU_INDUCTOR)
def test_a_table_that_a_graph_computes_is_never_remembered(mode, npu):
    qkv = make_qkv(LENGTH, grad=False)

    def two_layers(q, k, v, ids):
        first = ext.flex_attention(q, k, v, mask_mod=same_document(ids % 3))
        return first, ext.flex_attention(first, k, v, mask_mod=same_document(ids // 2))

    attend = mode.compile(two_layers)
    for ids in (RUNS, OTHER_RUNS):
        first, second = attend(*qkv, ids)
        assert_right(first, qkv, ids % 3)
        assert_right(second, [first, *qkv[1:]], ids // 2)


def test_edited_slopes_are_seen(npu):
    qkv, slopes = make_qkv(LENGTH, grad=False), torch.zeros(2, device=npu)

    def alibi(table):
        return lambda s, b, h, i, j: s - table[h] * (i - j).abs()

    for _ in range(2):
        slopes += 0.25
        out = ext.flex_attention(*moved(qkv, npu), alibi(slopes))
        assert_close(out.cpu(), reference(*qkv, alibi(slopes.cpu()))[0])


@pytest.mark.simulator
@pytest.mark.parametrize("table", [RUNS, RETURNING], ids=["documents", "whole mask"])
def test_one_read_serves_every_layer_and_backward(npu, table):
    q, k, v = moved(make_qkv(LENGTH), npu)
    ext.flex_attention(q, k, v, mask_mod=same_document(table.to(npu)))  # The route's trial.
    ids, out = table.to(npu), q
    with sim.counters() as counted:
        for _ in range(3):
            out = ext.flex_attention(out, k, v, mask_mod=same_document(ids))
        torch.autograd.grad(out, q, out.detach())
    assert counted.host_reads == 1


def allocated_without_memos():
    """A new memo can push out those of earlier tests, which would then count as memory saved."""
    memo._kept.clear()
    gc.collect()
    return torch.npu.memory_allocated()


@pytest.mark.parametrize("captures", [True, False], ids=["with a table", "without"])
def test_the_byte_mask_is_freed_with_the_mask(npu, captures):
    length = 512
    qkv = moved(make_qkv(length, grad=False), npu)
    before = allocated_without_memos()
    if captures:
        mask_mod = same_document((torch.arange(length) % 2).to(npu))
    else:
        mask_mod = lambda b, h, i, j: (i + j) % 7 > 0  # noqa: E731
    ext.flex_attention(*qkv, mask_mod=mask_mod)
    assert torch.npu.memory_allocated() - before >= length**2
    del mask_mod
    assert torch.npu.memory_allocated() - before < length**2 / 10


def test_masks_that_stay_alive_keep_at_most_twice_the_budget(npu, monkeypatch):
    monkeypatch.setenv("TORCH_NPU_EXT_BUDGET_MIB", "0.125")
    qkv = moved(make_qkv(256, grad=False), npu)
    masks = [same_document((torch.arange(256) % n).to(npu)) for n in range(2, 14)]
    before = allocated_without_memos()
    for mask_mod in masks:
        ext.flex_attention(*qkv, mask_mod=mask_mod)
    assert 0 < torch.npu.memory_allocated() - before <= 2 * 0.125 * 2**20

"""A program that a release exported on `npu`, and the hints that it holds."""

from pathlib import Path

import pytest
import torch
from harness import (
    GE,
    NPU,
    NPU_INDUCTOR,
    assert_close,
    causal,
    in_modes,
    make_qkv,
    may_take_portable,
    moved,
    routes_taken,
)
from oracle import reference
from torch.fx.experimental.proxy_tensor import make_fx

import torch_npu_ext as ext
from torch_npu_ext import sim
from torch_npu_ext.integrations import transformers as integration

STORED = Path(__file__).parents[1] / "ops" / "format_1_npu.pt2"
LENGTH = 40


def window(b, h, i, j):
    return (i >= j) & (i - j < 9)


def prefix_lm(b, h, i, j):
    return (i >= j) | (j < 12)


def biased_by(table):
    return lambda s, b, h, i, j: s + table[h, j]


def every_hint(query, key, value, table):
    """What the stored program computes. Its calls use every word that `hints` can hold."""
    window_mask, prefix_mask = (
        ext.create_block_mask(mask_mod, None, None, LENGTH, LENGTH, query.device, 16)
        for mask_mod in (window, prefix_lm)
    )
    transformers_mask = integration._function_mask(1, LENGTH, LENGTH, causal, device=query.device)
    results = [
        ext.flex_attention(query, key, value, block_mask=mask)
        for mask in (window_mask, prefix_mask, transformers_mask)
    ]
    results.append(ext.flex_attention(query[:, :, :1], key, value))
    table = table.detach().requires_grad_()
    out = ext.flex_attention(query, key, value, biased_by(table))
    return *results, out.detach(), *torch.autograd.grad(out, table, value)


def inputs():
    return *make_qkv(LENGTH, dtype=torch.bfloat16, grad=False), torch.randn(2, LENGTH)


def expected(query, key, value, table):
    outs = [reference(query, key, value, None, mask)[0] for mask in (window, prefix_lm, causal)]
    outs.append(reference(query[:, :, :1], key, value)[0])
    table = table.double().requires_grad_()
    out = reference(query, key, value, biased_by(table))[0]
    return *outs, out, *torch.autograd.grad(out, table, value.double())


def hints_in(graph):
    return [node.args[-1] for node in graph.nodes if "npu_ext" in str(node.target)]


@may_take_portable
@in_modes(NPU, GE, NPU_INDUCTOR)
@pytest.mark.quick
def test_it_gives_the_same_results_on_the_same_routes(mode):
    """The file stands for users' files: never write it again."""
    program, given = torch.export.load(STORED), inputs()
    with routes_taken() as taken:
        results = mode.compile(program.module(check_guards=False))(*given)
    for actual, right in zip(results, expected(*given), strict=True):
        assert_close(actual, right, torch.bfloat16)
    # Only their marks let a graph run the first three in a sparse mode.
    assert sorted(taken.forward) == ["fused_band"] * 3 + ["fused_decode", "portable"]
    assert taken.backward == ["portable"]


@pytest.mark.simulator
@may_take_portable
def test_it_never_reads_the_host(npu):
    module, given = torch.export.load(STORED).module(), moved(inputs(), npu)
    with sim.counters() as counted:
        module(*given)
    assert counted.host_reads == 0


def test_this_release_writes_the_same_hints(npu):
    stored = hints_in(torch.export.load(STORED).graph)
    assert stored == [
        "in_graph",
        "in_graph",
        "in_graph ignores_row_max mark=2147483640,2147483648,0",
        "in_graph ignores_row_max mark=0,2147483648,2147483660",
        "in_graph ignores_row_max mark=partial",
        "in_graph ignores_row_max",
        "in_graph learned",
        "in_graph learned no_lse_grad",
    ]
    traced = make_fx(every_hint, tracing_mode="fake")(*moved(inputs(), npu))
    only_the_table = f"{stored[-1]} no_query_grad no_key_grad no_value_grad"
    assert hints_in(traced.graph) == [*stored[:-1], only_the_table]


@pytest.mark.parametrize("distance", [2**31 - 1, 2**31, 2**40])
def test_a_band_too_far_out_for_a_mark_still_gives_a_mask(distance, npu):
    mask = ext.create_block_mask(lambda b, h, i, j: i > j + distance, None, None, 8, 8, npu)
    assert not ext.flex_attention(*moved(make_qkv(), npu), block_mask=mask).any()

"""Gradients at the edges: shared keys, those that nobody needs, and the range of float16."""

import itertools

import pytest
import torch
from harness import (
    AOT,
    CPP,
    GE,
    GE_DYNAMIC,
    INDUCTOR,
    NPU,
    NPU_INDUCTOR,
    ROUTES,
    assert_close,
    assert_same_gradients,
    causal,
    check,
    every_npu_mode,
    in_modes,
    make_qkv,
    may_take_portable,
    routes_taken,
)
from oracle import reference
from torch.utils._python_dispatch import TorchDispatchMode

import torch_npu_ext as ext


def by_entry(b, h, i, j):
    return (j + b + h) % 3 > 0


def sharing(queries, keys, dtype):
    query, key, value = make_qkv(queries, keys, batch=3, heads=4, kv_heads=2, dtype=dtype)
    return query, *(t[:1].detach().requires_grad_() for t in (key, value))


@in_modes(*ROUTES, AOT, INDUCTOR, GE, GE_DYNAMIC, NPU_INDUCTOR)
@pytest.mark.parametrize("lengths", [(1, 300), (5, 300), (140, 150)], ids=str)
@pytest.mark.parametrize("mask_mod", [by_entry, causal])
def test_shared_keys_get_the_sum_over_the_batch(mode, lengths, mask_mod):
    qkv = sharing(*lengths, torch.float16)
    results = mode.attention()(*qkv, mask_mod=mask_mod, enable_gqa=True, return_lse=True)
    expected = reference(*qkv, None, mask_mod)[:2]
    for actual, right in zip(results, expected, strict=True):
        assert_close(actual, right, torch.float16)
    assert_same_gradients(results, expected, qkv)


@may_take_portable
@in_modes(*ROUTES)
@pytest.mark.parametrize("kind", ["learned", "fixed", "python"])
def test_shared_keys_with_a_bias_for_each_batch_entry(mode, kind):
    qkv, bias = sharing(3, 200, torch.float32), torch.randn(3, 200, requires_grad=kind != "fixed")
    if kind == "python" and mode == CPP:
        mode = mode._replace(route="auto")

    def score_mod(s, b, h, i, j):
        return s + (bias[b, j].sum() if kind == "python" else bias[b, j])

    out = mode.attention()(*qkv, score_mod, mask_mod=by_entry, enable_gqa=True)
    expected = reference(*qkv, score_mod, by_entry)[0]
    assert_close(out, expected)
    assert_same_gradients([out], [expected], [*qkv, *[bias] * bias.requires_grad])


class BackwardShapes(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **(kwargs or {}))
        if func is torch.ops.npu_ext.flex_attention_backward.default:
            self.sizes = [result.numel() for result in results[:3]]
        return results


@in_modes(*ROUTES)
@pytest.mark.parametrize("needs", list(itertools.product([False, True], repeat=3))[1:], ids=str)
def test_only_the_needed_gradients_are_made(mode, needs):
    qkv = [t.requires_grad_(need) for t, need in zip(make_qkv(300, grad=False), needs, strict=True)]
    out = mode.attention()(*qkv, mask_mod=by_entry)
    expected = reference(*qkv, None, by_entry)[0]
    with BackwardShapes() as made:
        assert_same_gradients([out], [expected], [t for t in qkv if t.requires_grad])
    assert made.sizes == [t.numel() * t.requires_grad for t in qkv]


@in_modes(INDUCTOR, GE, GE_DYNAMIC, NPU_INDUCTOR)
@pytest.mark.parametrize("needed", [0, 2])
def test_a_graph_makes_one_gradient_alone(mode, needed):
    qkv = make_qkv(300, dtype=torch.float16, grad=False)
    leaf = qkv[needed].requires_grad_()
    out = mode.attention()(*qkv, mask_mod=by_entry)
    assert_same_gradients([out], [reference(*qkv, None, by_entry)[0]], [leaf])


def late_start(b, h, i, j):
    return (i >= j + 2) & (j % 5 != 4)


@every_npu_mode
@pytest.mark.parametrize("mask_mod", [causal, late_start])
@pytest.mark.parametrize(
    ("of_lse", "of_out", "key_size"),
    [(65536.0, 0.0, 0.3), (65536.0, 1e-3, 0.3), (1e-8, 0.0, 1e4), (1.0, 1.0, 1.0)],
)
def test_a_gradient_of_lse_beyond_the_range_of_float16(mode, mask_mod, of_lse, of_out, key_size):
    query, key, value = make_qkv(24, batch=2, heads=4, kv_heads=2, grad=False)
    query_size = min(0.1, 1 / key_size)
    qkv = [t.half().requires_grad_() for t in (query * query_size, key * key_size, value)]

    def gradients(out, lse, *_):
        loss = of_lse * lse.masked_fill(lse.isinf(), 0).sum() + of_out * out.float().sum()
        return torch.autograd.grad(loss, qkv)

    with routes_taken() as taken:
        actual = gradients(
            *mode.attention()(*qkv, mask_mod=mask_mod, enable_gqa=True, return_lse=True)
        )
    assert taken.backward[0].startswith("fused")
    expected = gradients(*reference(*qkv, None, mask_mod))
    assert expected[0].abs().max() > 1e-5
    smallest_step = 2.0**-24
    for ours, right in zip(actual, expected, strict=True):
        assert right.isfinite().all()
        allowed = 3e-3 * float(right.abs().max()) + smallest_step
        torch.testing.assert_close(ours, right, rtol=0, atol=allowed)


@pytest.mark.simulator
@in_modes(NPU, NPU._replace(route="portable"))
def test_shared_keys_are_not_copied_for_each_entry_on_the_npu(mode, npu):
    from torch_npu_ext import sim

    query = torch.randn(64, 2, 1, 64).half().to(npu).requires_grad_()
    key, value = (torch.randn(1, 2, 4096, 64).half().to(npu).requires_grad_() for _ in range(2))
    options = {"route": mode.route}
    with sim.counters() as counted:
        out = ext.flex_attention(query, key, value, mask_mod=by_entry, kernel_options=options)
        out.sum().backward()
    assert counted.peak_bytes < 24 * key.nbytes  # Copies of both, and their gradients, are 256.


@in_modes(CPP)
def test_a_learned_scalar(mode):
    factor = torch.tensor(0.7, requires_grad=True)
    check(mode.attention(), make_qkv(), lambda s, b, h, i, j: s * factor, learned=[factor])

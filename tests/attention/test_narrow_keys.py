"""Keys and values in a narrower dtype than the query's."""

import pytest
import torch
import varlen_oracle
from harness import (
    CPP,
    GE,
    INDUCTOR,
    NPU,
    NPU_INDUCTOR,
    NPU_PORTABLE,
    PORTABLE,
    as_a_950,
    assert_close,
    causal,
    in_modes,
    make_qkv,
    may_take_portable,
    moved,
)
from oracle import reference
from torch import bfloat16, float16, float32, float64
from torch import float8_e4m3fn as e4m3
from torch import float8_e5m2 as e5m2

import torch_npu_ext as ext

pytestmark = may_take_portable
MIXES = [
    (float32, bfloat16, float16),
    (bfloat16, e4m3, e5m2),
    (float64, e5m2, float32),
]


def in_dtypes(tensors, dtypes, grad=True):
    pairs = zip(tensors, dtypes, strict=True)
    return [tensor.detach().to(dtype).requires_grad_(grad) for tensor, dtype in pairs]


def check_gradients(results, right, qkv, wide):
    """A gradient is the query's precision, rounded once more to the dtype of its tensor."""
    cotangents = [torch.randn_like(result) for result in results]
    ours = torch.autograd.grad(results, qkv, cotangents)
    theirs = torch.autograd.grad(right, wide, [c.double() for c in cotangents])
    for tensor, mine, exact in zip(qkv, ours, theirs, strict=True):
        assert mine.dtype == tensor.dtype
        info = torch.finfo(tensor.dtype)
        rounding = info.eps / 2 * exact.abs().clamp_min(info.smallest_normal)
        error = mine.double() - exact
        assert_close(exact + error - error.clamp(-rounding, rounding), exact, qkv[0].dtype)


def check(attend, dtypes, queries=150, depth=24):
    qkv = in_dtypes(make_qkv(queries, 150, batch=2, heads=4, kv_heads=2, depth=depth), dtypes)
    wide = in_dtypes(qkv, [float64] * 3)
    out, lse = results = attend(*qkv, mask_mod=causal, enable_gqa=True, return_lse=True)
    right = reference(*wide, None, causal)[:2]
    assert out.dtype == dtypes[0]
    assert_close(out, right[0])
    assert_close(lse, right[1], dtypes[0])
    check_gradients(results, right, qkv, wide)


@in_modes(CPP, PORTABLE)
@pytest.mark.parametrize("dtypes", MIXES, ids=str)
def test_values_and_gradients(mode, dtypes):
    for queries, depth in ((150, 21), (150, 64), (2, 64)):
        check(mode.attention(), dtypes, queries, depth)


@in_modes(NPU, NPU_PORTABLE, INDUCTOR, NPU_INDUCTOR, GE)
def test_in_other_modes(mode):
    check(mode.attention(), MIXES[0])


@pytest.mark.simulator
@in_modes(NPU)
def test_of_the_ascend_chips_only_the_950_takes_float8(mode):
    with pytest.raises(TypeError, match=r"key is torch\.float8_e4m3fn.*the 950"):
        check(mode.attention(), MIXES[1])
    with as_a_950():
        check(mode.attention(), MIXES[1])


@pytest.mark.simulator
@in_modes(GE)
def test_torchair_compiles_float8_forward_only(mode):
    qkv = in_dtypes(make_qkv(), MIXES[1])
    with as_a_950():
        out = mode.attention()(*qkv)
        assert_close(out, reference(*qkv)[0])
        with pytest.raises(RuntimeError, match="cannot compile backward for keys or values in"):
            out.sum().backward()


def test_the_kernel_reads_every_float8_number():
    every = torch.arange(256, dtype=torch.uint8).view(1, 1, 1, 256)
    for query_dtype, dtype in ((bfloat16, e5m2), (float32, e4m3)):
        value, key = every.view(dtype), torch.zeros(1, 1, 1, 16).to(e4m3)
        for queries in (1, 20):
            query = torch.zeros(1, 1, queries, 16, dtype=query_dtype)
            out = CPP.attention()(query, key, value, mask_mod=causal)
            right = value.to(query_dtype).expand_as(out)
            torch.testing.assert_close(out, right, rtol=0, atol=0, equal_nan=True)


def test_the_kernel_makes_no_copy_of_the_keys():
    qkv = in_dtypes(make_qkv(1, 4096, depth=64), MIXES[1], grad=False)
    with torch.profiler.profile(profile_memory=True) as profile:
        ext.flex_attention(*qkv, mask_mod=causal)
    sizes = [event.self_cpu_memory_usage for event in profile.events()]
    assert 0 < max(sizes) < qkv[1].nbytes / 100


def test_a_mod_outside_the_closed_set():
    def python_mod(s, b, h, i, j):
        return s + torch.stack([i, j]).sort().values[1] / 9

    qkv = in_dtypes(make_qkv(), (float32, e4m3, float16))
    assert_close(ext.flex_attention(*qkv, python_mod), reference(*qkv, python_mod)[0])


@in_modes(CPP, PORTABLE, NPU, GE)
def test_packed_sequences_train(mode):
    batch = varlen_oracle.packed([30, (5, 60), 140], padding=3)
    qkv = in_dtypes(batch.qkv, MIXES[0])
    wide = in_dtypes(qkv, [float64] * 3)
    narrow_batch, wide_batch = (
        batch.changed(query=query, key=key, value=value) for query, key, value in (qkv, wide)
    )
    results = varlen_oracle.attention(mode)(**narrow_batch.arguments)
    right = varlen_oracle.expected(wide_batch)
    assert_close(results[0], right[0])
    check_gradients(results, right, qkv, wide)


@in_modes(CPP, PORTABLE, NPU)
def test_a_narrow_cache_is_written_and_read(mode):
    dtypes = MIXES[1] if mode.device == "cpu" else MIXES[0]
    batch = varlen_oracle.paged([(1, 70), (20, 150)], unused=0)
    query, *full = in_dtypes(batch.qkv, dtypes, grad=False)
    rows = moved([cache.flatten(0, 1) for cache in full], mode.device)
    caches = moved([torch.zeros_like(cache) for cache in full], mode.device)
    ext.write_kv_cache(*rows, *caches, torch.arange(len(rows[0]), device=mode.device))
    key, value = moved(caches, "cpu")
    out, _ = varlen_oracle.attention(mode)(
        **batch.changed(query=query, key=key, value=value).arguments
    )
    wide = batch.changed(query=query, key=full[0].double(), value=full[1].double())
    assert_close(out, varlen_oracle.expected(wide)[0])


def test_autocast_leaves_the_keys_of_a_float64_query():
    qkv = in_dtypes(make_qkv(), MIXES[2])
    with torch.autocast("cpu", bfloat16):
        assert_close(ext.flex_attention(*qkv), reference(*qkv)[0])


@pytest.mark.parametrize(("of_values", "of_out"), [(e5m2, bfloat16), (float16, float16)])
def test_autocast_copies_no_cache(of_values, of_out):
    batch = varlen_oracle.paged([(1, 70), (20, 150)], unused=0)
    query, key, value = in_dtypes(batch.qkv, (float32, e4m3, of_values), grad=False)
    arguments = batch.changed(query=query, key=key, value=value).arguments
    with torch.autocast("cpu", bfloat16), torch.profiler.profile(profile_memory=True) as profile:
        out = ext.varlen_attn(**arguments)
    assert torch.equal(out, ext.varlen_attn(**{**arguments, "query": query.to(of_out)}))
    assert max(event.self_cpu_memory_usage for event in profile.events()) < key.nbytes

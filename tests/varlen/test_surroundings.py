"""varlen_attn and write_kv_cache as ops among torch's other tools."""

import io

import pytest
import torch
from harness import CPP, NPU, ROOT, assert_close, causal, in_modes, run_python
from torch.nn.attention import varlen as torch_varlen
from torch.utils.flop_counter import FlopCounterMode
from varlen_oracle import CAUSAL, LSE, expected, packed, paged

import torch_npu_ext as ext
from torch_npu_ext.attention import varlen
from torch_npu_ext.compat.torch_import import TORCH

LENGTHS = [(2, 20), (9, 40)]


@pytest.mark.compiles
@pytest.mark.parametrize("make", [packed, paged])
def test_the_op_passes_torchs_own_checks(make):
    batch = make(LENGTHS, **({"unused": 0} if make is paged else {}))
    arguments = varlen.op_arguments(None, causal, varlen.prepare(**batch.arguments))
    torch.library.opcheck(torch.ops.npu_ext.varlen_attn.default, tuple(arguments))


@pytest.mark.compiles
def test_the_write_passes_torchs_own_checks():
    rows, caches = torch.randn(2, 3, 2, 8), [torch.randn(4, 4, 2, 8) for _ in range(2)]
    arguments = (rows[0], rows[1], *caches, torch.tensor([5, -1, 2]))
    torch.library.opcheck(torch.ops.npu_ext.write_kv_cache.default, arguments)


@in_modes(CPP, NPU)
def test_autocast_casts_packed_inputs_but_never_a_cache(mode):
    batch, pages = packed(LENGTHS), paged(LENGTHS, dtype=torch.float16, unused=0)
    wide = pages.changed(query=pages.qkv[0].float())
    with torch.autocast(mode.device, torch.bfloat16):
        of_packed, of_paged = (ext.varlen_attn(**each.on(mode.device)) for each in (batch, wide))
    assert (of_packed.dtype, of_paged.dtype) == (torch.bfloat16, torch.float16)
    assert_close(of_packed.cpu(), expected(batch)[0])
    assert_close(of_paged.cpu(), expected(pages)[0])


@in_modes(CPP, NPU)
def test_patch_redirects_torchs_function(mode):
    batch = packed(LENGTHS, kv_heads=4)
    arguments = batch.on(mode.device)
    del arguments["enable_gqa"]
    is_causal = {"is_causal": True} if TORCH < (2, 11) else {"window_size": CAUSAL}
    with ext.patch():
        out, lse = torch_varlen.varlen_attn(**arguments, **is_causal, return_aux=LSE)
    for ours, right in zip((out, lse), expected(batch, window_size=CAUSAL), strict=True):
        assert_close(ours.cpu(), right)
    if mode is CPP:
        with pytest.raises(NotImplementedError):
            torch_varlen.varlen_attn(**arguments)


class Step(torch.nn.Module):
    def forward(self, rows, slots, query, key, value, cu_seq_q, seqused_k, block_table):
        ext.write_kv_cache(rows, rows, key, value, slots)
        return ext.varlen_attn(
            *(query, key, value, cu_seq_q, None, 9, 40),
            window_size=CAUSAL,
            enable_gqa=True,
            seqused_k=seqused_k,
            block_table=block_table,
        )


@pytest.mark.compiles
@in_modes(CPP, NPU)
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_step_is_saved_and_serves_other_lengths(mode, strict):
    def inputs(lengths):
        batch = paged(lengths, dtype=torch.float16, unused=0, pages=9, columns=4)
        rows, page = torch.randn(1, 2, 64).half(), int(batch.arguments["block_table"][0, 0])
        names = ("query", "key", "value", "cu_seq_q", "seqused_k", "block_table")
        given = (rows, torch.tensor([16 * page]), *map(batch.arguments.get, names))
        given = tuple(tensor.to(mode.device, copy=True) for tensor in given)
        batch.qkv[1][page, 0] = batch.qkv[2][page, 0] = rows[0]
        return given, expected(batch, window_size=CAUSAL)[0]

    file = io.BytesIO()
    torch.export.save(torch.export.export(Step(), inputs(LENGTHS)[0], strict=strict), file)
    file.seek(0)
    given, right = inputs([(7, 33), (4, 5)])
    assert_close(torch.export.load(file).module()(*given).cpu(), right)


def test_vmap_and_grad():
    batch = packed(LENGTHS, grad=False)
    queries = torch.randn(3, *batch.qkv[0].shape)

    def loss(query):
        return ext.varlen_attn(**batch.changed(query=query).arguments).square().sum()

    for query, ours in zip(queries, torch.vmap(torch.func.grad(loss))(queries), strict=True):
        query = query.clone().requires_grad_()
        right = expected(batch.changed(query=query))[0].square().sum()
        assert_close(ours, torch.autograd.grad(right, query)[0])


def test_the_flop_counter_counts_each_sequences_own_pairs():
    batch = packed(LENGTHS)
    with FlopCounterMode(display=False) as counter:
        ext.varlen_attn(**batch.arguments).sum().backward()
    assert counter.get_total_flops() == 7 * 2 * 16 * 4 * (2 * 20 + 9 * 40)


def test_explain_takes_its_arguments():
    arguments = packed([(1024, 1024), (3, 3)]).arguments
    names = ("query", "key", "value", "cu_seq_q", "cu_seq_k", "max_q", "max_k")
    explained = ext.explain(*map(arguments.get, names), enable_gqa=True, window_size=CAUSAL)
    assert explained.exact_route == "cpp"
    assert 0.5 < explained.computed_share < 0.55


@pytest.mark.processes
def test_the_manuals_example_runs():
    code = (ROOT / "docs" / "serving.md").read_text().split("```python\n")[1].split("```")[0]
    assert run_python(code).stdout == "torch.Size([4, 8, 64])\n"

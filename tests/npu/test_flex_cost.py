"""What a call asks of the device, by the simulator's counters, and graph-mode serving."""

import sys

import pytest
import torch
from harness import (
    GE,
    GE_DYNAMIC,
    NPU,
    NPU_INDUCTOR,
    Mode,
    assert_close,
    causal,
    every_npu_mode,
    in_modes,
    make_qkv,
    may_take_portable,
    moved,
    run,
)
from oracle import reference
from torch.nn.attention import flex_attention as torch_flex
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache

import torch_npu_ext as ext
from torch_npu_ext import sim

pytestmark = pytest.mark.simulator
BFLOAT = torch.bfloat16


def window(b, h, i, j):
    return (i >= j) & (i - j < 256)


def attention_launches(counted):
    return sum(n for name, n in counted.launches.items() if "attention" in name.lower())


def counted_step(attend, qkv):
    """Forward and backward, after a first step has compiled them."""
    for _ in range(2):
        with sim.counters() as forward:
            out = attend(*qkv)
        with sim.counters() as backward:
            torch.autograd.grad(out, qkv, out.detach())
    return forward, backward


def thin_qkv(length, npu, heads=1):
    """Narrow, so that one byte for each pair would outweigh everything else."""
    return [
        t.detach().to(npu).requires_grad_()
        for t in make_qkv(length, heads=heads, depth=8, dtype=BFLOAT)
    ]


@every_npu_mode
@pytest.mark.parametrize(
    ("mask_mod", "given_as", "pairs_per_row"),
    [(causal, "mask_mod", 2049), (window, "block_mask", 256), (window, "in_graph", 256)],
)
def test_bands_take_one_launch_each_way_and_no_matrix(mode, npu, mask_mod, given_as, pairs_per_row):
    length = 4096 if mask_mod is causal else 1024
    mask = ext.create_block_mask(mask_mod, None, None, length, length, npu)

    def attend(query, key, value):
        if given_as == "mask_mod":
            return ext.flex_attention(query, key, value, mask_mod=mask_mod)
        if given_as == "block_mask":
            return ext.flex_attention(query, key, value, block_mask=mask)
        made = ext.create_block_mask(mask_mod, None, None, query.shape[2], key.shape[2], npu)
        return ext.flex_attention(query, key, value, block_mask=made)

    for counted in counted_step(mode.compile_in_place(attend), thin_qkv(length, npu)):
        assert attention_launches(counted) == 1
        assert counted.score_pairs <= length * pairs_per_row
        if given_as == "mask_mod":
            assert counted.peak_bytes < length * length / 3  # GE builds the 4 MiB pattern
        if mode != NPU or given_as != "in_graph":
            assert counted.host_reads == 0


@pytest.mark.compiles
def test_a_window_keeps_its_sparse_mode_once_the_length_turns_dynamic(npu):
    attend = Mode(backend="torchair", dynamic=None).compile_in_place(ext.flex_attention)
    for lengths in [(300, 300), (400, 400), (500, 500), (300, 400)]:
        qkv = make_qkv(*lengths, heads=1, dtype=BFLOAT, grad=False)
        with sim.counters() as counted:
            out = attend(*moved(qkv, npu), mask_mod=window)
        assert_close(out.cpu(), reference(*qkv, None, window)[0])
        assert counted.score_pairs <= 256 * lengths[0] or lengths[0] != lengths[1]


def test_a_mask_made_under_inference_mode_is_read_once(npu):
    with torch.inference_mode():
        mask, qkv = ext.create_block_mask(causal, None, None, 8, 8, npu), thin_qkv(8, npu)
        ext.flex_attention(*qkv, block_mask=mask)
        with sim.counters() as counted:
            ext.flex_attention(*qkv, block_mask=mask)
    assert counted.host_reads == 0


def test_eager_proves_a_mask_from_torch_with_one_read_of_its_lists(npu):
    mask, qkv = (
        torch_flex.create_block_mask(window, None, None, 1024, 1024, npu),
        thin_qkv(1024, npu),
    )
    with sim.counters() as first:
        ext.flex_attention(*qkv, block_mask=mask)
    forward, backward = counted_step(lambda *qkv: ext.flex_attention(*qkv, block_mask=mask), qkv)
    assert (first.host_reads, forward.host_reads, backward.host_reads) == (1, 0, 0)
    assert forward.launches == {
        "npu::npu_fusion_attention_v3": 1,
        "aten::log": 1,
        "aten::add": 1,
        "aten::clone": 2,
    }
    assert forward.score_pairs == backward.score_pairs == 1024 * 256 - 255 * 128


@may_take_portable
@pytest.mark.parametrize(
    "score_mod",
    [lambda s, b, h, i, j: s + (j - i) / (h + 2), lambda s, b, h, i, j: 30 * torch.tanh(s / 30)],
    ids=["bias", "softcap"],
)
def test_memory_grows_with_the_length_and_not_its_square(npu, score_mod, monkeypatch):
    monkeypatch.setenv("TORCH_NPU_EXT_BUDGET_MIB", "0.5")

    def peak(length):
        steps = counted_step(
            lambda *qkv: ext.flex_attention(*qkv, score_mod), thin_qkv(length, npu, 2)
        )
        return max(counted.peak_bytes for counted in steps)

    assert peak(2048) < 4.2 * peak(512)


@pytest.mark.quick
@may_take_portable
@in_modes(GE, GE_DYNAMIC, NPU_INDUCTOR)
def test_a_graph_never_reads_the_host(mode, npu):
    table, start = torch.randn(2, 15, device=npu, requires_grad=True), torch.tensor(2, device=npu)

    def attend(query, key, value):
        mask = ext.create_block_mask(lambda b, h, i, j: i + start >= j, None, None, 8, 8, npu, 4)
        out = ext.flex_attention(query, key, value, block_mask=mask)
        return ext.flex_attention(
            out, key, value, lambda s, b, h, i, j: s + table[h, (i - j) // (h + 1)], mask
        )

    for counted in counted_step(mode.compile_in_place(attend), thin_qkv(8, npu, 2)):
        assert counted.host_reads == 0


def test_a_call_under_aclgraph_capture_never_reads_the_host(npu, monkeypatch):
    documents, qkv = torch.arange(300, device=npu) // 70, thin_qkv(300, npu)
    mask = ext.create_block_mask(
        lambda b, h, i, j: documents[i] == documents[j], None, None, 300, 300, npu
    )
    monkeypatch.setattr(torch.npu, "is_current_stream_capturing", lambda: True)

    def attend(*qkv):
        return ext.flex_attention(*qkv, lambda s, b, h, i, j: s + 0.5 * (j - i), mask)

    for counted in counted_step(attend, qkv):
        assert counted.host_reads == 0


@in_modes(NPU, GE)
def test_a_paged_cache_is_read_through_lookups_in_the_mods(mode):
    page, owner, logical = 16, torch.tensor([2, 0, 1, 0, -1, 2]), torch.tensor([1, 1, 0, 0, 0, 0])
    position = torch.tensor([20, 7, 31])
    query = make_qkv(1, batch=3, heads=4, dtype=BFLOAT, grad=False)[0]
    _, key, value = make_qkv(kv_length=6 * page, dtype=BFLOAT, grad=False)

    def mask_mod(b, h, i, j):
        return (owner[j // page] == b) & (logical[j // page] * page + j % page <= position[b] + i)

    attend = mode._replace(route="fused").attention()
    out = attend(query, key, value, mask_mod=mask_mod, enable_gqa=True)
    for b, pages in enumerate([[3, 1], [2], [5, 0]]):
        slots = torch.cat([torch.arange(page) + page * number for number in pages])[
            : position[b] + 1
        ]
        assert_close(
            out[b], reference(query[b : b + 1], key[:, :, slots], value[:, :, slots])[0][0]
        )


@pytest.mark.compiles
def test_a_left_padded_batch_decodes_from_a_static_cache_in_one_graph(npu):
    import torchair

    ext.register_transformers()
    sizes = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
    config = LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    model = LlamaForCausalLM._from_config(config, attn_implementation="npu_ext").half().eval()
    prompt, steps = 6, 64
    ids, is_token = torch.randint(99, (2, prompt + steps)), torch.ones(2, prompt + steps).long()
    is_token[0, :4] = 0
    positions = (is_token.cumsum(1) - 1).clamp(min=0)
    oracle = LlamaForCausalLM._from_config(
        LlamaConfig(**config.to_dict()), attn_implementation="eager"
    )
    oracle.load_state_dict(model.state_dict())
    expected = oracle(ids, is_token, positions).logits

    model, (ids, is_token, positions) = model.to(npu), moved((ids, is_token, positions), npu)
    cache = StaticCache(config, max_cache_len=prompt + steps)

    def step(ids, positions):
        return model(ids, is_token, positions, past_key_values=cache).logits

    compiled = torch.compile(step, backend=torchair.get_npu_backend(), fullgraph=True)
    with torch.no_grad():
        whole = torch.compile(model, backend=torchair.get_npu_backend(), fullgraph=True)
        with sim.counters() as unpadded:
            assert_close(whole(ids[1:]).logits.cpu(), expected[1:])
        assert unpadded.score_pairs == 2 * 4 * (70 * 71 // 2)  # layers, heads and the causal half
        step(ids[:, :prompt], positions[:, :prompt])
        columns = [(ids[:, [n]], positions[:, [n]]) for n in range(prompt, prompt + steps)]
        with sim.counters() as counted:
            logits = [compiled(*column) for column in columns]
    assert_close(torch.cat(logits, 1).cpu(), expected[:, prompt:])
    assert (counted.graphs_compiled, counted.graph_runs, counted.host_reads) == (1, steps, 0)
    assert (
        counted.launches["ge::FusedInferAttentionScore"] == attention_launches(counted) == 2 * steps
    )


@pytest.mark.processes
def test_cache_compile_loads_in_a_new_process(tmp_path):
    (tmp_path / "served.py").write_text(
        """
import sys
from torch_npu_ext import sim
sim.enable()
import pytest, torch, torch_npu, torchair
from oracle import reference

class Model(torch.nn.Module):
    def forward(self, x, y):
        return torch_npu._ext.flex_attention(x, y, y, mask_mod=window)

def window(b, h, i, j):
    return (i >= j) & (i - j < 4)

x, y = torch.randn(2, 1, 2, int(sys.argv[1]), 16).half()
served = torchair.inference.cache_compile(Model().forward, cache_dir="cache")
out = served(x.npu(), y.npu()).cpu().double()
torch.testing.assert_close(out, reference(x, y, y, None, window)[0], atol=3e-3, rtol=3e-3)
if sys.argv[1] == "12":
    with pytest.raises(RuntimeError, match="Reshape"):
        served(x[:, :, :10].contiguous().npu(), y.npu())
print(torch._dynamo.utils.counters["stats"]["unique_graphs"])
"""
    )
    graphs = [
        run(sys.executable, "served.py", length, cwd=tmp_path).stdout.split()[-1]
        for length in (20, 12)
    ]
    assert graphs == ["1", "0"]

"""Code that calls torch's own flex_attention on `npu`, under `patch()`."""

import ast
import copy
import functools
import types
from pathlib import Path

import pytest
import torch
import torch_npu
import wrapt
from harness import (
    GE,
    NPU,
    NPU_INDUCTOR,
    assert_close,
    assert_same_gradients,
    causal,
    in_modes,
    make_qkv,
)
from oracle import reference
from torch.nn.attention import flex_attention as torch_flex
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from transformers import LlamaConfig, LlamaForCausalLM

import torch_npu_ext as ext
from torch_npu_ext import sim
from torch_npu_ext.attention.marks import mark_of
from torch_npu_ext.compat.torch_import import TORCH
from torch_npu_ext.integrations import redirect


def fused_launches(counted):
    names = ("fusion_attention", "fused_infer", "FlashAttentionScore", "FusedInferAttention")
    return sum(n for op, n in counted.launches.items() if any(name in op for name in names))


@pytest.mark.simulator
@in_modes(NPU, GE, NPU_INDUCTOR)
def test_torchs_function_is_one_fused_launch_each_way(npu, mode):
    qkv, attend = make_qkv(32, dtype=torch.bfloat16), mode.compile_in_place(flex_attention)
    expected = reference(*qkv, None, causal)[0]
    with ext.patch(), sim.counters() as counted:
        mask = create_block_mask(causal, None, None, 32, 32, npu)
        out = attend(*(tensor.to(npu) for tensor in qkv), block_mask=mask).cpu()
        assert_same_gradients([out], [expected], qkv)
    assert_close(out, expected)
    assert mark_of(mask)
    assert fused_launches(counted) == 2


@pytest.mark.compiles
@pytest.mark.simulator
@pytest.mark.filterwarnings("ignore:TypedStorage")
def test_a_transformers_model_with_its_flex_attention_compiles_under_torchair(npu):
    sizes = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}
    config = LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2, use_cache=False)
    on_cpu, tokens = LlamaForCausalLM(config).eval(), torch.randint(99, (2, 8))
    on_npu = copy.deepcopy(on_cpu).to(npu, torch.bfloat16)
    on_npu.set_attn_implementation("flex_attention")
    compiled = GE.compile_in_place(on_npu)
    with ext.patch(), torch.no_grad(), sim.counters() as counted:
        logits = compiled(tokens.to(npu)).logits
    assert_close(logits.cpu(), on_cpu(tokens).logits)
    assert (counted.graph_runs, fused_launches(counted)) == (1, 1)


VENDORS_FLEX = Path(torch_npu.__file__).parent / "_inductor" / "kernel" / "flex_attention.py"


def vendors_wrapping_module():
    """What rebinds torch's names in torch_npu's Inductor backend. The rest needs Triton."""
    wanted = {"patch_flex_attention", "_should_use_streaming_block_mask"}
    wanted |= {"_EXPLICIT_SCORE_MOD_OPTION", "_FWD_WORKSPACE_OPTION"}
    nodes = [
        node
        for node in ast.parse(VENDORS_FLEX.read_text()).body
        if getattr(node, "name", None) in wanted
        or (isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) in wanted)
    ]
    module = types.ModuleType("torch_npu._inductor.kernel.flex_attention")
    settings = types.SimpleNamespace(fwd_mask_workspace_bytes=1)
    vars(module).update(
        torch=torch,
        wraps=functools.wraps,
        flex_attention_module=torch_flex,
        npu_config=types.SimpleNamespace(flex_attention=settings),
        _is_npu_device=lambda device: True,
        _create_block_mask_streaming=lambda *args: "streamed",
    )
    exec("\n".join(["from __future__ import annotations", *map(ast.unparse, nodes)]), vars(module))
    return module


@pytest.mark.skipif(
    TORCH < (2, 13) and not VENDORS_FLEX.exists(), reason="this torch_npu has no such wrappers"
)
def test_the_wrappers_of_torch_npus_inductor_backend_lead_to_ours(npu, monkeypatch):
    for name in ("flex_attention", "create_block_mask"):
        monkeypatch.setattr(torch_flex, name, getattr(torch_flex, name))
    monkeypatch.setattr(redirect, "_replacements", dict(redirect._replacements))
    vendor, qkv = vendors_wrapping_module(), make_qkv()
    with ext.patch():
        wrapt.notify_module_loaded(vendor)
        vendor.patch_flex_attention()
        assert torch_flex.flex_attention is not flex_attention
        mask = torch_flex.create_block_mask(causal, 1, 1, 8, 8, npu)
        assert mark_of(mask)
        out = torch_flex.flex_attention(*(tensor.to(npu) for tensor in qkv), block_mask=mask)
    assert_close(out.cpu(), reference(*qkv, None, causal)[0])
    assert torch_flex.create_block_mask(causal, 1, 1, 8, 8, npu) == "streamed"

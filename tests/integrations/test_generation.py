"""generate_batch, and generate under torchair, against plain generate with eager attention."""

import logging
from unittest import mock

import pytest
import torch
import transformers
from harness import CPP, GE, NPU, assert_close, in_modes, may_take_portable, routes_taken
from transformers import AutoConfig, AutoModelForCausalLM

import torch_npu_ext as ext
from torch_npu_ext import sim
from torch_npu_ext.mods import tracer

TINY = {
    "vocab_size": 99, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.3,
    "pad_token_id": 0, "eos_token_id": None, "bos_token_id": 1,
}  # fmt: skip
MODELS = {
    "llama": {},
    "qwen3": {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1},
    "mistral": {"sliding_window": 8},
    "gemma2": {"sliding_window": 8, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    "gpt_oss": {"sliding_window": 8, "num_local_experts": 2, "num_experts_per_tok": 2},
}
# It gives its window to the mask alone, and not to the attention.
BATCHED = {**MODELS, "phimoe": {"sliding_window": 8, "num_local_experts": 2}}
NEW_TOKENS = 10
# In earlier releases, the cache of generate_batch gives wrong keys once a window is full.
CAN_SLIDE = hasattr(transformers.ContinuousBatchingManager, "switch_to_cb_friendly_attn")

ext.register_transformers()
pytestmark = may_take_portable


def tiny(name, **changes):
    config = AutoConfig.for_model(name, **TINY | BATCHED[name] | changes)
    return AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()


def generated(model, prompt, **options):
    tokens = torch.tensor([prompt], device=model.device)
    result = model.generate(tokens, max_new_tokens=NEW_TOKENS, do_sample=False, **options)
    return result[0, len(prompt) :].tolist()


def batch_results(model, prompts):
    return model.generate_batch(
        prompts,
        generation_config=transformers.GenerationConfig(
            max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1, pad_token_id=0
        ),
        continuous_batching_config=transformers.ContinuousBatchingConfig(
            num_blocks=64, max_batch_tokens=16, use_cuda_graph=False
        ),
        progress_bar=False,
    )


def in_batches(model, prompts):
    results = batch_results(model, prompts)
    by_prompt = {tuple(each.prompt_ids): each.generated_tokens for each in results.values()}
    return [by_prompt[tuple(prompt)] for prompt in prompts]


@pytest.mark.parametrize(("name", "kinds_of_layer"), [("llama", 1), ("gemma2", 2)])
def test_layers_share_the_recording_of_their_mods(name, kinds_of_layer, monkeypatch):
    model = tiny(name, num_hidden_layers=4)
    model.set_attn_implementation("npu_ext")
    tokens = torch.tensor([[0, 0, 5, 6], [3, 4, 5, 6]])
    monkeypatch.setattr(tracer, "_kept", {})
    with mock.patch.object(tracer, "record", wraps=tracer.record) as record:
        model.generate(tokens, attention_mask=tokens != 0, max_new_tokens=3, do_sample=False)
    assert record.call_count == 3 * kinds_of_layer


@in_modes(CPP, NPU)
@pytest.mark.parametrize("name", BATCHED)
def test_generate_batch_gives_the_tokens_of_generate(mode, name):
    model = tiny(name) if CAN_SLIDE or name == "llama" else tiny(name, sliding_window=64)
    prompts = [torch.randint(2, 99, (n,)).tolist() for n in (21, 3, 9, 1)]
    expected = [generated(model, prompt) for prompt in prompts]
    model.to(mode.device).set_attn_implementation("npu_ext")
    with routes_taken() as taken:
        assert in_batches(model, prompts) == expected
    if mode is NPU:
        assert ("portable" if name == "gemma2" else "fused_documents") in taken.forward
    assert taken.forward
    assert generated(model, prompts[0]) == expected[0]


def test_a_full_window_is_refused_where_the_cache_would_get_it_wrong():
    model, prompt = tiny("mistral"), [5, 6, 7]
    expected = generated(model, prompt)
    model.set_attn_implementation("npu_ext")
    # generate_batch works on a thread of its own, and only logs what that raises.
    with mock.patch.object(logging.Logger, "error") as log:
        results = batch_results(model, [prompt]).values()
    tokens = [each.generated_tokens for each in results if each.error is None]
    assert tokens == [expected] * CAN_SLIDE
    assert ("filled its sliding window" in str(log.call_args_list)) != CAN_SLIDE


@pytest.mark.npu
@pytest.mark.simulator
def test_the_layers_of_a_step_share_one_read_of_its_lengths(npu):
    def reads(layers):
        config = AutoConfig.for_model("llama", **{**TINY, "num_hidden_layers": layers})
        model = AutoModelForCausalLM.from_config(config, attn_implementation="npu_ext").to(npu)
        with sim.counters() as counted:
            in_batches(model, [[5, 6, 7], [8, 9]])
        return counted.host_reads

    reads(1)  # This runs the route's trial.
    assert reads(4) == reads(1)


@pytest.mark.simulator
@in_modes(GE)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.long_with("llama", "qwen3", "gpt_oss")
def test_generate_under_torchair_goes_past_the_windows_end(mode, name):
    import torchair

    model, prompt = tiny(name), [7, 3, 50, 21, 9]
    expected = generated(model, prompt)
    model.to("npu").set_attn_implementation("npu_ext")
    if name == "gpt_oss":
        model.set_experts_implementation("batched_mm")
    model.forward = torch.compile(model.forward, backend=torchair.get_npu_backend(), fullgraph=True)
    with sim.counters() as counted:
        actual = generated(model, prompt, cache_implementation="static", disable_compile=True)
    assert actual == expected
    assert counted.graph_runs == NEW_TOKENS
    assert counted.graphs_compiled <= 4


def put(x, *index, values, accumulate=False):
    return torch.ops.aten.index_put(x, list(index), values, accumulate)


@in_modes(GE)
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_converters_that_we_supply(mode, dynamic):
    def ops(x, rows, columns, values):
        return (
            *(x.roll(-1, 2), x.roll((2, -7), (0, -1)), x.roll(9)),
            *(x.repeat_interleave(2, -2), x.repeat_interleave(len(x))),
            put(x, None, rows, values=values),
            put(x, None, rows[:, None], columns, values=values[0, 0, 0]),
            put(x, columns * 0, values=values[:1, :1], accumulate=True),
        )

    inputs = (torch.randn(3, 4, 5), torch.tensor([-1, 1]), torch.tensor([4, 0, -3]))
    inputs += (torch.randn(3, 2, 5),)
    for ours, right in zip(
        mode._replace(dynamic=dynamic).compile(ops)(*inputs), ops(*inputs), strict=True
    ):
        assert_close(ours, right)

"""transformers models with their sequences or their heads split, against one process's eager."""

import os
import sys
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from harness import AOT, INDUCTOR, NPU, ROOT, Mode, assert_close, in_modes, routes_taken, run
from sharded_ranks import mesh_of

import torch_npu_ext as ext
from torch_npu_ext.integrations import transformers as integration

pytestmark = pytest.mark.processes
EAGER = Mode()
TINY = {
    "vocab_size": 96, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.3,
    "pad_token_id": None,
}  # fmt: skip
WIDE = {"num_attention_heads": 8, "num_key_value_heads": 4}
KINDS = {
    "gemma2": {"sliding_window": 9, "attn_logit_softcapping": 2.0},
    "gpt_oss": {"sliding_window": 9, "num_local_experts": 2, "num_experts_per_tok": 2},
}


def tiny(kind, attention="npu_ext", **changes):
    ext.register_transformers()
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **{**TINY, **KINDS.get(kind, {}), **changes})
    return transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation=attention, experts_implementation="eager"
    )


def batch_of(form):
    if form == "padded":
        mask = torch.arange(45) < torch.tensor([[45], [13]])
        tokens = torch.randint(96, (2, 45))
        return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.where(mask, -100)}
    documents = [{"input_ids": torch.randint(96, (n,)).tolist()} for n in (7, 30, 1, 23)]
    packing = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=form == "offsets")
    return packing(documents)


def step_alone(kind, batch, **changes):
    model = tiny(kind, "eager", **changes)
    plain = {name: value for name, value in batch.items() if not name.endswith(("_q", "_k"))}
    loss = model(**plain, use_cache=False).loss
    return [loss, *torch.autograd.grad(loss, list(model.parameters()))]


def on(device, batch):
    return {name: t.to(device) if torch.is_tensor(t) else t for name, t in batch.items()}


def check_split_step(mode, kind, form, count, balanced, checkpoints=False):
    model, batch, mesh = tiny(kind).to(mode.device), batch_of(form), mesh_of(mode.device, count)
    if kind == "gemma2":  # The vendor has no soft-capping.
        warnings.filterwarnings("ignore", ".*slower portable route")
    if checkpoints:
        model.gradient_checkpointing_enable()
    own = ext.shard_batch(model, on(mode.device, batch), mesh, balanced=balanced)
    assert own["input_ids"].shape[1] <= -(-batch["input_ids"].shape[1] // count)
    with routes_taken() as taken:
        loss = mode.compile_in_place(model)(**own).loss
        loss.backward()
    ours = [loss.detach(), *(parameter.grad for parameter in model.parameters())]
    for mine, right in zip(ours, step_alone(kind, batch), strict=True):
        dist.all_reduce(mine, group=mesh.get_group())
        assert_close(mine.cpu() / count, right)
    return {*taken.forward, *taken.backward}


@in_modes(EAGER, NPU)
@pytest.mark.quick
def test_a_llama_trains_on_packed_sequences_that_two_ranks_share(ranks, mode):
    for routes in ranks(check_split_step, mode, "llama", "packed", 2, False):
        assert {name.partition("_")[0] for name in routes} in ({"cpp"}, {"fused"})


@in_modes(EAGER, NPU)
@pytest.mark.parametrize(
    "case",
    [
        ("llama", "offsets", 4, True, True),
        ("llama", "padded", 4, False),
        ("gemma2", "packed", 2, True),
        ("gpt_oss", "packed", 4, False),
    ],
    ids=str,
)
def test_other_batches_and_layers(ranks, mode, case):
    ranks(check_split_step, mode, *case)


@in_modes(AOT, INDUCTOR)
@pytest.mark.long_with("inductor")
def test_the_split_model_compiles(ranks, mode):
    ranks(check_split_step, mode, "llama", "packed", 2, True)


def check_tensor_parallel(device, folder):
    ext.register_transformers()
    batch, rank = batch_of("packed"), str(dist.get_rank())
    with mock.patch.dict(os.environ, RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="4"):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, attn_implementation="npu_ext", tp_plan="auto"
        )
    real = integration.flex_attention
    with mock.patch.object(integration, "flex_attention", wraps=real) as attention:
        loss = model.train()(**on(device, batch), use_cache=False).loss
    assert [call.args[0].shape[1] for call in attention.call_args_list] == [2, 2]
    loss.backward()
    # This gradient has come through every layer.
    gradient = model.get_input_embeddings().weight.grad
    gradient = gradient.full_tensor() if hasattr(gradient, "full_tensor") else gradient
    for mine, right in zip((loss, gradient), step_alone("llama", batch, **WIDE), strict=False):
        assert_close(mine.cpu(), right)


@in_modes(EAGER, NPU)
def test_transformers_tensor_parallel(ranks, mode, tmp_path):
    tiny("llama", **WIDE).save_pretrained(tmp_path)
    ranks(check_tensor_parallel, mode.device, str(tmp_path))


def check_refusals():
    model, batch, mesh = tiny("llama"), batch_of("packed"), mesh_of("cpu", 4)
    dynamic = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    tokens = {"input_ids": batch["input_ids"]}
    classifier = transformers.LlamaForSequenceClassification(model.config)
    for changes, words in (
        ({"model": tiny("llama", "sdpa")}, "attention is 'sdpa'"),
        ({"model": torch.nn.Linear(1, 1)}, "model is Linear"),
        ({"model": tiny("gpt2")}, "GPT2LMHeadModel cannot have its sequences split"),
        ({"model": tiny("lfm2", layer_types=["conv", "full_attention"])}, r"type \['conv'\]"),
        ({"model": tiny("llama", rope_parameters=dynamic)}, "rotary embedding adapts"),
        ({"model": classifier}, "loss is not a causal model's"),
        ({"model": tiny("llama", attn_temperature_tuning=True)}, "attn_temperature_tuning"),
        ({"model": tiny("roberta", is_decoder=True), "batch": tokens}, "numbers its tokens"),
        ({"mesh": mesh_of("cpu", 2, 2)}, "mesh is"),
        ({"batch": {**batch, "token_type_ids": None}}, r"has \['token_type_ids'\]"),
        ({"batch": {**batch, "labels": batch["labels"][:, 1:]}}, r"labels has shape \(1, 60\)"),
        ({"batch": {**batch, "attention_mask": torch.ones(1, 1, 61, 61)}}, "attention_mask has"),
        ({"batch": {"input_ids": [[1, 2]]}}, "input_ids is list"),
        ({"batch": {"input_ids": batch["input_ids"][:, :5]}}, "leave one of 4 ranks none"),
        ({"batch": {}}, "neither input_ids"),
    ):
        with pytest.raises((TypeError, ValueError), match=words):
            ext.shard_batch(**{"model": model, "batch": batch, "mesh": mesh, **changes})
    own = ext.shard_batch(model, batch, mesh)
    length = own["input_ids"].shape[1]
    with pytest.raises(ValueError, match="for the tokens of one rank only"):
        model(**own | {"attention_mask": torch.ones(1, 1, length, length, dtype=torch.bool)})

    def without_keywords(module, args, kwargs):
        return args, {name: value for name, value in kwargs.items() if "npu_ext" not in name}

    model.model.layers[0].self_attn.register_forward_pre_hook(without_keywords, with_kwargs=True)
    with pytest.raises(ValueError, match="does not hand its keywords on"):
        model(**own)


@pytest.mark.quick
def test_what_would_go_wrong_without_a_word_is_refused_on_all_ranks(ranks):
    ranks(check_refusals)


@in_modes(EAGER, NPU)
@pytest.mark.long_with("npu")
def test_the_example(mode):
    launcher = ["-m", "torch_npu_ext", "sim"] * (mode.device == "npu")
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"]
    script = ROOT / "examples" / "train_context_parallel.py"
    printed = run(sys.executable, *launcher, *torchrun, script, mode.device).stdout
    assert printed.count("gradients within") == 4

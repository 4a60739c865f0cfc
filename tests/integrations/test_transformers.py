"""Whole models with attn_implementation="npu_ext", against transformers' own attention."""

import copy
import sys

import pytest
import torch
import transformers
from harness import (
    AOT,
    GE,
    NPU,
    NPU_INDUCTOR,
    assert_close,
    causal,
    in_modes,
    may_take_portable,
    skip_outside_ci,
)
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer

import torch_npu_ext as ext
from torch_npu_ext.compat.transformers import cache_name

CACHE = cache_name()
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = {
    "vocab_size": 99, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.3,
    "pad_token_id": 0, "eos_token_id": None, "bos_token_id": 1,
}  # fmt: skip
DECODERS = {
    "llama": {},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 8},
    "gpt_oss": {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2},
    # These handle the mask as a tensor on its way to the attention.
    "doge": {},
    "gpt2": {"n_positions": 64},
    "gemma4_text": {
        **{"num_hidden_layers": 4, "num_kv_shared_layers": 2, "global_head_dim": 8},
        **{"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 5},
        **{"vocab_size_per_layer_input": 99, "hidden_size_per_layer_input": 8},
    },
}

ext.register_transformers()


@pytest.fixture(scope="module")
def smol():
    try:
        model = AutoModelForCausalLM.from_pretrained(
            SMOL, dtype=torch.float32, attn_implementation="npu_ext"
        )
    except OSError as error:
        skip_outside_ci(f"cannot download {SMOL}: {error}")
    tokenizer = AutoTokenizer.from_pretrained(SMOL, padding_side="left")
    prompts = ["The capital of France is", "One, two, three, four, five, six, seven, eight,", "Hi"]
    return model, tokenizer(prompts, padding=True, return_tensors="pt")


def using(model, implementation):
    model.set_attn_implementation(implementation)
    assert model.config._attn_implementation == implementation
    return model


def generate(model, batch, **options):
    return model.generate(**batch, max_new_tokens=12, do_sample=False, **options).tolist()


def loss_and_gradients(model, batch, forward=None):
    tokens, mask = batch["input_ids"], batch["attention_mask"]
    # Padding sees nothing, and implementations differ on what it then predicts.
    labels = tokens.masked_fill((mask * mask.roll(1, 1)) == 0, -100)
    loss = (model if forward is None else forward)(**batch, labels=labels, use_cache=False).loss
    return [loss, *torch.autograd.grad(loss, list(model.parameters()))]


def assert_same_training_step(model, batch, theirs, forward=None, oracle=None):
    expected = loss_and_gradients(using(oracle or model, theirs), batch)
    actual = loss_and_gradients(using(model, "npu_ext"), batch, forward)
    for mine, right in zip(actual, expected, strict=True):
        assert_close(mine, right)


def test_smollm_generates_the_tokens_of_sdpa(smol):
    model, batch = smol
    assert not batch["attention_mask"][:, 0].all()
    expected = generate(using(model, "sdpa"), batch)
    with torch.profiler.profile() as profile:
        assert generate(using(model, "npu_ext"), batch) == expected
    assert "npu_ext::flex_attention" in {event.name for event in profile.events()}


@pytest.mark.compiles
@pytest.mark.long
def test_smollm_generates_them_compiled_with_a_static_cache(smol):
    model, batch = smol
    expected = generate(using(model, "sdpa"), batch)
    config = transformers.CompileConfig(fullgraph=True, backend="inductor", mode="default")
    config._compile_all_devices = True
    counters = torch._dynamo.utils.counters
    counters.clear()
    actual = generate(
        using(model, "npu_ext"), batch, cache_implementation="static", compile_config=config
    )
    assert actual == expected
    assert counters["stats"]["unique_graphs"] == 1


def test_smollm_trains_like_sdpa(smol):
    assert_same_training_step(*smol, "sdpa")


def tiny(kind, **changes):
    config = AutoConfig.for_model(kind, **{**TINY, **DECODERS[kind], **changes})
    return AutoModelForCausalLM.from_config(
        config, attn_implementation="npu_ext", experts_implementation="eager"
    ).eval()


def padded_batch():
    mask = torch.arange(17) >= torch.tensor([[0], [6]])
    return {"input_ids": torch.randint(2, 99, (2, 17)) * mask, "attention_mask": mask.long()}


@pytest.mark.parametrize("kind", DECODERS)
def test_tiny_decoders_match_eager(kind):
    model, batch = tiny(kind), padded_batch()
    if kind == "gemma4_text":
        # Eager's float32 gradients can be off by twice the tolerance, and its float64 ones are NaN.
        assert_same_training_step(model, batch, "sdpa", oracle=copy.deepcopy(model).double())
    else:
        assert_same_training_step(model, batch, "eager")
    expected = generate(using(model, "eager"), batch)
    for cache in ("dynamic", "static"):
        assert generate(using(model, "npu_ext"), batch, cache_implementation=cache) == expected


@pytest.mark.compiles
def test_a_compiled_training_step_builds_its_mask_in_the_graph():
    model = tiny("gemma2")
    assert_same_training_step(model, padded_batch(), "eager", AOT.compile(model))


def assert_same_output(model, name="logits", **inputs):
    with torch.no_grad():
        expected = getattr(using(model, "eager")(**inputs), name)
        assert_close(getattr(using(model, "npu_ext")(**inputs), name), expected)


def test_packed_sequences_are_kept_apart():
    positions = torch.cat([torch.arange(7), torch.arange(10)])[None]
    tokens = torch.randint(99, (1, 17))
    assert_same_output(tiny("llama"), input_ids=tokens, position_ids=positions, use_cache=False)


def packed(*lengths):
    documents = [torch.randint(2, 99, (length,)).tolist() for length in lengths]
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    batch = collate([{"input_ids": document} for document in documents])
    del batch["labels"]
    return documents, batch


def logits_one_by_one(model, documents):
    using(model, "eager")
    logits = torch.cat([model(torch.tensor([document])).logits for document in documents], 1)
    using(model, "npu_ext")
    return logits


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss", "gpt2", "gemma4_text"])
@pytest.mark.parametrize("given", ["cache", "static_cache", "padding_mask", "block_mask"])
def test_the_offsets_of_a_packed_batch_keep_its_documents_apart(kind, given):
    model, (documents, batch) = tiny(kind), packed(7, 1, 9)
    if given == "static_cache":
        batch[CACHE] = transformers.StaticCache(model.config, 30)
    elif given == "padding_mask":
        batch["attention_mask"] = torch.ones(1, 17, dtype=torch.long)
    elif given == "block_mask":
        model = tiny("llama")
        batch["attention_mask"] = ext.create_block_mask(causal, 1, 1, 17, 17, "cpu", BLOCK_SIZE=2)
    expected = logits_one_by_one(model, documents)
    assert_close(model(**batch, use_cache=True).logits, expected)


@may_take_portable
@in_modes(AOT, NPU, GE, NPU_INDUCTOR)
def test_they_do_so_in_every_mode(mode):
    model, (documents, batch) = tiny("llama"), packed(7, 1, 9)
    expected = logits_one_by_one(model, documents)
    model.to(mode.device)
    with torch.no_grad():
        logits = mode.compile(lambda batch: model(**batch, use_cache=True).logits)(batch)
    assert_close(logits, expected)


@pytest.mark.parametrize("values", [[0, 7, 30], [0, 9, 7, 17], [3, 7, 17], []], ids=str)
def test_offsets_that_do_not_fit_the_batch_are_refused(values):
    batch = packed(7, 10)[1] | {"cu_seq_lens_q": torch.tensor(values, dtype=torch.int32)}
    with pytest.raises(
        ValueError, match=r"cu_seq_lens_q is .*, but this call has 1 rows of 17 tokens"
    ):
        tiny("llama")(**batch)


def offsets(*values):
    return dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), torch.tensor(values))


def test_offsets_count_through_a_batch_of_several_rows():
    model, (documents, batch) = tiny("llama"), packed(2, 4, 5, 1)
    rows = {name: batch[name].view(2, 6) for name in ("input_ids", "position_ids")}
    logits = model(**rows, **offsets(0, 2, 6, 11, 12)).logits
    assert_close(logits.view(1, 12, -1), logits_one_by_one(model, documents))
    with pytest.raises(ValueError, match="count the padding too"):
        model(**rows, **offsets(0, 2, 5, 10))
    rows[CACHE] = transformers.StaticCache(model.config, 30)
    with pytest.raises(ValueError, match="Use a batch of one row"):
        model(**rows, **offsets(0, 2, 6, 12))


def test_offsets_of_one_document_in_each_row_change_nothing():
    model, batch = tiny("llama"), padded_batch()
    expected = model(**batch).logits
    assert torch.equal(model(**batch, **offsets(0, 17, 28)).logits, expected)


def test_an_encoder_and_its_decoder_cannot_share_offsets():
    sizes = {"vocab_size": 99, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
    model = AutoModel.from_config(
        AutoConfig.for_model("bart", **sizes), attn_implementation="npu_ext"
    )
    with pytest.raises(ValueError, match="both an encoder's tokens and a decoder's"):
        model.eval()(torch.randint(99, (1, 12)), **offsets(0, 5, 12))


@pytest.mark.parametrize("form", ["additive", "bool", "block_mask"])
def test_a_callers_own_mask(form):
    model, tokens = tiny("llama"), torch.randint(99, (2, 17))
    visible = (torch.rand(1, 1, 17, 17) < 0.5) | torch.eye(17, dtype=torch.bool)
    masks = {
        "additive": torch.where(visible, 0.0, torch.finfo(torch.float32).min),
        "bool": visible,
        "block_mask": ext.create_block_mask(
            lambda b, h, i, j: visible[0, 0, i, j], None, None, 17, 17
        ),
    }
    expected = using(model, "eager")(tokens, attention_mask=masks["additive"]).logits
    assert_close(using(model, "npu_ext")(tokens, attention_mask=masks[form]).logits, expected)


def t5_lets_us_attend():
    """In older releases of transformers it has only its own attention."""
    return transformers.T5PreTrainedModel._supports_sdpa


@pytest.mark.parametrize("kind", ["bert", "t5"])
@pytest.mark.parametrize("padded", [False, True])
def test_encoders_cross_attention_and_position_bias(kind, padded):
    sizes = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    batch = padded_batch() if padded else {"input_ids": torch.randint(99, (2, 17))}
    if kind == "t5":
        batch["decoder_input_ids"] = torch.randint(99, (2, 5))
    outputs = []
    for implementation in ("eager", "npu_ext"):
        torch.manual_seed(0)
        model = AutoModel.from_config(
            AutoConfig.for_model(kind, **sizes), attn_implementation=implementation
        )
        if implementation == "npu_ext" and kind == "t5" and not t5_lets_us_attend():
            with pytest.raises(ValueError, match="t5 models compute attention themselves"):
                model(**batch)
            return
        outputs.append(model.eval()(**batch).last_hidden_state)
    assert_close(*outputs)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "gpt_oss"])
def test_no_dense_mask_is_built_for_models_that_support_flex(kind):
    config, embeddings = tiny(kind).config, torch.zeros(1, 9, 32)
    mask = transformers.masking_utils.create_causal_mask(config, embeddings, None, **{CACHE: None})
    assert mask.kv_indices.numel() == 1


@pytest.mark.parametrize("padding", [None, 0, 3])
def test_one_query_needs_no_mask_unless_there_is_padding(padding):
    model, tokens = tiny("llama"), torch.randint(2, 99, (2, 9))
    is_token = None if padding is None else (torch.arange(9) >= padding).expand(2, -1)
    with torch.no_grad():
        expected = using(model, "eager")(tokens, is_token).logits[:, -1:]
        earlier = None if is_token is None else is_token[:, :-1]
        cache = using(model, "npu_ext")(tokens[:, :-1], earlier, use_cache=True)[CACHE]
        mask = transformers.masking_utils.create_causal_mask(
            model.config, torch.zeros(2, 1, 32), is_token, **{CACHE: cache}
        )
        assert (mask is None) == (not padding)
        assert_close(model(tokens[:, -1:], is_token, **{CACHE: cache}).logits, expected)


def test_a_sink_for_each_query():
    (query, key, value), sinks = torch.randn(3, 2, 4, 9, 8), torch.randn(2, 4, 9, 1)
    attention = transformers.AttentionInterface()["npu_ext"]
    out, _ = attention(
        torch.nn.Module(), query, key, value, None, scaling=1.0, sinks=sinks, is_causal=False
    )
    weights = torch.cat([query @ key.mT, sinks], -1).double().softmax(-1)[..., :-1]
    assert_close(out, (weights @ value.double()).transpose(1, 2))


def test_selecting_keys_by_block_indices_is_refused():
    attention, x = transformers.AttentionInterface()["npu_ext"], torch.zeros(1, 1, 4, 8)
    with pytest.raises(ValueError, match=r'block_indices.*"sdpa"'):
        attention(torch.nn.Module(), x, x, x, None, block_indices=x.long())


def test_a_model_that_would_never_call_us_is_refused():
    config = AutoConfig.for_model("bloom", vocab_size=99, hidden_size=32, n_head=4, n_layer=1)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="npu_ext")
    with pytest.raises(ValueError, match=r'bloom models compute attention themselves.*"eager"'):
        model(**padded_batch())


def test_asking_for_the_weights_is_refused():
    with pytest.raises(ValueError, match=r'output_attentions=True.*"eager"'):
        tiny("llama")(**padded_batch(), output_attentions=True)


def test_without_transformers_the_error_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(ModuleNotFoundError, match="hf extra"):
        ext.register_transformers()

"""Models whose default configs have attention dropout."""

from unittest import mock

import pytest
import torch
import transformers
from harness import CPP, NPU, assert_close, in_modes, may_take_portable, routes_taken

import torch_npu_ext as ext

ext.register_transformers()
# Only the sizes differ from the defaults.
MODELS = {
    "gpt2": (transformers.AutoModelForCausalLM, {"n_embd": 32, "n_layer": 2, "n_head": 4}),
    "bert": (
        transformers.AutoModelForMaskedLM,
        {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4},
    ),
    "t5": (
        transformers.AutoModelForSeq2SeqLM,
        {"d_model": 32, "d_kv": 8, "num_layers": 2, "num_heads": 4},
    ),
}


def create(kind, is_tiny=True):
    if kind == "t5" and not transformers.T5PreTrainedModel._supports_sdpa:
        pytest.skip("In this release T5 computes attention itself, and is refused by name.")
    family, sizes = MODELS[kind]
    sizes = {**sizes, "vocab_size": 99} if is_tiny else {}
    config = transformers.AutoConfig.for_model(kind, **sizes, decoder_start_token_id=0)
    return family.from_config(config, attn_implementation="npu_ext").train()


def padded_batch(device="cpu"):
    mask = torch.arange(24) < torch.tensor([[24], [17]])
    tokens = torch.randint(2, 99, (2, 24)) * mask
    batch = {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.where(mask, -100)}
    return {name: tensor.to(device) for name, tensor in batch.items()}


def dropping_as_ours(plain_dropout):
    """For transformers' eager attention. The bits are those that our call would have drawn."""

    def dropout(weights, p=0.5, training=True, inplace=False):
        if weights.dim() != 4:
            return plain_dropout(weights, p, training, inplace)
        batches, heads, queries, keys = weights.shape
        identity = torch.eye(keys).expand(batches, heads, -1, -1)
        query = torch.zeros(batches, heads, queries, keys)
        is_kept = ext.flex_attention(query, identity, identity, dropout_p=p) != 0
        return weights * is_kept / (1 - p)

    return dropout


@pytest.mark.parametrize("kind", MODELS)
def test_a_step_is_that_of_eager_attention_with_the_same_bits(kind):
    def step(model):
        torch.manual_seed(1)
        loss = model(**batch).loss
        return [loss, *torch.autograd.grad(loss, list(model.parameters()))]

    model, batch = create(kind), padded_batch()
    with routes_taken() as taken:
        ours = step(model)
    assert set(taken.backward) == {"cpp"}
    config = type(model.config).from_dict(model.config.to_dict())
    eager = MODELS[kind][0].from_config(config, attn_implementation="eager").train()
    eager.load_state_dict(model.state_dict())
    functional = torch.nn.functional
    with mock.patch.object(functional, "dropout", dropping_as_ours(functional.dropout)):
        for mine, right in zip(ours, step(eager), strict=True):
            assert_close(mine, right)


def assert_learns(model, device, steps, rate):
    batch, losses = padded_batch(device), []
    optimizer = torch.optim.AdamW(model.to(device).parameters(), lr=rate)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.9 * losses[0], losses


@may_take_portable
@in_modes(NPU)
@pytest.mark.parametrize("kind", MODELS)
def test_they_learn_on_the_npu(mode, kind):
    with routes_taken() as taken:
        assert_learns(create(kind), mode.device, steps=5, rate=1e-2)
    # Each of T5's layers adds a floating bias, and with dropout that takes `portable`.
    families = {name.partition("_")[0] for name in taken.backward}
    assert families == {"portable" if kind == "t5" else "fused"}


@may_take_portable
@in_modes(CPP, NPU)
@pytest.mark.large
@pytest.mark.long
@pytest.mark.parametrize("kind", MODELS)
def test_they_learn_at_their_default_sizes(mode, kind):
    assert_learns(create(kind, is_tiny=False), mode.device, steps=4, rate=2e-4)

"""Tiny transformers models, compiled whole with torchair, against eager torch on the CPU."""

import copy

import pytest
import torch
import torchair
import transformers
from harness import assert_close

from torch_npu_ext import sim
from torch_npu_ext.bench.models.torchair_decompositions import (
    matmul_backward,
    select_backward,
    silu_backward,
    training_batch_norm,
)

aten = torch.ops.aten


def index_copy(x, dim, index, source):
    """torchair's converter only raises, as does that of index_put."""
    shape = [-1 if axis == dim else 1 for axis in range(x.dim())]
    return x.scatter(dim, index.view(shape).expand_as(source), source)


DECOMPOSITIONS = {
    aten.silu_backward.default: silu_backward,
    aten.matmul_backward.default: matmul_backward,
    aten.select_backward.default: select_backward,
    aten._native_batch_norm_legit_functional.default: training_batch_norm,
    aten.index_copy.default: index_copy,
}


@pytest.fixture(autouse=True)
def _constant_floats():
    # Otherwise dynamic=True makes each float a CPU tensor. The forward graph hands it back on the
    # device, and the backward graph refuses it there.
    with torch._dynamo.config.patch(specialize_float=True):
        yield


def compiled(model, dynamic=False):
    backend = torchair.get_npu_backend(custom_decompositions=DECOMPOSITIONS)
    return torch.compile(model, backend=backend, dynamic=dynamic, fullgraph=True)


# With "sdpa", torch_npu picks a fused op for which torchair has no converter.
EAGER = {"attn_implementation": "eager"}
LAYER = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    **EAGER,
}
DECODER = {"vocab_size": 64, "num_key_value_heads": 2, "initializer_range": 0.2, **LAYER}


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER, use_cache=False))


def gemma2():
    config = transformers.Gemma2Config(**DECODER, head_dim=4, sliding_window=3, use_cache=False)
    return transformers.Gemma2ForCausalLM(config)


def bert():
    no_dropout = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    # The one form of GELU that GE has.
    config = transformers.BertConfig(
        vocab_size=64, hidden_act="gelu_pytorch_tanh", **no_dropout, **LAYER
    )
    return transformers.BertForMaskedLM(config)


def t5():
    sizes = {
        "vocab_size": 64,
        "d_model": 16,
        "d_kv": 4,
        "d_ff": 24,
        "num_layers": 1,
        "num_heads": 4,
    }
    config = transformers.T5Config(
        **sizes, dropout_rate=0, decoder_start_token_id=0, use_cache=False, **EAGER
    )
    return transformers.T5ForConditionalGeneration(config)


def vit():
    config = transformers.ViTConfig(image_size=16, patch_size=8, **LAYER)
    return transformers.ViTForImageClassification(config)


def resnet():
    config = transformers.ResNetConfig(
        embedding_size=4, hidden_sizes=[8], depths=[1], layer_type="basic"
    )
    return transformers.ResNetForImageClassification(config)


def frozen_resnet():
    return resnet().eval()


def make_batch(model, size, dtype):
    if model.main_input_name == "pixel_values":
        return {
            "pixel_values": torch.randn(size, 3, 16, 16).to(dtype),
            "labels": torch.randint(2, (size,)),
        }
    tokens = torch.randint(1, 64, (size, size + 2))
    mask = torch.ones_like(tokens)
    mask[0, -2:] = 0
    return {"input_ids": tokens, "attention_mask": mask, "labels": tokens.clone()}


def moved(batch, device):
    return {name: tensor.to(device) for name, tensor in batch.items()}


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("make_model", "dtype", "dynamic"),
    [
        (llama, torch.float32, False),
        (llama, torch.bfloat16, True),
        (bert, torch.float32, True),
        (bert, torch.bfloat16, False),
        (resnet, torch.float32, False),
        (resnet, torch.bfloat16, False),
        (frozen_resnet, torch.float32, True),
        (frozen_resnet, torch.bfloat16, False),
        (gemma2, torch.bfloat16, False),
        (t5, torch.float32, False),
        (vit, torch.bfloat16, False),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_a_training_step_matches_the_cpu(npu, make_model, dtype, dynamic):
    reference = make_model().to(dtype)
    for module in reference.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.float()  # GE gives its gradients in float32 only
    model = copy.deepcopy(reference).to(npu)
    graph = compiled(model, dynamic)
    for size in (3, 7) if dynamic else (3,):
        batch = make_batch(model, size, dtype)
        actual, expected = graph(**moved(batch, npu)), reference(**batch)
        actual.loss.backward()
        expected.loss.backward()
        assert_close(actual.logits.cpu(), expected.logits)
        for mine, right in zip(model.parameters(), reference.parameters(), strict=True):
            assert_close(mine.grad.cpu(), right.grad, dtype)
        for mine, right in zip(model.buffers(), reference.buffers(), strict=True):
            assert_close(mine.cpu(), right, dtype)


@pytest.mark.compiles
@torch.no_grad()
def test_a_resnet_infers_wholly_in_bfloat16(npu):
    reference = frozen_resnet().bfloat16()
    images = torch.randn(2, 3, 16, 16).bfloat16()
    actual = compiled(copy.deepcopy(reference).to(npu))(images.to(npu))
    assert_close(actual.logits.cpu(), reference(images).logits)


@pytest.mark.compiles
@pytest.mark.simulator
@torch.no_grad()
def test_a_llama_decodes_from_a_static_cache_in_one_graph(npu):
    def generate(model, decode, device):
        cache = transformers.StaticCache(model.config, max_cache_len=12)
        options = {"past_key_values": cache, "use_cache": True}
        steps = [model(prompt.to(device), **options).logits[:, -1:]]
        for _ in range(6):
            steps.append(decode(steps[-1].argmax(-1), **options).logits)
        return torch.cat(steps, 1).cpu()

    reference, prompt = llama().eval(), torch.randint(64, (2, 4))
    model = copy.deepcopy(reference).to(npu)
    with sim.counters() as counted:
        actual = generate(model, compiled(model), npu)
    assert_close(actual, generate(reference, reference, "cpu"))
    assert (counted.graphs_compiled, counted.graph_runs) == (1, 6)

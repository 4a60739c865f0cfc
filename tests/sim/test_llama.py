"""A transformers Llama on `npu`, in eager and under Inductor, against the CPU."""

import copy

import pytest
import torch
from harness import assert_close
from transformers import LlamaConfig, LlamaForCausalLM

from torch_npu_ext import sim

pytestmark = pytest.mark.filterwarnings("ignore:TypedStorage")


def llama(attention, layers=2):
    sizes = {"vocab_size": 99, "hidden_size": 64, "intermediate_size": 96}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = LlamaConfig(**sizes, **heads, num_hidden_layers=layers, pad_token_id=0)
    return LlamaForCausalLM._from_config(config, attn_implementation=attention)


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
def test_llama_trains_and_generates_as_on_the_cpu(npu, attention):
    on_cpu, ids = llama(attention), torch.randint(1, 99, (2, 12))
    on_npu = copy.deepcopy(on_cpu).to(npu)
    results = []
    for model in (on_npu, on_cpu):
        optimizer, tokens = torch.optim.AdamW(model.parameters(), eps=1e-4), ids.to(model.device)
        for _ in range(3):
            optimizer.zero_grad()
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
        text = model.eval().generate(tokens, max_new_tokens=6, do_sample=False)
        results.append([text.float(), model(tokens).logits, *model.parameters()])
    for actual, expected in zip(*results, strict=True):
        assert_close(actual.cpu(), expected)


@pytest.mark.compiles
def test_llama_trains_under_inductor(npu):
    on_cpu, ids = llama("sdpa", layers=1), torch.randint(1, 99, (2, 12))
    on_npu = copy.deepcopy(on_cpu).to(npu)
    torch.compile(on_npu, fullgraph=True)(ids.to(npu), labels=ids.to(npu)).loss.backward()
    on_cpu(ids, labels=ids).loss.backward()
    for actual, expected in zip(on_npu.parameters(), on_cpu.parameters(), strict=True):
        assert_close(actual.grad.cpu(), expected.grad)


@pytest.mark.compiles
@pytest.mark.parametrize("dynamic", [False, True])
def test_inductor_handles_mutation_views_and_changes_of_layout(npu, dynamic):
    def step(x, cache, position):
        cache.index_copy_(0, position, x[:1] * 2)
        cache[:, 0] += 1
        return (x.t() @ x).relu().sum(0), x[1:].t().contiguous(), x.t().flip(0) * x.shape[0]

    compiled = torch.compile(step, dynamic=dynamic, fullgraph=True)
    for rows in (3, 6) if dynamic else (3,):
        inputs = [torch.randn(rows, 4), torch.zeros(5, 4), torch.tensor([2])]
        moved = [tensor.to(npu) for tensor in inputs]
        for actual, expected in zip(
            (*compiled(*moved), *moved), (*step(*inputs), *inputs), strict=True
        ):
            assert_close(actual.cpu().float(), expected.float())
            assert actual.stride() == expected.stride()


@pytest.mark.compiles
@pytest.mark.simulator
def test_inductor_sends_each_op_to_its_kernel(npu):
    compiled, x = torch.compile(lambda x: x.sin().exp().sum()), torch.ones(8, device=npu)
    compiled(x)
    with sim.counters() as counted:
        compiled(x)
    assert counted.launches == {"aten::sin": 1, "aten::exp": 1, "aten::sum": 1}

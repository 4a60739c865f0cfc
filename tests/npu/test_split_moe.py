"""split_moe on the simulated server, against the model that transformers runs on the CPU."""

from concurrent.futures import ThreadPoolExecutor
from importlib import import_module

import pytest
import torch
from moe_checkpoints import (
    FAMILIES,
    PROMPTS,
    generated,
    generated_after_two_sends,
    generated_in_a_batch,
    generated_in_graphs,
    save,
    whole,
)
from npu_server import meet, on_server

import torch_npu_ext as ext
from torch_npu_ext import sim

# Each rank takes seconds to import transformers. In CI, the example's test stands for these.
pytestmark = [pytest.mark.simulator, pytest.mark.processes, pytest.mark.long]
WIDE = {"hidden_size": 1024, "initializer_range": 0.05, "num_hidden_layers": 2}


def serve_each(rank, folders, use, options):
    reports = []
    for folder in folders:
        card = f"npu:{7 - rank}"  # not the current one
        part = ext.split_moe(folder, device=card, batch_size=8, **options)
        with part, sim.counters() as counted:
            result = use(part.model) if part.is_attention else part.worker.serve()
        devices = {str(weight.device) for weight in part.model.parameters()}
        assert devices == {card}
        assert (counted.launches["npu::npu_grouped_matmul"] > 0) != part.is_attention
        reports.append(result)
    return reports


def in_two_threads(model):
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(lambda prompt: generated(model, prompt), PROMPTS))


def expected_from(folders):
    return [[generated(model, prompt) for prompt in PROMPTS] for model in map(whole, folders)]


@pytest.mark.parametrize("families", [list(FAMILIES)[n::3] for n in range(3)], ids="-".join)
def test_the_families_generate_the_cpus_tokens_through_grouped_matmul(tmp_path, families):
    folders = [save(tmp_path / name, name, fused=name == "mixtral", **WIDE) for name in families]
    first, second, *_ = on_server(4, serve_each, folders, in_two_threads, {})
    assert first == second == expected_from(folders)


def test_generate_batch_works_on_every_card(tmp_path):
    folders = [save(tmp_path, "qwen2_moe", **WIDE)]
    first, second, _ = on_server(
        3, serve_each, folders, generated_in_a_batch, {"attention_ranks": 2}
    )
    assert first == second == expected_from(folders)


def serve_late(rank, folder):
    with ext.split_moe(folder, device="npu", batch_size=32) as part:
        if part.is_attention:
            return generated_after_two_sends(part, lambda: meet("sent"))
        meet("sent")
        return part.worker.serve()


def test_two_threads_have_their_micro_batches_under_way_together(tmp_path):
    folder = save(tmp_path, "olmoe", **WIDE)
    assert on_server(2, serve_late, folder)[0] == ([True, True], *expected_from([folder]))


def serve_under_torchair(rank, folder):
    ext.register_transformers()
    with ext.split_moe(folder, device="npu", batch_size=16, attn_implementation="npu_ext") as part:
        if part.is_attention:
            return generated_in_graphs(part.model, import_module("torchair").get_npu_backend())
        return part.worker.serve()


def test_the_model_generates_under_torchair(tmp_path):
    folder = save(tmp_path, "qwen2_moe", dtype=torch.float16, head_dim=32, **WIDE)
    assert on_server(2, serve_under_torchair, folder)[0] == generated(whole(folder), PROMPTS[0])


def logits(model):
    return model(torch.tensor([PROMPTS[0]], device=model.device)).logits.tolist()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_16_bit_logits_are_as_near_to_float64s_as_the_cpus(tmp_path, dtype):
    # With every expert chosen, no rounding can change the choice.
    folder = save(tmp_path, "qwen2_moe", dtype=dtype, num_experts_per_tok=5, **WIDE)
    [found], _ = on_server(2, serve_each, [folder], logits, {})
    exact = torch.tensor(logits(whole(folder).double()))
    ours, usual = (
        (torch.tensor(each) - exact).abs().mean() for each in (found, logits(whole(folder)))
    )
    assert ours < 1.5 * usual


def refusal(rank, folder):
    with pytest.raises(ValueError, match="does not fit the NPU: hidden_size is 32"):
        ext.split_moe(folder, device="npu")


def test_a_model_beyond_the_npus_limits_is_refused_before_any_weight_is_read(tmp_path):
    folder = save(tmp_path, "mixtral")
    (tmp_path / "model.safetensors").unlink()
    on_server(2, refusal, folder)

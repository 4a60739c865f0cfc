"""examples/afd_moe.py, and the example in the manual."""

import contextlib
import io
import re
import runpy
import sys
import types

import pytest
import torch
import transformers
from afd_ranks import in_processes
from harness import ROOT, run, run_python

EXAMPLE = ROOT / "examples" / "afd_moe.py"


@pytest.mark.processes
def test_it_starts_four_ranks_and_serves_the_default_model(tmp_path):
    printed = run(sys.executable, EXAMPLE, cwd=tmp_path).stdout
    holds = re.findall(
        r"rank \d: (.*), [\d,]+ weights +waited [\d.]+ of [\d.]+ s for (\w+)", printed
    )
    assert holds == [
        *[("attention", "results")] * 2,
        *[("experts 0-3 + shared", "tokens"), ("experts 4-7 + shared", "tokens")],
    ]
    assert re.search(r"\n[\d.]+ tokens/s\nThe single-process model generates the same", printed)


def test_the_manuals_example():
    code = (ROOT / "docs" / "afd.md").read_text().split("```python\n")[1].split("```")[0]

    def rank_main(rank):
        with contextlib.redirect_stdout(io.StringIO()) as printed:
            exec(code.replace('dist.init_process_group("gloo")', ""), {})
        return printed.getvalue()

    assert in_processes(2, rank_main) == ["1.25\n", ""]


def test_its_check_forgives_a_tie_in_16_bits_and_nothing_more():
    def model(tokens):
        logits = torch.tensor([[0, 0, 9], [4, 3.97, 3.8], [0, 1, 0], [9, 0, 0]])
        return types.SimpleNamespace(logits=logits[None])

    model.device, is_best = "cpu", runpy.run_path(str(EXAMPLE))["is_best_but_for_rounding"]
    answers = ([0, 1], [1, 1], [2, 1], [0, 2])
    verdicts = [bool(is_best(model, [0, 0], answer, torch.bfloat16)) for answer in answers]
    assert verdicts == [True, True, False, False]
    assert not is_best(model, [0, 0], [1, 1], torch.float16)


def small_checkpoints():
    common = {"vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 3, "intermediate_size": 16}
    common |= {"num_attention_heads": 2, "num_key_value_heads": 2, "moe_intermediate_size": 16}
    common |= {"num_experts_per_tok": 2, "initializer_range": 0.3, "eos_token_id": None}
    latent = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
    yield transformers.DeepseekV3Config(
        **common, **latent, n_routed_experts=6, n_group=1, topk_group=1, first_k_dense_replace=1
    )
    yield transformers.DeepseekV2Config(**common, **latent, n_routed_experts=6)
    yield transformers.Qwen3MoeConfig(**common, num_experts=5, head_dim=16)  # no shared expert


@pytest.mark.processes
def test_named_checkpoints_generate_what_transformers_does(tmp_path):
    random, expected = torch.Generator().manual_seed(1), []
    prompts = [torch.randint(99, [1, n], generator=random) for n in (40, 5, 17, 9)]

    def generated(model):
        options = {"max_new_tokens": 6, "do_sample": False}
        return [model.generate(prompt, **options)[0, -6:].tolist() for prompt in prompts]

    for config in small_checkpoints():
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        model.save_pretrained(tmp_path / config.model_type)
        expected += generated(model)
        model.model.layers[-1].mlp.experts.down_proj.data.zero_()
        assert generated(model) != expected[-4:]  # so the experts matter

    # Forked, so that the imports are paid for once.
    code = """
        import multiprocessing, os, socket, sys, tempfile
        from afd_moe import main
        models = sys.argv[1:]
        import transformers.models.deepseek_v3.modeling_deepseek_v3

        def rank_main(rank):
            os.environ.update(RANK=str(rank), WORLD_SIZE="3", MASTER_ADDR="127.0.0.1")
            with tempfile.TemporaryDirectory() as scratch:
                main(scratch)

        for model, transport in zip(models, ("shm", "shm", "gloo")):
            with socket.create_server(("127.0.0.1", 0)) as free:
                os.environ["MASTER_PORT"] = str(free.getsockname()[1])
            sys.argv[1:] = ["--model", model, "--transport", transport]
            sys.argv += ["--new-tokens=6", "--no-check"]
            fork = multiprocessing.get_context("fork").Process
            ranks = [fork(target=rank_main, args=(rank,), daemon=True) for rank in range(3)]
            [rank.start() for rank in ranks]
            assert [rank.join(200) or rank.exitcode for rank in ranks] == [0, 0, 0]
    """
    folders = (tmp_path / "deepseek_v3", tmp_path / "deepseek_v2", tmp_path / "qwen3_moe")
    printed = run_python(code, *folders, OMP_NUM_THREADS="1", PYTHONPATH=str(EXAMPLE.parent)).stdout
    assert re.findall(r"prompt \d: (.*)", printed) == [str(tokens) for tokens in expected]

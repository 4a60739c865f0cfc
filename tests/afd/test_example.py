"""examples/afd_moe.py, and the examples in the manual."""

import contextlib
import io
import re
import runpy
import sys
import types
from unittest import mock

import pytest
import tokenizers
import torch
import transformers
from afd_ranks import in_processes
from harness import ROOT, run
from moe_checkpoints import NEW_TOKENS, generated, save, whole

EXAMPLE = ROOT / "examples" / "afd_moe.py"


def assert_serves_the_default_model(printed):
    holds = re.findall(r"rank \d: (\w+), ([\d,]+) weights, waited [\d.]+ of [\d.]+ s", printed)
    assert holds == [*[("attention", "2,063,936")] * 2, *[("experts", "2,952,192")] * 2]
    assert re.search(r"tokens/s.*\nThe single-process model generates the same tokens\.\n", printed)


@pytest.mark.processes
def test_it_starts_four_ranks_and_serves_the_default_model(tmp_path):
    assert_serves_the_default_model(run(sys.executable, EXAMPLE, cwd=tmp_path).stdout)


@pytest.mark.npu
@pytest.mark.simulator
@pytest.mark.processes
def test_it_serves_the_default_model_on_four_simulated_cards(tmp_path):
    torchrun = ("-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "4")
    command = (sys.executable, "-m", "torch_npu_ext", "sim", *torchrun, EXAMPLE, "--device", "npu")
    assert_serves_the_default_model(run(*command, cwd=tmp_path, TORCH_NPU_EXT_SIM_CHIP="A3").stdout)


def save_with_a_tokenizer(folder):
    words = {f"w{number}": number for number in range(99)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    return save(folder, "mixtral")


def printed_by_each_rank(function):
    def rank_main(rank):
        with (
            mock.patch("torch.distributed.init_process_group"),  # The ranks have a group already.
            contextlib.redirect_stdout(io.StringIO()) as printed,
        ):
            function()
        return printed.getvalue()

    return in_processes(2, rank_main)


def test_it_serves_a_named_checkpoint_with_its_tokenizer(tmp_path, monkeypatch):
    folder = save_with_a_tokenizer(tmp_path)
    arguments = ["--model", folder, "--prompt", "w5 w6", f"--new-tokens={NEW_TOKENS}"]
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, *arguments, "--transport=gloo", "--no-check"])
    main = runpy.run_path(str(EXAMPLE))["main"]
    answer = " ".join(f"w{token}" for token in generated(whole(folder), [5, 6]))
    assert f"prompt 0: {answer}\n" in printed_by_each_rank(lambda: main(None))[0]


def manuals_example(page):
    return (ROOT / "docs" / page).read_text().split("```python\n")[1].split("```")[0]


def test_the_manuals_example_of_the_workers():
    assert printed_by_each_rank(lambda: exec(manuals_example("afd.md"), {})) == ["1.25\n", ""]


def test_the_manual_splits_a_model_in_ten_lines(tmp_path):
    folder, code = save_with_a_tokenizer(tmp_path), manuals_example("afd_models.md")
    assert len([line for line in code.splitlines() if line]) <= 10
    code = code.replace("allenai/OLMoE-1B-7B-0924", folder).replace("Water boils at", "w5 w6")
    tokens = whole(folder).generate(torch.tensor([[5, 6]]), max_new_tokens=20)[0]
    text = " ".join(f"w{token}" for token in tokens)
    assert printed_by_each_rank(lambda: exec(code, {})) == [f"{text}\n", ""]


def test_its_check_forgives_a_tie_in_16_bits_and_nothing_more():
    def model(tokens):
        logits = torch.tensor([[0, 0, 9], [4, 3.97, 3.8], [0, 1, 0], [9, 0, 0]])
        return types.SimpleNamespace(logits=logits[None])

    model.device, is_best = "cpu", runpy.run_path(str(EXAMPLE))["is_best_but_for_rounding"]
    answers = ([0, 1], [1, 1], [2, 1], [0, 2])
    verdicts = [bool(is_best(model, [0, 0], answer, torch.bfloat16)) for answer in answers]
    assert verdicts == [True, True, False, False]
    assert not is_best(model, [0, 0], [1, 1], torch.float16)

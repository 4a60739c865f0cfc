"""The transformers models of `bench models`."""

import huggingface_hub
import pytest
import torch
import transformers
from models_harness import invoke, rows, shrink, steppers

from torch_npu_ext.bench.models.built_in import BUILT_IN
from torch_npu_ext.bench.models.job import Job, Settings
from torch_npu_ext.bench.models.sources import find_source
from torch_npu_ext.bench.models.stepping import Stepper
from torch_npu_ext.bench.models.worker import load

__all__ = ["steppers"]


def workload_of(name, **options):
    return load(Job(find_source(str(name)), Settings(**options)))


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_built_in_model_trains_with_no_random_numbers(monkeypatch, name):
    shrink(monkeypatch, name)
    # sdpa has no soft-capping, and older releases of transformers do not give it to T5.
    attention = "eager" if name in ("gemma2", "t5") else "sdpa"
    workload = workload_of(name, training=True, attention=attention)
    stepper, before = Stepper(workload, Settings(training=True), 0.01), torch.get_rng_state()
    assert stepper.step()[1].isfinite()
    assert torch.equal(torch.get_rng_state(), before)
    images = name in ("resnet", "vit")
    assert (workload.batch_size, workload.tolerance) == ((8, 2e-2) if images else (1, 1e-2))


@pytest.mark.parametrize("attention", ["npu_ext", "sdpa", "eager"])
@torch.no_grad()
def test_packed_documents_do_not_see_each_other(monkeypatch, attention):
    shrink(monkeypatch, "packed_documents")
    model, _, inputs, *_ = workload_of("packed_documents", attention=attention)
    assert model.config._attn_implementation == attention
    alone = model(inputs["input_ids"][:, 5:]).logits
    torch.testing.assert_close(model(**inputs).logits[:, 5:], alone)


def test_torchs_flex_attention_can_be_picked():
    model = workload_of("llama", attention="flex_attention").model
    assert model.config._attn_implementation == "flex_attention"


@pytest.mark.quick
@pytest.mark.compiles
def test_a_folder_runs_with_its_weights_and_without_attention_dropout(steppers, tmp_path):
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "vocab_size": 16}
    saved = transformers.T5EncoderModel(transformers.T5Config(**sizes, dropout_rate=0.1))
    saved.save_pretrained("=mine")
    flags = "--accuracy --training --backend eager --iterations 1 --batch-size 2 --attention eager"
    invoke(flags, "--only", tmp_path / "=mine")
    (row,) = rows("accuracy_eager.csv")
    assert (row["name"], row["batch_size"], row["accuracy"]) == ("'=mine", "2", "pass_accuracy")
    model = steppers[1].model
    assert torch.equal(model.shared.weight, saved.shared.weight)
    assert model.encoder.block[0].layer[0].SelfAttention.dropout == 0
    assert model.encoder.dropout.p == 0.1


def test_a_hub_name_loads_from_the_hubs_cache(monkeypatch, tmp_path):
    repository, commit = tmp_path / "models--org--tiny", "0" * 40
    config = transformers.GPT2Config(n_embd=8, n_layer=1, n_head=2, n_positions=16, vocab_size=16)
    transformers.GPT2LMHeadModel(config).save_pretrained(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    workload = workload_of("org/tiny", training=True)
    assert workload.kwargs["labels"].shape == (1, 16)
    assert workload.model.transformer.h[0].attn.attn_dropout.p == 0

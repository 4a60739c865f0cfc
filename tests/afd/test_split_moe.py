"""split_moe on the CPU, against the model that transformers loads in one process."""

import contextlib
import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import safetensors
import torch
import transformers
from afd_ranks import in_processes
from moe_checkpoints import (
    FAMILIES,
    PROMPTS,
    edit_json,
    edit_weights,
    generated,
    generated_after_two_sends,
    generated_in_a_batch,
    generated_in_graphs,
    save,
    whole,
)

import torch_npu_ext as ext


def on_attention_ranks(name, use, ranks=3, **options):
    """`use(model, rank)` on each. They are processes, as from_pretrained is not thread-safe."""

    def rank_main(rank):
        own_name = name(rank) if callable(name) else name
        with ext.split_moe(own_name, **{"batch_size": 8} | options) as part:
            return use(part.model, rank) if part.is_attention else part.worker.serve()

    return in_processes(ranks, rank_main)[: options.get("attention_ranks", ranks // 2)]


def all_tokens(model, rank=0):
    return [generated(model, prompt) for prompt in PROMPTS]


@pytest.mark.parametrize("fused", [False, True], ids=["per_expert", "fused"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_generates_the_single_process_tokens(tmp_path, family, fused):
    folder = save(tmp_path, family, fused=fused, shard_size="20KB" if fused else "1GB")
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("*.safetensors"))
    assert (b"experts.gate_up_proj" in stored) == fused
    model = whole(folder)
    expected = all_tokens(model)
    assert on_attention_ranks(folder, all_tokens) == [expected]
    model.model.layers[-1].mlp.experts.down_proj.data.zero_()
    assert all_tokens(model) != expected  # so the experts matter


@pytest.mark.parametrize("family", FAMILIES)
def test_generate_batch_gives_the_tokens_of_generate(tmp_path, family):
    folder = save(tmp_path, family)
    if family.startswith("deepseek") and not any(generated_in_a_batch(whole(folder))):
        pytest.skip("in this release of transformers, generate_batch has no latent attention")
    tokens = on_attention_ranks(folder, lambda model, _: generated_in_a_batch(model))
    assert tokens == [all_tokens(whole(folder))]


def test_several_threads_may_call_generate_batch(tmp_path):
    pytest.importorskip("transformers", minversion="5.27")
    folder = save(tmp_path, "olmoe")

    def in_two_threads(model, rank):
        with ThreadPoolExecutor(2) as threads:
            return list(threads.map(generated_in_a_batch, [model] * 3))

    assert on_attention_ranks(folder, in_two_threads) == [[all_tokens(whole(folder))] * 3]


def test_generating_ends_when_the_ffn_rank_is_gone(tmp_path):
    folder = save(tmp_path, "olmoe")

    def rank_main(rank):
        with ext.split_moe(folder) as part:
            if part.is_attention:
                with pytest.raises(RuntimeError, match="rank 1"):
                    all_tokens(part.model)
                with contextlib.suppress(RuntimeError):  # Some releases only log it.
                    assert not any(generated_in_a_batch(part.model))

    in_processes(2, rank_main)


@pytest.mark.compiles
@pytest.mark.long
def test_the_model_compiles_into_whole_graphs(tmp_path):
    folder = save(tmp_path, "qwen2_moe", num_hidden_layers=2)
    tokens = on_attention_ranks(folder, lambda model, _: generated_in_graphs(model, "aot_eager"))
    assert tokens == [generated(whole(folder), PROMPTS[0])]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_the_logits_are_as_near_to_float64s_as_16_bits_allow(tmp_path, dtype):
    # With every expert chosen, no rounding can change the choice.
    folder = save(tmp_path, "qwen2_moe", dtype=torch.bfloat16, num_experts_per_tok=5)
    tokens = torch.tensor([PROMPTS[0], PROMPTS[0][::-1]])

    def logits(model, rank=0):
        return model.dtype, model(tokens).logits.tolist()

    def error(found):
        return (torch.tensor(found) - torch.tensor(logits(whole(folder).double())[1])).abs().mean()

    [(found_dtype, found)] = on_attention_ranks(folder, logits, dtype=dtype)
    assert found_dtype is dtype
    narrow = whole(folder).to(torch.float16 if dtype is torch.float32 else dtype)
    assert error(found) < 1.5 * error(logits(narrow)[1])


@pytest.mark.parametrize("transport", ["shm", "gloo"])
def test_attention_ranks_may_finish_at_different_times(tmp_path, transport):
    folder = save(tmp_path, "deepseek_v3")
    expected = all_tokens(whole(folder))

    def as_many_as_its_rank(model, rank):
        return [generated(model, prompt) for prompt in PROMPTS[:rank]]

    options = {"ranks": 5, "attention_ranks": 3, "transport": transport}
    tokens = on_attention_ranks(folder, as_many_as_its_rank, **options)
    assert tokens == [[], expected[:1], expected[:2]]


def test_one_thread_computes_and_sends_while_the_experts_have_anothers_tokens(tmp_path):
    folder = save(tmp_path / "model", "mixtral")

    def rank_main(rank):
        with ext.split_moe(folder, batch_size=32) as part:
            if not part.is_attention:
                # So no result comes before both micro-batches have been sent.
                torch.distributed.barrier()
                return part.worker.serve()
            return generated_after_two_sends(part, torch.distributed.barrier)

    assert in_processes(2, rank_main)[0] == ([True, True], all_tokens(whole(folder)))


def test_the_model_is_transformers_own_with_the_checkpoints_settings(tmp_path):
    folder = edit_json(save(tmp_path, "olmoe"), "generation_config.json", max_new_tokens=3)

    def traits(model, rank):
        tokens = torch.tensor([PROMPTS[1]])
        routed = len(model(tokens, output_router_logits=True).router_logits)
        implementation = model.config._attn_implementation
        return type(model), model.training, routed, model.generate(tokens).shape, implementation

    found = on_attention_ranks(folder, traits, attn_implementation="eager")
    assert found == [(transformers.OlmoeForCausalLM, False, 3, (1, 6), "eager")]


@pytest.mark.parametrize("kept", ["model.embed_tokens.weight", "lm_head.weight"])
def test_either_of_two_tied_weights_will_do(tmp_path, kept):
    folder = save(tmp_path, "qwen3_moe", tie_word_embeddings=True)
    expected = all_tokens(whole(folder))
    edit_weights(folder, lambda all: all.update({kept: all.pop("model.embed_tokens.weight")}))

    def use(model, rank):
        return model.lm_head.weight is model.model.embed_tokens.weight, all_tokens(model)

    assert on_attention_ranks(folder, use) == [(True, expected)]


def test_a_checkpoint_needs_no_dtype_and_no_generation_config(tmp_path):
    folder = edit_json(save(tmp_path, "mixtral", dtype=torch.bfloat16), dtype=None, eos_token_id=7)
    (tmp_path / "generation_config.json").unlink()
    found = on_attention_ranks(folder, lambda m, _: (m.dtype, m.generation_config.eos_token_id))
    assert found == [(torch.bfloat16, 7)]


def test_a_name_on_the_hub_is_found_at_its_revision(tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--someone--small-moe", "1" * 40
    folder = save(repository / "snapshots" / commit, "mixtral", shard_size="20KB")
    (repository / "refs").mkdir()
    (repository / "refs" / "second").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    tokens = on_attention_ranks("someone/small-moe", all_tokens, revision="second")
    assert tokens == [all_tokens(whole(folder))]


def test_a_name_that_cannot_be_fetched_is_not_blamed_on_a_missing_file(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert all("offline" in refusal for refusal in refusals("someone/small-moe"))


def owner_of(name):
    """Among one attention rank and two FFN ranks, for five experts."""
    if expert := re.search(r"\.experts\.(\d)\.", name):
        return 1 if int(expert[1]) < 2 else 2
    return 1 if "shared_expert" in name else 0


def test_a_rank_needs_only_the_shards_with_its_own_weights(tmp_path):
    folder = save(tmp_path / "whole", "qwen2_moe", shard_size=1)
    shards = json.loads(Path(folder, "model.safetensors.index.json").read_text())["weight_map"]
    for rank in range(3):
        shutil.copytree(folder, tmp_path / str(rank))
        own = {shard for name, shard in shards.items() if owner_of(name) == rank}
        others = set(shards.values()) - own
        assert others
        for shard in others:
            (tmp_path / str(rank) / shard).unlink()
    tokens = on_attention_ranks(lambda rank: tmp_path / str(rank), all_tokens)
    assert tokens == [all_tokens(whole(folder))]


@pytest.mark.parametrize("fused", [False, True], ids=["per_expert", "fused"])
def test_each_weight_is_read_and_held_by_one_rank_only(tmp_path, monkeypatch, fused):
    folder, safe_open, read = save(tmp_path, "qwen2_moe", fused=fused), safetensors.safe_open, []

    class Counting:
        """Stands for a file, and for a tensor in it. Only indexing gives out any values."""

        def __init__(self, real):
            self.real = real

        def __getattr__(self, name):
            assert name in ("keys", "get_dtype", "get_shape")
            return getattr(self.real, name)

        def get_slice(self, name):
            return Counting(self.real.get_slice(name))

        def __getitem__(self, rows):
            read.append(self.real[rows].numel())
            return self.real[rows]

    def rank_main(rank):
        monkeypatch.setattr(safetensors, "safe_open", lambda *a: Counting(safe_open(*a)))
        with ext.split_moe(folder) as part:
            if not part.is_attention:
                part.worker.serve()
        return sum(read), sum(weight.numel() for weight in part.model.state_dict().values())

    expert, shared = 3 * 3 * 32 * 16, 3 * (3 * 32 * 24 + 32)  # in all three layers
    rest = whole(folder).num_parameters() - 5 * expert - shared
    shares = [rest, 2 * expert + shared, 3 * expert]
    assert in_processes(3, rank_main) == [(share, share) for share in shares]


def refusals(name, ranks=3, **options):
    def rank_main(rank):
        own = {key: value(rank) if callable(value) else value for key, value in options.items()}
        with pytest.raises((ValueError, OSError, RuntimeError)) as refusal:
            ext.split_moe(name, **own)
        return str(refusal.value)

    return in_processes(ranks, rank_main)


def without(name):
    return lambda folder: edit_weights(folder, lambda weights: weights.pop(name))


def changed(name, change):
    return lambda folder: edit_weights(folder, lambda all: all.update({name: change(all[name])}))


LAST_EXPERT = "model.layers.2.block_sparse_moe.experts.3.w2.weight"
FAULTS = {
    "another family": (
        lambda folder: edit_json(folder, model_type="gpt_oss"),
        "is 'gpt_oss', but it must be one of deepseek_v2, deepseek_v3, mixtral, olmoe, qwen2_moe",
    ),
    "a quantised config": (
        lambda folder: edit_json(folder, quantization_config={"quant_method": "fp8"}),
        "is quantised with fp8",
    ),
    "a quantised weight": (
        changed(LAST_EXPERT, lambda weight: weight.to(torch.float8_e4m3fn)),
        f"{LAST_EXPERT} in .* is quantised to F8_E4M3",
    ),
    "no expert": (without(LAST_EXPERT), f"lacks the weight {LAST_EXPERT}"),
    "no head": (without("lm_head.weight"), "lacks the weight lm_head.weight"),
    "another shape": (
        changed(LAST_EXPERT, lambda weight: weight[:1]),
        rf"{LAST_EXPERT} in .* has the shape \[1, 16\], but its config.json asks for \[32, 16\]",
    ),
    "half a download": (
        lambda folder: os.truncate(f"{folder}/model.safetensors", 50_000),
        "model.safetensors is damaged",
    ),
    "another format": (
        lambda folder: os.rename(f"{folder}/model.safetensors", f"{folder}/pytorch_model.bin"),
        "has neither model.safetensors nor model.safetensors.index.json",
    ),
    "no config": (lambda folder: os.remove(f"{folder}/config.json"), "lacks the file config.json"),
    "no folder": (shutil.rmtree, "is not a folder"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_checkpoint_that_will_not_do_is_refused_on_all_ranks(tmp_path, fault):
    spoil, message = FAULTS[fault]
    spoil(folder := save(tmp_path / "model", "mixtral"))
    for refusal in refusals(folder):
        assert re.search(f"^split_moe: .*{message}", refusal), refusal


def test_a_missing_shard_is_named_on_all_ranks(tmp_path):
    folder = save(tmp_path, "mixtral", shard_size="20KB")
    (shard := max(tmp_path.glob("*.safetensors"))).unlink()
    assert all(f"lacks the file {shard.name}" in refusal for refusal in refusals(folder))


def test_a_model_without_experts_is_refused(tmp_path):
    folder = save(tmp_path, "deepseek_v3", first_k_dense_replace=3)
    assert refusals(folder) == [f"split_moe: no layer of {folder} has experts."] * 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ranks": 1}, "the process group has 1 rank"),
        ({"attention_ranks": 3}, "attention_ranks is 3, but it must be from 1 to 2"),
        ({"dtype": torch.int8}, "dtype is torch.int8, but it must be one of torch.bfloat16"),
        ({"dtype": lambda rank: torch.half if rank else None}, "dtype is torch.float32 on rank 0"),
        ({"batch_size": lambda rank: 8 + rank}, "batch_size is 8 on rank 0 and 9 on rank 1"),
        ({"device": "cuda"}, "device is 'cuda', but it must be the CPU or an NPU"),
        ({"attn_implementation": "unheard_of"}, "unheard_of"),
        ({"timeout_s": -1}, "timeout_s is -1"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_bad_arguments_are_refused_on_all_ranks(tmp_path, options, message):
    for refusal in refusals(save(tmp_path, "mixtral"), **options):
        assert message in refusal


def test_an_exception_on_an_attention_rank_ends_the_ffn_rank(tmp_path):
    folder = save(tmp_path, "mixtral")

    def run(part):
        with part:
            if part.is_attention:
                raise KeyError("no such prompt")
            part.worker.serve()

    def rank_main(rank):
        with pytest.raises(RuntimeError if rank else KeyError, match="no such prompt"):
            run(ext.split_moe(folder))

    in_processes(2, rank_main)

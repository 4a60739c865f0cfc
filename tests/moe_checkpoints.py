"""Small random MoE checkpoints as users have them, and what transformers makes of them."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
import transformers
from afd_harness import GIVE_UP_S
from safetensors.torch import load_file, save_file

NEW_TOKENS = 5
_LATENT = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
_DEEPSEEK = {**_LATENT, "v_head_dim": 16, "n_routed_experts": 6, "routed_scaling_factor": 1.5}
_GROUPS = {"n_group": 3, "topk_group": 2}
_NARROW = {"moe_intermediate_size": 16}
FAMILIES = {
    "deepseek_v2": {**_DEEPSEEK, **_NARROW, "mlp_bias": True},
    "deepseek_v3": {**_DEEPSEEK, **_NARROW, **_GROUPS, "first_k_dense_replace": 1},
    "mixtral": {"num_local_experts": 4, "head_dim": 16},
    "olmoe": {"num_experts": 5},
    "qwen2_moe": {**_NARROW, "num_experts": 5, "shared_expert_intermediate_size": 24},
    "qwen3_moe": {**_NARROW, "num_experts": 5, "head_dim": 16, "mlp_only_layers": [1]},
}  # fmt: skip
_COMMON = {
    "vocab_size": 99, "hidden_size": 32, "num_hidden_layers": 3, "intermediate_size": 16,
    "num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2,
    "initializer_range": 0.3, "eos_token_id": None, "pad_token_id": None, "bos_token_id": None,
}  # fmt: skip
_random = torch.Generator().manual_seed(1)
PROMPTS = [torch.randint(99, [length], generator=_random).tolist() for length in (21, 3, 9)]


def save(folder, family, *, dtype=torch.float32, fused=False, shard_size="1GB", **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **_COMMON | FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    for name, tensor in model.state_dict().items():
        if name.endswith("bias"):  # They start as zeros, which would hide one that is left out.
            tensor.normal_(std=0.1)
    model.save_pretrained(folder, max_shard_size=shard_size, save_original_format=not fused)
    return str(folder)


def edit_weights(folder, edit):
    weights = {name: t.clone() for name, t in load_file(f"{folder}/model.safetensors").items()}
    edit(weights)
    save_file(weights, f"{folder}/model.safetensors", {"format": "pt"})
    return folder


def edit_json(folder, file_name="config.json", **changes):
    with open(f"{folder}/{file_name}") as file:
        settings = json.load(file)
    with open(f"{folder}/{file_name}", "w") as file:
        json.dump(settings | changes, file)
    return folder


def whole(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")


def generated(model, prompt, **options):
    tokens = torch.tensor([prompt], device=model.device)
    result = model.generate(tokens, max_new_tokens=NEW_TOKENS, do_sample=False, **options)
    return result[0, len(prompt) :].tolist()


def generated_in_graphs(model, backend):
    model.forward = torch.compile(model.forward, backend=backend, fullgraph=True)
    return generated(model, PROMPTS[0], cache_implementation="static", disable_compile=True)


def generated_after_two_sends(part, start_experts):
    """Whether each of two threads sent a micro-batch before any was answered, and the tokens."""
    sent, submit = threading.Semaphore(0), part.worker.submit
    part.worker.submit = lambda *batch: (submit(*batch), sent.release())[0]
    with ThreadPoolExecutor(2) as threads:
        answers = threads.map(lambda prompt: generated(part.model, prompt), PROMPTS)
        were_sent = [sent.acquire(timeout=GIVE_UP_S / 4) for _ in range(2)]
        start_experts()
        return were_sent, list(answers)


def generated_in_a_batch(model):
    results = model.generate_batch(
        PROMPTS,
        generation_config=transformers.GenerationConfig(
            max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=-1, pad_token_id=0
        ),
        continuous_batching_config=transformers.ContinuousBatchingConfig(
            num_blocks=16, max_batch_tokens=16, use_cuda_graph=False
        ),
        progress_bar=False,
    )
    by_prompt = {tuple(each.prompt_ids): each.generated_tokens for each in results.values()}
    return [by_prompt.get(tuple(prompt)) for prompt in PROMPTS]

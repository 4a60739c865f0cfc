"""Measures a transformers model's prefill and decoding, on our attention and on `sdpa`."""

import functools
import importlib.util
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.bench.attention.problem import (
    OURS,
    SDPA,
    Measurement,
    Setup,
    WrongResult,
    checked_error,
)
from torch_npu_ext.bench.attention.ragged import unequal_lengths
from torch_npu_ext.bench.timing import time_interleaved
from torch_npu_ext.compat.transformers import cache_name
from torch_npu_ext.integrations.transformers import register_transformers

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DECODED_TOKENS, BATCHED_TOKENS = 64, 32


class ModelMissing(RuntimeError):
    pass


class _Generation:
    """All implementations get the same tokens, so that a near tie cannot part their ways."""

    def __init__(self, model: Any, tokens: Tensor) -> None:
        self._model = model
        self._prompt, self._continuation = tokens[:, :-DECODED_TOKENS], tokens[:, -DECODED_TOKENS:]
        self._cache: Any = None
        self._cache_name = cache_name()
        self._decoded = 0

    def prefill(self) -> Tensor:
        result = self._model(self._prompt, use_cache=True, logits_to_keep=1)
        self._cache, self._decoded = result[self._cache_name], 0
        return result.logits

    def decode(self) -> Tensor:
        """One token. After the last it starts again from the prompt."""
        if self._decoded == DECODED_TOKENS:
            self._cache.crop(-DECODED_TOKENS)
            self._decoded = 0
        token = self._continuation[:, self._decoded, None]
        self._decoded += 1
        return self._model(token, use_cache=True, **{self._cache_name: self._cache}).logits


def measure_model(name: str, setup: Setup, peers: Sequence[str], rounds: int) -> list[Measurement]:
    """Takes batch, length and dtype from `setup`. A sample of decoding is one token."""
    models = _load(name, getattr(torch, setup.dtype))
    config, setup = _described(models[OURS], setup)
    shape = (setup.batch, setup.length + DECODED_TOKENS)
    tokens = torch.randint(config.vocab_size, shape, generator=torch.Generator().manual_seed(0))
    runs = {who: _Generation(model, tokens) for who, model in models.items()}
    measurements = []
    with torch.inference_mode():
        for phase, queries, samples in (
            ("prefill", None, rounds),
            ("decode", 1, rounds * DECODED_TOKENS),
        ):
            steps = {who: getattr(run, phase) for who, run in runs.items()}
            logits = {who: [step()] for who, step in steps.items()}
            errors = {
                who: checked_error(who, f"{name}'s {phase}", setup.dtype, own, logits[SDPA])
                for who, own in logits.items()
            }
            timings = time_interleaved({who: steps[who] for who in (OURS, *peers)}, samples)
            measurements += [
                Measurement(
                    variant=name,
                    phase=phase,
                    implementation=who,
                    setup=setup._replace(queries=queries),
                    threads=torch.get_num_threads(),
                    timing=timing,
                    error=errors[who],
                )
                for who, timing in timings.items()
            ]
    return measurements


def measure_batching(
    name: str, setup: Setup, peers: Sequence[str], rounds: int
) -> list[Measurement]:
    """A sample is one `generate_batch`, which adds BATCHED_TOKENS to each of `batch` prompts."""
    models = _load(name, getattr(torch, setup.dtype))
    from transformers import ContinuousBatchingConfig, GenerationConfig

    config, setup = _described(models[OURS], setup)
    generator = torch.Generator().manual_seed(0)
    prompts = [
        torch.randint(config.vocab_size, (length,), generator=generator).tolist()
        for length in unequal_lengths(setup)
    ]

    def generate(who: str) -> Tensor:
        results = models[who].generate_batch(
            prompts,
            GenerationConfig(max_new_tokens=BATCHED_TOKENS, do_sample=False, eos_token_id=-1),
            # By default it would fill most of the free memory with its cache.
            ContinuousBatchingConfig(num_blocks=4 * setup.batch, max_batch_tokens=512),
            progress_bar=False,
        )
        in_order = sorted(results.values(), key=lambda result: result.prompt_ids)
        return torch.tensor([result.generated_tokens for result in in_order])

    tokens = {who: generate(who) for who in models}
    # A near tie may part the two ways later on, so the share of first tokens is what is checked.
    differing = float((tokens[OURS][:, 0] != tokens[SDPA][:, 0]).float().mean())
    if tokens[OURS].shape != (setup.batch, BATCHED_TOKENS) or differing > 1 / 8:
        raise WrongResult(f"{OURS} and {SDPA} give {name} other tokens, so it was not measured.")
    runners = {who: functools.partial(generate, who) for who in (OURS, *peers)}
    threads = torch.get_num_threads()
    return [
        Measurement(name, "generate_batch", who, setup, threads, timing, differing * (who == OURS))
        for who, timing in time_interleaved(runners, rounds).items()
    ]


def _described(model: Any, setup: Setup) -> tuple[Any, Setup]:
    config = model.config.get_text_config()
    heads = config.num_attention_heads
    return config, setup._replace(
        heads=heads,
        kv_heads=getattr(config, "num_key_value_heads", None),
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // heads,
    )


def _load(name: str, dtype: torch.dtype) -> dict[str, Any]:
    if importlib.util.find_spec("transformers") is None:
        raise ModelMissing("timing a model needs transformers. Install this package's hf extra.")
    from transformers import AutoModelForCausalLM

    register_transformers()
    try:
        models = {
            who: AutoModelForCausalLM.from_pretrained(name, attn_implementation=who, dtype=dtype)
            for who in (OURS, SDPA)
        }
    except (OSError, ValueError) as error:
        raise ModelMissing(f"cannot load --model {name}: {error}") from None
    # Decoding is bound by reading the weights, so where a copy lies in memory would show.
    models[SDPA].load_state_dict(models[OURS].state_dict(), assign=True)
    return models

"""The two parts of `npu-ext demo`: a table of variants, and text from a language model."""

import importlib.util
import time
from typing import Any

import click
import torch
from rich.console import Console

from torch_npu_ext.bench.attention import report
from torch_npu_ext.bench.attention.demo_npu import generate_on_both
from torch_npu_ext.bench.attention.language_model import DEFAULT_MODEL
from torch_npu_ext.bench.attention.problem import (
    EAGER_FLEX,
    SDPA,
    Problem,
    Setup,
    WrongResult,
    measure,
)
from torch_npu_ext.integrations.transformers import NAME, register_transformers

_VARIANTS = ("causal", "window", "documents", "alibi", "softcap")


def compare_variants() -> None:
    click.echo("Checking and timing attention variants. Each kernel is built on its first use.")
    setup = Setup(length=1024)
    try:
        rows = [
            m for name in _VARIANTS for m in measure(Problem(name, setup), (EAGER_FLEX, SDPA), 5)
        ]
    except WrongResult as error:
        raise click.ClickException(str(error)) from None
    Console().print(report.as_table(rows))
    click.echo("eager_flex is torch's, uncompiled. For the compiled one: npu-ext bench attention\n")


def generate_text(model: str, prompt: str, max_new_tokens: int, device: str) -> None:
    if importlib.util.find_spec("transformers") is None:
        click.echo("Skipping text generation: it needs transformers (the hf extra).")
        return
    click.echo(f'Loading {model} with attn_implementation="{NAME}"')
    if (loaded := _load(model)) is None:
        return
    if device == "cpu":
        _generate(*loaded, prompt, max_new_tokens)
    else:
        ids = _encode(loaded[1], prompt)["input_ids"]
        click.echo(f"\n> {prompt}")
        generate_on_both(*loaded, ids, max_new_tokens)


def _load(name: str) -> tuple[Any, Any] | None:
    """The model and its tokenizer, or None if it takes a network and there is none."""
    from huggingface_hub.errors import LocalEntryNotFoundError
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    register_transformers()
    try:
        config = AutoConfig.from_pretrained(name)
        model = AutoModelForCausalLM.from_pretrained(
            name, config=config, attn_implementation=NAME, dtype=torch.float32
        )
        return model, AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        if name != DEFAULT_MODEL and not isinstance(error.__cause__, LocalEntryNotFoundError):
            raise click.ClickException(f"cannot load --model {name}: {error}") from None
        click.echo(
            f"Skipping text generation: {name} is not in the cache and could not be downloaded. "
            f"Connect to a network, or pass a local folder as --model.\n({error})"
        )
        return None


def _encode(tokenizer: Any, prompt: str) -> Any:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        inputs = tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, return_tensors="pt"
        )
    else:
        inputs = tokenizer(prompt, return_tensors="pt")
    if inputs["input_ids"].shape[1] == 0:
        raise click.ClickException("--prompt has no tokens. Give it some text.")
    return inputs


def _generate(model: Any, tokenizer: Any, prompt: str, max_new_tokens: int) -> None:
    inputs = _encode(tokenizer, prompt)
    prompt_tokens = inputs["input_ids"].shape[1]
    model.generate(**inputs, max_new_tokens=2, do_sample=False)  # This builds the kernel.
    start = time.perf_counter()
    tokens = model.generate(**inputs, max_new_tokens=max_new_tokens, do_sample=False)[0]
    seconds = time.perf_counter() - start
    new = tokens[prompt_tokens:]
    click.echo(f"\n> {prompt}\n{tokenizer.decode(new, skip_special_tokens=True)}\n")
    click.echo(f"{len(new)} tokens in {seconds:.1f} s ({len(new) / seconds:.1f} tokens/s)")

"""The demo's language model on `npu`, compiled with torchair and held to the CPU's tokens."""

import contextlib
from typing import Any, NamedTuple

import click
import torch
from torch import Tensor

from torch_npu_ext.attention.explanation import EAGER, TORCHAIR
from torch_npu_ext.bench.attention.npu_cost import attention_launches
from torch_npu_ext.check import device as npu
from torch_npu_ext.compat.transformers import cache_name
from torch_npu_ext.sim.counting import Counters, counters

# Under GE the vendor's attention needs 16 bits, and float16 rounds less than bfloat16.
_DTYPE = torch.float16


class _Generation(NamedTuple):
    tokens: list[int]
    leads: list[float]  # How far each token's logit was ahead of the next best.


def generate_on_both(model: Any, tokenizer: Any, prompt: Tensor, max_new_tokens: int) -> None:
    """Moves `model` from the CPU to the device. Raises ClickException if the tokens differ."""

    def show(place: str, generation: _Generation) -> None:
        text = tokenizer.decode(generation.tokens, skip_special_tokens=True)
        click.echo(f"\nOn {place}:\n{text}\n")

    on_cpu = _generate(model, prompt, max_new_tokens, EAGER)
    show("the CPU, in float32", on_cpu)
    click.echo(
        "The prompt fills a static cache in eager. For each further token the whole model runs as "
        "one graph,\nfrom torchair.get_npu_backend() with fullgraph=True. Compiling takes a while."
    )
    # The buffers stay in float32, because they hold the rotary frequencies.
    for parameter in model.parameters():
        parameter.data = parameter.data.to(_DTYPE)
    model.to("npu")
    with counters() if npu.is_simulated() else contextlib.nullcontext() as counted:
        on_npu = _generate(model, prompt, max_new_tokens, TORCHAIR)
    show(f"npu ({npu.device_name()}), in float16", on_npu)
    if counted is not None:
        _show_counts(counted)
    if on_npu.tokens != on_cpu.tokens:
        raise click.ClickException(_disagreement(on_cpu, on_npu, tokenizer))
    click.echo(f"The CPU and npu agree on all {len(on_cpu.tokens)} tokens.")


@torch.no_grad()
def _generate(model: Any, prompt: Tensor, max_new_tokens: int, mode: str) -> _Generation:
    """Greedy, and of the model's generation settings it only takes the stop tokens."""
    from transformers import StaticCache

    cache = StaticCache(model.config, max_cache_len=prompt.shape[1] + max_new_tokens)
    options = {cache_name(): cache, "use_cache": True}
    stops = model.generation_config.eos_token_id
    stops = stops if isinstance(stops, list) else [stops]

    def step(ids: Tensor, positions: Tensor) -> Tensor:
        logits: Tensor = model(ids, position_ids=positions, **options).logits
        return logits

    decode = npu.in_mode(step, mode)
    generation, ids, seen = _Generation([], []), prompt, 0
    while len(generation.tokens) < max_new_tokens:
        positions = torch.arange(seen, seen + ids.shape[1])[None]
        logits = (decode if seen else step)(ids.to(model.device), positions.to(model.device))
        best = logits[0, -1].cpu().float().topk(2)
        generation.tokens.append(int(best.indices[0]))
        generation.leads.append(float(best.values[0] - best.values[1]))
        if generation.tokens[-1] in stops:
            break
        ids, seen = torch.tensor([generation.tokens[-1:]]), seen + ids.shape[1]
    return generation


def _show_counts(counted: Counters) -> None:
    click.echo("Counted on the simulator, which is not hardware and has no meaningful times:")
    counts = {
        "GE graphs compiled": counted.graphs_compiled,
        "GE graph runs": counted.graph_runs,
        **{f"launches of {op}": count for op, count in attention_launches(counted).items()},
        "launches in all": counted.launches.total(),
    }
    for name, count in counts.items():
        click.echo(f"  {count:>7,}  {name}")


def _disagreement(on_cpu: _Generation, on_npu: _Generation, tokenizer: Any) -> str:
    # Both stop by the same rule, so neither list can be the start of the other.
    pairs = list(zip(on_cpu.tokens, on_npu.tokens, strict=False))
    place = next(place for place, (one, other) in enumerate(pairs) if one != other)
    expected, actual = (tokenizer.decode([token]) for token in pairs[place])
    return (
        f"the CPU and npu DISAGREE from new token {place + 1}: {expected!r} against {actual!r}. "
        f"On the CPU its logit led by {on_cpu.leads[place]:.3f}. Rounding to float16 can overturn "
        "a lead of about 0.1, and some models overflow in it. To test the attention alone, run: "
        f"npu-ext {'sim -m torch_npu_ext ' * npu.is_simulated()}doctor --check"
    )

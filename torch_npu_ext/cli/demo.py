"""npu-ext demo"""

import click

from torch_npu_ext.bench.attention import demo as steps
from torch_npu_ext.bench.attention.language_model import DEFAULT_MODEL
from torch_npu_ext.cli.device import open_npu


@click.command()
@click.option("--model", default=DEFAULT_MODEL, help="A Hugging Face name or a local folder.")
@click.option("--prompt", default="Explain in two sentences what attention does in a transformer.")
@click.option("--max-new-tokens", type=click.IntRange(min=1), default=64)
@click.option("--no-model", is_flag=True, help="Stop after the part that needs no download.")
@click.option(
    "--device",
    type=click.Choice(["cpu", "npu"]),
    default="cpu",
    help="npu only generates, under torchair, and fails unless it gets the CPU's tokens. "
    "Without an Ascend device it uses the simulator.",
)
def demo(model: str, prompt: str, max_new_tokens: int, no_model: bool, device: str) -> None:
    """Check and time a few attention variants, then generate text with a language model."""
    if device == "cpu":
        steps.compare_variants()
    elif no_model:
        raise click.UsageError("--device npu only runs the model. Leave out --no-model.")
    else:
        open_npu()
    if not no_model:
        steps.generate_text(model, prompt, max_new_tokens, device)

"""Serves a mixture-of-experts model with attention on some ranks and the experts on the others.

    python examples/afd_moe.py [--model NAME_OR_FOLDER]    (four ranks on this host)
    torchrun --nproc-per-node 6 examples/afd_moe.py        (as many as you choose)

`serve` is all that it takes. The rest makes up a model and prompts, and checks the tokens.
"""

import argparse
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor

# This comes first: where torch_npu is installed but CANN is not, a plain `import torch` fails.
import torch_npu_ext as ext
from torch_npu_ext import sim

# isort: split
import torch
import torch.distributed as dist
import transformers

TEXTS = ["The capital of France is", "def fibonacci(n):", "Once upon a time", "Water boils at"]


def serve(part, prompts, new_tokens):
    """This rank's answers, by the number of their prompt."""
    if not part.is_attention:
        part.worker.serve()
        return {}
    own = range(dist.get_rank(), len(prompts), part.config.attention_ranks)
    # With a thread for each micro-batch, this rank computes one while the experts have another.
    with ThreadPoolExecutor(part.config.micro_batches) as threads:
        answers = threads.map(lambda n: generate(part.model, prompts[n], new_tokens), own)
        return dict(zip(own, answers, strict=True))


def generate(model, prompt, new_tokens):
    tokens = torch.tensor([prompt], device=model.device)
    options = {"max_new_tokens": new_tokens, "do_sample": False}
    generated = model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
    return generated[0, len(prompt) :].tolist()


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--model", help="a name on the hub, or a folder; by default a small random Qwen2-MoE")
    add("--prompt", action="append", help="may be repeated; needs the model's tokenizer")
    add("--new-tokens", type=int, default=16)
    add("--attention-ranks", type=int, help="by default half of all ranks")
    add("--micro-batches", type=int, default=2)
    add("--batch-size", type=int, default=32, help="the most tokens in one message")
    add("--device", default="cpu", choices=["cpu", "npu"])
    add("--transport", choices=["shm", "gloo", "hccl"])
    add("--no-check", action="store_true", help="do not load the whole model to compare")
    return parser.parse_args()


def save_random_model(folder):
    torch.manual_seed(0)
    config = transformers.Qwen2MoeConfig(
        vocab_size=512,
        hidden_size=1024,  # the least that an NPU takes
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=1,
        head_dim=32,
        num_experts=8,
        num_experts_per_tok=2,
        moe_intermediate_size=64,
        shared_expert_intermediate_size=64,
        initializer_range=0.05,
    )
    transformers.Qwen2MoeForCausalLM(config).save_pretrained(folder)
    return folder


def make_prompts(name, texts):
    """Each prompt's tokens, and a function that shows tokens. Random, if there is no tokenizer."""
    if os.path.isdir(name) and not os.path.exists(f"{name}/tokenizer_config.json"):
        if texts:
            sys.exit("--prompt needs a model with a tokenizer.")
        size = transformers.AutoConfig.from_pretrained(name).vocab_size
        random = torch.Generator().manual_seed(1)
        return [torch.randint(size, [n], generator=random).tolist() for n in (40, 5, 17, 9)], str
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return [tokenizer(text).input_ids for text in texts or TEXTS], tokenizer.decode


def check(model, prompts, answers, new_tokens, dtype):
    ties = 0
    for number, prompt in enumerate(prompts):
        if (expected := generate(model, prompt, new_tokens)) == answers[number]:
            continue
        if not is_best_but_for_rounding(model, prompt, answers[number], dtype):
            sys.exit(
                f"For prompt {number}, the single-process model generates {expected}, not "
                f"{answers[number]}."
            )
        ties += 1
    but = f", but for ties within the rounding of {dtype} in {ties} of the prompts" if ties else ""
    print(f"The single-process model generates the same tokens{but}.")


@torch.no_grad()
def is_best_but_for_rounding(model, prompt, answer, dtype):
    """The exchange adds the experts' results in float32, and transformers in the model's dtype."""
    tokens = torch.tensor([prompt + answer], device=model.device)
    logits = model(tokens).logits[0, len(prompt) - 1 : -1].float()
    chosen = logits.gather(1, tokens[:, len(prompt) :].T)[:, 0]
    return (logits.amax(1) - chosen <= 4 * torch.finfo(dtype).eps * logits.abs().amax(1)).all()


def main(scratch):
    options = parse_arguments()
    transformers.logging.disable_progress_bar()
    # First, because in a process group only rank 0 would save it.
    name = options.model or save_random_model(scratch)
    device = "cpu"
    if options.device == "npu":
        import torch_npu

        torch_npu.npu.set_device(device := f"npu:{os.environ['LOCAL_RANK']}")
    dist.init_process_group("gloo" if device == "cpu" else "hccl")
    with ext.split_moe(
        name,
        attention_ranks=options.attention_ranks,
        batch_size=options.batch_size,
        micro_batches=options.micro_batches,
        device=device,
        transport=options.transport,
    ) as part:
        prompts, show = make_prompts(name, options.prompt)
        start_s = time.perf_counter()
        answers = serve(part, prompts, options.new_tokens)
        seconds = time.perf_counter() - start_s

    rank, reports = dist.get_rank(), [None] * dist.get_world_size()
    role = "attention" if part.is_attention else "experts"
    weights = sum(weight.numel() for weight in part.model.parameters())
    line = f"{role}, {weights:,} weights, waited {part.worker.waited_s:.2f} of {seconds:.2f} s"
    dist.all_gather_object(reports, (line, seconds, answers))
    dist.destroy_process_group()
    if rank != 0:
        return
    for number, (line, _, theirs) in enumerate(reports):
        print(f"rank {number}: {line}")
        answers |= theirs
    for number in range(len(prompts)):
        print(f"prompt {number}: {show(answers[number])}")
    longest_s = max(seconds for _, seconds, _ in reports)
    caveat = ", simulated, so that means nothing" if sim.is_enabled() else ""
    print(f"{sum(map(len, answers.values())) / longest_s:.1f} tokens/s{caveat}")
    if not options.no_check:
        whole = transformers.AutoModelForCausalLM.from_pretrained(name)
        check(whole, prompts, answers, options.new_tokens, part.config.dtype)


if __name__ == "__main__":
    if "RANK" not in os.environ:
        parse_arguments()  # This answers --help, or a mistake, once for all ranks.
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        os.execv(sys.executable, [*torchrun, "--nproc-per-node", "4", *sys.argv])
    with tempfile.TemporaryDirectory() as folder:
        main(folder)

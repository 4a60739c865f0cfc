"""Serves a mixture-of-experts model with attention on some ranks and the experts on the others.

    python examples/afd_moe.py [--model NAME_OR_FOLDER]    (four ranks on this host)
    torchrun --nproc-per-node 6 examples/afd_moe.py        (as many as you choose)

No rank loads weights that it does not use. Each attention rank generates in one thread for each
micro-batch, so it computes one while the experts have the other.
"""

import argparse
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# This comes first: where torch_npu is installed but CANN is not, a plain `import torch` fails.
from torch_npu_ext import afd

# isort: split
import torch
import torch.distributed as dist
import transformers
from huggingface_hub import snapshot_download
from safetensors import safe_open
from torch.nn import functional

FAMILIES = ("qwen2_moe", "qwen3_moe", "olmoe", "deepseek_v2", "deepseek_v3")
TEXTS = ["The capital of France is", "def fibonacci(n):", "Once upon a time", "Water boils at"]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    add = parser.add_argument
    add("--model", help=f"one of {', '.join(FAMILIES)}; by default a small random Qwen2-MoE")
    add("--prompt", action="append", help="may be repeated; needs the model's tokenizer")
    add("--new-tokens", type=int, default=16)
    add("--attention-ranks", type=int, help="by default half of all ranks")
    add("--micro-batches", type=int, default=2, help="an NPU takes only 1")
    add("--batch-size", type=int, default=32, help="the most tokens in one message")
    add("--device", default="cpu", choices=["cpu", "npu"])
    add("--transport", choices=["shm", "gloo", "hccl"])
    add("--no-check", action="store_true", help="do not load the whole model to compare")
    options = parser.parse_args()
    if (ranks := int(os.environ.get("WORLD_SIZE", "1"))) < 2:
        parser.error("it needs at least two ranks: raise torchrun's --nproc-per-node")
    if options.attention_ranks is None:
        options.attention_ranks = ranks // 2
    if not 0 < options.attention_ranks < ranks:
        parser.error(f"--attention-ranks must be from 1 to {ranks - 1}, to leave ranks for experts")
    if (options.model or "").startswith((".", "/", "~")) and not os.path.isdir(options.model):
        parser.error(f"--model {options.model} is not a folder")
    return options


def checkpoint_folder(name, scratch):
    if name is not None:
        wanted = ["*.json", "*.safetensors", "*.txt", "*.model"]
        return Path(name if os.path.isdir(name) else snapshot_download(name, allow_patterns=wanted))
    torch.manual_seed(0)
    config = transformers.Qwen2MoeConfig(
        vocab_size=512,
        hidden_size=1024,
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
    transformers.Qwen2MoeForCausalLM(config).save_pretrained(scratch)
    return Path(scratch)


class Checkpoint:
    """Reads single tensors, so that no rank has to hold the whole model."""

    def __init__(self, folder, device):
        self.folder, self.device = folder, device
        self.config = transformers.AutoConfig.from_pretrained(folder)
        if self.config.model_type not in FAMILIES or hasattr(self.config, "quantization_config"):
            sys.exit(f"{folder} is not an unquantised model of {', '.join(FAMILIES)}.")
        self.dtype = self.config.dtype or torch.float32
        files = [safe_open(path, "pt") for path in sorted(folder.glob("*.safetensors"))]
        self._files = {name: file for file in files for name in file.keys()}  # noqa: SIM118
        every = [f"model.layers.{n}.mlp" for n in range(self.config.num_hidden_layers)]
        self.blocks = [b for b in every if self.has(f"{b}.experts.0.up_proj.weight")]
        if not self.blocks:
            sys.exit(f"{folder} has no safetensors file with a weight for each expert.")
        first = self.blocks[0]
        self.experts = len(self[f"{first}.gate.weight"])
        names = ("shared_expert", "shared_experts")
        self.shared = next((n for n in names if self.has(f"{first}.{n}.up_proj.weight")), None)

    def has(self, name):
        return name in self._files

    def __getitem__(self, name):
        return self._files[name].get_tensor(name).to(self.device, self.dtype, copy=True)


class OwnExperts:
    """The expert function of one FFN rank."""

    def __init__(self, checkpoint, experts):
        self.dtype = checkpoint.dtype
        self.activation = transformers.activations.ACT2FN[checkpoint.config.hidden_act]
        self.weights = {}
        for layer, block in enumerate(checkpoint.blocks):
            for expert in experts:
                is_shared = expert == checkpoint.experts
                name = f"{block}.{checkpoint.shared if is_shared else f'experts.{expert}'}"
                parts = [f"{name}.{part}_proj.weight" for part in ("gate", "up", "down")]
                if checkpoint.has(f"{name}_gate.weight"):  # Qwen2's shared expert has one
                    parts.append(f"{name}_gate.weight")
                self.weights[layer, expert] = [checkpoint[part] for part in parts]

    def __call__(self, x, counts, layer):
        groups = zip(counts, x.to(self.dtype).split(list(counts.values())), strict=True)
        return torch.cat([self.run(rows, *self.weights[layer, expert]) for expert, rows in groups])

    def run(self, x, gate, up, down, output_gate=None):
        hidden = self.activation(functional.linear(x, gate)) * functional.linear(x, up)
        y = functional.linear(hidden, down)
        return y if output_gate is None else functional.linear(x, output_gate).sigmoid() * y


class RemoteExperts(torch.nn.Module):
    """Stands in for a layer's MoE block. Only its router stays on the attention rank."""

    def __init__(self, block, layer, batch_size):
        super().__init__()
        self.gate, self.layer, self.batch_size = block.gate, layer, batch_size
        # In older releases of transformers, DeepSeek's block picks the experts, and not its gate.
        self.pick = getattr(block, "route_tokens_to_experts", None)
        self.worker = None

    def forward(self, hidden):
        if self.pick is None:
            _, weights, expert_ids = self.gate(hidden)
        elif isinstance(self.gate, torch.nn.Linear):
            logits = functional.linear(hidden.float(), self.gate.weight.float())
            expert_ids, weights = self.pick(logits)
        else:
            expert_ids, weights = self.pick(self.gate(hidden))
        parts = [
            part.split(self.batch_size) for part in (hidden.flatten(0, 1), expert_ids, weights)
        ]
        under_way = [self.worker.submit(*batch, self.layer) for batch in zip(*parts, strict=True)]
        return torch.cat([pending.result() for pending in under_way]).view_as(hidden)


def load_without_experts(checkpoint, batch_size):
    class AttentionOnly(transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(checkpoint.config)]):
        def __init__(self, config):
            super().__init__(config)  # on the meta device
            for layer, block in enumerate(checkpoint.blocks):
                remote = RemoteExperts(self.get_submodule(block), layer, batch_size)
                self.set_submodule(block, remote)

    model, report = AttentionOnly.from_pretrained(
        checkpoint.folder, dtype=checkpoint.dtype, output_loading_info=True
    )
    if report["missing_keys"]:
        sys.exit(f"{checkpoint.folder} lacks {sorted(report['missing_keys'])}.")
    return model.to(checkpoint.device)


def make_prompts(checkpoint, texts):
    """The tokenizer, if there is one, and each prompt's tokens."""
    if not (checkpoint.folder / "tokenizer_config.json").exists():
        if texts:
            sys.exit("--prompt needs a model with a tokenizer.")
        random, size = torch.Generator().manual_seed(1), checkpoint.config.vocab_size
        return None, [torch.randint(size, [n], generator=random).tolist() for n in (40, 5, 17, 9)]
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.folder)
    return tokenizer, [tokenizer(text).input_ids for text in texts or TEXTS]


def generate(model, prompt, new_tokens):
    tokens = torch.tensor([prompt], device=model.device)
    options = {"max_new_tokens": new_tokens, "do_sample": False}
    generated = model.generate(tokens, attention_mask=torch.ones_like(tokens), **options)
    return generated[0, len(prompt) :].tolist()


def run_attention(config, checkpoint, prompts, options):
    model = load_without_experts(checkpoint, config.batch_size)
    own = range(dist.get_rank(), len(prompts), config.attention_ranks)
    with afd.AttentionWorker(
        config, device=checkpoint.device, transport=options.transport
    ) as worker:
        for block in checkpoint.blocks:
            model.get_submodule(block).worker = worker
        start_s = time.perf_counter()
        with ThreadPoolExecutor(config.micro_batches) as threads:
            answers = threads.map(lambda n: generate(model, prompts[n], options.new_tokens), own)
            tokens = dict(zip(own, answers, strict=True))
        seconds = time.perf_counter() - start_s
    holds = f"attention, {model.num_parameters():,} weights"
    return holds, "results", worker.waited_s, seconds, tokens


def run_experts(config, checkpoint, options):
    own = config.experts_of(dist.get_rank())
    experts = OwnExperts(checkpoint, own)
    placed = {"device": checkpoint.device, "transport": options.transport}
    with afd.FfnWorker(config, experts, **placed) as worker:
        start_s = time.perf_counter()
        worker.serve()
        seconds = time.perf_counter() - start_s
    routed = [expert for expert in own if expert < config.experts]
    count = sum(weight.numel() for weights in experts.weights.values() for weight in weights)
    holds = f"experts {routed[0]}-{routed[-1]}{' + shared' * (own != tuple(routed))}"
    return f"{holds}, {count:,} weights", "tokens", worker.waited_s, seconds, {}


def check(checkpoint, prompts, answers, new_tokens, dtype):
    model = transformers.AutoModelForCausalLM.from_pretrained(
        checkpoint.folder, dtype=checkpoint.dtype
    ).to(checkpoint.device)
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
    transformers.logging.set_verbosity_error()  # it would list every expert that is left out
    transformers.logging.disable_progress_bar()
    device = "cpu"
    if options.device == "npu":
        import torch_npu

        torch_npu.npu.set_device(device := f"npu:{os.environ['LOCAL_RANK']}")
    # First, because in a process group only rank 0 would save the random model.
    checkpoint = Checkpoint(checkpoint_folder(options.model, scratch), device)
    dist.init_process_group("gloo" if device == "cpu" else "hccl")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    attention_ranks = options.attention_ranks
    config = afd.Config(
        hidden_size=checkpoint.config.hidden_size,
        experts=checkpoint.experts,
        top_k=checkpoint.config.num_experts_per_tok,
        batch_size=options.batch_size,
        layers=len(checkpoint.blocks),
        shared_expert=checkpoint.shared is not None,
        attention_ranks=attention_ranks,
        ffn_ranks=ranks - attention_ranks,
        micro_batches=options.micro_batches,
        dtype=torch.bfloat16 if checkpoint.dtype is torch.bfloat16 else torch.float16,
    )
    tokenizer, prompts = make_prompts(checkpoint, options.prompt)
    if rank < attention_ranks:
        report = run_attention(config, checkpoint, prompts, options)
    else:
        report = run_experts(config, checkpoint, options)
    reports = [None] * ranks
    dist.all_gather_object(reports, report)
    dist.destroy_process_group()
    if rank != 0:
        return

    answers = {number: tokens for *_, own in reports for number, tokens in own.items()}
    for number, prompt in enumerate(prompts):
        shown = repr(tokenizer.decode(prompt + answers[number])) if tokenizer else answers[number]
        print(f"prompt {number}: {shown}")
    for number, (holds, awaited, waited_s, seconds, _) in enumerate(reports):
        print(f"rank {number}: {holds:42} waited {waited_s:.2f} of {seconds:.2f} s for {awaited}")
    longest_s = max(seconds for *_, seconds, _ in reports[:attention_ranks])
    print(f"{sum(map(len, answers.values())) / longest_s:.1f} tokens/s")
    if not options.no_check:
        check(checkpoint, prompts, answers, options.new_tokens, config.dtype)


if __name__ == "__main__":
    if "RANK" not in os.environ:
        os.environ["WORLD_SIZE"] = "4"
        parse_arguments()  # This answers --help, or a mistake, once for all ranks.
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        os.execv(
            sys.executable, [*torchrun, "--nproc-per-node", os.environ["WORLD_SIZE"], *sys.argv]
        )
    with tempfile.TemporaryDirectory() as folder:
        main(folder)

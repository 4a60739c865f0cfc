"""Serves requests of unequal length from a paged cache, with continuous batching.

On the CPU: python examples/serve.py
On an NPU: python examples/serve.py --device npu [--graph aclgraph]
Without one: npu-ext sim examples/serve.py --device npu

Long prompts are read in chunks, beside other requests' decoding. On the NPU, a step that only
decodes is one graph, which stays the same while the lengths, the pages and the requests change.
"""

import argparse
import collections
import contextlib
import dataclasses
import itertools
from typing import NamedTuple

import torch_npu_ext as ext  # With torch_npu but no CANN, this must come before torch.
from torch_npu_ext import sim

# isort: split
import torch
import transformers

PAGE_SIZE, PAGES, MAX_LENGTH = 16, 24, 128
MAX_REQUESTS, MAX_TOKENS = 3, 24  # in one step
REQUESTS = [  # a prompt, and how many tokens to add
    ("1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14,", 9),
    ("The capital of France is", 2),
    ("Monday, Tuesday, Wednesday, Thursday,", 5),
    ("A B C D E F G H I J K L M N", 11),
    ("one two three four five six", 4),
]


class Step(NamedTuple):
    """Each has an entry for each token, or from `offsets` on, for each request."""

    tokens: torch.Tensor
    positions: torch.Tensor
    slots: torch.Tensor
    offsets: torch.Tensor
    lengths: torch.Tensor
    table: torch.Tensor


@dataclasses.dataclass
class Request:
    tokens: list[int]
    final_length: int
    pages: list[int] = dataclasses.field(default_factory=list)
    cached: int = 0


def paged_attention(layer, query, key, value, _mask, step, max_q, scaling, **_):
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    ext.write_kv_cache(key, value, layer.key_pages, layer.value_pages, step.slots)
    out = ext.varlen_attn(
        *(query, layer.key_pages, layer.value_pages, step.offsets, None, max_q, MAX_LENGTH),
        scale=scaling,
        window_size=(-1, 0),
        enable_gqa=True,
        seqused_k=step.lengths,
        block_table=step.table,
    )
    return out[None], None


class Server:
    def __init__(self, model, graph):
        self.model, self.free_pages, self.steps = model, list(range(PAGES)), collections.Counter()
        transformers.AttentionInterface.register("pages", paged_attention)
        model.set_attn_implementation("pages")
        for layer in (block.self_attn for block in model.model.layers):
            shape = (PAGES, PAGE_SIZE, model.config.num_key_value_heads, layer.head_dim)
            for name in ("key_pages", "value_pages"):
                # The NPU may read rows that are not in use, so they must be finite.
                pages = torch.zeros(shape, dtype=model.dtype, device=model.device)
                layer.register_buffer(name, pages, persistent=False)
        self.decode = lambda step: self.next_tokens(step, max_q=1)
        if graph == "torchair":
            import torchair

            ext.register_transformers()  # It supplies converters that torchair lacks.
            backend = torchair.get_npu_backend()
            self.decode = torch.compile(self.decode, backend=backend, fullgraph=True, dynamic=False)
        elif graph == "aclgraph":
            self.decode = captured(self.decode, self.step_for([], MAX_REQUESTS))

    def next_tokens(self, step, max_q):
        hidden = self.model.model(
            step.tokens[None], position_ids=step.positions[None], use_cache=False,
            step=step, max_q=max_q,
        ).last_hidden_state[0]  # fmt: skip
        last_rows = (step.offsets[1:] - 1).clamp(min=0)
        return self.model.lm_head(hidden.index_select(0, last_rows)).argmax(-1)

    def step_for(self, work, rows):
        """`work` has requests, and how many tokens of each. All is padded to fixed shapes."""
        spans = [(r, range(r.cached, r.cached + count)) for r, count in work]
        entries = [
            (r.tokens[at], at, r.pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE)
            for r, span in spans
            for at in span
        ]
        spans += [(Request([], 0), range(0))] * (MAX_REQUESTS - len(work))
        values = (
            *zip(*entries, *[(0, 0, -1)] * (rows - len(entries)), strict=True),
            [0, *itertools.accumulate(len(span) for _, span in spans)],
            [span.stop for _, span in spans],
            [r.pages + [0] * (MAX_LENGTH // PAGE_SIZE - len(r.pages)) for r, _ in spans],
        )
        return Step(*(torch.tensor(v, dtype=torch.int32).to(self.model.device) for v in values))

    def serve(self, requests):
        waiting, running = collections.deque(requests), []
        while waiting or running:
            while waiting and len(running) < MAX_REQUESTS:
                running.append(request := waiting.popleft())
                count = -(-request.final_length // PAGE_SIZE)
                request.pages = [self.free_pages.pop() for _ in range(count)]
            work, room = [], MAX_TOKENS
            for request in sorted(running, key=lambda r: len(r.tokens) - r.cached):
                if count := min(len(request.tokens) - request.cached, room):
                    work.append((request, count))
                    room -= count
            self.run(work)
            for request in [r for r in running if len(r.tokens) == r.final_length]:
                running.remove(request)
                self.free_pages += request.pages

    def run(self, work):
        counts = [count for _, count in work]
        self.steps["decoding" if max(counts) == 1 else "with prefill"] += 1
        if max(counts) == 1:
            chosen = self.decode(self.step_for(work, MAX_REQUESTS))
        else:
            chosen = self.next_tokens(self.step_for(work, sum(counts)), max(counts))
        for (request, count), token in zip(work, chosen.tolist(), strict=False):
            request.cached += count
            if request.cached == len(request.tokens):
                request.tokens.append(token)


def captured(decode, inputs):
    decode(inputs)  # The warm-up tries the route on this device, which a capture cannot.
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        chosen = decode(inputs)

    def replay(step):
        for tensor, values in zip(inputs, step, strict=True):
            tensor.copy_(values)
        graph.replay()
        return chosen

    return replay


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", choices=["cpu", "npu"], default="cpu")
    parser.add_argument("--graph", choices=["torchair", "aclgraph"], default="torchair")
    options = parser.parse_args()
    on_npu = options.device == "npu"
    if on_npu:
        import torch_npu  # noqa: F401

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(
        options.model, dtype=torch.float16 if on_npu else torch.float32, attn_implementation="eager"
    ).to(options.device)
    prompts = [(tokenizer(text).input_ids, count) for text, count in REQUESTS]
    expected = [
        model.generate(
            torch.tensor([prompt], device=model.device), max_new_tokens=count, eos_token_id=None
        )[0].tolist()
        for prompt, count in prompts
    ]

    requests = [Request(list(prompt), len(prompt) + count) for prompt, count in prompts]
    with sim.counters() if sim.is_enabled() else contextlib.nullcontext() as counted:
        server = Server(model, options.graph if on_npu else None)
        server.serve(requests)
    print(f"On {model.device}{', which is SIMULATED' * (on_npu and sim.is_enabled())}:")
    for request in requests:
        print(" ", repr(tokenizer.decode(request.tokens)))
    print("Steps:", ", ".join(f"{count} {kind}" for kind, count in server.steps.items()))
    if counted is not None and on_npu:
        print(f"Graphs: {counted.graphs_compiled}, with {counted.graph_runs} runs")
    if [request.tokens for request in requests] != expected:
        raise SystemExit(f"generate gives other tokens: {tokenizer.batch_decode(expected)}")
    print("The tokens are those of generate.")


if __name__ == "__main__":
    main()

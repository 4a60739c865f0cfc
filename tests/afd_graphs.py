"""Compiled workers, on any device. Results must equal the oracle bit for bit."""

import afd_oracle as oracle
import torch
from harness import moved


def batch_of(config, tokens, seed=0):
    return oracle.random_batch(config, tokens, torch.Generator().manual_seed(seed))


def check(config, batch, result):
    oracle.assert_same_bits(result.cpu(), oracle.moe_layer(config, *batch))


def graph_experts(config, rank, device="cpu"):
    """`oracle.scaling_experts` for a compiled step. Rows that belong to no expert become NaN."""
    own = config.experts_of(rank)
    factors = [oracle.expert_factor(e, layer) for layer in range(config.layers) for e in own]
    factors = torch.tensor([*factors, torch.nan], dtype=config.dtype).to(device)

    def experts(x, counts):
        ends = counts.flatten().cumsum(0)
        rows = torch.arange(x.shape[0], device=x.device)
        return x * factors.index_select(0, (rows[:, None] >= ends).sum(1))[:, None]

    return experts


def check_overlap(config, worker, mode, rounds):
    """One graph has more batches than there are micro-batches, and takes them out of order."""

    @mode.compile
    def overlapped(first, second, third):
        pending = [worker.submit(*batch) for batch in (first, second, third)]
        results = [pending[n].result() for n in (2, 0, 1)]
        return results[1], results[2], results[0], worker(*first)

    for seed, sizes in enumerate(rounds):
        batches = [(*batch_of(config, n, 3 * seed + i)[:3], i % 2) for i, n in enumerate(sizes)]
        for batch, result in zip([*batches, batches[0]], overlapped(*batches), strict=True):
            check(config, batch, result)


def check_handing_over(config, worker, mode):
    """A micro-batch leaves one graph for another, or for eager code, beside eager ones."""
    submit = mode.compile_in_place(lambda *batch: worker.submit(*batch))
    result = mode.compile_in_place(lambda pending: -pending.result())
    batches = [(*batch_of(config, 2, seed)[:3], 1) for seed in range(4)]
    on_device = moved(batches, mode.device)
    for graph, eager, take in ((0, 1, lambda p: -result(p)), (2, 3, lambda p: p.result())):
        pending, other = submit(*on_device[graph]), worker.submit(*on_device[eager])
        check(config, batches[graph], take(pending))
        check(config, batches[eager], other.result())
        check(config, batches[graph], pending.result())

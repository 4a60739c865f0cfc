"""Times training with dropout, beside SDPA with dropout."""

import functools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_npu_ext.attention.flex import flex_attention
from torch_npu_ext.bench.attention.problem import (
    OURS,
    SDPA,
    Measurement,
    Problem,
    Setup,
    checked_error,
)
from torch_npu_ext.bench.attention.variants import sdpa_arguments
from torch_npu_ext.bench.timing import time_interleaved

PROBABILITY = 0.1
NO_DROPOUT = "no_dropout"


def measure_dropout(
    name: str, setup: Setup, peers: Sequence[str], rounds: int
) -> list[Measurement]:
    problem = Problem(name, setup, backward=True)
    query, key, value = inputs = problem.inputs
    grad_out = problem.grad_out
    assert grad_out is not None
    options = sdpa_arguments(problem.variant, query, key)

    def ours(p: float) -> Tensor:
        mods = problem.variant.score_mod, problem.block_mask
        return flex_attention(query, key, value, *mods, dropout_p=p)

    def sdpa(p: float) -> Tensor:
        return torch.nn.functional.scaled_dot_product_attention(
            query, key, value, dropout_p=p, **options
        )

    def train(attend: Callable[[float], Tensor], p: float) -> list[Tensor]:
        out = attend(p)
        return [out, *torch.autograd.grad(out, inputs, grad_out)]

    def error_of(who: str) -> float:
        """Each draws other bits, so it is compared without dropout, and with itself.

        The output is linear in the values. Only if backward drops what forward did, are these two
        sums equal for each column.
        """
        attend, p = every[who]
        out, *_, grad_value = train(attend, p)
        sums = [(a * b).detach().double().sum(2) for a, b in ((out, grad_out), (grad_value, value))]
        of_bits = checked_error(who, f"{name} with dropout", setup.dtype, sums[:1], sums[1:])
        return max(of_bits, problem.checked_error(who, train(attend, 0.0)))

    every = {OURS: (ours, PROBABILITY), SDPA: (sdpa, PROBABILITY), NO_DROPOUT: (ours, 0.0)}
    errors = {who: error_of(who) for who in (OURS, *peers)}
    timings = time_interleaved(
        {who: functools.partial(train, *every[who]) for who in errors}, rounds
    )
    threads, route = torch.get_num_threads(), problem.route_of(OURS)
    return [
        Measurement(
            name, "dropout", who, setup, threads, timings[who], error, route * (who != SDPA)
        )
        for who, error in errors.items()
    ]

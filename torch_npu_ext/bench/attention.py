"""Measures our flex_attention and torch's alternatives, after checking each one's result."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as torch_flex

from torch_npu_ext.attention.block_mask import create_block_mask
from torch_npu_ext.attention.explanation import explain
from torch_npu_ext.attention.flex import flex_attention
from torch_npu_ext.bench.timing import Timing, time_interleaved
from torch_npu_ext.bench.variants import VARIANTS, reference, sdpa_arguments

OURS, SDPA, COMPILED_FLEX, EAGER_FLEX = "npu_ext", "sdpa", "compiled_flex", "eager_flex"
# Of the largest error, relative to the largest value of the reference.
TOLERANCES = {"float32": 1e-4, "bfloat16": 3e-2, "float16": 4e-3}


class WrongResult(RuntimeError):
    pass


class Setup(NamedTuple):
    batch: int = 1
    heads: int = 8
    length: int = 2048
    head_dim: int = 64
    dtype: str = "float32"


class Measurement(NamedTuple):
    variant: str
    phase: str  # "forward", "forward_backward" or "first_call"
    implementation: str
    timing: Timing
    error: float
    route: str = ""


class Problem:
    """One variant with its inputs, and each implementation's way to compute it."""

    def __init__(self, name: str, setup: Setup, backward: bool = False) -> None:
        self.name, self.setup = name, setup
        self.variant = VARIANTS[name](setup.heads, setup.length, "cpu")
        self.phase = "forward_backward" if backward else "forward"
        generator = torch.Generator().manual_seed(0)
        *self.inputs, grad_out = (
            torch.randn(setup[:4], generator=generator).to(getattr(torch, setup.dtype))
            for _ in range(4)
        )
        self.grad_out = grad_out if backward else None
        for tensor in self.inputs:
            tensor.requires_grad_(backward)
        mask_mod, length = self.variant.mask_mod, setup.length
        mask = create_block_mask(mask_mod, None, None, length, length, "cpu") if mask_mod else None
        self.block_mask = mask
        self.flex_arguments = (*self.inputs, self.variant.score_mod, mask)

    def can_run(self, implementation: str) -> bool:
        if implementation == SDPA:
            return self.variant.is_additive
        return implementation == OURS or self.grad_out is None  # torch's cannot train on a CPU

    def runner(self, implementation: str) -> Callable[[], list[Tensor]]:
        forward = self._forward(implementation)

        def run() -> list[Tensor]:
            out = forward()
            if self.grad_out is None:
                return [out]
            return [out, *torch.autograd.grad(out, self.inputs, self.grad_out)]

        return run

    def _forward(self, implementation: str) -> Callable[[], Tensor]:
        if implementation == SDPA:
            options = sdpa_arguments(self.variant, self.inputs[0])
            sdpa: Callable[..., Tensor] = torch.nn.functional.scaled_dot_product_attention
            return functools.partial(sdpa, *self.inputs, **options)
        function: Callable[..., Tensor] = flex_attention
        if implementation == COMPILED_FLEX:
            torch.compiler.reset()  # or it would reach its limit of recompilations
            function = torch.compile(torch_flex.flex_attention, fullgraph=True, dynamic=False)
        elif implementation == EAGER_FLEX:
            warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
            function = torch_flex.flex_attention
        return functools.partial(function, *self.flex_arguments)

    @functools.cached_property
    def _expected(self) -> list[Tensor]:
        return reference(self.variant, self.inputs, self.grad_out)

    def checked_error(self, implementation: str, results: Sequence[Tensor]) -> float:
        errors = [
            (result.detach() - expected).abs().max() / expected.abs().max().clamp(min=1e-3)
            for result, expected in zip(results, self._expected, strict=True)
        ]
        error, tolerance = float(torch.stack(errors).max()), TOLERANCES[self.setup.dtype]
        if not error <= tolerance:
            raise WrongResult(
                f"{implementation} is off by {error:.1e} on {self.name}, where {tolerance:.0e} is "
                "allowed, so it was not measured."
            )
        return error

    def route_of(self, implementation: str) -> str:
        if implementation != OURS:
            return ""
        return explain(*self.flex_arguments).route  # type: ignore[arg-type]


def measure(problem: Problem, peers: Sequence[str], rounds: int) -> list[Measurement]:
    runners = {name: problem.runner(name) for name in (OURS, *peers) if problem.can_run(name)}
    errors = {name: problem.checked_error(name, run()) for name, run in runners.items()}
    return [
        Measurement(problem.name, problem.phase, name, timing, errors[name], problem.route_of(name))
        for name, timing in time_interleaved(runners, rounds).items()
    ]

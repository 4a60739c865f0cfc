"""Measures our flex_attention and its peers, after checking each one's result."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as torch_flex

from torch_npu_ext.attention.block_mask import create_block_mask
from torch_npu_ext.attention.explanation import explain
from torch_npu_ext.attention.flex import flex_attention
from torch_npu_ext.bench.attention.engines import ENGINES, why_not
from torch_npu_ext.bench.attention.forms import Form, fastest
from torch_npu_ext.bench.attention.limits import Limits, limits_of, probes
from torch_npu_ext.bench.attention.torch_forms import folded_flex_form, sdpa_forms, torch_form
from torch_npu_ext.bench.attention.variants import (
    VARIANTS,
    expected_results,
    from_position,
    mask_strips,
)
from torch_npu_ext.bench.timing import Timing, time_interleaved
from torch_npu_ext.check.reference import TOLERANCES

OURS, SDPA, COMPILED_FLEX, EAGER_FLEX = "npu_ext", "sdpa", "compiled_flex", "eager_flex"
# Ours again, as its own peer, to show how it scales.
ONE_THREAD, TENTH_LENGTH = "one_thread", "tenth_length"
# Beyond this many scores, forward is checked on evenly spaced queries.
_MAX_REFERENCE_SCORES = 1 << 25


class WrongResult(RuntimeError):
    pass


class Setup(NamedTuple):
    batch: int = 1
    heads: int = 8
    length: int = 2048
    head_dim: int = 64
    dtype: str = "float32"
    kv_heads: int | None = None  # By default as many as `heads`.
    queries: int | None = None  # The last positions of the sequence. By default all of them.

    @property
    def query_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.heads, self.queries or self.length, self.head_dim

    @property
    def key_shape(self) -> tuple[int, int, int, int]:
        return self.batch, self.kv_heads or self.heads, self.length, self.head_dim


class Measurement(NamedTuple):
    variant: str
    phase: str
    implementation: str
    setup: Setup
    threads: int
    timing: Timing
    error: float
    route: str = ""
    limits: Limits | None = None
    form: str = ""


def checked_error(
    who: str, what: str, dtype: str, results: Sequence[Tensor], expected: Sequence[Tensor]
) -> float:
    errors = [
        (result.detach() - right).abs().max() / right.abs().max().clamp(min=1e-3)
        for result, right in zip(results, expected, strict=True)
    ]
    error, tolerance = float(torch.stack(errors).max()), TOLERANCES[dtype]
    if not error <= tolerance:
        raise WrongResult(
            f"{who} is off by {error:.1e} on {what}, where {tolerance:.0e} is allowed, so it was "
            "not measured."
        )
    return error


class Problem:
    """One variant with its inputs, and each implementation's way to compute it."""

    def __init__(self, name: str, setup: Setup, backward: bool = False) -> None:
        self.name, self.setup = name, setup
        self.queries, length = setup.query_shape[2], setup.length
        variant = VARIANTS[name](setup.heads, length, "cpu")
        self.variant = from_position(variant, length - self.queries)
        self.phase = "forward_backward" if backward else "forward"
        generator = torch.Generator().manual_seed(0)
        *self.inputs, grad_out = (
            torch.randn(shape, generator=generator).to(getattr(torch, setup.dtype))
            for shape in (setup.query_shape, setup.key_shape, setup.key_shape, setup.query_shape)
        )
        self.grad_out = grad_out if backward else None
        for tensor in self.inputs:
            tensor.requires_grad_(backward)
        self.block_mask = None
        if mask_mod := self.variant.mask_mod:
            self.block_mask = create_block_mask(mask_mod, None, None, self.queries, length, "cpu")
        self.flex_arguments = (*self.inputs, self.variant.score_mod, self.block_mask)
        self._grouping = {"enable_gqa": True} if setup.key_shape[1] != setup.heads else {}

    def can_run(self, implementation: str) -> bool:
        if implementation == SDPA:
            return self.variant.is_additive
        if implementation in ENGINES:
            return not why_not(implementation, self.name, self.setup.dtype)
        is_torchs_flex = implementation in (COMPILED_FLEX, EAGER_FLEX)
        # torch's flex_attention cannot train on a CPU.
        return self.grad_out is None or not is_torchs_flex

    def forms(self, implementation: str) -> list[Form]:
        if implementation in ENGINES:
            return ENGINES[implementation].forms(self.variant, *self.inputs)
        if implementation == SDPA:
            return sdpa_forms(self.variant, self.inputs, self.grad_out)
        function: Callable[..., Tensor] = flex_attention
        if implementation == COMPILED_FLEX:
            function = compiled(torch_flex.flex_attention)
        elif implementation == EAGER_FLEX:
            warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
            function = torch_flex.flex_attention
        forward = functools.partial(function, *self.flex_arguments, **self._grouping)
        plain = torch_form("plain", forward, self.inputs, self.grad_out)
        if implementation == ONE_THREAD:
            return [plain._replace(run=_on_one_thread(plain.run))]
        if implementation == COMPILED_FLEX and self._grouping:
            return [plain, folded_flex_form(function, self.variant, self.inputs)]
        return [plain]

    @functools.cached_property
    def _checked_queries(self) -> Tensor:
        affordable = _MAX_REFERENCE_SCORES // (
            self.setup.batch * self.setup.heads * self.setup.length
        )
        if self.grad_out is not None or self.queries <= affordable:
            return torch.arange(self.queries)
        return torch.linspace(0, self.queries - 1, max(affordable, 2), dtype=torch.float64).long()

    @functools.cached_property
    def _expected(self) -> list[Tensor]:
        return expected_results(self.variant, self.inputs, self.grad_out, self._checked_queries)

    def checked_error(self, implementation: str, results: Sequence[Tensor]) -> float:
        results = [results[0][:, :, self._checked_queries], *results[1:]]
        return checked_error(implementation, self.name, self.setup.dtype, results, self._expected)

    def route_of(self, implementation: str) -> str:
        if implementation not in (OURS, ONE_THREAD, TENTH_LENGTH):
            return ""
        return explain(*self.flex_arguments, **self._grouping).route  # type: ignore[arg-type]

    def work(self) -> tuple[int, int]:
        """The FLOP of the matrix products over the visible pairs, and the bytes of the inputs."""
        (batch, heads, _, depth), length = self.setup.query_shape, self.setup.length
        pairs = self.queries * length
        if mask_mod := self.variant.mask_mod:
            strips = mask_strips(mask_mod, self.queries, length, 128)
            pairs = sum(int(strip.count_nonzero()) for strip in strips)
        products = 2 if self.grad_out is None else 7  # Backward computes the scores again.
        return products * 2 * depth * batch * heads * pairs, sum(t.nbytes for t in self.inputs)

    def at_tenth_length(self) -> "Problem":
        length = max(self.setup.length // 10, 1)
        queries = self.setup.queries and min(self.setup.queries, length)
        setup = self.setup._replace(length=length, queries=queries)
        return Problem(self.name, setup, backward=self.grad_out is not None)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    torch.compiler.reset()  # Otherwise Dynamo would reach its limit of recompilations.
    return torch.compile(function, fullgraph=True, dynamic=False)


def _on_one_thread(run: Callable[[], Any]) -> Callable[[], Any]:
    def run_alone() -> Any:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)
        try:
            return run()
        finally:
            torch.set_num_threads(threads)

    return run_alone


def measure(
    problem: Problem, peers: Sequence[str], rounds: int, with_limits: bool = False
) -> list[Measurement]:
    problems = {
        name: problem.at_tenth_length() if name == TENTH_LENGTH else problem
        for name in (OURS, *peers)
        if problem.can_run(name)
    }
    with_rests = any(name in ENGINES for name in problems)
    forms, errors = {}, {}
    for name, own in problems.items():
        offered = own.forms(name)
        checked = {form.name: own.checked_error(name, form.results()) for form in offered}
        forms[name] = fastest(offered, with_rests)
        errors[name] = checked[forms[name].name]
    runners = {name: form.run for name, form in forms.items()} | (probes() if with_limits else {})
    timings = time_interleaved(runners, rounds, with_rests=with_rests)
    limits = limits_of(timings, *problem.work()) if with_limits else None
    return [
        Measurement(
            variant=own.name,
            phase=own.phase,
            implementation=name,
            setup=own.setup,
            threads=1 if name == ONE_THREAD else torch.get_num_threads(),
            timing=timings[name],
            error=errors[name],
            route=own.route_of(name),
            limits=None if name in (ONE_THREAD, TENTH_LENGTH) else limits,
            form=forms[name].name,
        )
        for name, own in problems.items()
    ]

"""Checks of flex_attention itself: each route in each mode, forward and backward."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_npu_ext.attention.block_mask import create_block_mask
from torch_npu_ext.attention.explanation import EAGER, INDUCTOR, TORCHAIR, explain
from torch_npu_ext.attention.flex import flex_attention
from torch_npu_ext.check import device as npu
from torch_npu_ext.check import reference
from torch_npu_ext.check.outcome import Check
from torch_npu_ext.check.reference import Comparison
from torch_npu_ext.meta.attention.routes import FUSED, PORTABLE, TRITON
from torch_npu_ext.mods.tracer import Mod
from torch_npu_ext.npu.generated.planning import NOT_INSTALLED
from torch_npu_ext.ops.attention import dropout_trial, trials
from torch_npu_ext.ops.attention.routes import ROUTES, RouteRefused
from torch_npu_ext.triton.launch import is_installed as triton_is_installed

_BATCH, _HEADS = 2, 4
_NPU_MODES = (
    (EAGER, False),
    (TORCHAIR, False),
    (TORCHAIR, True),
    (INDUCTOR, False),
)


class Case(NamedTuple):
    """Each mod takes the captured tensor first."""

    name: str
    dtype: torch.dtype
    score_mod: Mod | None = None
    mask_mod: Mod | None = None
    captured: tuple[float, ...] = (0,)
    has_block_mask: bool = False
    learns: bool = False
    decodes: bool = False
    kv_heads: int = 2
    depth: int = 32
    value_depth: int = 32
    # Both end inside a block. A dynamic graph runs the second as well.
    lengths: tuple[int, int] = (150, 270)

    @property
    def gradient_count(self) -> int:
        """How many of query, key, value and the captured tensor get a gradient."""
        return 0 if self.decodes else 4 if self.learns else 3


def _padded_documents(ends: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    """Two documents, after three tokens of padding."""
    return ((q_idx < ends[b]) == (kv_idx < ends[b])) & (q_idx >= 3) & (kv_idx >= 3)


CASES = (
    Case("causal", torch.bfloat16, mask_mod=lambda _, b, h, i, j: i >= j),
    Case(
        "documents",
        torch.float16,
        mask_mod=_padded_documents,
        captured=(40, 128),
        has_block_mask=True,
    ),
    Case(
        "padding on the right",
        torch.bfloat16,
        mask_mod=lambda ends, b, h, i, j: (i >= j) & (j < ends[b]),
        captured=(40, 128),
    ),
    Case(
        "decode",
        torch.float16,
        mask_mod=lambda at, b, h, i, j: j <= at[b],
        captured=(9, 140),
        decodes=True,
    ),
    Case(
        "ALiBi",
        torch.float16,
        score_mod=lambda slopes, score, b, h, i, j: score - slopes[h] * (i - j).abs(),
        captured=(0.5, 0.25, 0.125, 0.0625),
    ),
    Case(
        "learned soft-cap",
        torch.float32,
        score_mod=lambda caps, score, b, h, i, j: caps[h] * torch.tanh(score / caps[h]),
        captured=(1.0, 2.0, 3.0, 4.0),
        learns=True,
    ),
)


def _hashed(_: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    return torch.fmod((q_idx >> 1) + ((kv_idx % 8) ** 5 << 1), 3) > 0


# Each meets a place where the vendor's kernels differ from their documents.
PITFALLS = (
    Case("D = 192 with Dv = 128", torch.bfloat16, depth=192, value_depth=128),
    Case("D = 24", torch.float16, depth=24, value_depth=24),
    Case("D = 200", torch.float16, depth=200, value_depth=200),
    Case(
        "one decoding mask for the batch",
        torch.float16,
        mask_mod=lambda _, b, h, i, j: j % 3 > 0,
        decodes=True,
        kv_heads=_HEADS,
        depth=256,
        value_depth=256,
    ),
    Case(
        "decoding hides keys past 1,024",
        torch.float16,
        mask_mod=lambda at, b, h, i, j: (j <= at[b]) | (j == 2000),
        captured=(600, 1100),
        decodes=True,
        lengths=(2100, 2200),
    ),
    Case("a band with an open side", torch.float16, mask_mod=lambda _, b, h, i, j: j >= i - 9),
    Case("fmod, pow and shifts", torch.float16, mask_mod=_hashed),
)


def _neighbours(_: Tensor, b: Tensor, h: Tensor, q_idx: Tensor, kv_idx: Tensor) -> Tensor:
    return ((q_idx // 12 - kv_idx // 12).abs() <= 3) & ((q_idx % 12 - kv_idx % 12).abs() <= 3)


# Each has Triton's compiler do something that the cases above do not.
FOR_TRITON = (
    Case(
        "soft-cap, D = 128",
        torch.bfloat16,
        score_mod=lambda _, score, b, h, i, j: 2 * torch.tanh(score / 2),
        mask_mod=lambda _, b, h, i, j: i >= j,
        depth=128,
        value_depth=128,
        lengths=(128, 192),
    ),
    Case(
        "a relative bias in a neighbourhood",
        torch.float32,
        score_mod=lambda table, score, b, h, i, j: score + table[(i - j).abs().clamp(max=3)],
        mask_mod=_neighbours,
        captured=(2.0, 1.0, -1.0, 0.5),
        lengths=(100, 150),
    ),
    Case("D = 256 with Dv = 80", torch.float16, depth=256, value_depth=80, lengths=(50, 100)),
)


class _Trial(NamedTuple):
    """One case, forced onto one route."""

    case: Case
    device: str
    route: str
    mode: str = EAGER
    dynamic: bool = False

    def as_check(self, obstacle: str | None) -> Check:
        shapes = f" {'dynamic' if self.dynamic else 'static'}" if self.mode == TORCHAIR else ""
        name = f"{self.route}, {self.mode}{shapes}: {self.case.name}"
        return Check(name=name, compare=self.compare, obstacle=obstacle, applies=self.is_served)

    def is_served(self) -> bool:
        inputs, _ = _inputs(self.case, self.case.lengths[0])
        try:
            self._calling(explain, mode=self.mode)(*self._leaves(inputs))
        except RouteRefused:
            return False
        return True

    def compare(self) -> list[Comparison]:
        attend = npu.in_mode(self._calling(flex_attention), self.mode, self.dynamic)
        lengths = self.case.lengths[: 1 + self.dynamic]
        return [each for length in lengths for each in self._compare_at(length, attend)]

    def _calling(self, function: Any, **options: Any) -> Callable[..., Any]:
        case, device, route = self.case, self.device, self.route

        def call(query: Tensor, key: Tensor, value: Tensor, captured: Tensor) -> Any:
            score_mod, mask_mod = _mods(case, captured)
            masking = {"mask_mod": mask_mod}
            if case.has_block_mask:
                lengths = (query.shape[2], key.shape[2])
                masking = {
                    "block_mask": create_block_mask(mask_mod, _BATCH, None, *lengths, device)
                }
            return function(
                query,
                key,
                value,
                score_mod,
                enable_gqa=True,
                return_lse=True,
                kernel_options={"route": route},
                **masking,
                **options,
            )

        return call

    def _leaves(self, inputs: list[Tensor]) -> list[Tensor]:
        count = self.case.gradient_count
        return [t.to(self.device).detach().requires_grad_(n < count) for n, t in enumerate(inputs)]

    def _compare_at(self, length: int, attend: Callable[..., Any]) -> list[Comparison]:
        case, count = self.case, self.case.gradient_count
        inputs, upstream = _inputs(case, length)
        ours, exact = self._leaves(inputs), reference.exact_leaves(inputs)
        *operands, captured = exact
        out, lse, _, _ = reference.attend(
            operands, 1 / math.sqrt(case.depth), *_mods(case, captured)
        )
        actual, expected = list(attend(*ours)), [out, lse]
        for results, leaves in ((actual, ours), (expected, exact)) if count else ():
            cotangents = [grad.to(result) for grad, result in zip(upstream, results, strict=True)]
            results.extend(torch.autograd.grad(results, leaves[:count], cotangents))
        names = ("out", "lse", "dq", "dk", "dv", "the captured tensor's gradient")
        return [Comparison(*row, case.dtype) for row in zip(names, actual, expected, strict=False)]


def cpu_checks(no_compiler: str | None) -> Iterator[Check]:
    for route, case in itertools.product(ROUTES["cpu"], CASES):
        check = _Trial(case=case, device="cpu", route=route.name).as_check(obstacle=None)
        if no_compiler and route.family != PORTABLE:
            # The route would decline every case, and its rows must not vanish without a word.
            check = Check(name=check.name, compare=check.compare, obstacle=no_compiler)
        yield check


def npu_checks() -> Iterator[Check]:
    for (mode, dynamic), route, case in itertools.product(_NPU_MODES, ROUTES["npu"], CASES):
        trial = _Trial(case=case, device="npu", route=route.name, mode=mode, dynamic=dynamic)
        yield trial.as_check(npu.why_unavailable(mode))
    yield from _trial_checks()
    if not triton_is_installed():  # Its rows above have vanished.
        yield Check(f"{TRITON}: any case", list, f"{NOT_INSTALLED.reason}.")
    for case in FOR_TRITON:
        yield _Trial(case=case, device="npu", route=TRITON).as_check(obstacle=None)


def _trial_checks() -> Iterator[Check]:
    """A route that fails its trial declines every case, so its other rows would just vanish."""

    def compare(run: Callable[..., trials.Outcome], name: str) -> list[Comparison]:
        device = torch.device("npu", torch.get_device_module("npu").current_device())
        results = run(name, device, torch.bfloat16)
        return [
            Comparison(what, ours, right.double(), torch.bfloat16) for what, ours, right in results
        ]

    for name, (route, _, _) in trials.TRIALS.items():
        yield Check(f"{route.name}, trial: {name}", functools.partial(compare, trials.run, name))
    yield Check(
        f"{FUSED}, trial: dropout", functools.partial(compare, dropout_trial.run, "dropout")
    )


def pitfall_checks() -> Iterator[Check]:
    for (mode, dynamic), case in itertools.product(_NPU_MODES, PITFALLS):
        trial = _Trial(case=case, device="npu", route=FUSED, mode=mode, dynamic=dynamic)
        yield trial.as_check(npu.why_unavailable(mode))


def _mods(case: Case, captured: Tensor) -> list[Any]:
    def bound(mod: Mod) -> Mod:
        return lambda *arguments: mod(captured, *arguments)

    return [bound(mod) if mod else None for mod in (case.score_mod, case.mask_mod)]


def _inputs(case: Case, length: int) -> tuple[list[Tensor], list[Tensor]]:
    """Query, key, value and the captured tensor; and the gradients of out and lse."""
    rows = (_BATCH, _HEADS, 1 if case.decodes else length)
    keys = (_BATCH, case.kv_heads, length)
    of_qkv = (*rows, case.depth), (*keys, case.depth), (*keys, case.value_depth)
    *operands, grad_out, grad_lse = reference.random_tensors(
        case.dtype, *of_qkv, (*rows, case.value_depth), rows
    )
    return [*operands, torch.tensor(case.captured)], [grad_out, grad_lse]

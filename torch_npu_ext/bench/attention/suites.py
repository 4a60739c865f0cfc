"""One case of the CPU benchmark, and the named sets of cases behind the published figures."""

from typing import NamedTuple

from torch_npu_ext.bench.attention.block_mask import measure_block_mask
from torch_npu_ext.bench.attention.dropout import NO_DROPOUT, measure_dropout
from torch_npu_ext.bench.attention.engines import ENGINES
from torch_npu_ext.bench.attention.first_call import measure_first_call
from torch_npu_ext.bench.attention.language_model import (
    DEFAULT_MODEL,
    measure_batching,
    measure_model,
)
from torch_npu_ext.bench.attention.problem import (
    COMPILED_FLEX,
    ONE_THREAD,
    SDPA,
    TENTH_LENGTH,
    Measurement,
    Problem,
    Setup,
    measure,
)
from torch_npu_ext.bench.attention.ragged import (
    CONTIGUOUS,
    ONE_BY_ONE,
    measure_packed,
    measure_paged,
)
from torch_npu_ext.bench.attention.variants import CPU_VARIANTS


class Phase(NamedTuple):
    rounds: int
    peers: tuple[str, ...]
    other_peers: tuple[str, ...] = ()  # which run only if asked for


PHASES = {
    "forward": Phase(21, (COMPILED_FLEX, SDPA, *ENGINES), (ONE_THREAD, TENTH_LENGTH)),
    "forward_backward": Phase(21, (SDPA,), (ONE_THREAD, TENTH_LENGTH)),
    "first_call": Phase(1, (COMPILED_FLEX,)),
    "block_mask": Phase(21, (COMPILED_FLEX,)),
    "model": Phase(5, (SDPA,)),
}
# The others have variants of their own, and so only run in a suite.
ALL_PHASES = {
    **PHASES,
    "dropout": Phase(7, (SDPA, NO_DROPOUT)),
    "paged": Phase(11, (CONTIGUOUS, SDPA)),
    "packed": Phase(7, (ONE_BY_ONE, SDPA)),
    "generate_batch": Phase(3, (SDPA,)),
}
_MEASURED_APART = {
    "first_call": measure_first_call,
    "block_mask": measure_block_mask,
    "model": measure_model,
    "dropout": measure_dropout,
    "paged": measure_paged,
    "packed": measure_packed,
    "generate_batch": measure_batching,
}


class Case(NamedTuple):
    variant: str  # for the phase "model", the model's name
    setup: Setup = Setup()
    phase: str = "forward"
    peers: tuple[str, ...] | None = None  # by default the phase's, as are the rounds
    rounds: int | None = None

    def chosen_peers(self) -> tuple[str, ...]:
        return ALL_PHASES[self.phase].peers if self.peers is None else self.peers

    def needs_compiler(self) -> bool:
        """Without one ours takes the portable route, which only a plain Problem reports."""
        return self.phase in _MEASURED_APART or COMPILED_FLEX in self.chosen_peers()

    def measure(self) -> list[Measurement]:
        peers, rounds = self.chosen_peers(), self.rounds or ALL_PHASES[self.phase].rounds
        if self.phase in _MEASURED_APART:
            return _MEASURED_APART[self.phase](self.variant, self.setup, peers, rounds)
        problem = Problem(self.variant, self.setup, backward=self.phase == "forward_backward")
        return measure(problem, peers, rounds, with_limits=True)


def _full_and_causal(*setups_and_rounds: tuple[Setup, int]) -> list[Case]:
    return [
        Case(name, setup, rounds=rounds)
        for setup, rounds in setups_and_rounds
        for name in ("full", "causal")
    ]


_DECODING = Setup(heads=32, kv_heads=8, length=8192, queries=1, head_dim=128)
# Inductor takes many seconds to build each case, so it runs only where a target names it.
_READY_PEERS = (SDPA, *ENGINES)
_TARGETS = [
    *(
        Case(name, Setup(head_dim=size), peers=_READY_PEERS)
        for size in (64, 128)
        for name in ("full", "causal")
    ),
    Case("window"),
    Case("documents", peers=_READY_PEERS),
    Case("causal", phase="forward_backward"),
    Case("full", _DECODING._replace(dtype="bfloat16"), peers=_READY_PEERS),
    *(
        Case(name, Setup(length=300, queries=1), peers=_READY_PEERS)
        for name in ("full", "causal", "alibi")
    ),
    *(Case("causal", Setup(length=length), peers=_READY_PEERS) for length in (16, 32, 64)),
]

# Slow cases take fewer rounds, so that all suites together take minutes.
SUITES: dict[str, list[Case]] = {
    "forward": [Case(name, rounds=11) for name in CPU_VARIANTS],
    "bfloat16": [Case(name, Setup(dtype="bfloat16"), rounds=5) for name in CPU_VARIANTS],
    "training": [Case(name, phase="forward_backward", rounds=5) for name in CPU_VARIANTS],
    "dropout": [Case("causal", Setup(length=length), "dropout") for length in (512, 2048)],
    "short": [Case("full", _DECODING), Case("causal", Setup(length=16))],
    "targets": [case._replace(rounds=11) for case in _TARGETS],
    "head_dims": _full_and_causal(*((Setup(head_dim=size), 5) for size in (32, 80, 128, 256))),
    "sizes": _full_and_causal(
        (Setup(length=128), 11),
        (Setup(length=512), 11),
        (Setup(length=16384, heads=1), 3),
        (Setup(heads=1), 11),
        (Setup(batch=8), 3),
    ),
    "scaling": [
        *(
            Case(name, Setup(heads=heads), peers=(ONE_THREAD,), rounds=11)
            for heads in (8, 1)
            for name in ("full", "causal")
        ),
        Case("window", Setup(length=20480), peers=(TENTH_LENGTH,), rounds=11),
    ],
    "first_call": [Case(name, phase="first_call") for name in ("causal", "alibi")],
    "block_mask": [
        Case(name, Setup(length=16384), "block_mask", rounds=7) for name in ("causal", "documents")
    ],
    "paged": [
        Case(name, Setup(32, 32, 4096, 128, dtype, kv_heads=8, queries=1), "paged")
        for dtype in ("bfloat16", "float32")
        for name in ("pages16", "pages128")
    ],
    "packed": [Case("causal", Setup(16, length=length), "packed") for length in (512, 2048)],
    "generate_batch": [Case(DEFAULT_MODEL, Setup(16, length=256), "generate_batch")],
    "model": [Case(DEFAULT_MODEL, phase="model", rounds=3)],
}

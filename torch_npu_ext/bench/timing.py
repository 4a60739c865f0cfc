"""Times several implementations against each other on a machine whose speed drifts."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

from torch_npu_ext._warnings import warn_once

_SHORTEST_SAMPLE_S = 0.02
# The system adds up the time of other threads only at its ticks, which may be 10 ms apart.
_NAP_S = 0.012
_MOST_NAPS = 50


class Timing(NamedTuple):
    median_ms: float
    lower_quartile_ms: float
    upper_quartile_ms: float

    @classmethod
    def of(cls, samples_s: list[float]) -> "Timing":
        samples = [1000 * sample for sample in samples_s]
        if len(samples) == 1:
            return cls(*samples * 3)
        lower, median, upper = statistics.quantiles(samples, n=4, method="inclusive")
        return cls(median, lower, upper)


def seconds_per_call(function: Callable[[], object], calls: int, wait: Callable[[], None]) -> float:
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        function()
    wait()
    return (time.perf_counter() - start) / calls


def rest() -> None:
    """Returns once this process's other threads sleep. An idle pool spins for a while first."""
    for _ in range(_MOST_NAPS):
        before = time.process_time()
        time.sleep(_NAP_S)
        if time.process_time() - before < _NAP_S / 4:
            return
    warn_once(
        "torch_npu_ext: idle threads keep spinning, and slow down the peers that have threads of "
        "their own. Unset OMP_WAIT_POLICY and GOMP_SPINCOUNT, or choose others with --peer."
    )


def _calls_per_sample(function: Callable[[], object], wait: Callable[[], None]) -> int:
    calls = 1 + int(_SHORTEST_SAMPLE_S / seconds_per_call(function, 1, wait))
    if calls > 2:  # A short call takes several times as long when it comes alone.
        calls = 1 + int(_SHORTEST_SAMPLE_S / seconds_per_call(function, calls, wait))
    return calls


def time_interleaved(
    functions: Mapping[str, Callable[[], object]],
    rounds: int,
    wait: Callable[[], None] = lambda: None,
    with_rests: bool = False,
) -> dict[str, Timing]:
    """Each round samples every function once, starting with another one than the round before.

    `wait` returns once the device has finished what it was given. `with_rests` is for functions
    that use different pools of threads: a turn then waits until all of them sleep, and wakes its
    own with calls that are not timed.
    """
    names = list(functions)
    calls = {name: _calls_per_sample(functions[name], wait) for name in names}
    samples: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            if with_rests:
                rest()
                for _ in range(1 + calls[name] // 2):
                    functions[name]()
            samples[name].append(seconds_per_call(functions[name], calls[name], wait))
    return {name: Timing.of(samples[name]) for name in names}

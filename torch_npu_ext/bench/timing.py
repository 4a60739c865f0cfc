"""Times several implementations against each other on a machine whose speed drifts."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

_SHORTEST_SAMPLE_S = 0.02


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


def time_interleaved(
    functions: Mapping[str, Callable[[], object]],
    rounds: int,
    wait: Callable[[], None] = lambda: None,
) -> dict[str, Timing]:
    """Each round samples every function once, starting with another one than the round before.

    `wait` returns once the device has finished what it was given.
    """
    names = list(functions)
    calls = {
        name: 1 + int(_SHORTEST_SAMPLE_S / seconds_per_call(functions[name], 1, wait))
        for name in names
    }
    samples: dict[str, list[float]] = {name: [] for name in names}
    for number in range(rounds):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(seconds_per_call(functions[name], calls[name], wait))
    return {name: Timing.of(samples[name]) for name in names}

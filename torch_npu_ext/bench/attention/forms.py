"""A peer can often be asked for the same result in several ways, and gets the fastest of them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from torch_npu_ext.bench.timing import time_interleaved

_TRIAL_ROUNDS = 3


class Form(NamedTuple):
    """Only `run` is timed. `restored` turns what it returns into results in our layout."""

    name: str
    run: Callable[[], Any]
    restored: Callable[[Any], list[Tensor]]

    def results(self) -> list[Tensor]:
        return self.restored(self.run())


def fastest(forms: Sequence[Form], with_rests: bool) -> Form:
    """Which one that is depends on the shape, the processor and the release, so they are tried."""
    if len(forms) == 1:
        return forms[0]
    timings = time_interleaved({f.name: f.run for f in forms}, _TRIAL_ROUNDS, with_rests=with_rests)
    return min(forms, key=lambda form: timings[form.name].median_ms)

"""Runs one check, and says how it went."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch_npu_ext.check.reference import Comparison

OK, MISMATCH, ERROR, NOT_RUN = "ok", "MISMATCH", "ERROR", "not run"
# What the vendor's ops and the compilers raise. An op that a release lacks is an AttributeError.
_REFUSALS = (
    AssertionError,
    AttributeError,
    ImportError,
    LookupError,
    OSError,
    RuntimeError,
    TypeError,
    ValueError,
)


class Check(NamedTuple):
    name: str
    compare: Callable[[], Sequence[Comparison]]
    obstacle: str | None = None  # Why this machine cannot run it.
    applies: Callable[[], bool] = lambda: True


class Outcome(NamedTuple):
    name: str
    status: str
    error: float | None = None
    detail: str = ""


def run(check: Check) -> Outcome | None:
    """None if the check does not apply, as when its route is not meant for its case."""
    try:
        if not check.applies():
            return None
        if check.obstacle:
            return Outcome(check.name, NOT_RUN, detail=check.obstacle)
        # A device may only report a fault when the result is read, which `error` does.
        errors = [(comparison, comparison.error()) for comparison in check.compare()]
    except _REFUSALS as refusal:
        return Outcome(check.name, ERROR, detail=f"{type(refusal).__name__}: {refusal}")
    wrong = [
        f"{comparison.name} is off by {error:.1e}, where {comparison.tolerance():.0e} is allowed"
        for comparison, error in errors
        if error > comparison.tolerance()
    ]
    largest = max(error for _, error in errors)
    return Outcome(check.name, MISMATCH if wrong else OK, largest, "\n".join(wrong))

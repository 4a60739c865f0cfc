"""Runs a kernel that waits, in turns short enough for Ctrl-C, and words its timeout."""

import math
import time
from collections.abc import Callable, Sequence

from torch_npu_ext.cpu.afd_library import PENDING
from torch_npu_ext.cpu.afd_registry import Registration

_TURN_NS = 20_000_000
_MOST_LISTED = 12


def wait(
    op: str,
    registration: Registration,
    kernel: Callable[..., int],
    arguments: Sequence[int],
    timeout_s: float | None,
) -> bool:
    """False if the time ran out. The kernel also gets the time waited and its turn's length."""
    limit_ns = math.inf if timeout_s is None else timeout_s * 1e9
    start_ns, waited_ns = time.monotonic_ns(), 0
    while kernel(*arguments, waited_ns, int(min(_TURN_NS, limit_ns - waited_ns))) == PENDING:
        registration.check_window(op)
        waited_ns = time.monotonic_ns() - start_ns
        if waited_ns >= limit_ns:
            return False
    return True


def timed_out(op: str, timeout_s: float | None, missing: str) -> TimeoutError:
    return TimeoutError(
        f"{op}: after timeout_s={timeout_s}, {missing}. "
        "Nothing was consumed, so the call can be repeated."
    )


def listing(items: Sequence[object], separator: str = ", ") -> str:
    shown = separator.join(map(str, items[:_MOST_LISTED])) or "none any more"
    hidden = len(items) - _MOST_LISTED
    return f"{shown} and {hidden} more" if hidden > 0 else shown

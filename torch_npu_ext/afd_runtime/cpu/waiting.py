"""Runs a kernel that waits, in turns short enough for Ctrl-C, and words its timeout."""

import math
import time
from collections.abc import Callable, Sequence

from torch_npu_ext.afd_runtime.cpu.library import PENDING

_TURN_NS = 20_000_000
_MOST_LISTED = 12


def wait(
    kernel: Callable[..., int],
    arguments: Sequence[object],
    timeout_s: float | None,
    why_hopeless: Callable[[], str | None],
) -> int:
    """The kernel's outcome, which is PENDING if the time ran out.

    The kernel also gets the time waited and its turn's length. `why_hopeless` is asked between
    turns, and gives the message to raise once there is nothing left to wait for.
    """
    limit_ns = math.inf if timeout_s is None else timeout_s * 1e9
    start_ns, waited_ns = time.monotonic_ns(), 0
    while True:
        outcome = kernel(*arguments, waited_ns, int(min(_TURN_NS, limit_ns - waited_ns)))
        if outcome != PENDING:
            return outcome
        if reason := why_hopeless():
            # A peer may have sent its last message since the turn ended.
            if (outcome := kernel(*arguments, 0, 0)) != PENDING:
                return outcome
            raise RuntimeError(reason)
        waited_ns = time.monotonic_ns() - start_ns
        if waited_ns >= limit_ns:
            return PENDING


def timed_out(
    op: str, timeout_s: float | None, missing: str, untouched: str = "consumed"
) -> TimeoutError:
    return TimeoutError(
        f"{op}: after timeout_s={timeout_s}, {missing}. "
        f"Nothing was {untouched}, so the call can be repeated."
    )


def listing(items: Sequence[object], separator: str = ", ") -> str:
    shown = separator.join(map(str, items[:_MOST_LISTED])) or "none any more"
    hidden = len(items) - _MOST_LISTED
    return f"{shown} and {hidden} more" if hidden > 0 else shown

"""A wait on the host, for flags that peers set in a window.

The device ends any op after 547 s, and its schedulers know neither a timeout nor Ctrl-C. So the
host watches the flags, and launches a scheduler only when that has nothing left to wait for.
"""

import time
from collections.abc import Callable

_SPINNING_S = 0.002
_LONGEST_SLEEP_S = 0.002
_SLEEP_SHARE = 1 / 8  # of the time waited so far


def poll(is_done: Callable[[], object], timeout_s: float | None = None) -> bool:
    """False if the time ran out. It asks at least once."""
    start_s = time.perf_counter()
    while not is_done():
        waited_s = time.perf_counter() - start_s
        if timeout_s is not None and waited_s >= timeout_s:
            return False
        if waited_s > _SPINNING_S:
            time.sleep(min(waited_s * _SLEEP_SHARE, _LONGEST_SLEEP_S))
    return True

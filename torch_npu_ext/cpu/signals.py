"""Lets a long kernel run Python's signal handlers, so that Ctrl-C ends it."""

import ctypes
import functools
import threading

from torch_npu_ext.cpu.call_layout import Interpreter, Report

# A call with fewer pairs ends before a person could notice, so it need not watch the clock.
PAIRS_WORTH_WATCHING = 1 << 20


def interpreter_address() -> int:
    """For `runtime.interpreter`. It is 0 in other threads, since only the main one has signals."""
    thread = threading.get_ident()
    return ctypes.addressof(_interpreter(thread)) if thread == threading.main_thread().ident else 0


@functools.cache
def _interpreter(main_thread: int) -> Interpreter:
    def address(name: str) -> ctypes.c_void_p:
        return ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p)

    return Interpreter(
        take_gil=address("PyGILState_Ensure"),
        release_gil=address("PyGILState_Release"),
        run_handlers=address("PyErr_CheckSignals"),
        fetch_error=address("PyErr_Fetch"),
        main_thread=main_thread,
    )


def raise_if_interrupted(report: Report) -> None:
    """Raises what the signal's handler raised. ctypes checks for an error after each such call."""
    if report.raised[0]:
        ctypes.pythonapi.PyErr_Restore(*map(ctypes.c_void_p, report.raised))

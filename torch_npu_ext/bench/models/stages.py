"""Gives a failure the status of the run in which it happened."""

import dataclasses
from types import TracebackType

import torch

from torch_npu_ext.bench.models.job import Outcome

# The statuses for an exception, and for running out of memory.
SET_UP = ("infra_error", "OOM")
FIRST_EAGER = ("eager_1st_run_fail", "eager_1st_run_OOM")
SECOND_EAGER = ("eager_2nd_run_fail", "eager_2nd_run_OOM")
COMPILED = ("fail_to_run", "OOM")


@dataclasses.dataclass
class Stage:
    """A `with` block that notes an exception in the outcome, and lets it end the process."""

    outcome: Outcome
    statuses: tuple[str, str]

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is not None:
            failed, out_of_memory = self.statuses
            self.outcome.status = out_of_memory if _is_out_of_memory(error) else failed
            first_paragraph = " ".join(str(error).strip().split("\n\n")[0].split())
            self.outcome.reason = f"{type(error).__name__}: {first_paragraph}"


def _is_out_of_memory(error: BaseException) -> bool:
    # The CPU's allocator raises a plain RuntimeError, and Dynamo wraps what a backend raises.
    signs = ("can't allocate memory", "out of memory", "OutOfMemoryError")
    return isinstance(error, (torch.OutOfMemoryError, MemoryError)) or any(
        sign in str(error) for sign in signs
    )

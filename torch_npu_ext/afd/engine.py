"""The steps that a worker leaves to its device. through_ops.py and direct.py each provide them."""

from collections.abc import Callable
from typing import NamedTuple, NoReturn, Protocol

import torch
from torch import Tensor

from torch_npu_ext.afd.layout import Layout
from torch_npu_ext.afd_runtime.transport.group import WindowGroup


class Place(NamedTuple):
    layout: Layout
    group: WindowGroup
    context: Tensor


class Sender(Protocol):
    """One thread at a time routes and sends, and one at a time collects."""

    def route(self, x: Tensor, expert_ids: Tensor, layer: int, micro_batch: int) -> None:
        """Prepares the next `send`, or refuses an expert id. No peer sees anything yet."""

    def send(self) -> None: ...

    def collect(self, weights: Tensor, timeout_s: float | None) -> Tensor:
        """Waits for the oldest micro-batch, and sums it. After a stop the sums mean nothing.

        Its padding, which may hold anything, is not read.
        """


class Batch(NamedTuple):
    x: Tensor  # may have more rows than have arrived
    scales: Tensor
    local_ids: list[int]  # ascending
    counts: list[int]


class Server(Protocol):
    def wait(self) -> None:
        """Until any micro-batch has arrived, or until a stop."""

    def take(self) -> Batch: ...

    def answer(self, results: Tensor, rows: slice) -> None:
        """Sends the results for these rows of the last batch."""


class Engine(NamedTuple):
    sender: Callable[[Place], Sender]
    server: Callable[[Place], Server]


def refuse_expert(expert: int, experts: int) -> NoReturn:
    raise ValueError(
        f"AttentionWorker: an expert id is {expert}, but it must be from 0 to {experts - 1}."
    )


def check_results(
    results: object, shape: torch.Size, device: torch.device, dtype: torch.dtype, where: str = ""
) -> Tensor:
    """What the experts returned, in the dtype in which it travels."""
    if not isinstance(results, Tensor):
        found = f"a {type(results).__name__}"
    elif results.shape != shape or results.device != device or not results.is_floating_point():
        found = f"{results.dtype} {list(results.shape)} on {results.device}"
    else:
        return results if results.dtype is dtype else results.to(dtype)
    raise ValueError(
        f"FfnWorker: {where}the experts returned {found}, but they must return "
        f"floating point {list(shape)} on {device}."
    )

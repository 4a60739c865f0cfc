"""Turns an error on one rank into an error on all, so that none waits for a rank that has left."""

import contextlib
from collections.abc import Iterator

import torch
import torch.distributed as dist

from torch_npu_ext.compat.distributed import all_gather
from torch_npu_ext.meta.attention.sharding import Sharding

_KINDS = (IndexError, ZeroDivisionError, ValueError, TypeError, NotImplementedError, RuntimeError)
_MESSAGE_BYTES = 1024


class Failures:
    """Unless `is_shared`, an error is raised at once: the ranks then cannot tell each other."""

    def __init__(self, sharding: Sharding, device: torch.device, is_shared: bool) -> None:
        self._sharding, self._device, self._is_shared = sharding, device, is_shared
        self.error: Exception | None = None

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        """The rank must go on serving its keys to the others, so the error waits for the end."""
        try:
            yield
        except _KINDS as error:
            if not self._is_shared:
                raise
            self.error = self.error or error

    def raise_on_all_ranks(self) -> None:
        if not self._is_shared or not self._first_of_mesh(bytes([self.error is not None]))[0]:
            return
        report = self._first_of_mesh(self._report())
        if self.error is not None:
            raise self.error
        raise _KINDS[report[0] - 1](report[1:].rstrip(b"\0").decode(errors="replace"))

    def _report(self) -> bytes:
        if self.error is None:
            return bytes(1 + _MESSAGE_BYTES)
        kind = next(n for n, kind in enumerate(_KINDS, 1) if isinstance(self.error, kind))
        text = f"{str(self.error)[: _MESSAGE_BYTES // 2]} (Raised on rank {dist.get_rank()}.)"
        return bytes([kind]) + text.encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0")

    def _first_of_mesh(self, own: bytes) -> bytes:
        """The bytes of the first rank whose first byte is not 0."""
        for ranks, group in zip(self._sharding.mesh_shape, self._sharding.groups, strict=True):
            if ranks > 1:
                sent = torch.tensor(list(own), dtype=torch.uint8, device=self._device)
                everyones = all_gather(sent, ranks, group).tolist()
                own = next((bytes(each) for each in everyones if each[0]), own)
        return own

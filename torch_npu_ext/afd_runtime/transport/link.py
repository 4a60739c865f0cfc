"""Messages to and from one peer, over Gloo.

A call that blocks in Gloo can be neither interrupted nor timed out without closing the whole
group. So each direction has a thread, and the ops only ever touch a queue.
"""

import contextlib
import datetime
import enum
import queue
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

NEVER = datetime.timedelta(days=36500)
_NUMBERS = 6
_WAKING_S = 0.5  # for the threads of a closed connection to leave Gloo
_REASON_BYTES = 4096
_MESSAGES, _UNUSED, _REASON = 0, 1, 2  # tags


class Kind(enum.IntEnum):
    HOLDER = 1  # numbers: the sizes of the holder that is now on the sender's window
    PARCEL = 2  # payload: writes to the window. numbers: the record flag that they set, or -1
    ASK = 3  # for FREED
    FREED = 4  # numbers: a record flag that is clear again, and how often it had been set
    # Each side's last message is one of these.
    CLOSED = 5
    FAILED = 6  # the reason has gone ahead of it
    FAREWELL = 7  # the answer to either


class Message(NamedTuple):
    kind: Kind
    numbers: Sequence[int] = ()
    payload: Tensor | None = None  # uint8

    @property
    def is_last(self) -> bool:
        return self.kind >= Kind.CLOSED


class Link:
    """`receive` and `lose` are called on the link's threads."""

    def __init__(
        self, gloo: Any, rank: int, receive: Callable[[Message], None], lose: Callable[[], None]
    ) -> None:
        self.rank = rank
        self._outbox: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._is_ended = self.is_broken = False
        self.is_given_up = False  # The peer has gone silent, so no farewell is awaited.
        self._reason = bytearray(_REASON_BYTES)
        self.transfers: list[Any] = []  # of reasons. Gloo needs them alive, and nobody waits.
        self.threads = [
            threading.Thread(target=work, args=arguments, name=f"afd-{name}-{rank}", daemon=True)
            for name, work, arguments in (
                ("to", self._send_all, (gloo,)),
                ("from", self._receive_all, (gloo, receive, lose)),
            )
        ]

    def start(self) -> None:
        for thread in self.threads:
            thread.start()

    def send(self, message: Message) -> None:
        if not self._is_ended:
            self._outbox.put(message)

    def send_reason(self, gloo: Any, reason: str) -> None:
        """Says why the link ends. That skips the queue, and its receive is posted from the start.

        So it also reaches a peer that is frozen or holds the GIL until this rank is gone, and which
        would otherwise blame this rank.
        """
        text = bytearray(reason.encode()[: _REASON_BYTES - 1].ljust(_REASON_BYTES))
        self._start_transfer(gloo.send, text)

    @property
    def reason(self) -> str | None:
        """Why the peer ends the link, if it has said so. Only its first reason arrives."""
        return self._reason.decode(errors="replace").rstrip(" ") if self._reason[-1] else None

    def _start_transfer(self, transfer: Callable[..., Any], text: bytearray) -> None:
        with contextlib.suppress(RuntimeError):  # the connection has closed
            tensor = torch.frombuffer(text, dtype=torch.uint8)
            self.transfers.append(transfer([tensor], self.rank, _REASON))

    @property
    def is_idle(self) -> bool:
        return self._outbox.empty()

    def _send_all(self, gloo: Any) -> None:
        # Gloo's only error. The receiving thread gets it too, after what the peer had sent.
        with contextlib.suppress(RuntimeError):
            while not self._is_ended:
                self._send(gloo, self._outbox.get())
        self._is_ended = True

    def _send(self, gloo: Any, message: Message) -> None:
        kind, numbers, payload = message
        size, padding = 0 if payload is None else len(payload), [0] * (_NUMBERS - len(numbers))
        head = torch.tensor([kind, size, *numbers, *padding], dtype=torch.int64, device="cpu")
        parts = (head, payload) if size else (head,)
        for work in [gloo.send([part], self.rank, _MESSAGES) for part in parts]:
            work.wait(NEVER)
        self._is_ended = message.is_last

    def _receive_all(
        self, gloo: Any, receive: Callable[[Message], None], lose: Callable[[], None]
    ) -> None:
        head = torch.zeros(2 + _NUMBERS, dtype=torch.int64, device="cpu")
        is_over = False
        self._start_transfer(gloo.recv, self._reason)
        try:
            while not is_over and (message := self._receive(gloo, head)):
                receive(message)
                is_over = message.is_last
        finally:
            self.send(Message(Kind.FAREWELL))
            if not is_over:
                self.is_broken = True
                lose()

    def _receive(self, gloo: Any, head: Tensor) -> Message | None:
        try:
            gloo.recv([head], self.rank, _MESSAGES).wait(NEVER)
            kind, size, *numbers = head.tolist()
            payload = torch.empty(size, dtype=torch.uint8, device="cpu") if size else None
            if size:
                gloo.recv([payload], self.rank, _MESSAGES).wait(NEVER)
        except RuntimeError:  # the connection has closed
            return None
        return Message(Kind(kind), numbers, payload)


def finish(gloo: Any, links: Sequence[Link], patience_s: float, excuse: str) -> None:
    """Waits for links whose last message is queued, and cuts them off if a peer does not answer.

    Such a peer gets `excuse` as the reason.

    A thread that woke in Gloo while the interpreter exits would abort the process. But one on a
    broken connection may never wake, so the wait for those is short.
    """
    deadline = time.monotonic() + patience_s
    for link in links:
        if not (link.is_broken or link.is_given_up or _joined(link, deadline)):
            link.send_reason(gloo, excuse)
    disconnect(gloo, [link.rank for link in links])
    deadline = time.monotonic() + _WAKING_S
    for link in links:
        _joined(link, deadline)
        link.transfers.clear()  # They would keep the group's thread alive.


def disconnect(gloo: Any, ranks: Iterable[int]) -> None:
    """Closes all of the group's connections, if one to any of `ranks` is still open."""
    for rank in ranks:
        # Gloo closes its connections when a wait times out, and on no other request.
        with contextlib.suppress(RuntimeError):
            work = gloo.recv([torch.zeros(1, device="cpu")], rank, _UNUSED)
            work.wait(datetime.timedelta(milliseconds=1))


def _joined(link: Link, deadline: float) -> bool:
    for thread in link.threads:
        thread.join(max(0.0, deadline - time.monotonic()))
    return not any(thread.is_alive() for thread in link.threads)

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
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_NEVER = datetime.timedelta(days=36500)
_NUMBERS = 6
_WAKING_S = 0.5  # for the threads of a closed connection to leave Gloo
_MESSAGES, _UNUSED = 0, 1  # tags


class Kind(enum.IntEnum):
    HOLDER = 1  # numbers: the sizes of the holder that is now on the sender's window
    PARCEL = 2  # payload: writes to the window. numbers: the record flag that they set, or -1
    ASK = 3  # for FREED
    FREED = 4  # numbers: a record flag that is clear again, and how often it had been set
    # Each side's last message is one of these.
    CLOSED = 5
    FAILED = 6  # payload: why, in UTF-8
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
            work.wait(_NEVER)
        self._is_ended = message.is_last

    def _receive_all(
        self, gloo: Any, receive: Callable[[Message], None], lose: Callable[[], None]
    ) -> None:
        head = torch.zeros(2 + _NUMBERS, dtype=torch.int64, device="cpu")
        is_over = False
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
            gloo.recv([head], self.rank, _MESSAGES).wait(_NEVER)
            kind, size, *numbers = head.tolist()
            payload = torch.empty(size, dtype=torch.uint8, device="cpu") if size else None
            if size:
                gloo.recv([payload], self.rank, _MESSAGES).wait(_NEVER)
        except RuntimeError:  # the connection has closed
            return None
        return Message(Kind(kind), numbers, payload)


def finish(gloo: Any, links: Sequence[Link], patience_s: float) -> None:
    """Waits for links whose last message is queued, and cuts them off if a peer does not answer.

    A thread that woke in Gloo while the interpreter exits would abort the process. But one on a
    broken connection may never wake, so the wait for those is short.
    """
    deadline = time.monotonic() + patience_s
    for link in links:
        if not link.is_broken and not _joined(link, deadline):
            # Gloo closes its connections when a wait times out, and on no other request.
            with contextlib.suppress(RuntimeError):
                work = gloo.recv([torch.zeros(1, device="cpu")], link.rank, _UNUSED)
                work.wait(datetime.timedelta(milliseconds=1))
    deadline = time.monotonic() + _WAKING_S
    for link in links:
        _joined(link, deadline)


def _joined(link: Link, deadline: float) -> bool:
    for thread in link.threads:
        thread.join(max(0.0, deadline - time.monotonic()))
    return not any(thread.is_alive() for thread in link.threads)

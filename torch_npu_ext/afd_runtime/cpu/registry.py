"""The windows that this process has registered, and which of them a CPU context refers to.

A context is only bytes, so its addresses are never followed. They must equal those of a living
registration, and the kernels then use the registration's.
"""

import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from torch_npu_ext.afd_runtime.cpu.library import PENDING, library
from torch_npu_ext.afd_runtime.cpu.structs import Memory
from torch_npu_ext.afd_runtime.cpu.waiting import wait
from torch_npu_ext.afd_runtime.transport.group import WindowGroup
from torch_npu_ext.compat.storage import pin_of
from torch_npu_ext.meta.afd import schedule_context as layout
from torch_npu_ext.meta.afd.schedule_context import (
    CONTEXT_BYTES,
    FFN,
    RUN_FLAG,
    ContextFields,
    Side,
)
from torch_npu_ext.meta.afd.schedulers import check_fixed_fields, refuse

_Context = ctypes.c_char * CONTEXT_BYTES


class Registration:
    """One holder's context, workspace and window. It is registered for as long as it lives.

    `storage` holds the window, and is None if the caller gave a bare address. `group` is None
    unless the window comes from `open_windows`.
    """

    def __init__(
        self,
        sizes: ContextFields,
        window: int,
        window_bytes: int,
        storage: torch.UntypedStorage | None,
        group: WindowGroup | None,
    ) -> None:
        # Building now keeps the compiler out of the first wait, where a stop could not reach it.
        self.kernels = library()
        self._storage, self._group = storage, group
        # Every wait holds this. A group owns its window's memory, which therefore needs no pin.
        self._pin = pin_of(storage) if storage is not None and group is None else None
        self.slots = sizes.micro_batch_size * sizes.selected_expert_num
        self._extent = None if storage is None else (storage.data_ptr(), storage.nbytes())
        self._workspace = torch.zeros(layout.workspace_bytes(sizes), dtype=torch.int8, device="cpu")
        self.side = layout.SIDES[sizes.schedule_mode]
        self.fields = layout.initial_fields(sizes, window, window_bytes, self._workspace.data_ptr())
        encoded = layout.encode(self.fields)
        self.fixed = self.side.read_fixed(encoded)
        self.context = torch.frombuffer(encoded, dtype=torch.int8).clone()
        self._memory = Memory(
            sessions=sizes.session_num,
            micro_batches=sizes.micro_batch_num,
            slots=self.slots,
            token_info=self.fields.token_info_buf,
            layer_ids=self.fields.layer_ids_buf,
            session_ids=self.fields.session_ids_buf,
            micro_batch_ids=self.fields.micro_batch_ids_buf,
            expert_ids=self.fields.expert_ids_buf,
        )
        self.memory_address = ctypes.addressof(self._memory)
        token_info = self.token_info().zero_()
        if self.side is FFN:
            token_info[..., layout.RECORD_HEAD_WORDS :] = layout.INITIAL_EXPERT_ID
        _register(self)

    def token_info(self) -> Tensor:
        """A view of the start of the window, which keeps nothing alive."""
        array = ctypes.c_char * self.fields.token_info_buf_size
        words = torch.frombuffer(array.from_address(self.fields.token_info_buf), dtype=torch.int32)
        return words.view(layout.token_info_shape(self.fields))

    def stop(self) -> None:
        self._memory.stop_request = 1
        self.context[RUN_FLAG.span].zero_()

    @property
    def is_stopped(self) -> bool:
        return bool(self._memory.stop_request)

    def wait(
        self,
        kernel: Callable[..., int],
        arguments: Sequence[int],
        timeout_s: float | None,
        why_hopeless: Callable[[Any], str | None],
        subject: object,
    ) -> int:
        """Runs a kernel that waits on this window. `why_hopeless` is asked about `subject`."""
        if self._pin is not None:
            with self._pin:
                return wait(kernel, arguments, timeout_s, functools.partial(why_hopeless, subject))
        # A call that finds everything ready is spared the setting up of a wait.
        if (outcome := kernel(*arguments, 0, 0)) != PENDING:
            return outcome
        return wait(kernel, arguments, timeout_s, functools.partial(why_hopeless, subject))

    def why_hopeless(self, op: str) -> str | None:
        """For a wait on this window."""
        self.check_window(op)
        reason = self._group and self._group.why_nothing_can_arrive()
        return f"{op}: {reason}." if reason else None

    def check_window(self, op: str) -> None:
        """A reference keeps a storage alive, but not from being resized or moved."""
        storage = self._storage
        if storage is not None and (storage.data_ptr(), storage.nbytes()) != self._extent:
            rule = (
                "the window there has been freed or moved, as by resize_() or share_memory_(). "
                "Create the holder after those"
            )
            refuse(op, "token_info_buf", hex(self.fields.token_info_buf), rule)


# Newest first. It is replaced and never changed, so that readers need no lock.
_registered: tuple["weakref.ref[Registration]", ...] = ()
_registering = threading.Lock()


def _register(registration: Registration) -> None:
    global _registered
    with _registering:
        _registered = tuple(map(weakref.ref, (registration, *_living())))


def _living() -> list[Registration]:
    return [registration for reference in _registered if (registration := reference())]


def context_bytes(op: str, context: Tensor) -> bytes:
    stored = context.untyped_storage().nbytes() - int(context.storage_offset())
    if stored < context.numel():
        refuse(op, "the size of the context's storage", stored, f"it must be {context.numel()}")
    if not (address := context.data_ptr()):
        refuse(op, "the address of the context", 0, "it must be a tensor with memory of its own")
    return _Context.from_address(address).raw


def find_registration(op: str, side: Side, context: Tensor, content: bytes) -> Registration:
    """Holders on one window can have equal contexts. A copy then belongs to the newest."""
    fixed, found = side.read_fixed(content), None
    for reference in _registered:
        registration = reference()
        if registration is None or registration.fixed != fixed:
            continue
        if found is None or registration.context.data_ptr() == context.data_ptr():
            found = registration
    if found is None:
        _refuse_unregistered(op, side, content)
    found.check_window(op)
    return found


def is_stopped_by_its_holder(context: Tensor) -> bool:
    """Whether this is the very tensor of a stopped holder, whatever has been copied over it."""
    return any(r.is_stopped and r.context.data_ptr() == context.data_ptr() for r in _living())


def _refuse_unregistered(op: str, side: Side, content: bytes) -> NoReturn:
    check_fixed_fields(op, side, content)
    given = layout.decode(content)
    for registration in _living():
        known = registration.fields
        if registration.side is side and known.token_info_buf == given.token_info_buf:
            name = next(n for n in side.fixed if getattr(given, n) != getattr(known, n))
            rule = (
                f"the holder of this window set it to {getattr(known, name)}. "
                "The context is damaged, or comes from an earlier holder"
            )
            refuse(op, name, getattr(given, name), rule)
    rule = (
        "no holder in this process has a window there. The context is damaged, comes from "
        "another process, or has outlived its holder. Keep the holder for as long as you use it"
    )
    refuse(op, "token_info_buf", hex(given.token_info_buf), rule)

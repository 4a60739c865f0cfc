"""A worker for the AFD tests, and a plain Python model of it that shares nothing with the package.

The offsets and constants here are typed from the vendor's header, ScheduleContext.h.
"""

import ctypes
import struct
import threading
import time
from concurrent.futures import Future, wait
from typing import NamedTuple

import numpy as np
import pytest
import torch

from torch_npu_ext import afd

FFN, ATTENTION = 0, 1
EMPTY, TAKEN = 0x7FFFFFFF, 0x7F7F7F7F
RUN_FLAG, MICRO_BATCH_ID, POLLING_INDEX, OUT_NUM = 128, 288, 416, 576
GIVE_UP_S = 120
SCHEDULERS = {  # by (mode, in place)
    (ATTENTION, True): afd.attention_worker_scheduler_,
    (ATTENTION, False): afd.attention_worker_scheduler,
    (FFN, True): afd.ffn_worker_scheduler_,
    (FFN, False): afd.ffn_worker_scheduler,
}
both_forms = pytest.mark.parametrize("in_place", [True, False], ids=["in-place", "functional"])
both_sides = pytest.mark.parametrize("side", [FFN, ATTENTION], ids=["ffn", "attention"])


class Sizes(NamedTuple):
    schedule_mode: int
    session_num: int = 4
    micro_batch_num: int = 3
    micro_batch_size: int = 2
    selected_expert_num: int = 3
    expert_num: int = 288
    attn_to_ffn_token_size: int = 7680
    ffn_to_attn_token_size: int = 14336

    @property
    def slots(self):
        return self.micro_batch_size * self.selected_expert_num

    @property
    def info_shape(self):
        if self.schedule_mode == FFN:
            return self.session_num, self.micro_batch_num, 2 + self.slots
        return self.micro_batch_num, self.slots

    @property
    def info_bytes(self):
        return 4 * int(np.prod(self.info_shape))

    @property
    def window_name(self):
        return "ffn_window" if self.schedule_mode == FFN else "attention_window"


def up(size):
    return (size + 511) // 512 * 512


def raw(tensor):
    return tensor.cpu().numpy().tobytes()


def changed(context_bytes, words):
    expected = bytearray(context_bytes)
    for offset, value in words.items():
        struct.pack_into("<I", expected, offset, value)
    return bytes(expected)


class Model:
    """What the context, the token info and the workspace must hold."""

    def __init__(self, sizes, window, window_bytes, workspace):
        self.sizes, self.context = sizes, bytearray(1024)
        struct.pack_into("<7Ii", self.context, 0, *sizes[1:], sizes.schedule_mode)
        self[RUN_FLAG] = 1
        start = up(sizes.info_bytes)
        buffers = (window, sizes.info_bytes, window + start, window_bytes - start)
        self.info = np.zeros(sizes.info_shape, np.int32)
        self.taken = []  # (layer, session, micro-batch, ids) of each workspace entry
        if sizes.schedule_mode == ATTENTION:
            struct.pack_into("<4QI", self.context, 256, *buffers, sizes.micro_batch_num - 1)
            return
        struct.pack_into("<4Q", self.context, 384, *buffers)
        self.info[..., 2:] = EMPTY
        size = 4 * sizes.session_num
        for number, length in enumerate((size, size, size, size * sizes.slots)):
            address = workspace + number * up(size)
            struct.pack_into("<2Q", self.context, 512 + 16 * number, address, length)

    def __getitem__(self, offset):
        return struct.unpack_from("<I", self.context, offset)[0]

    def __setitem__(self, offset, value):
        struct.pack_into("<I", self.context, offset, value)

    def schedule(self, in_place, sync_group_size=1):
        """The bytes that the op returns, or None if it would wait."""
        is_ffn = self.sizes.schedule_mode == FFN
        if self[RUN_FLAG] == 0:
            words = {OUT_NUM: 0} if is_ffn else {}
        else:
            words = self._ffn(sync_group_size) if is_ffn else self._attention()
        if words is None:
            return None
        result = changed(self.context, words)
        if in_place:
            self.context[:] = result
        return result

    def _attention(self):
        awaited = (self[MICRO_BATCH_ID] + 1) % self.sizes.micro_batch_num
        if any(flag != 1 for flag in self.info[awaited]):
            return None
        self.info[awaited] = 0
        return {MICRO_BATCH_ID: awaited}

    def _ffn(self, group_size):
        sessions, micro_batches = self.sizes.session_num, self.sizes.micro_batch_num
        all_sync, entries = group_size == sessions, []
        for first in range(0, sessions, group_size):
            group = range(first, first + group_size)
            for m in [self[POLLING_INDEX]] if all_sync else range(micro_batches):
                if all(self.info[s, m, 0] == 1 for s in group):
                    for s in group:
                        record = self.info[s, m]
                        entries.append((int(record[1]), s, m, record[2:].tolist()))
                        record[0], record[2:] = 0, TAKEN
                    break
        if not entries:
            return None
        self.taken[: len(entries)] = entries
        advance = {POLLING_INDEX: (self[POLLING_INDEX] + 1) % micro_batches} if all_sync else {}
        return {OUT_NUM: len(entries), **advance}


class Worker:
    """A holder, its window and their model. `send` plays the peer, in both."""

    def __init__(self, sizes, device="cpu", window=None, create=afd.create_schedule_context_holder):
        if window is None:
            window = torch.full((up(sizes.info_bytes) + 64,), 77, dtype=torch.int8, device=device)
        self.sizes, self.window = sizes, window
        name = sizes.window_name
        if create is afd.create_schedule_context_holder:
            self.holder = create(*sizes, **{name: window})
        else:
            self.holder = create(*sizes, **{name: window.data_ptr(), f"{name}_size": len(window)})
        self.context = self.holder.get_schedule_context_tensor()
        self.info = window[: sizes.info_bytes].view(torch.int32).view(sizes.info_shape)
        (self.workspace,) = struct.unpack_from("<Q", raw(self.context), 512)
        self.model = Model(sizes, window.data_ptr(), len(window), self.workspace)
        self._sent = 0

    def send(self, micro_batch, senders=None, flag=1):
        """`senders` are sessions on the FFN side, and slots on the attention side."""
        if self.sizes.schedule_mode == ATTENTION:
            self.model.info[micro_batch, slice(None) if senders is None else list(senders)] = flag
            self.info[micro_batch].copy_(torch.from_numpy(self.model.info[micro_batch]))
            return
        for session in range(self.sizes.session_num) if senders is None else senders:
            self._sent += 1
            record = self.model.info[session, micro_batch]
            record[:] = [flag, *range(1000 * self._sent, 1000 * self._sent + len(record) - 1)]
            self.info[session, micro_batch, 1:].copy_(torch.from_numpy(record[1:]))
            self.info[session, micro_batch, 0].fill_(flag)

    def await_consumption(self, call):
        """Returns once `call`, a future that must go on running, has cleared every flag."""
        flags = self.info[..., 0] if self.sizes.schedule_mode == FFN else self.info
        deadline = time.monotonic() + GIVE_UP_S
        while flags.cpu().any():
            assert not wait([call], timeout=0.005).done, call.result()
            assert time.monotonic() < deadline

    def stop(self):
        self.holder.stop_schedule()
        self.model[RUN_FLAG] = 0

    def damage(self, offset, value):
        self.context.view(torch.int32)[offset // 4].fill_(value)
        self.model[offset] = value

    def check(self):
        assert raw(self.context) == bytes(self.model.context)
        assert raw(self.info) == self.model.info.tobytes()
        self.check_workspace()

    def check_workspace(self):
        columns = list(zip(*self.model.taken, strict=True))
        for number, column in enumerate(columns):
            expected = np.array(column, np.int32).tobytes()
            address = self.workspace + number * up(4 * self.sizes.session_num)
            assert self._read(address, len(expected)) == expected

    def _read(self, address, size):
        if self.window.is_cpu:
            return ctypes.string_at(address, size)
        import torch_npu

        storage = torch_npu._C._construct_storage_from_data_pointer(
            address, self.window.device, size
        )
        layout = {"data_ptr": address, "nbytes": size, "size": (size,), "stride": (1,)}
        layout |= {"storage_offset": 0, "dtype": torch.int8, "device": self.window.device}
        return raw(torch_npu._C._construct_NPU_Tensor_From_Storage_And_Metadata(layout, storage))


def started(function, *args, **kwargs):
    """Runs it in a daemon thread, so that a wait which never ends cannot hang the test run."""
    future = Future()

    def work():
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)
            if not isinstance(error, (RuntimeError, TimeoutError, TypeError, ValueError)):
                raise

    threading.Thread(target=work, daemon=True).start()
    return future


def finished(function, *args, **kwargs):
    future = started(function, *args, **kwargs)
    assert wait([future], GIVE_UP_S).done, "the call is still waiting"
    return future.result()


def assert_waiting(future):
    assert not wait([future], timeout=0.03).done

"""The holder on the CPU: its bytes, its strings, its checks, and read_context."""

import dataclasses
import gc
import re
import weakref
from importlib.util import find_spec

import pytest
import torch
from afd_harness import (
    ATTENTION,
    FFN,
    RUN_FLAG,
    SCHEDULERS,
    Model,
    Sizes,
    Worker,
    both_sides,
    changed,
    finished,
    raw,
)
from harness import ROOT, run_python

from torch_npu_ext import afd
from torch_npu_ext.compat.torch_import import TORCH

COMMON_INFO = (
    "session_num=4, micro_batch_num=3, micro_batch_size=2, selected_expert_num=3, expert_num=288, "
    "attn_to_ffn_token_size=7680, ffn_to_attn_token_size=14336, run_flag=1"
)


def window(size=1024):
    return torch.zeros(size, dtype=torch.int8)


@both_sides
def test_a_new_holder_writes_the_context_and_the_token_info_and_nothing_else(side):
    worker = Worker(Sizes(side))
    worker.check()
    assert (worker.context.dtype, worker.context.shape) == (torch.int8, (1024,))
    assert worker.holder.get_schedule_context_tensor() is worker.context
    assert (worker.window[worker.sizes.info_bytes :] == 77).all()


def test_the_info_strings():
    attention, ffn = Worker(Sizes(ATTENTION)), Worker(Sizes(FFN))
    start = attention.window.data_ptr()
    assert attention.holder.get_schedule_context_info() == (
        f"schedule context: schedule_mode=1, {COMMON_INFO}, attention info: "
        f"token_info_buf={start}, token_info_buf_size=72, token_data_buf={start + 512}, "
        "token_data_buf_size=64, micro_batch_id=2;"
    )
    start, space = ffn.window.data_ptr(), ffn.workspace
    assert ffn.holder.get_schedule_context_info() == (
        f"schedule context: schedule_mode=0, {COMMON_INFO}, ffn info: "
        f"token_info_buf={start}, token_info_buf_size=384, token_data_buf={start + 512}, "
        f"token_data_buf_size=64, polling_index=0, layer_ids_buf={space}, layer_ids_buf_size=16, "
        f"session_ids_buf={space + 512}, session_ids_buf_size=16, "
        f"micro_batch_ids_buf={space + 1024}, micro_batch_ids_buf_size=16, "
        f"expert_ids_buf={space + 1536}, expert_ids_buf_size=96, out_num=0;"
    )


def test_a_holder_does_nothing_before_init_and_nothing_at_a_second_one():
    memory = window().fill_(1)
    holder = afd.ScheduleContextHolder(*Sizes(ATTENTION), attention_window=memory)
    assert holder.get_schedule_context_info() == "Error: schedule context is not inited!"
    for method in (holder.get_schedule_context_tensor, holder.stop_schedule):
        with pytest.raises(RuntimeError, match=r"Call init\(\) first"):
            method()
    assert memory.all()
    holder.init()
    context = holder.get_schedule_context_tensor()
    memory.fill_(1)
    holder.init()
    assert memory.all()
    assert holder.get_schedule_context_tensor() is context


def test_a_stop_changes_only_the_run_flag_even_of_a_holder_made_in_inference_mode():
    with torch.inference_mode():
        worker = Worker(Sizes(FFN))
    finished(worker.stop)
    worker.check()


def test_a_window_can_be_an_address_any_dtype_or_part_of_a_tensor():
    sizes, memory = Sizes(ATTENTION), torch.ones(1000)
    address = memory.data_ptr()
    for arguments, start, size in [
        ({"attention_window": address, "attention_window_size": 600, "device": "cpu"}, 0, 600),
        ({"attention_window": memory}, 0, 4000),
        ({"attention_window": memory[3:], "attention_window_size": 513, "device": "cpu"}, 12, 513),
    ]:
        holder = afd.create_schedule_context_holder(*sizes, **arguments)
        context = holder.get_schedule_context_tensor()
        assert raw(context) == Model(sizes, address + start, size, 0).context
        memory.view(torch.int32).fill_(1)
        assert afd.read_context(afd.attention_worker_scheduler(context, timeout_s=0)).run_flag == 1


def test_a_holder_keeps_its_window_alive_and_no_longer():
    memory = window()
    storage = weakref.ref(memory.untyped_storage())
    holder = afd.create_schedule_context_holder(*Sizes(FFN), ffn_window=memory)
    del memory
    assert storage() is not None
    del holder
    gc.collect()
    assert storage() is None


COUNTS = Sizes._fields[1:6]
REFUSED = {
    **{f"{name} is 0, but it must be from 1": {name: 0} for name in COUNTS},
    "session_num is -1": {"session_num": -1},
    "expert_num is 4294967296": {"expert_num": 2**32},
    "schedule_mode is 2, but it must be 0 (FFN) or 1 (attention)": {"schedule_mode": 2},
    "attn_to_ffn_token_size is 7172, but it must be a multiple of 512": {
        "attn_to_ffn_token_size": 7172
    },
    "ffn_to_attn_token_size is 1, but": {"ffn_to_attn_token_size": 1},
    "ffn_window is 0, but schedule_mode 0 needs": {"ffn_window": 0},
    "attention_window is 0, but schedule_mode 1 needs": {"schedule_mode": 1},
    "ffn_window_size is 0, but it must be above 512": {"ffn_window": 4096, "device": "cpu"},
    "ffn_window_size is 512, but it must be above 512": {"ffn_window_size": 512},
    "ffn_window_size is 1025, but the tensor has 1024 bytes": {"ffn_window_size": 1025},
    "it must fit in 64 bits": dict.fromkeys(COUNTS, 2**31),
    "ffn_window is 0xffffffffffffff00, but its 1024 bytes must end": {
        "ffn_window": 2**64 - 256,
        "ffn_window_size": 1024,
        "device": "cpu",
    },
    "it must be a multiple of 4": {"ffn_window": window()[1:]},
    "the stride of ffn_window is (2,)": {"ffn_window": window(4096)[::2]},
    "the device of ffn_window is meta": {"ffn_window": window().to("meta")},
    "device is cuda, but it must be the CPU or an NPU": {"ffn_window": 4096, "device": "cuda"},
    "device is meta, but ffn_window is on cpu": {"device": "meta"},
}
if find_spec("torch_npu") is None:
    REFUSED["is the NPU address 0x1000, but there is no torch_npu"] = {"ffn_window": 4096}


@pytest.mark.parametrize("message", REFUSED)
def test_a_refused_holder_names_the_rule_and_writes_nothing(message):
    memory = window().fill_(77)
    arguments = Sizes(FFN)._asdict() | {"ffn_window": memory} | REFUSED[message]
    holder = afd.ScheduleContextHolder(**arguments)
    with pytest.raises(RuntimeError, match=re.escape(message)):
        holder.init()
    assert (memory == 77).all()


def test_wrong_types_are_named():
    with pytest.raises(TypeError, match=r"session_num is 2\.0, but it must be an integer"):
        Worker(Sizes(ATTENTION, session_num=2.0))
    with pytest.raises(TypeError, match="context is a ScheduleContextHolder"):
        afd.read_context(Worker(Sizes(FFN)).holder)


def test_token_sizes_of_zero_pass_as_they_do_upstream():
    Worker(Sizes(FFN, attn_to_ffn_token_size=0, ffn_to_attn_token_size=0)).check()


@both_sides
def test_read_context_is_a_frozen_view_of_every_field(side):
    worker = Worker(Sizes(side))
    worker.send(0)
    before = afd.read_context(worker.context)
    SCHEDULERS[side, True](worker.context, timeout_s=0)
    worker.stop()
    after = afd.read_context(worker.context)
    assert (before.stopped, after.stopped) == (False, True)
    progress = {"out_num": 4} if side == FFN else {"micro_batch_id": 0}
    assert after == dataclasses.replace(before, run_flag=0, **progress)
    for name, value in re.findall(r"(\w+)=(\d+)", worker.holder.get_schedule_context_info()):
        assert getattr(after, name) == int(value)
    with pytest.raises(dataclasses.FrozenInstanceError):
        after.run_flag = 1


def test_a_stop_outlasts_a_stale_copy_written_over_the_context():
    worker = Worker(Sizes(ATTENTION))
    stale = worker.context.clone()
    worker.send(0)
    worker.stop()
    worker.context.copy_(stale)
    assert afd.read_context(worker.context).stopped
    assert raw(afd.attention_worker_scheduler(stale, timeout_s=0)) == changed(
        raw(stale), {RUN_FLAG: 0}
    )
    afd.attention_worker_scheduler_(worker.context, timeout_s=0)
    worker.check()


def test_a_new_holder_on_the_window_of_a_stopped_one_runs():
    old = Worker(Sizes(ATTENTION))
    new = Worker(Sizes(ATTENTION), window=old.window)
    old.stop()
    new.send(0)
    assert afd.read_context(afd.attention_worker_scheduler(old.context, timeout_s=0)).stopped
    result = afd.attention_worker_scheduler(new.context.clone(), timeout_s=0)
    assert raw(result) == new.model.schedule(in_place=False)


@pytest.mark.processes
def test_the_manual_lists_the_public_names_and_its_example_runs_without_dynamo():
    manual, workers = ((ROOT / "docs" / name).read_text() for name in ("afd_ops.md", "afd.md"))
    assert [name for name in afd.__all__ if not re.search(rf"`{name}\b", manual + workers)] == []
    code = manual.split("```python\n")[1].split("```")[0]
    # From 2.14 on, the home of BlockMask imports sympy.
    heavy = {"torch._dynamo", "sympy"} if TORCH < (2, 14) else {"torch._dynamo"}
    code += f"import sys; print(sorted({heavy} & set(sys.modules)))"
    assert run_python(code).stdout == "0 False\nTrue\n[]\n"

"""Our holder and schedulers beside the vendor's, and what the NPU refuses."""

import re
import struct

import pytest
import torch
import torch_npu._afd
import torchair
from afd_harness import (
    ATTENTION,
    FFN,
    SCHEDULERS,
    Sizes,
    Worker,
    both_forms,
    both_sides,
    finished,
    raw,
)

from torch_npu_ext import afd, sim

vendor = torch_npu._afd


def by_address(*args, **kwargs):
    return afd.create_schedule_context_holder(*args, **kwargs)


def on_ge(function):
    return torch.compile(function, backend=torchair.get_npu_backend(), fullgraph=True)


@both_sides
@pytest.mark.parametrize("sessions", [2, 144])
def test_the_cpu_holder_gives_the_vendors_bytes_and_string(npu, side, sessions):
    sizes = Sizes(side, sessions, 3, 30, 9)
    ours, theirs = Worker(sizes), Worker(sizes, npu, create=vendor.create_schedule_context_holder)
    for worker in (ours, theirs):
        worker.stop()
        worker.check()
    assert raw(ours.window) == raw(theirs.window)

    def relative_info(worker):
        def relative(found):
            base = worker.window.data_ptr() if "token" in found[1] else worker.workspace
            return f"{found[1]}={int(found[2]) - base}"

        return re.sub(r"(\w+_buf)=(\d+)", relative, worker.holder.get_schedule_context_info())

    assert relative_info(ours) == relative_info(theirs)


@both_sides
def test_read_context_agrees_with_the_vendors_string(npu, side):
    worker = Worker(Sizes(side), npu, create=vendor.create_schedule_context_holder)
    worker.send(0)
    finished(SCHEDULERS[side, True], worker.context)
    fields = afd.read_context(worker.context)
    pairs = re.findall(r"(\w+)=(\d+)", worker.holder.get_schedule_context_info())
    assert len(pairs) == (23 if side == FFN else 14)
    assert [(name, str(getattr(fields, name))) for name, _ in pairs] == pairs


@both_sides
@both_forms
@pytest.mark.parametrize("holder_is_ours", [True, False], ids=["our holder", "their holder"])
def test_either_holder_works_with_the_others_ops(npu, side, in_place, holder_is_ours):
    create = by_address if holder_is_ours else vendor.create_schedule_context_holder
    worker, scheduler = Worker(Sizes(side), npu, create=create), SCHEDULERS[side, in_place]
    if holder_is_ours:
        scheduler = getattr(vendor, scheduler.__name__)
    for options in [{"sync_group_size": 2}, {"sync_group_size": 4}] if side == FFN else [{}]:
        worker.send(0)
        result = finished(scheduler, input=worker.context, **options)
        assert raw(result) == worker.model.schedule(in_place, **options)
        worker.check()


@pytest.mark.parametrize("module", ["_afd", "_ext"])
def test_code_for_the_vendors_module_runs_with_only_its_name_changed(npu, module):
    names = getattr(torch_npu, module)
    window = torch.zeros(1 << 16, dtype=torch.int8).npu()
    arguments = Sizes(FFN, 2, 3, 6, 9)._asdict()
    arguments |= {"ffn_window": window.data_ptr(), "ffn_window_size": len(window)}
    unused = names.ScheduleContextHolder(**arguments)
    assert unused.get_schedule_context_info() == "Error: schedule context is not inited!"
    holder = names.create_schedule_context_holder(**arguments)
    context = holder.get_schedule_context_tensor()
    window[:1344].view(torch.int32)[:] = 1
    assert finished(names.ffn_worker_scheduler_, context, sync_group_size=2) is context
    advanced = finished(names.ffn_worker_scheduler, context, sync_group_size=2, execute_mode=0)
    holder.stop_schedule()
    assert struct.unpack_from("<Q", raw(advanced), 416) == (2,)
    assert re.search("run_flag=0.*polling_index=1.*out_num=2;", holder.get_schedule_context_info())
    assert [name for name in dir(vendor) if name[0] != "_" and not hasattr(names, name)] == []


@pytest.mark.simulator
@both_sides
@both_forms
def test_eager_launches_the_vendors_op_and_reads_nothing_on_the_host(npu, side, in_place):
    worker, scheduler = Worker(Sizes(side), npu), SCHEDULERS[side, in_place]
    worker.send(0)
    with sim.counters() as counted:
        finished(scheduler, worker.context)
    assert (dict(counted.launches), counted.host_reads) == ({f"npu::{scheduler.__name__}": 1}, 0)


@pytest.mark.compiles
@pytest.mark.simulator
def test_a_ge_graph_of_in_place_calls_has_no_copy_and_feeds_the_vendors_ops(npu):
    worker = Worker(Sizes(ATTENTION), npu, window=torch.zeros(4096, dtype=torch.int8, device=npu))
    rows = worker.window[512:].view(torch.float16)[: 3 * 6 * 32].view(3, 2, 3, 32)
    for micro_batch in range(2):
        rows[micro_batch].fill_(micro_batch + 1)
        worker.send(micro_batch)

    @on_ge
    def layers(context, scales, layer):
        afd.attention_worker_scheduler_(context)
        first, _ = torch.ops.npu.npu_attention_worker_combine(context, scales, layer, 32)
        afd.attention_worker_scheduler_(context)
        second, _ = torch.ops.npu.npu_attention_worker_combine(context, scales, layer, 32)
        return second, first

    inputs = torch.ones(2, 2, device=npu), torch.zeros(1, dtype=torch.int32, device=npu)
    second, first = finished(layers, worker.context, *inputs)
    assert (first.cpu().unique().tolist(), second.cpu().unique().tolist()) == ([3], [6])

    worker.stop()
    with sim.counters() as counted:
        finished(on_ge(lambda c: SCHEDULERS[1, True](SCHEDULERS[1, True](c))), worker.context)
    assert dict(counted.launches) == {"ge::AttentionWorkerScheduler": 2}


@pytest.mark.compiles
@pytest.mark.simulator
def test_a_wait_is_ordered_after_the_vendors_combine_that_shares_no_tensor_with_it(npu):
    sender, waiter = (
        Worker(Sizes(ATTENTION), npu, window=torch.zeros(4096, dtype=torch.int8, device=npu))
        for _ in range(2)
    )
    waiter.send(0)

    @on_ge
    def layer(first, second, scales, layer_id):
        combined = torch.ops.npu.npu_attention_worker_combine(first, scales, layer_id, 32)[0]
        return afd.attention_worker_scheduler(second), combined

    inputs = torch.ones(2, 2, device=npu), torch.zeros(1, dtype=torch.int32, device=npu)
    with sim.counters() as counted:
        finished(layer, sender.context, waiter.context, *inputs)
    in_order = [name for name in counted.launches if "Worker" in name]
    assert in_order == ["ge::AttentionWorkerCombine", "ge::AttentionWorkerScheduler"]


@pytest.mark.simulator
def test_a_stop_is_written_on_a_stream_of_its_own(npu):
    streams = []

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.copy_:
                streams.append(torch.npu.current_stream())
            return function(*args, **kwargs or {})

    worker = Worker(Sizes(ATTENTION), npu)
    with Watch():
        worker.stop()
    assert [stream == torch.npu.current_stream() for stream in streams] == [False]
    worker.check()


@pytest.mark.quick
@pytest.mark.compiles
@both_sides
@both_forms
def test_a_timeout_is_refused(npu, side, in_place):
    worker, scheduler = Worker(Sizes(side), npu), SCHEDULERS[side, in_place]
    worker.send(0)
    message = r"timeout_s is 1\.0, but the NPU's kernel cannot time out"
    with pytest.raises(NotImplementedError, match=message):
        scheduler(worker.context, timeout_s=1.0)
    with pytest.raises(RuntimeError, match=message):
        on_ge(lambda context: scheduler(context, timeout_s=1.0))(worker.context)
    worker.check()


def test_our_checks_come_before_the_vendors_bare_error_code(npu):
    with pytest.raises(RuntimeError, match="attn_to_ffn_token_size is 100, but it must be a mult"):
        Worker(Sizes(FFN, attn_to_ffn_token_size=100), npu, create=by_address)
    with pytest.raises(RuntimeError, match="execute_mode is 1, but it must be 0"):
        afd.ffn_worker_scheduler_(Worker(Sizes(FFN), npu).context, execute_mode=1)


def test_an_npu_context_moved_to_the_cpu_is_refused(npu):
    worker = Worker(Sizes(FFN), npu)
    with pytest.raises(RuntimeError, match="no holder in this process has a window there"):
        afd.ffn_worker_scheduler_(worker.context.cpu(), timeout_s=0)

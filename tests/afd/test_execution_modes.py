"""The schedulers in eager and compiled, on the CPU and on the NPU, against the model's bytes."""

import io

import pytest
import torch
from afd_harness import (
    ATTENTION,
    FFN,
    GIVE_UP_S,
    MICRO_BATCH_ID,
    OUT_NUM,
    RUN_FLAG,
    SCHEDULERS,
    Sizes,
    Worker,
    assert_waiting,
    both_forms,
    both_sides,
    changed,
    finished,
    raw,
    started,
)

from torch_npu_ext import afd

ON_CPU = ["cpu-eager", "cpu-aot_eager", "cpu-inductor"]
ON_NPU = ["npu-eager", "npu-aot_eager", "npu-inductor", "npu-torchair"]
WINDOW_BYTES, HEAD_BYTES = 200 << 20, 8192
DEPLOYED = {
    "attention": (Sizes(ATTENTION, 144, 3, 30, 9), {}),
    "ffn-grouped": (Sizes(FFN, 2, 3, 6, 9), {"sync_group_size": 1}),
    "ffn-all-sync": (Sizes(FFN, 2, 3, 6, 9), {"sync_group_size": 2}),
}


class Setting:
    def __init__(self, name):
        self.device, self.backend = name.split("-")

    def compile(self, function, dynamic=False):
        if self.backend == "eager":
            return function
        backend = self.backend
        if backend == "torchair":
            import torchair

            backend = torchair.get_npu_backend()
        return torch.compile(function, backend=backend, fullgraph=True, dynamic=dynamic)

    def worker(self, sizes, **options):
        return Worker(sizes, self.device, **options)


def in_settings(*names, needs=()):
    def case(name):
        marks = [pytest.mark.npu, *needs] if name in ON_NPU else []
        compiles = [] if name.endswith("-eager") else [pytest.mark.compiles]
        return pytest.param(name, marks=marks + compiles)

    return pytest.mark.parametrize("setting", [case(name) for name in names], indirect=True)


everywhere = in_settings(*ON_CPU, *ON_NPU)
# On hardware, a second thread's flags would queue behind the wait.
with_a_second_thread = in_settings(*ON_CPU, *ON_NPU, needs=[pytest.mark.simulator])


@pytest.fixture
def setting(request):
    if request.param in ON_NPU:
        request.getfixturevalue("npu")
    return Setting(request.param)


@pytest.fixture(scope="module")
def large_window():
    """One for each device. Scanning it takes long, so that is done once, after all its tests."""
    windows = {}

    def on(device):
        if device not in windows:
            windows[device] = torch.zeros(WINDOW_BYTES, dtype=torch.int8, device=device)
        return windows[device]

    yield on
    for window in windows.values():
        assert not window[HEAD_BYTES:].cpu().view(torch.int64).count_nonzero()


@pytest.mark.quick
@everywhere
@both_forms
@pytest.mark.parametrize("deployed", DEPLOYED)
def test_exact_bytes_at_deployed_sizes(setting, in_place, deployed, large_window):
    sizes, options = DEPLOYED[deployed]
    scheduler = SCHEDULERS[sizes.schedule_mode, in_place]
    window = large_window(setting.device)
    window[:HEAD_BYTES].zero_()
    worker = setting.worker(sizes, window=window)

    @setting.compile
    def model(context):
        result = scheduler(context, **options)
        return None if in_place else result

    for step in range(4):
        worker.send(step % 3 if in_place else 0)
        if deployed == "ffn-grouped":
            worker.send(2, [1])
        result = finished(model, worker.context)
        expected = worker.model.schedule(in_place, **options)
        assert result is None if in_place else raw(result) == expected
        worker.check()
    assert not window[sizes.info_bytes : HEAD_BYTES].cpu().any()


@everywhere
@pytest.mark.filterwarnings("ignore:Your compiler for AOTAutograd")  # of torchair's backward
@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
def test_unused_and_identical_calls_all_run_and_only_in_forward(setting, training):
    worker = setting.worker(Sizes(FFN, micro_batch_num=5))
    for micro_batch in range(5):
        worker.send(micro_batch)

    @setting.compile
    def model(context, x):
        afd.ffn_worker_scheduler(context)
        afd.ffn_worker_scheduler(context)
        afd.ffn_worker_scheduler_(context)
        afd.ffn_worker_scheduler(context)
        return x * x

    x = torch.tensor([3.0], device=setting.device, requires_grad=training)
    y = finished(model, worker.context, x)
    if training:
        assert finished(torch.autograd.grad, y, x)[0].item() == 6
    for in_place in (False, False, True, False):
        worker.model.schedule(in_place)
    worker.check()


@with_a_second_thread
def test_calls_on_different_contexts_keep_their_order(setting):
    workers = [setting.worker(Sizes(ATTENTION)) for _ in range(3)]

    @setting.compile
    def model(first, second, third):
        a = afd.attention_worker_scheduler(first)
        afd.attention_worker_scheduler_(second)
        c = afd.attention_worker_scheduler(third)
        return c, a

    contexts = [worker.context for worker in workers]
    for worker in workers:
        worker.send(0)
    finished(model, *contexts)
    for worker, in_place in zip(workers, (False, True, False), strict=True):
        worker.model.schedule(in_place)

    for late in (0, 1):
        awaited = [0, 1 + late, 0]
        for number in {0, 1, 2} - {late}:
            workers[number].send(awaited[number])
        waiting = started(model, *contexts)
        assert_waiting(waiting)
        for later in workers[late + 1 :]:
            later.check()
        workers[late].send(awaited[late])
        waiting.result(GIVE_UP_S)
        for worker, in_place in zip(workers, (False, True, False), strict=True):
            worker.model.schedule(in_place)
            worker.check()


@pytest.mark.quick
@everywhere
def test_ordinary_ops_see_the_context_as_it_was_at_their_place(setting):
    worker = setting.worker(Sizes(ATTENTION))
    for micro_batch in range(3):
        worker.send(micro_batch)

    @setting.compile
    def model(context):
        field, before = context[MICRO_BATCH_ID : MICRO_BATCH_ID + 1], context.clone()
        returned = afd.attention_worker_scheduler_(context)
        between = field.clone()
        afd.attention_worker_scheduler_(context)
        scratch = context.clone()
        afd.attention_worker_scheduler_(scratch)
        return returned, before, between, context.clone(), scratch

    expected = [raw(worker.context), b"\0"]
    expected += [worker.model.schedule(in_place) for in_place in (True, True, False)][1:]
    returned, *copies = finished(model, worker.context)
    worker.check()
    assert returned.data_ptr() == worker.context.data_ptr()
    worker.stop()  # which no copy may show
    assert [raw(copy) for copy in copies] == expected


@everywhere
def test_a_context_inside_a_larger_tensor_with_dynamic_shapes(setting):
    worker = setting.worker(Sizes(FFN))
    worker.send(0)
    larger = torch.cat([worker.context[:8], worker.context])

    def model(tensor, group_size):
        afd.ffn_worker_scheduler_(tensor[8:], sync_group_size=group_size)

    finished(setting.compile(model, dynamic=True), larger, 4)
    assert raw(larger) == raw(worker.context[:8]) + worker.model.schedule(False, 4)
    worker.check()


@with_a_second_thread
@both_sides
def test_a_stop_ends_an_in_place_wait_in_a_graph_of_two(setting, side):
    worker, scheduler = setting.worker(Sizes(side)), SCHEDULERS[side, True]
    model = setting.compile(lambda context: scheduler(scheduler(context)))
    worker.send(0)
    worker.send(1)
    finished(model, worker.context)
    worker.send(2)
    waiting = started(model, worker.context)
    worker.await_consumption(waiting)
    assert_waiting(waiting)
    for _ in range(3):
        worker.model.schedule(True)
    worker.stop()
    assert afd.read_context(waiting.result(GIVE_UP_S)).stopped
    worker.model.schedule(True)
    worker.check()


@in_settings(*ON_CPU)
@both_sides
def test_a_stop_ends_a_functional_wait_on_a_copy_of_a_copy(setting, side):
    worker, scheduler = setting.worker(Sizes(side)), SCHEDULERS[side, False]
    model = setting.compile(lambda context: scheduler(context))
    worker.send(0)
    advanced = finished(model, worker.context)
    before = raw(advanced)
    assert not afd.read_context(advanced).stopped
    waiting = started(model, advanced)
    assert_waiting(waiting)
    worker.stop()
    assert raw(waiting.result(GIVE_UP_S)) == changed(before, {RUN_FLAG: 0, OUT_NUM: 0})
    assert raw(advanced) == before


@with_a_second_thread
def test_a_stop_that_comes_after_the_call_but_before_the_graph_ends_stays(setting):
    stopped, other = (setting.worker(Sizes(ATTENTION)) for _ in range(2))

    @setting.compile
    def model(first, second):
        afd.attention_worker_scheduler_(first)
        afd.attention_worker_scheduler_(second)

    stopped.send(0)
    waiting = started(model, stopped.context, other.context)
    stopped.await_consumption(waiting)
    stopped.model.schedule(True)
    stopped.stop()
    other.send(0)
    waiting.result(GIVE_UP_S)
    stopped.check()


@in_settings(*ON_CPU)
def test_a_timeout_keeps_the_progress_of_earlier_calls_in_the_graph(setting):
    worker = setting.worker(Sizes(ATTENTION))

    @setting.compile
    def model(context):
        afd.attention_worker_scheduler_(context, timeout_s=0.001)
        afd.attention_worker_scheduler_(context, timeout_s=0.001)

    worker.send(0)
    with pytest.raises(TimeoutError, match="micro-batch 1 lacks"):
        model(worker.context)
    worker.model.schedule(True)
    worker.check()


@pytest.mark.parametrize("decomposed", [False, True])
def test_an_exported_program_holds_only_public_ops_and_keeps_every_call(decomposed):
    class Layer(torch.nn.Module):
        def forward(self, context):
            afd.ffn_worker_scheduler(context, timeout_s=5)
            afd.ffn_worker_scheduler_(context, sync_group_size=2, timeout_s=5)
            return context[:4] + 1

    worker, file = Worker(Sizes(FFN)), io.BytesIO()
    program = torch.export.export(Layer(), (worker.context.clone(),))
    torch.export.save(program.run_decompositions() if decomposed else program, file)
    loaded = torch.export.load(file)
    assert "npu_ext_private" not in loaded.graph_module.code
    worker.send(0)
    worker.send(1)
    loaded.module()(worker.context)
    worker.model.schedule(False)
    worker.model.schedule(True, 2)
    worker.check()


@both_sides
@both_forms
def test_opcheck(side, in_place):
    """Stopped, because opcheck repeats the call."""
    worker = Worker(Sizes(side))
    worker.holder.stop_schedule()
    op = getattr(torch.ops.npu_ext, SCHEDULERS[side, in_place].__name__).default
    assert set(torch.library.opcheck(op, (worker.context,)).values()) == {"SUCCESS"}

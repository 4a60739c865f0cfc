"""Each peer of `bench attention` gets a right and fair form of the problem."""

import ctypes
import sys

import pytest
import torch
from harness import run_python

from torch_npu_ext.bench import timing
from torch_npu_ext.bench.attention import engines, forms, open_vino
from torch_npu_ext.bench.attention import problem as bench
from torch_npu_ext.bench.attention.dense import dense_calls
from torch_npu_ext.bench.attention.problem import Problem, Setup, WrongResult, measure
from torch_npu_ext.bench.timing import Timing

pytestmark = pytest.mark.usefixtures("with_engines")

STEP = Setup(2, 4, 300, 16, kv_heads=2, queries=1)
FEW = STEP._replace(batch=1, queries=3)
PROMPT = STEP._replace(queries=None)
MULTI_HEAD, FOLDED_MULTI_HEAD = "MultiHeadAttention plain", "MultiHeadAttention folded"
GROUP_QUERY = "GroupQueryAttention"


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr(timing, "_SHORTEST_SAMPLE_S", 0)


def right_forms(problem, peer):
    offered = problem.forms(peer)
    for form in offered * 2:  # A call must leave its inputs fit for the next.
        problem.checked_error(peer, form.results())
    return [form.name for form in offered]


@pytest.mark.parametrize(
    ("variant", "setup", "of_sdpa", "of_onnxruntime"),
    [
        ("full", STEP, ["plain", "folded"], [FOLDED_MULTI_HEAD, GROUP_QUERY]),
        ("full", FEW, ["plain", "folded"], [FOLDED_MULTI_HEAD]),
        ("full", PROMPT._replace(kv_heads=None), ["plain"], [MULTI_HEAD]),
        ("causal", PROMPT, ["plain"], [MULTI_HEAD, GROUP_QUERY]),
        ("causal", PROMPT._replace(head_dim=12), ["plain"], [MULTI_HEAD]),
        ("causal", FEW._replace(batch=2), ["plain", "folded"], [FOLDED_MULTI_HEAD]),
        ("window", STEP, ["plain", "folded"], [FOLDED_MULTI_HEAD, GROUP_QUERY]),
        ("window", FEW, ["plain", "folded"], [FOLDED_MULTI_HEAD, GROUP_QUERY]),
        ("window", PROMPT, ["plain", "folded"], [FOLDED_MULTI_HEAD, GROUP_QUERY]),
        ("documents", FEW, ["plain", "folded"], [FOLDED_MULTI_HEAD]),
        ("causal_alibi", FEW, ["plain", "folded"], [FOLDED_MULTI_HEAD]),
    ],
)
def test_every_form_is_right(variant, setup, of_sdpa, of_onnxruntime):
    problem = Problem(variant, setup)
    assert right_forms(problem, "sdpa") == of_sdpa
    assert right_forms(problem, "onnxruntime") == of_onnxruntime
    assert right_forms(problem, "openvino") == [of_sdpa[-1], f"{of_sdpa[-1]} keys_transposed"]


@pytest.mark.parametrize(
    ("peer", "dtype"),
    [("onnxruntime", "float16"), ("openvino", "float16"), ("openvino", "bfloat16")],
)
def test_engines_are_right_in_16_bits(peer, dtype):
    assert right_forms(Problem("window", FEW._replace(dtype=dtype)), peer)


def test_openvino_leaves_the_stack_for_signals_alone():
    def stack_address():
        described = (ctypes.c_void_p * 3)()
        assert ctypes.CDLL(None).sigaltstack(None, described) == 0
        return described[0]

    first = Problem("full", FEW).forms("openvino")
    before = stack_address()
    second = Problem("full", FEW).forms("openvino")
    assert stack_address() == before
    del first, second
    assert stack_address() == before


def test_folded_sdpa_gives_the_gradients_of_cut_off_keys():
    assert right_forms(Problem("window", FEW, backward=True), "sdpa") == ["plain", "folded"]


def test_torchs_flex_is_folded_with_its_mods(monkeypatch):
    monkeypatch.setattr(bench, "compiled", lambda _: bench.flex_attention)
    assert right_forms(Problem("causal_alibi", FEW), "compiled_flex") == ["plain", "folded"]


@pytest.mark.parametrize(
    ("variant", "setup", "keys", "has_mask"),
    [("causal", STEP, 300, False), ("window", STEP, 256, False), ("window", FEW, 258, True)],
)
def test_a_peer_gets_no_needless_mask_or_key(variant, setup, keys, has_mask):
    problem = Problem(variant, setup)
    calls = dense_calls(problem.variant, *problem.inputs)
    assert [(c.key.shape[2], c.mask is not None) for c in calls] == [(keys, has_mask)] * 2
    assert [call.is_grouped for call in calls] == [True, False]


@pytest.mark.parametrize("winner", ["plain", "folded"])
def test_the_faster_form_is_the_one_that_is_reported(winner, monkeypatch):
    def trial(functions, *_, **__):
        return {name: Timing.of([1 if name == winner else 2]) for name in functions}

    monkeypatch.setattr(forms, "time_interleaved", trial)
    assert measure(Problem("full", STEP), ["sdpa"], 1)[1].form == winner


def test_a_release_that_is_too_old_is_named(monkeypatch):
    monkeypatch.setattr(
        open_vino.library(), "__version__", "2025.4.1-20426-82bbf02-releases/2025/4"
    )
    reason = engines.why_not("openvino", "full", "float32")
    assert "needs release 2026.0 or later, and 2025.4.1 is installed" in reason


def test_an_engine_that_is_wrong_is_not_timed(monkeypatch):
    swapped = engines.ENGINES["openvino"]._replace(
        forms=lambda variant, query, key, value: open_vino.forms(variant, query, value, key)
    )
    monkeypatch.setitem(engines.ENGINES, "openvino", swapped)
    with pytest.raises(WrongResult, match="openvino is off"):
        measure(Problem("full", STEP), ["openvino"], 1)


def test_engines_get_as_many_threads_as_torch(monkeypatch):
    problem, made = Problem("full", FEW), []
    assert right_forms(problem, "onnxruntime") + right_forms(problem, "openvino")

    def note_results(owner, name):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *a, **k: made.append(real(*a, **k)) or made[-1])

    note_results(sys.modules["onnxruntime"], "InferenceSession")
    note_results(sys.modules["openvino"].Core, "compile_model")
    torch.set_num_threads(1)
    problem.forms("onnxruntime"), problem.forms("openvino")
    session, model, _ = made
    assert session.get_session_options().intra_op_num_threads == 1
    assert model.get_property("INFERENCE_NUM_THREADS") == 1


@pytest.mark.quick
@pytest.mark.processes
def test_engines_load_only_when_used_and_with_telemetry_off():
    code = """
        import os, sys
        from torch_npu_ext.bench.attention import engines

        class Guard:
            def find_spec(name, *_):
                assert "telemetry" not in name, name
                if name.startswith("onnxruntime."):
                    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"

        assert not {"onnx", "onnxruntime", "openvino"} & set(sys.modules)
        sys.meta_path.insert(0, Guard)
        print(*(engine.library().__name__ for engine in engines.ENGINES.values()))
    """
    assert run_python(code, ORT_DISABLE_TELEMETRY="0").stdout == "onnxruntime openvino\n"


def test_a_turn_among_engines_begins_with_a_rest(monkeypatch):
    rests = []
    monkeypatch.setattr(timing, "rest", lambda: rests.append(None))
    problem = Problem("full", FEW._replace(kv_heads=None))
    measure(problem, ["sdpa"], 2)
    assert not rests
    measure(problem, ["sdpa", "onnxruntime"], 2)
    assert len(rests) == 2 * 3


def test_a_rest_lasts_while_threads_spin_and_says_if_they_never_stop(monkeypatch):
    class Clock:
        """Other threads use a whole core during the first `busy` naps."""

        def __init__(self, busy):
            self.busy, self.naps, self.used = busy, 0, 0.0

        def sleep(self, seconds):
            self.used += seconds * (self.naps < self.busy)
            self.naps += 1

        def process_time(self):
            return self.used

    monkeypatch.setattr(timing, "time", clock := Clock(3))
    timing.rest()
    assert clock.naps == 4
    monkeypatch.setattr(timing, "time", Clock(1000))
    with pytest.warns(UserWarning, match="idle threads keep spinning"):
        timing.rest()

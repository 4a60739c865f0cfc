"""`demo --device npu`, `bench attention --device npu` and `doctor --check`."""

import csv
import functools
import gc
import json
import sys
from importlib import metadata
from unittest import mock

import pytest
import torch
from click.testing import CliRunner
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from torch_npu_ext.attention.explanation import EAGER, MODES
from torch_npu_ext.bench.attention import demo_npu, npu_cost
from torch_npu_ext.bench.attention.npu_peers import PEERS
from torch_npu_ext.bench.attention.variants import VARIANTS
from torch_npu_ext.check import assumptions, device, outcome, routes, serving
from torch_npu_ext.cli.main import main
from torch_npu_ext.npu.generated import first_use
from torch_npu_ext.ops.attention.routes import ROUTES
from torch_npu_ext.sim import start
from torch_npu_ext.sim.vendor import fusion_attention, fusion_ops
from torch_npu_ext.sim.vendor.dense_attention import DenseAttention
from torch_npu_ext.triton import launch

pytestmark = [pytest.mark.simulator, pytest.mark.usefixtures("npu")]
BENCH = ("bench", "attention", "--device", "npu", "--length", 150, "--heads", 2, "--head-dim", 16)
TIMES = ("median_ms", "lower_quartile_ms", "upper_quartile_ms")


def invoke(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def words(text):
    return " ".join(text.split())


@pytest.fixture(autouse=True)
def _quick_collections():
    """bench collects garbage before each row, which is slow among all that the suite imports."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def as_hardware(monkeypatch):
    """Takes the paths for hardware, on a machine without Inductor's compiler for it."""
    real_version = metadata.version
    monkeypatch.setattr(device, "is_simulated", lambda: False)
    monkeypatch.setattr(
        metadata, "version", lambda name: real_version(name.replace("triton-ascend", "absent"))
    )


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tokenizer = Tokenizer(models.WordLevel({f"w{n}": n for n in range(32)}, "w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = LlamaConfig(**sizes, num_attention_heads=2, initializer_range=0.3, eos_token_id=None)
    model = LlamaForCausalLM(config)
    model.save_pretrained(folder)
    new = model.generate(torch.tensor([[3, 4, 5]]), max_new_tokens=5, do_sample=False)[0, 3:]
    options = ("--model", folder, "--prompt", "w3 w4 w5", "--max-new-tokens", 5)
    return ("demo", "--device", "npu", *options), " ".join(f"w{n}" for n in new)


@pytest.mark.quick
@pytest.mark.compiles
def test_the_demo_generates_the_cpus_tokens_from_one_graph(demo):
    command, expected = demo
    text = words(invoke(*command).stdout)
    for fact in (
        f"On the CPU, in float32: {expected}",
        f"On npu (simulated Ascend910B3), in float16: {expected}",
        "1 GE graphs compiled 4 GE graph runs",
        "4 launches of ge::FusedInferAttentionScore",
        "agree on all 5 tokens",
    ):
        assert fact in text
    assert "tokens/s" not in text


def test_the_demo_fails_if_the_tokens_differ(demo, monkeypatch):
    def negated(step, mode):
        return step if mode == EAGER else lambda *inputs: -step(*inputs)

    monkeypatch.setattr(demo_npu.npu, "in_mode", negated)
    assert "DISAGREE from new token 2" in invoke(*demo[0], status=1).stderr


def test_without_a_device_or_a_network_the_demo_says_both_and_succeeds(monkeypatch):
    def offline(name):
        raise OSError("no network")

    started = []
    monkeypatch.setattr(device, "why_absent", lambda: "CANN is not installed")
    monkeypatch.setattr(start, "obstacle", lambda: None)
    monkeypatch.setattr(start, "enable", lambda: started.append(True))
    monkeypatch.setattr("transformers.AutoConfig.from_pretrained", offline)
    result = invoke("demo", "--device", "npu")
    assert started
    assert "asks for the simulator" in result.stderr
    assert "could not be downloaded" in result.stdout


@pytest.mark.compiles
def test_bench_counts_each_mode_and_gives_no_time():
    modes = [word for mode in MODES for word in ("--mode", mode)]
    rows = [
        row
        for options in (("causal", *modes), ("alibi", "--mode", "torchair"))
        for row in json.loads(invoke(*BENCH, "--format", "json", "--variant", *options).stdout)
        if row["implementation"] not in PEERS
    ]
    assert [(row["mode"], row["route"]) for row in rows] == [
        *((mode, "fused") for mode in MODES),
        ("eager", ""),
        ("torchair", "portable"),
        ("eager", ""),
    ]
    for row in rows:
        assert row["simulated"] is True
        assert [row[name] for name in TIMES] == [None] * 3
        launches = row["forward_attention_launches"], row["backward_attention_launches"]
        assert launches == ((1, 1) if row["route"] == "fused" else (0, 0))
        assert row["peak_bytes"] >= 4 * 2 * 150 * 16 * 2  # the output and three gradients
    assert [row["forward_score_pairs"] for row in rows[:4]] == [150 * 151] * 3 + [None]
    assert rows[0]["visible_block_pairs"] == 2 * (150 * 150 - 128 * 22)


@pytest.mark.compiles
@pytest.mark.filterwarnings("ignore:.*slower portable route, because score_mod is not the score")
def test_bench_has_the_vendors_own_call_for_each_variant_but_soft_capping():
    rows = json.loads(invoke(*BENCH, "--batch", 2, "--format", "json").stdout)
    ours, sdpa, direct = (
        {row["variant"]: row for row in rows if row["implementation"] == name}
        for name in ("npu_ext", *PEERS)
    )
    assert set(sdpa) == set(direct) == set(VARIANTS) - {"softcap"}
    for name, row in direct.items():
        assert (row["forward_attention_launches"], row["backward_attention_launches"]) == (1, 1)
        assert row["forward_score_pairs"] == ours[name]["forward_score_pairs"]


@pytest.mark.quick
@pytest.mark.compiles
def test_bench_takes_each_form_of_the_mask_and_marks_its_table_as_simulated():
    masks = [word for mask in npu_cost.MASKS for word in ("--mask", mask)]
    text = words(invoke(*BENCH, "--variant", "documents16", "--phase", "forward", *masks).stdout)
    for fact in ("eager npu_ext fused", "eager torch fused", "eager mask_mod fused", "SIMULATOR"):
        assert fact in text
    assert " ms " not in text


@pytest.mark.quick
@pytest.mark.compiles
def test_bench_reports_no_wrong_result(monkeypatch):
    monkeypatch.setattr(npu_cost, "flex_attention", lambda *inputs, **_: sum(inputs))
    result = invoke(*BENCH, "--variant", "full", "--format", "csv", status=1)
    assert "npu_ext (eager) is off by" in result.stderr
    rows = csv.DictReader(result.stdout.splitlines())
    assert [row["implementation"] for row in rows] == ["sdpa", "vendor_op", "eager_flex"]


@pytest.mark.quick
@pytest.mark.compiles
def test_on_hardware_bench_waits_for_the_device_around_each_sample(as_hardware, monkeypatch):
    events = []
    monkeypatch.setattr(torch.npu, "synchronize", lambda: events.append("wait"))
    monkeypatch.setattr(
        "torch_npu_ext.bench.timing.time",
        type("Clock", (), {"perf_counter": lambda: events.append("clock") or len(events)}),
    )
    command = (*BENCH, "--variant", "causal", "--rounds", 2, "--no-triton")
    for row in json.loads(invoke(*command, "--format", "json").stdout):
        assert (row["simulated"], row["launches"], row["median_ms"]) == (False, None, 2000)
        assert row["peak_bytes"] > 0
    assert " ".join(events).count("wait clock") == events.count("clock") == 24
    assert "2000 ±0" in invoke(*command).stdout
    assert "triton-ascend" in invoke(*command, "--mode", "inductor", status=1).stderr


@pytest.mark.compiles
def test_on_hardware_bench_times_the_triton_route_too_and_reports_its_errors(
    as_hardware, monkeypatch
):
    command = (*BENCH, "--variant", "causal", "--length", 64, "--rounds", 1, "--format", "json")
    ours = [row for row in json.loads(invoke(*command).stdout) if row["route"]]
    assert [(row["route"], row["median_ms"] > 0) for row in ours] == [("fused", 1), ("triton", 1)]
    monkeypatch.setattr(first_use, "_failures", {})
    monkeypatch.setattr(launch, "run", mock.Mock(side_effect=launch.BuildFailed("it broke")))
    assert "forced, but it broke" in invoke(*command, status=1).stderr


@pytest.mark.quick
@pytest.mark.compiles
def test_on_the_simulator_bench_counts_the_triton_route_if_asked():
    command = (*BENCH, "--variant", "documents16", "--length", 64, "--triton", "--format", "json")
    (row,) = [row for row in json.loads(invoke(*command).stdout) if row["route"] == "triton"]
    assert (row["forward_attention_launches"], row["backward_attention_launches"]) == (1, 3)
    assert row["host_reads"] == 0


def test_without_triton_both_commands_say_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert "pip install triton-ascend" in invoke(*BENCH, "--triton", status=1).stderr
    results = [outcome.run(check) for check in routes.npu_checks() if "triton" in check.name]
    (row,) = filter(None, results)
    assert (row.status, "pip install triton-ascend" in row.detail) == (outcome.NOT_RUN, True)


def test_every_assumption_and_every_eager_case_holds_on_the_simulator():
    eager = [check for check in routes.npu_checks() if "eager" in check.name]
    eager += [check for check in serving.npu_checks() if "eager" in check.name]
    eager = [check for check in eager if "triton" not in check.name]  # The whole check has them.
    results = filter(None, map(outcome.run, [*assumptions.checks(), *eager]))
    assert [result for result in results if result.status != outcome.OK] == []


def test_check_has_a_case_for_every_row_of_the_table_in_every_mode():
    tried = {check.name.partition(":")[0] for check in routes.npu_checks() if check.applies()}
    modes = ("eager", "torchair static", "torchair dynamic", "inductor")
    on_host = ("fused_documents", "fused_gathered")  # They plan from what the host reads.
    served = {**dict.fromkeys(on_host, modes[:1]), "triton": ("eager", "inductor")}
    assert tried == {
        *(f"{route.name}, {m}" for route in ROUTES["npu"] for m in served.get(route.name, modes)),
        *(f"{name}, trial" for name in (*on_host, "fused_alibi", "fused")),
    }


@pytest.mark.compiles
def test_the_whole_check_passes_on_the_simulator(monkeypatch):
    # Triton's interpreter takes minutes over its other rows, which the next test has.
    real = routes.npu_checks
    monkeypatch.setattr(routes, "npu_checks", lambda: [c for c in real() if not is_long(c)])
    text = invoke("doctor", "--check").stdout
    assert " ok, 0 failed, 0 not run" in text
    for route in ("fused_paged_mask", "triton"):
        assert f"{route}, aclgraph: a step on a paged cache" in text
    assert "triton, eager: D = 256 with Dv = 80" in text


def is_long(check):
    return check.name.startswith("triton") and "D = 256" not in check.name


@pytest.mark.compiles
@pytest.mark.long
def test_every_row_of_the_triton_route_holds_on_the_simulator():
    results = filter(None, map(outcome.run, filter(is_long, routes.npu_checks())))
    assert [result.status for result in results] == [outcome.OK] * 12


@pytest.fixture
def few_checks(monkeypatch):
    monkeypatch.setattr(routes, "cpu_checks", lambda no_compiler: [])
    monkeypatch.setattr(serving, "cpu_checks", lambda no_compiler: [])
    monkeypatch.setattr(serving, "npu_checks", list)
    monkeypatch.setattr(routes, "CASES", routes.CASES[:1])
    monkeypatch.setattr(routes, "PITFALLS", routes.PITFALLS[:1])
    monkeypatch.setattr(assumptions, "ASSUMPTIONS", assumptions.ASSUMPTIONS[:1])
    monkeypatch.setattr(assumptions, "OF_SEQUENCES", ())
    monkeypatch.setattr(routes, "_trial_checks", list)
    monkeypatch.setattr(routes, "FOR_TRITON", ())
    monkeypatch.setattr(routes, "ROUTES", {"npu": [r for r in ROUTES["npu"] if not r.switch]})


@pytest.mark.quick
@pytest.mark.compiles
def test_check_runs_each_route_in_each_mode_and_says_that_it_is_simulated(few_checks):
    text = words(invoke("doctor", "--check").stdout)
    for mode in ("eager", "torchair static", "torchair dynamic", "inductor"):
        for route in ("fused_band", "fused_strips", "portable"):
            assert f"{route}, {mode}: causal" in text
        assert f"fused, {mode}: D = 192 with Dv = 128" in text
    assert "21 ok, 0 failed, 0 not run. The NPU was SIMULATED" in text


def test_check_goes_on_after_a_failure_and_names_a_missing_compiler(
    few_checks, as_hardware, monkeypatch
):
    def refuse(self):
        raise RuntimeError("no such kernel")

    monkeypatch.setattr(routes, "_NPU_MODES", [("eager", False), ("inductor", False)])
    monkeypatch.setattr(fusion_attention.FusionAttention, "forward", refuse)
    text = words(invoke("doctor", "--check", status=1).stdout)
    assert "fused_band, eager: causal - ERROR RuntimeError: no such kernel" in text
    assert "inductor: causal - not run Inductor's compiler for Ascend is not installed" in text
    assert "4 ok, 5 failed, 4 not run. The NPU was hardware" in text


def adds_pse_after_the_scale(monkeypatch):
    def built(*operands, bias_is_scaled, **others):
        return DenseAttention(*operands, False, **others)

    monkeypatch.setattr(fusion_attention, "DenseAttention", built)


def orders_the_statistics_by_token(monkeypatch):
    built = functools.partial(fusion_ops.PackedAttention, softmax_layout="TND")
    monkeypatch.setattr(
        fusion_ops, "PackedAttention", lambda check, softmax_layout, **rest: built(check, **rest)
    )


def recomputes_attention_in(monkeypatch):
    usual = DenseAttention.backward
    monkeypatch.setattr(
        DenseAttention,
        "backward",
        lambda self, dy, out, *statistics: usual(self, dy, self.forward().out, *statistics),
    )


def lets_an_empty_row_spoil_its_head(monkeypatch):
    usual = DenseAttention.forward

    def forward(self, sink=None):
        result = usual(self, sink)
        result.out[result.empty.any(-1)] = torch.nan
        return result

    monkeypatch.setattr(DenseAttention, "forward", forward)


@pytest.mark.parametrize(
    ("deviate", "assumption"),
    [
        (adds_pse_after_the_scale, "added before the scale"),
        (orders_the_statistics_by_token, "[N,L,8] for each sequence"),
        (recomputes_attention_in, "attention_in is used as given"),
        (lets_an_empty_row_spoil_its_head, "inner_precise=2 an empty row harms no other"),
    ],
)
def test_a_chip_that_breaks_an_assumption_fails_that_row(deviate, assumption, monkeypatch):
    deviate(monkeypatch)
    for part, status in ((assumption, outcome.MISMATCH), ("exist, in float16", outcome.OK)):
        results = [outcome.run(check) for check in assumptions.checks() if part in check.name]
        assert {result.status for result in results} == {status}

import csv
import functools
import json
import sys

import pytest
import torch
from click.testing import CliRunner
from harness import run

from torch_npu_ext.bench import timing
from torch_npu_ext.bench.attention import block_mask, engines, limits, report, suites
from torch_npu_ext.bench.attention import problem as bench
from torch_npu_ext.bench.output import as_text
from torch_npu_ext.bench.timing import Timing, time_interleaved
from torch_npu_ext.cli.main import main

SMALL = ["--length", "300", "--heads", "2", "--rounds", "2"]
COLUMNS_OF_FORMAT_1 = [
    "format_version",
    "variant",
    "phase",
    "implementation",
    "route",
    "median_ms",
    "lower_quartile_ms",
    "upper_quartile_ms",
    "error",
    "batch",
    "heads",
    "length",
    "head_dim",
    "dtype",
    "cpu",
    "instruction_set",
    "threads",
    "torch",
]
CPU_COLUMNS = [
    *("kv_heads", "queries", "matmul_gflop_per_s", "read_gb_per_s", "matmul_limit_ms"),
    *("memory_limit_ms", "suite", "peak_gflop_per_s", "peak_limit_ms", "form"),
]


@pytest.fixture(autouse=True)
def _brief(monkeypatch):
    monkeypatch.setattr(limits, "_MATMUL_SIDE", 32)
    monkeypatch.setattr(limits, "_READ_BYTES", 2 << 20)
    monkeypatch.setattr(limits, "_PEAK_TASKS_PER_THREAD", 1)
    monkeypatch.setattr(timing, "rest", lambda: None)
    monkeypatch.setattr(timing, "_SHORTEST_SAMPLE_S", 0)
    # torch's side is still traced, but Inductor would take half a minute to build it.
    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    yield
    limits.probes.cache_clear()
    limits._loops.cache_clear()


def invoke(*arguments, status=0):
    words = ["bench", "attention", *map(str, arguments)]
    result = CliRunner().invoke(main, words, catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def records(*arguments):
    return json.loads(invoke(*arguments, "--format", "json").stdout)


def columns(rows, *names):
    return [tuple(row[name] for name in names) for row in rows]


@pytest.mark.quick
@pytest.mark.compiles
@pytest.mark.usefixtures("with_engines")
def test_csv_has_all_implementations_and_the_limits(tmp_path):
    invoke(*SMALL, "--variant", "window", "--format", "csv", "--output", tmp_path / "out.csv")
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert list(rows[0]) == COLUMNS_OF_FORMAT_1 + CPU_COLUMNS
    everyone = ["npu_ext", "compiled_flex", "sdpa", "onnxruntime", "openvino"]
    assert [row["implementation"] for row in rows] == everyone
    pairs = sum(min(seen, 256) for seen in range(1, 301))
    for row in rows:
        lower, median, upper, error, flop_limit, flop_rate, read_limit, read_rate = (
            float(row[name])
            for name in (
                *("lower_quartile_ms", "median_ms", "upper_quartile_ms", "error"),
                *("matmul_limit_ms", "matmul_gflop_per_s", "memory_limit_ms", "read_gb_per_s"),
            )
        )
        assert 0 < lower <= median <= upper
        assert 0 < error < 1e-5
        assert flop_limit * flop_rate * 1e6 == pytest.approx(2 * pairs * 4 * 64, rel=2e-3)
        at_peak = float(row["peak_limit_ms"]) * float(row["peak_gflop_per_s"])
        assert at_peak * 1e6 == pytest.approx(2 * pairs * 4 * 64, rel=2e-3)
        assert read_limit * read_rate * 1e6 == pytest.approx(3 * 2 * 300 * 64 * 4, rel=2e-3)


@pytest.mark.processes
def test_the_peer_that_inductor_really_builds_is_right_too():
    command = (sys.executable, "-m", "torch_npu_ext", "bench", "attention", *SMALL)
    # torch's compiled flex needs Inductor's vectors, which the other tests go without.
    done = run(*command, "--variant", "window", "--format", "json", TORCHINDUCTOR_VEC_ISA_OK="1")
    errors = {row["implementation"]: row["error"] for row in json.loads(done.stdout)}
    assert 0 < errors["compiled_flex"] < 1e-5


def test_every_variant_trains():
    rows = records(*SMALL, "--phase", "forward_backward")
    ours, sdpa = (
        [row["variant"] for row in rows if row["implementation"] == name]
        for name in ("npu_ext", "sdpa")
    )
    assert ours == ["full", "causal", "window", "documents", "prefix", "alibi", "softcap"]
    assert sdpa == ours[:-1]


def test_the_last_queries_of_grouped_heads():
    shape = ("--heads", 4, "--kv-heads", 2, "--length", 40, "--queries", 3)
    rows = records(*shape, "--variant", "full", "--peer", "sdpa", "--rounds", 1)
    assert columns(rows, "heads", "kv_heads", "length", "queries") == [(4, 2, 40, 3)] * 2
    flop, _ = bench.Problem("causal", bench.Setup(1, 1, 40, 8, queries=3)).work()
    assert flop == (38 + 39 + 40) * 4 * 8


def test_ours_is_its_own_peer_on_one_thread_and_at_a_tenth_of_the_length(monkeypatch):
    seen = set()

    def noting(query, *arguments, attend=bench.flex_attention):
        seen.add((torch.get_num_threads(), query.shape[2]))
        return attend(query, *arguments)

    monkeypatch.setattr(bench, "flex_attention", noting)
    peers = ("--peer", "one_thread", "--peer", "tenth_length")
    rows = records(*SMALL, "--variant", "window", "--threads", 2, *peers)
    assert columns(rows, "threads", "length") == [(2, 300), (1, 300), (2, 30)]
    assert seen == {(2, 300), (1, 300), (2, 30)}


@pytest.mark.parametrize("max_scores", [bench._MAX_REFERENCE_SCORES, 6000])
def test_a_wrong_result_is_not_timed(monkeypatch, max_scores):
    def spoils_the_last_row(*arguments, attend=bench.flex_attention):
        return attend(*arguments).index_fill(2, torch.tensor(299), 1.0)

    monkeypatch.setattr(bench, "_MAX_REFERENCE_SCORES", max_scores)
    options = (*SMALL, "--variant", "full", "--peer", "sdpa")
    invoke(*options)
    monkeypatch.setattr(bench, "flex_attention", spoils_the_last_row)
    result = invoke(*options, status=1)
    assert "npu_ext is off by" in result.stderr
    assert result.stdout == ""


def test_block_masks_are_checked_and_timed(monkeypatch):
    monkeypatch.setattr(block_mask, "compiled", lambda function: function)
    options = ("--length", 300, "--rounds", 1, "--phase", "block_mask")
    assert columns(records(*options), "variant", "implementation") == [
        (variant, name)
        for variant in ("causal", "window", "documents", "prefix")
        for name in ("npu_ext", "compiled_flex")
    ]
    create = block_mask.create_block_mask
    monkeypatch.setattr(
        block_mask, "create_block_mask", lambda _, *sizes: create(lambda b, h, i, j: i < j, *sizes)
    )
    assert "npu_ext lists the wrong blocks" in invoke(*options, status=1).stderr


def test_a_model_is_timed_in_prefill_and_decoding(tmp_path):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1}
    config = LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    LlamaForCausalLM(config).save_pretrained(tmp_path / "model")
    options = ("--phase", "model", "--length", 20, "--rounds", 1, "--model")
    rows = records(*options, tmp_path / "model")
    assert columns(rows, "phase", "queries", "implementation", "kv_heads", "head_dim") == [
        (*step, name, 2, 8)
        for step in (("prefill", 20), ("decode", 1))
        for name in ("npu_ext", "sdpa")
    ]
    assert "cannot load --model" in invoke(*options, tmp_path, status=1).stderr


def test_suites_give_a_table_each_and_the_first_is_drawn(monkeypatch, tmp_path):
    cases = [suites.Case("full", bench.Setup(heads=2, length=length)) for length in (8, 16)]
    monkeypatch.setitem(suites.SUITES, "sizes", cases)
    monkeypatch.setitem(suites.SUITES, "short", cases[:1])
    options = ("--suite", "sizes", "--suite", "short", "--peer", "sdpa", "--rounds", 1)
    text = invoke(*options, "--format", "markdown", "--chart", tmp_path / "chart.svg").stdout
    cells = [line.split("|")[1].strip() for line in text.splitlines() if line.startswith("| ")]
    assert cells == ["variant", "full S8", "full S16", "variant", "full", "geomean"]
    for label in (">S16<", ">sdpa<", ">at peak<"):
        assert label in (tmp_path / "chart.svg").read_text()
    assert invoke(*options).stdout.count("GFLOP/s") == 2
    assert [row["suite"] for row in records(*options)] == ["sizes"] * 4 + ["short"] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--suite short --length 8", "--length does not go with --suite"),
        ("--device npu --queries 1", "--queries does not go with --device npu"),
        ("--device npu --format markdown", "has no --format markdown"),
        ("--device npu --phase model", "only runs on the CPU"),
        ("--phase model --heads 2", "--heads does not go with --phase model"),
        ("--model folder", "Add --phase model"),
        ("--kv-heads 3", "Use a divisor of 8"),
        ("--length 8 --queries 9", "Use at most 8"),
        ("--phase block_mask --variant alibi", "alibi has no mask"),
        ("--phase forward_backward --peer compiled_flex", "cannot run forward_backward"),
        ("--phase forward_backward --peer openvino", "cannot run forward_backward"),
        ("--peer onnxruntime --dtype bfloat16", "onnxruntime has no attention in bfloat16"),
        ("--peer openvino --variant softcap", "--peer openvino cannot run softcap"),
        ("--chart chart.txt", "end the name with"),
    ],
)
def test_options_that_cannot_be_met_are_refused(options, message):
    assert message in invoke(*options.split(), status=2).stderr


@pytest.mark.usefixtures("with_engines")
def test_an_engine_that_cannot_run_is_left_out_unless_it_is_asked_for(monkeypatch):
    def peers(variant, dtype="float32"):
        problem = bench.Problem(variant, bench.Setup(dtype=dtype, length=8))
        return [name for name in engines.ENGINES if problem.can_run(name)]

    assert (peers("softcap"), peers("full", "bfloat16")) == ([], ["openvino"])
    monkeypatch.setattr(engines, "find_spec", lambda name: None if name == "openvino" else name)
    case = suites.Case("full", bench.Setup(heads=2, length=8), peers=tuple(engines.ENGINES))
    monkeypatch.setitem(suites.SUITES, "short", [case])
    rows = records("--suite", "short", "--rounds", 1)
    assert [row["implementation"] for row in rows] == ["npu_ext", "onnxruntime"]
    refusal = invoke("--suite", "short", "--peer", "openvino", status=2).stderr
    assert "--peer openvino needs the package openvino" in refusal


def test_without_a_compiler_the_peak_is_empty_and_the_output_says_why(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    limits._loops.cache_clear()
    options = ("--length", 9, "--variant", "full", "--rounds", 1)
    assert "both sides need a C++ compiler" in invoke(*options, status=1).stderr
    with pytest.warns(UserWarning, match="compiler"):
        result = invoke(*options, "--peer", "sdpa", "--format", "json")
    assert "The peak is left empty: it takes a C++ compiler, but CXX is" in result.stderr
    ours = json.loads(result.stdout)[0]
    assert columns([ours], "route", "peak_gflop_per_s", "peak_limit_ms") == [
        ("portable", None, None)
    ]
    assert ours["matmul_limit_ms"] > 0 < ours["memory_limit_ms"]
    table = invoke(*options, "--peer", "sdpa", "--format", "markdown").stdout
    assert "an unmeasured peak" in table
    assert "| - |" in table


@pytest.mark.compiles
@pytest.mark.usefixtures("with_engines")
def test_every_target_runs_with_its_peers(monkeypatch):
    cases = suites.SUITES["targets"]
    small = [
        case._replace(setup=case.setup._replace(length=min(case.setup.length, 300)))
        for case in cases
    ]
    monkeypatch.setitem(suites.SUITES, "targets", small)
    monkeypatch.setattr(bench, "compiled", lambda _: bench.flex_attention)
    rows = records("--suite", "targets", "--rounds", 1)
    names = [row["implementation"] for row in rows]
    counts = [names.count(n) for n in ("npu_ext", "sdpa", "openvino", "onnxruntime")]
    assert counts == [14, 14, 13, 12]  # No engine trains, and only one has bfloat16.
    assert rows[names.index("compiled_flex")]["variant"] == "window"


def test_microseconds_keep_their_digits_and_the_share_is_of_the_peak():
    rates = limits.Limits(100, 10, 0.003, 0.001, 300, 0.002)
    time = Timing(0.00412345, 0.0041, 0.0042)
    measured = [
        bench.Measurement("full", "forward", "npu_ext", bench.Setup(), 1, time, 0, "", rates)
    ]
    text = report.as_markdown(measured)
    assert "300 GFLOP/s" in text
    assert "| full | 0.00412 ±0.00005 | 49% | 24% |" in text
    assert report.records(measured, "")[0]["median_ms"] == 0.004123


def test_peers_take_turns():
    order = []
    timings = time_interleaved({name: lambda name=name: order.append(name) for name in "ab"}, 4)
    turns = [
        name for name, before in zip(order[2:], [None, *order[2:]], strict=False) if name != before
    ]
    assert turns == list("ababa")
    assert set(timings) == {"a", "b"}
    assert Timing.of([0.001, 0.002, 0.003, 0.004, 0.1]) == pytest.approx((3, 2, 4))


@pytest.mark.parametrize("name", ["=1+1", "+a", "-a", " @SUM(A1)", "\t=a", "\r=a"])
def test_no_text_becomes_a_formula_and_numbers_stay_numbers(name):
    text = as_text([{"model": name, "change": -1.5, "count": -2, "none": None}], "csv")
    ((model, *others),) = list(csv.reader(text.splitlines()))[1:]
    assert model == "'" + name.replace("\r", " ")
    assert others == ["-1.5", "-2", ""]

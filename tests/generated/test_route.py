"""When the triton route is taken, what it refuses, and how it steps aside."""

import collections
import importlib
import re
import sys
import warnings
from pathlib import Path

import pytest
import torch
import varlen_oracle as varlen
from harness import (
    GE,
    NPU,
    TRITON,
    assert_close,
    causal,
    check,
    make_qkv,
    may_take_portable,
    moved,
    routes_taken,
    run_python,
)
from oracle import reference
from transformers import AutoConfig, AutoModelForCausalLM
from triton_variants import soft_cap

import torch_npu_ext as ext
from torch_npu_ext import sim
from torch_npu_ext.jit import cache
from torch_npu_ext.npu.generated import first_use
from torch_npu_ext.npu.routes import portable
from torch_npu_ext.ops.attention.routes import RouteRefused
from torch_npu_ext.triton import launch
from torch_npu_ext.triton.spec import FORWARD, GRAD_KEYS, GRAD_QUERY, ROW_TERMS

learned, doubles = torch.zeros(8, requires_grad=True), torch.zeros(8, dtype=torch.float64)


@pytest.fixture(autouse=True)
def _new_process(monkeypatch):
    monkeypatch.setattr(first_use, "_comparisons", collections.Counter())
    monkeypatch.setattr(first_use, "_failures", {})
    monkeypatch.setattr(launch, "_too_large", {})


@pytest.fixture
def switched_on(monkeypatch):
    monkeypatch.setenv("TORCH_NPU_EXT_TRITON", "1")


@pytest.mark.simulator
def test_gemma_2_takes_a_training_step_in_one_launch_forward_and_three_backward(npu, switched_on):
    ext.register_transformers()
    sizes = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 32, "head_dim": 16}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 2}
    capped = {"attn_logit_softcapping": 0.5, "query_pre_attn_scalar": 1, "initializer_range": 0.2}
    config = AutoConfig.for_model("gemma2", **sizes, **heads, **capped, sliding_window=20)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    tokens, mask = torch.randint(1, 99, (2, 70)), torch.arange(70) < torch.tensor([[70], [55]])
    batch = {"input_ids": tokens, "attention_mask": mask, "labels": tokens.masked_fill(~mask, -100)}
    expected = model(**batch).loss
    gradients = torch.autograd.grad(expected, list(model.parameters()))

    model.to(npu).set_attn_implementation("npu_ext")
    with sim.counters() as forward:
        loss = model(**moved(batch, npu)).loss
    with sim.counters() as backward:
        loss.backward()
    assert_close(loss.cpu(), expected)
    for parameter, right in zip(model.parameters(), gradients, strict=True):
        assert_close(parameter.grad.cpu(), right)
    for counted, kernels in ((forward, [FORWARD]), (backward, [ROW_TERMS, GRAD_QUERY, GRAD_KEYS])):
        launched = {name: n for name, n in counted.launches.items() if "attention" in name}
        assert launched == {f"triton::{name}": 2 for name in kernels}


def test_it_is_off_unless_asked_for_and_the_warning_says_how():
    with pytest.warns(UserWarning, match="portable.*TORCH_NPU_EXT_TRITON=1 tries the triton route"):
        NPU.attention()(*make_qkv(), soft_cap)
    assert "triton" not in [each.route for each in NPU.explain(*make_qkv(), soft_cap).declined]
    with pytest.warns(UserWarning, match=r"needs a gradient.*'portable'}\.$"):
        NPU.attention()(*make_qkv(), lambda s, b, h, i, j: s + learned[j])


def test_the_switch_takes_only_what_portable_would_get(switched_on):
    with routes_taken() as taken:
        check(NPU.attention(), make_qkv(), soft_cap)
        check(NPU.attention(), make_qkv(), None, causal)
    assert taken.forward == taken.backward == ["triton", "fused_band"]
    assert GE.explain(*make_qkv(), soft_cap).route == "portable"


@may_take_portable
@pytest.mark.parametrize(
    ("sizes", "score_mod", "cause", "words"),
    [
        ({"dtype": torch.float64}, soft_cap, "dtype", "float64"),
        ({}, lambda s, b, h, i, j: s.tanh() + doubles[j], "dtype", "float64"),
        ({"value_depth": 257}, soft_cap, "size", "between 1 and 256"),
        ({}, lambda s, b, h, i, j: s.tanh() + (i << 30) % 3, "integers", r"below 2\*\*24"),
        ({}, lambda s, b, h, i, j: s + learned[j], "learned", "needs a gradient"),
    ],
)
def test_obstacles_are_named(switched_on, sizes, score_mod, cause, words):
    qkv = make_qkv(**sizes)
    assert NPU.explain(*qkv, score_mod).declined[-1][:2] == ("triton", cause)
    with pytest.raises(RouteRefused, match=f"'triton', which cannot serve this call: .*{words}"):
        TRITON.attention()(*qkv, score_mod)
    check(NPU.attention(), qkv, score_mod)


def test_the_cpu_torchair_and_a_server_that_may_not_build_refuse_it(monkeypatch):
    with pytest.raises(RouteRefused, match="the tensors are on cpu"):
        ext.flex_attention(*make_qkv(), kernel_options={"route": "triton"})
    with pytest.raises(RouteRefused, match="a GE graph cannot hold a Triton kernel"):
        GE._replace(route="triton").explain(*make_qkv())
    monkeypatch.setenv("TORCH_NPU_EXT_NO_BUILD", "1")
    with pytest.raises(RouteRefused, match="TORCH_NPU_EXT_NO_BUILD=1 forbids"):
        TRITON.attention()(*make_qkv())


def test_without_triton_asking_for_it_says_what_to_install(switched_on, monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with pytest.raises(RouteRefused, match="pip install triton-ascend"):
        TRITON.attention()(*make_qkv(), soft_cap)
    with pytest.warns(UserWarning, match="portable route, because Triton is not installed"):
        check(NPU.attention(), make_qkv(), soft_cap)


@pytest.mark.simulator
@pytest.mark.processes
def test_nothing_else_imports_triton():
    run_python(
        """
        import sys
        import torch_npu_ext as ext
        assert not {"triton", "jinja2"} & set(sys.modules)
        from torch_npu_ext import sim
        sys.modules["triton"] = None  # torch_npu looks for it.
        sim.enable()
        del sys.modules["triton"]
        import torch
        x = torch.randn(1, 1, 8, 16, device="npu")
        ext.flex_attention(x, x, x, lambda s, b, h, i, j: s.tanh())
        assert "triton" not in sys.modules
        """
    )


def source_of(explained):
    return Path(re.search(r"kernels in (.*)", explained.reason)[1])


def test_the_source_is_kept_in_the_cache_and_holds_nothing_of_the_users(monkeypatch, tmp_path):
    def secret_mod(secret_score, b, h, i, j):
        return secret_score * 1.2345 + (i > 54321)

    monkeypatch.setenv("TORCH_NPU_EXT_CACHE_DIR", str(tmp_path))
    file = source_of(TRITON.explain(*make_qkv(), secret_mod))
    text = file.read_text()
    assert f"def {FORWARD}(" in text
    assert not re.search("secret|2345|54321|atomic", text)
    file.write_text(text[:100])
    assert source_of(TRITON.explain(*make_qkv(), secret_mod)).read_text() == text
    assert file in cache.entry_files(tmp_path / "kernels")
    cache.clear(tmp_path / "kernels")
    assert not file.exists()


def test_a_cache_that_others_can_write_to_is_not_used(monkeypatch, tmp_path):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "kernels").chmod(0o777)
    monkeypatch.setenv("TORCH_NPU_EXT_CACHE_DIR", str(tmp_path))
    with pytest.warns(UserWarning, match="other users can write to it"):
        file = source_of(TRITON.explain(*make_qkv()))
    assert file.exists()
    assert tmp_path not in file.parents


@pytest.fixture
def launches(monkeypatch):
    """Calls `launches.before` and `launches.after` with each kernel's name and arguments."""
    executor = importlib.import_module("triton.runtime.interpreter").GridExecutor
    real = executor.__call__

    def call(self, **arguments):
        call.before(self.fn.__name__, arguments)
        real(self, **arguments)
        call.after(self.fn.__name__, arguments)

    call.before = call.after = lambda name, arguments: None
    monkeypatch.setattr(executor, "__call__", call)
    return call


def spoil(launches, kernel, result, factor=1.5):
    launches.after = lambda name, arguments: name == kernel and arguments[result].mul_(factor)


def check_either(function, mode):
    if function == "flex":
        check(mode.attention(), make_qkv(heads=1), soft_cap)
    else:
        batch = varlen.packed([0, 5, 9, 3], heads=1, kv_heads=1)
        varlen.check(varlen.attention(mode), batch, score_mod=soft_cap)


def check_twice(function):
    check_either(function, NPU)
    check_either(function, NPU)


def our_warnings(caught):
    return [str(each.message) for each in caught if "not taking" in str(each.message)]


@pytest.mark.simulator
@may_take_portable
@pytest.mark.parametrize("function", ["flex", "varlen"])
@pytest.mark.parametrize(
    ("kernel", "result", "name"),
    [
        (FORWARD, "out", "output"),
        (FORWARD, "lse", "lse"),
        (ROW_TERMS, "inverse_sum", "query's gradient"),
        (GRAD_QUERY, "grad_query", "query's gradient"),
        (GRAD_KEYS, "grad_key", "key's gradient"),
        (GRAD_KEYS, "grad_value", "value's gradient"),
    ],
)
def test_a_wrong_build_steps_aside_or_raises(switched_on, launches, function, kernel, result, name):
    spoil(launches, kernel, result)
    with pytest.warns(UserWarning, match="not taking triton") as caught, routes_taken() as taken:
        check_twice(function)
    (message,) = our_warnings(caught)
    assert f"the {name} of its kernel differs" in message
    assert taken.forward[1] == "portable"
    first_use._failures.clear()
    with pytest.raises(RuntimeError, match=f"forced, but on this device the {name}"):
        check_either(function, TRITON)


@pytest.mark.simulator
def test_a_build_is_compared_once_but_not_on_zeros(launches, monkeypatch):
    strips, real = [], portable.attend
    monkeypatch.setattr(portable, "attend", lambda *args: strips.append(args[1]) or real(*args))
    query, key, value = make_qkv(100, 9, heads=1, grad=False)
    for each in (query * 0, query, query):
        TRITON.attention()(each, key, value, soft_cap)
    assert [strip.shape for strip in strips] == [(80, 9)] * 2


@pytest.mark.simulator
def test_an_overflow_in_float16_is_not_taken_for_a_wrong_build_but_any_other_nan_is(launches):
    qkv = make_qkv(dtype=torch.float16)
    spoil(launches, GRAD_QUERY, "grad_query", torch.nan)
    out = TRITON.attention()(*qkv, soft_cap)
    assert torch.autograd.grad(out, qkv, torch.full_like(out, 999))[0].isfinite().all()
    with pytest.raises(RuntimeError, match="query's gradient of its kernel differs"):
        check(TRITON.attention(), qkv, soft_cap)


def test_tiny_gradients_in_float16_are_not_taken_for_a_wrong_build():
    qkv = make_qkv(130, heads=1, depth=64, dtype=torch.float16)
    upstream = torch.randn_like(qkv[0]) * 3e-5
    ours = torch.autograd.grad(TRITON.attention()(*qkv, soft_cap), qkv, upstream)
    right = torch.autograd.grad(reference(*qkv, soft_cap)[0], qkv, upstream.double())
    for mine, exact in zip(ours, right, strict=True):
        assert (mine - exact).abs().max() < 0.02 * exact.abs().max()


@pytest.mark.simulator
@pytest.mark.parametrize(("kernel", "result"), [(GRAD_QUERY, "query"), (GRAD_KEYS, "key")])
def test_neither_padding_nor_a_call_on_nan_lets_a_wrong_build_pass(launches, kernel, result):
    def step(upstream):
        out = TRITON.attention()(*qkv, soft_cap, mask_mod=lambda b, h, i, j: (i >= j) & (j < 30))
        torch.autograd.grad(out, qkv, upstream)

    qkv = make_qkv(120, heads=1)
    spoil(launches, kernel, f"grad_{result}")
    step(torch.full_like(qkv[0], torch.nan))
    with pytest.raises(RuntimeError, match=f"{result}'s gradient of its kernel differs"):
        step(torch.randn_like(qkv[0]) * (torch.arange(120) < 30)[:, None])


def test_gradients_that_cancel_are_not_taken_for_a_wrong_build(npu):
    qkv = [(30 * t.detach()).to(npu).requires_grad_() for t in make_qkv(9, 1, depth=128)]
    out = ext.flex_attention(*qkv, kernel_options={"route": "triton"})
    assert torch.autograd.grad(out, qkv, torch.randn_like(out))[0].abs().max() < 0.01


def failing(message, unless=lambda arguments: False):
    def before(name, arguments):
        if not unless(arguments):
            raise importlib.import_module("triton").TritonError(message)

    return before


@pytest.mark.simulator
@may_take_portable
@pytest.mark.parametrize(
    ("message", "reason"),
    [("no such op", "Triton raised .*no such op"), ("ub overflow", "even with the smallest tiles")],
)
def test_a_failed_build_steps_aside_or_raises(switched_on, launches, message, reason):
    launches.before = failing(message)
    with pytest.warns(UserWarning, match=f"not taking triton, because .*{reason}") as caught:
        check_twice("flex")
    assert len(our_warnings(caught)) == 1
    first_use._failures.clear()
    with pytest.raises(RuntimeError, match=f"forced, but .*{reason}"):
        check_either("flex", TRITON)


@pytest.mark.simulator
@pytest.mark.parametrize("block_size", [None, 64, 24])
def test_tiles_shrink_after_an_overflow_and_stay_so(launches, block_size):
    def fits(arguments):
        tried.append((arguments["ROWS"], arguments["KEYS"]))
        return tried[-1] == (16, 32)

    def mask_mod(b, h, i, j):
        return (i + j) % 3 > 0 if block_size else i >= j

    tried, launches.before = [], failing("error: ub overflow, requires 9 bits", fits)
    lists = block_size and ext.create_block_mask(
        mask_mod, 1, 1, 20, 70, "cpu", BLOCK_SIZE=block_size
    )
    masking = {"block_mask": lists} if lists else {}
    for _ in range(2):
        check(TRITON.attention(), make_qkv(20, 70, heads=1), soft_cap, mask_mod, **masking)
    assert tried == [(64, 64), (32, 64), (32, 32), (16, 32)] * 4 + [(16, 32)] * 4


@pytest.mark.simulator
def test_a_capture_takes_no_kernel_that_was_never_compared(npu, switched_on):
    qkv = moved(make_qkv(grad=False), npu)
    for has_warmed_up in (False, True):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with torch.npu.graph(graph := torch.npu.NPUGraph()):
                out = ext.flex_attention(*qkv, soft_cap)
        with sim.counters() as counted:
            graph.replay()
        assert counted.launches[f"triton::{FORWARD}"] == has_warmed_up != len(our_warnings(caught))
        assert_close(out.cpu(), ext.flex_attention(*qkv, soft_cap).cpu())

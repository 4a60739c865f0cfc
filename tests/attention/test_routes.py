"""The table of routes: forcing each row, what `explain` says in each mode, and the warning."""

import warnings

import pytest
import torch
from harness import (
    GE,
    INDUCTOR,
    NPU,
    NPU_INDUCTOR,
    ROOT,
    Mode,
    causal,
    check,
    in_modes,
    make_qkv,
    may_take_portable,
    routes_taken,
)

import torch_npu_ext as ext
from torch_npu_ext import sim
from torch_npu_ext.meta.attention.routes import Obstacle, Plan
from torch_npu_ext.ops.attention import routes
from torch_npu_ext.ops.attention.routes import ROUTES

EAGER = Mode()
HALF = torch.float16
ids, slopes, start = torch.arange(300) // 70, torch.tensor([0.5, 0.25]), torch.tensor(0)
table = torch.zeros(300, requires_grad=True)


def documents(b, h, i, j):
    return (ids[i] == ids[j]) & (i >= j)


def soft_cap(s, b, h, i, j):
    return 30 * torch.tanh(s / 30)


def python_mod(s, b, h, i, j):
    return s + torch.stack([i, j]).amax() / 300


# The rows of the table in docs/npu.md: the arguments of make_qkv, and those of the call.
VARIANTS = {
    "No mask": ({}, {}),
    "Causal, or a window": ({}, {"mask_mod": lambda b, h, i, j: (i >= j) & (i - j < 50)}),
    "Prefix-LM": ({}, {"mask_mod": lambda b, h, i, j: (i >= j) | (j < 50)}),
    "Causal, with an offset in a tensor": ({}, {"mask_mod": lambda b, h, i, j: i + start >= j}),
    "Documents, or padding": ({}, {"mask_mod": documents}),
    "Any other mask": ({}, {"mask_mod": lambda b, h, i, j: (i + j) % 3 > 0}),
    "Decoding one query": ({"length": 1, "grad": False}, {"mask_mod": lambda b, h, i, j: j < 99}),
    "ALiBi": (
        {},
        {"score_mod": lambda s, b, h, i, j: s + slopes[h] * (j - i).abs().neg()},
    ),
    "Another fixed bias": ({}, {"score_mod": lambda s, b, h, i, j: s + slopes[h] * (j % 3)}),
    "A learned bias": ({}, {"score_mod": lambda s, b, h, i, j: s + table[j]}),
    "Soft-capping": ({}, {"score_mod": soft_cap, "mask_mod": causal}),
    "Causal, in float32": ({"dtype": torch.float32}, {"mask_mod": causal}),
    "Causal, in float64": ({"dtype": torch.float64}, {"mask_mod": causal}),
}
COLUMNS = (EAGER, NPU, NPU_INDUCTOR, GE)
DEEPEST = ({"length": 20, "kv_length": 20, "depth": 512}, {"mask_mod": causal})


def inputs(sizes):
    return make_qkv(**{"length": 300, "kv_length": 300, "dtype": HALF, **sizes})


def documented_routes(variant):
    lines = (ROOT / "docs" / "npu.md").read_text().splitlines()
    (row,) = [line for line in lines if line.startswith(f"| {variant} |")]
    cells = [cell.strip(" `") for cell in row.split("|")[2:-1]]
    return dict(zip(COLUMNS, cells, strict=True))


@may_take_portable
@in_modes(*COLUMNS)
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_call_and_explain_take_the_route_that_the_manual_gives(mode, variant):
    sizes, mods = VARIANTS[variant]
    qkv, expected = inputs(sizes), documented_routes(variant)[mode]
    assert mode.explain(*qkv, **mods).exact_route == expected
    with routes_taken() as taken:
        check(mode.attention(), qkv, **mods)
    assert taken.forward == [expected]
    assert taken.backward == [expected] * qkv[0].requires_grad


@pytest.mark.npu
@pytest.mark.parametrize("variant", VARIANTS)
def test_explain_answers_for_each_graph_mode_without_compiling(variant):
    sizes, mods = VARIANTS[variant]
    explained = {mode: mode.explain(*inputs(sizes), **mods).exact_route for mode in COLUMNS}
    assert explained == documented_routes(variant)


@pytest.mark.simulator
@in_modes(NPU, NPU_INDUCTOR, GE)
@pytest.mark.parametrize("variant", list(VARIANTS)[:7])
def test_explain_counts_the_pairs_that_the_vendors_ops_compute(mode, variant):
    sizes, mods = VARIANTS[variant]
    qkv = inputs(sizes)
    with sim.counters() as counted:
        mode.attention()(*qkv, **mods)
    total = 2 * qkv[0].shape[2] * 300
    assert mode.explain(*qkv, **mods).computed_share == counted.score_pairs / total


def every_row(*modes):
    return in_modes(*(m._replace(route=route.name) for m in modes for route in ROUTES[m.device]))


@every_row(EAGER, NPU, GE)
def test_a_forced_route_either_refuses_forward_or_serves_both_directions(mode):
    served = 0
    for sizes, mods in (*VARIANTS.values(), DEEPEST):
        torch.compiler.reset()
        # Triton's interpreter takes seconds at the usual length.
        qkv = inputs({"length": 70, "kv_length": 70} | sizes if mode.route == "triton" else sizes)
        try:
            mode.explain(*qkv, **mods)
        except routes.RouteRefused:
            # Dynamo wraps what a converter raises in a RuntimeError.
            with pytest.raises((ValueError, RuntimeError), match=f"'{mode.route}', which cannot"):
                mode.attention()(*qkv, **mods)
            continue
        with routes_taken() as taken:
            check(mode.attention(), qkv, **mods)
        assert {*taken.forward, *taken.backward} == {mode.route}
        served += 1
    # Two of these plan from what the host reads, and GE cannot hold the third.
    eager_only = ("fused_documents", "fused_gathered", "triton")
    assert bool(served) != (mode.backend is not None and mode.route in eager_only)


@pytest.mark.npu
@pytest.mark.parametrize("route", [route.name for route in ROUTES["npu"]])
def test_every_route_that_can_serve_a_call_can_be_forced_onto_it(route):
    variant = {"fused_documents": "Documents, or padding", "fused_alibi": "ALiBi"}
    sizes, mods = VARIANTS[variant.get(route, "Decoding one query")]
    if route == "fused_band":
        mods = {}
    with routes_taken() as taken:
        check(NPU._replace(route=route).attention(), inputs(sizes), **mods)
    assert taken.forward == [route]


@in_modes(NPU, GE, NPU_INDUCTOR)
@pytest.mark.parametrize("value_depth", [496, 497, 512])
def test_the_deepest_values_get_their_gradient_through_lse_on_the_fused_route(mode, value_depth):
    qkv = make_qkv(depth=64, value_depth=value_depth, dtype=HALF)
    check(mode._replace(route="fused").attention(), qkv, None, lambda b, h, i, j: i > j)


@pytest.mark.quick
@in_modes(EAGER, NPU, GE)
@pytest.mark.parametrize("empty", ["batch", "length", "kv_length"])
def test_an_empty_call_gets_one_answer_from_the_op_the_converter_and_explain(mode, empty):
    """Nothing runs, so even float64 and a soft cap are no obstacle, and nothing warns."""
    qkv = make_qkv(**{"length": 8, "kv_length": 8, "dtype": torch.float64, empty: 0})
    own = {"auto": "portable", **{route.name: route.name for route in ROUTES[mode.device]}}
    for requested, expected in own.items():
        torch.compiler.reset()
        forced = mode._replace(route=requested)
        explained = forced.explain(*qkv, soft_cap)
        with routes_taken() as taken:
            out = forced.attention()(*qkv, soft_cap)
            gradients = torch.autograd.grad(out.sum(), qkv)
        assert {explained.exact_route, *taken.forward, *taken.backward} == {expected}
        assert (explained.computed_share, explained.declined) == (0, ())
        assert not any(tensor.any() for tensor in (out, *gradients))
    foreign = "cpp" if mode.device == "npu" else "fused"
    for requested, message in ((foreign, "the tensors are on"), ("gpu", "Choose one of")):
        forced = mode._replace(route=requested)
        for function in (forced.explain, forced.attention()):
            with pytest.raises((ValueError, RuntimeError), match=message):
                function(*qkv)


@in_modes(EAGER, NPU)
def test_an_empty_call_with_a_python_mod_gets_that_answer_too(mode):
    qkv, route = make_qkv(0, 8), ROUTES[mode.device][0].name
    assert mode._replace(route=route).explain(*qkv, python_mod).exact_route == route
    assert mode._replace(route=route).attention()(*qkv, python_mod).shape == (1, 2, 0, 16)


def causes(explained):
    return {declined.route: declined.cause for declined in explained.declined}


@pytest.mark.npu
def test_explain_lists_why_each_cheaper_route_declined():
    qkv = inputs({"grad": False})
    explained = NPU.explain(*qkv, **VARIANTS["Any other mask"][1])
    assert (explained.route, explained.exact_route) == ("fused", "fused_strips")
    assert causes(explained) == {
        "fused_decode": "queries",
        "fused_band": "mask",
        "fused_documents": "mask",
        "fused_alibi": "bias",
        "fused_gathered": "price",
    }
    lines = str(explained).splitlines()
    assert lines[1:] == [f"  not {each.route}: {each.reason}" for each in explained.declined]
    assert causes(GE.explain(*inputs({"dtype": torch.float32}))) == {
        "fused_decode": "row_max",
        **{route.name: "dtype" for route in ROUTES["npu"][1:] if route.family == "fused"},
    }


def test_explain_takes_a_mode_on_the_cpu_too():
    qkv = make_qkv(300)
    assert INDUCTOR.explain(*qkv, mask_mod=causal) == EAGER.explain(*qkv, mask_mod=causal)
    in_eager, in_graph = (m.explain(*qkv, python_mod, mask_mod=causal) for m in (EAGER, INDUCTOR))
    assert causes(in_eager) == causes(in_graph) == {"cpp": "python_mod"}
    assert in_eager.computed_share < in_graph.computed_share == 1
    with pytest.raises(
        ValueError, match=r"'torchair', which compiles for the NPU.*query is on cpu"
    ):
        ext.explain(*qkv, mode="torchair")
    with pytest.raises(ValueError, match=r"mode is 'ge'. Choose one of 'eager', 'torchair'"):
        ext.explain(*qkv, mode="ge")


@pytest.mark.npu
def test_explain_says_that_torchair_cannot_compile_a_python_mod():
    with pytest.raises(ValueError, match=r"score_mod uses stack.*torchair cannot compile"):
        GE.explain(*make_qkv(), python_mod)


@pytest.mark.quick
@in_modes(NPU, GE, NPU_INDUCTOR)
def test_the_npu_warns_once_of_the_portable_route_with_the_reason_and_the_way_out(mode):
    (declined,) = mode.explain(*make_qkv(dtype=HALF), soft_cap).declined[-1:]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for length in (8, 9):
            check(mode.attention(), make_qkv(length, dtype=HALF), soft_cap)
    (message,) = [str(w.message) for w in caught if str(w.message).startswith("flex_attention")]
    assert declined.cause == "nonlinear"
    assert f"{declined.reason}. {declined.way_out}" in message


@pytest.mark.npu
@pytest.mark.compiles
@pytest.mark.quick
def test_on_the_npu_the_readmes_first_example_warns_and_its_second_is_fused():
    blocks = (ROOT / "README.md").read_text().split("```python\n")[1:]
    (first, second), names = (block.split("```")[0] for block in blocks), {}
    with pytest.warns(UserWarning, match="slower portable route"):
        exec(first.replace("2048, 64,", "300, 64, device='npu',"), names)
    with routes_taken() as taken:
        exec(second, names)
    assert taken.forward == ["fused_band"]


def test_a_new_row_is_tried_forced_and_explained_and_declines_features_that_it_does_not_list(
    monkeypatch,
):
    def plan(job):
        is_short = job.call.extents[2] <= 8
        return Plan("it is short") if is_short else Obstacle("size", "it is long", "Shorten it.")

    cpp, portable = ROUTES["cpu"]
    new = portable._replace(name="short", family="short", plan=plan, accepts=cpp.accepts)
    monkeypatch.setitem(ROUTES, "cpu", (new, cpp, portable))
    with routes_taken() as taken:
        for length in (8, 9):
            check(ext.flex_attention, make_qkv(length))
    assert taken.forward == taken.backward == ["short", "cpp"]
    assert causes(ext.explain(*make_qkv(9))) == {"short": "size"}
    assert causes(ext.explain(*make_qkv(), python_mod))["short"] == "python_mod"
    with pytest.raises(ValueError, match="'short', which cannot serve this call: it is long"):
        Mode("short").attention()(*make_qkv(9))


def test_the_manual_names_every_route():
    manual = (ROOT / "docs" / "api.md").read_text()
    assert [
        r.name for rows in ROUTES.values() for r in rows if f"| `{r.name}` |" not in manual
    ] == []

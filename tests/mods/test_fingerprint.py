"""A mod is recorded again unless it is proven to record the same. Nothing here builds a kernel."""

import functools
import gc
import math
import random
import types
import weakref

import pytest
import torch
from harness import causal
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.nn.attention.flex_attention import and_masks, noop_mask, or_masks
from torch.overrides import TorchFunctionMode

from torch_npu_ext.mods import tracer

CPU = torch.device("cpu")
WINDOW = 3


@pytest.fixture(autouse=True)
def runs(monkeypatch):
    """Has an entry for each time that a mod has run."""
    entries, real = [], tracer.run_mod
    monkeypatch.setattr(tracer, "_kept", {})
    monkeypatch.setattr(tracer, "run_mod", lambda *args: entries.append(1) or real(*args))
    return entries


def outcome(function, mod, role="score", dtype=torch.float32):
    """All that a recording decides, in a form that tells 0.0 from -0.0."""
    pair = (mod, None) if role == "score" else (None, mod)
    mods, (tensors, ints, floats) = function(*pair, dtype, CPU)
    return mods, [(t.tolist(), t.dtype, t.requires_grad) for t in tensors], repr((ints, floats))


def assert_noticed(mod, *changes):
    seen = [outcome(tracer.trace, mod)]
    for change in changes:
        assert outcome(tracer.trace, mod) == seen[-1]
        change()
        seen.append(outcome(tracer.trace, mod))
        assert seen[-1] == outcome(tracer.record, mod) != seen[-2]


def setter(mod, name):
    """Makes changes that put a value in the closure."""
    cell = mod.__closure__[mod.__code__.co_freevars.index(name)]
    return lambda value: lambda: setattr(cell, "cell_contents", value)


def within(b, h, i, j, width=2):
    return i - j < width


def provable_mods():
    ids, table, position = torch.arange(8), torch.randn(8, 4), torch.tensor(2)
    layer, settings = torch.nn.Linear(8, 8), types.SimpleNamespace(width=3)
    parts, absent = [causal, within], None
    return {
        "plain": causal,
        "global": lambda b, h, i, j: abs(i - j) < WINDOW,
        "tables": lambda b, h, i, j: (ids[i] == ids[j]) & (j < ids.shape[0]) & (i < len(ids)),
        "position": lambda b, h, i, j: (position + i >= j) | (i + position >= j),
        "rows": lambda b, h, i, j: (table[i] @ table[j]) > table[i].sum(),
        "combined": or_masks(and_masks(causal, within), noop_mask),
        "partial": functools.partial(within, width=4),
        "torch": lambda b, h, i, j: torch.special.erf(i.to(torch.float32)) > -float("inf"),
        "math": lambda b, h, i, j: torch.nn.functional.gelu(i * math.log(WINDOW)) > math.pi,
        "attributes": lambda b, h, i, j: layer.weight[i, j] > settings.width,
        "generator": lambda b, h, i, j: sum(part(b, h, i, j) for part in parts) > 0,
        "none": lambda b, h, i, j: i >= j if absent is None else absent[i, j],
    }


@pytest.mark.parametrize("name", provable_mods())
def test_a_mod_that_is_made_anew_runs_once_and_gets_its_own_tensors(name, runs):
    tracer.trace(None, provable_mods()[name], torch.float32, CPU)
    mod = provable_mods()[name]
    mods, captures = tracer.trace(None, mod, torch.float32, CPU)
    assert len(runs) == 1
    fresh_mods, fresh = tracer.record(None, mod, torch.float32, CPU)
    assert (mods, *captures[1:]) == (fresh_mods, *fresh[1:])
    assert [*map(id, captures.tensors)] == [*map(id, fresh.tensors)]


def test_numbers_differ_by_value_type_and_sign():
    number = 2

    def mod(score, b, h, i, j):
        return score + i * number

    values = (3, 1, True, 1.0, 0.0, -0.0, 0, False, math.nan, math.inf, torch.tensor(1))
    assert_noticed(mod, *map(setter(mod, "number"), values))


def test_globals_defaults_and_code(monkeypatch):
    def mod(score, b, h, i, j, shift=1, *, factor=2):
        return abs(score * factor + shift + WINDOW)

    def other(score, b, h, i, j, shift=1, *, factor=2):
        return score * factor

    assert_noticed(
        mod,
        lambda: monkeypatch.setitem(globals(), "WINDOW", 4),
        lambda: monkeypatch.setitem(globals(), "abs", torch.exp),
        lambda: setattr(mod, "__defaults__", (5,)),
        lambda: mod.__kwdefaults__.update(factor=3),
        lambda: setattr(mod, "__code__", other.__code__),
    )


def test_helpers_partials_and_functions_of_torch(monkeypatch):
    helper = bound = functools.partial(within, width=4)

    def mod(score, b, h, i, j):
        return torch.tanh(score) + helper(b, h, i, j)

    assert_noticed(
        mod,
        lambda: bound.keywords.update(width=5),
        *map(setter(mod, "helper"), (within, causal, and_masks(within), and_masks(causal))),
        lambda: monkeypatch.setattr(torch, "tanh", torch.sigmoid),
        lambda: monkeypatch.setattr(torch, "tanh", lambda x: x * 2),
    )


def test_elements_of_lists_and_dicts():
    nested, named = [1, [2]], {"shift": 1}
    assert_noticed(
        lambda score, b, h, i, j: score + nested[1][-1] * len(nested),
        lambda: nested[1].append(3),
        lambda: nested.append(0),
    )
    assert_noticed(lambda score, b, h, i, j: score + named["shift"], lambda: named.update(shift=2))


def test_attributes_wherever_they_are_kept():
    elsewhere = [1]

    class Plain:
        pass

    class Computed:
        max = property(lambda self: elsewhere[0])

    class Forwarding(torch.nn.Module):
        def __getattr__(self, name):
            return elsewhere[0]

    class Intercepting:
        def __init__(self):
            self.max = 0

        def __getattribute__(self, name):
            return elsewhere[0]

    # The name is also that of a method, which a mod may take of any tensor.
    def reading(owner):
        return lambda score, b, h, i, j: score + owner.max

    def reading_later(owner):
        return lambda score, b, h, i, j: score + [owner][0].max

    stores = (Plain(), Plain, torch.nn.Module(), types.ModuleType("m"), torch.ones(2), lambda: 0)
    for read in (reading, reading_later):
        for owner in stores:
            owner.max = 1
            assert_noticed(read(owner), functools.partial(setattr, owner, "max", 2))
        for owner in (Computed(), Forwarding(), Intercepting()):
            assert_noticed(read(owner), lambda: elsewhere.insert(0, len(elsewhere) + 1))


def test_an_attribute_that_does_not_follow_a_name_directly():
    table, is_first, settings = torch.ones(2), True, types.SimpleNamespace(shift=0)
    for mod in (
        lambda score, b, h, i, j: score + (table if is_first else settings).shift,
        lambda score, b, h, i, j: score + [table][0].shift,
    ):
        table.shift = 1
        assert_noticed(mod, lambda: setattr(table, "shift", 2))


@pytest.mark.parametrize(
    "use",
    [
        lambda t, j: (t * 2)[j],
        lambda t, j: j + t[0],
        lambda t, j: t[:1][j],
        lambda t, j: torch.lerp(t, t.exp(), j.float()),
        lambda t, j: j.add(t, alpha=t),
        lambda t, j: j + t.item(),
        lambda t, j: j + int(t),
        lambda t, j: j + 1 if t else j,
        lambda t, j: j + (5, 6)[t],
        lambda t, j: j + len(range(t)),
        lambda t, j: j + sum(t),
        lambda t, j: j + ((t,) == (0,)),
        lambda t, j: j + torch.ones_like(t) * t.tolist()[0],
    ],
)
def test_what_is_computed_from_a_tensor_follows_its_contents(use):
    table = torch.zeros(1, dtype=torch.int64)
    assert_noticed(lambda score, b, h, i, j: score + use(table, j), lambda: table.add_(1))


def test_a_tensor_that_names_a_dimension():
    table, dim = torch.ones(8, 2), torch.tensor(0)
    assert_noticed(lambda score, b, h, i, j: score / table.size(dim), lambda: dim.fill_(1))
    assert_noticed(lambda score, b, h, i, j: score / table.size(dim=dim), lambda: dim.fill_(0))


def test_a_tensor_that_the_recorder_reads_as_an_option():
    table, flag = torch.ones(8, 2), torch.tensor(False)

    def mod(score, b, h, i, j):
        total = torch.norm(table[j], keepdim=flag)
        return score + total * total.ndim

    assert_noticed(mod, lambda: flag.fill_(True))


def test_tensors_that_are_swapped_resized_converted_or_learned():
    first, second = torch.randn(8, 2), torch.randn(8, 2)

    def mod(score, b, h, i, j):
        return score + first[i].sum() + second[j].sum()

    assert_noticed(
        mod,
        lambda: first.add_(1),
        lambda: first.resize_(8, 1),
        lambda: first.resize_(4, 2),
        lambda: setattr(first, "data", first.double()),
        lambda: second.requires_grad_(),
        setter(mod, "first")(second),
        setter(mod, "first")(torch.randn(8, 2)),
    )


def test_a_tensor_of_symbolic_size_inside_a_transform():
    def mods_of(table):
        return tracer.trace(lambda score, b, h, i, j: score + table[j], None, torch.float32, CPU)[0]

    found = []
    tables = FakeTensorMode(shape_env=ShapeEnv()).from_tensor(torch.ones(3, 8), static_shapes=False)
    torch.vmap(lambda table: found.append(mods_of(table)) or table)(tables)
    assert found == [mods_of(torch.ones(8))]


def test_one_function_under_two_names_is_not_two_that_are_alike():
    first = second = and_masks(causal)

    def mod(score, b, h, i, j):
        return score + (first == second)

    assert_noticed(mod, setter(mod, "second")(and_masks(causal)))


def test_the_default_dtype_and_the_role():
    def mod(score, b, h, i, j=0):
        return h / 3 > i

    try:
        assert_noticed(mod, lambda: torch.set_default_dtype(torch.float64))
    finally:
        torch.set_default_dtype(torch.float32)
    for options in (("score", torch.float32), ("score", torch.float64), ("mask", torch.float32)):
        assert outcome(tracer.trace, mod, *options) == outcome(tracer.record, mod, *options)


def test_a_mode_sees_each_call_and_a_disabled_one_hides_nothing():
    table, seen = torch.zeros(1), []

    class Noting(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    def lookup(score, b, h, i, j):
        return table[j]

    outcome(tracer.trace, lookup)
    with Noting():
        outcome(tracer.trace, lookup)
    assert torch.Tensor.__getitem__ in seen
    with torch._C.DisableTorchFunction():
        assert_noticed(lambda score, b, h, i, j: -score if table else score, lambda: table.add_(1))


def test_effects_happen_on_every_call():
    count, log, total, holder = 0, [], torch.zeros(()), types.SimpleNamespace(count=0)

    def rebinding(score, *indices):
        nonlocal count
        count = 1
        return score

    def rebinding_inside(score, *indices):
        def inner():
            nonlocal count
            count = 1

        return inner() or score

    def storing(score, *indices):
        holder.count = 1
        return score

    def adding_to(target, step):
        def mod(score, *indices):
            alias = target
            alias += step
            return score

        return mod

    class Logging:
        nothing = property(lambda self: log.append(1))

    logging = Logging()
    for mod in (
        *(rebinding, rebinding_inside, storing, adding_to(total, 1), adding_to(log, [1])),
        lambda score, *indices: log.append(1) or score,
        lambda score, *indices: logging.nothing or score,
    ):
        for _ in range(3):
            count = holder.count = 0
            log.clear()
            total.zero_()
            outcome(tracer.trace, mod)
            assert count + holder.count + len(log) + total == 1


def test_a_mod_that_refers_to_itself():
    def mod(score, b, h, i, j, depth=2):
        return mod(score + WINDOW, b, h, i, j, depth - 1) if depth else score

    assert_noticed(mod, lambda: setattr(mod, "__defaults__", (3,)))


def test_no_mod_or_tensor_is_kept_alive(runs):
    def traced():
        table = torch.randn(8)

        def mod(score, b, h, i, j):
            return score + table[j]

        outcome(tracer.trace, mod)
        return weakref.ref(table), weakref.ref(mod)

    gc.disable()  # It would hide a cycle, which frees a large tensor too late.
    try:
        assert [reference() for reference in (*traced(), *traced())] == [None] * 4
    finally:
        gc.enable()
    assert len(runs) == 1


TERMS = (
    *("j * x", "j ** x", "x * y", "t[j]", "u[i]", "t[j] * x", "(t + j).sum()", "(t * x)[j]"),
    *("t[0]", "len(t)", "u.shape[0]", "(i if x else j)", "(i if t[0] > 0 else j)", "f(j)"),
    *("f(t)[j]", "f(x + score)", "box[0]", "o.value", "G", "sum(each * j for each in box)"),
)


@pytest.mark.parametrize("seed", range(4))
def test_random_mods_under_random_changes_record_what_a_fresh_run_does(seed, runs):
    rng = random.Random(seed)

    def number():
        return rng.choice([0, 1, 2, 3, True, 0.0, -0.0, 1.0, 2.0])

    def tensor():
        return torch.randn(rng.choice([2, 3])).to(rng.choice([torch.float32, torch.int64]))

    def function():
        factor = number()
        return rng.choice([torch.abs, torch.neg, lambda v: v * factor, lambda v, k=factor: v + k])

    makers = {"x": number, "y": number, "t": tensor, "u": tensor, "f": function}
    spared = 0
    for _ in range(15):
        body = " + ".join(rng.sample(TERMS, 2))
        names = {"G": number(), "box": [number()], "o": types.SimpleNamespace(value=number())}
        make = eval(f"lambda x, y, t, u, f: lambda score, b, h, i, j: score + {body}", names)
        values = {name: maker() for name, maker in makers.items()}
        for _ in range(25):
            match rng.choice([*makers, "G", "box", "o", "contents", "alias"]):
                case "G":
                    names["G"] = number()
                case "box":
                    names["box"][:] = [number() for _ in range(rng.choice([1, 2]))]
                case "o":
                    names["o"].value = number()
                case "contents":
                    values["t"].neg_().add_(1)
                case "alias":
                    values["u"] = values["t"]
                case name:
                    values[name] = makers[name]()
            before, found = len(runs), outcome(tracer.trace, make(**values))
            spared += len(runs) == before
            assert found == outcome(tracer.record, make(**values)), body
    assert spared > 100

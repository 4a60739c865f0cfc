"""The graph string is checked on arrival, and its text never reaches the compiler."""

import copy
import json

import pytest
import torch
from harness import assert_close, make_qkv
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import reference

from torch_npu_ext.cpu.call_layout import KernelSpec
from torch_npu_ext.cpu.source import render_source
from torch_npu_ext.mods.serialization import parse

# score * floats[0] + tensors[0][kv_idx], where kv_idx <= q_idx + ints[0]
VERSION_1 = {
    "version": 1,
    "tensors": [["float32", 1]],
    "ints": 1,
    "floats": 1,
    "score": [
        ["score", "float32", [], None],
        ["float", "float32", [], 0],
        ["mul", "float32", [0, 1], None],
        ["kv_idx", "int64", [], None],
        ["lookup", "float32", [3], 0],
        ["add", "float32", [2, 4], None],
    ],
    "mask": [
        ["q_idx", "int64", [], None],
        ["kv_idx", "int64", [], None],
        ["int", "int64", [], 0],
        ["add", "int64", [0, 2], None],
        ["le", "bool", [1, 3], None],
    ],
}
MARKER = "*/ users_text(); /*"


def call(text, qkv, bias):
    return torch.ops.npu_ext.flex_attention(*qkv, text, [bias], [2], [0.5], [], [], None, "auto")[0]


def changed(path, value):
    fields = target = copy.deepcopy(VERSION_1)
    for step in path[:-1]:
        target = target[step]
    target[path[-1]] = value
    return json.dumps(fields)


def test_the_documented_format_runs():
    qkv, bias = make_qkv(grad=False), torch.randn(8)
    mods = (lambda s, b, h, i, j: s * 0.5 + bias[j], lambda b, h, i, j: j <= i + 2)
    assert_close(call(json.dumps(VERSION_1), qkv, bias), reference(*qkv, *mods)[0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "not JSON"),
        ("[" * 100_000, "not JSON"),
        (" " * 2**21, "longer than"),
        ("{}", "no format version"),
        (changed(["version"], 2), "format version 2, but this release reads version 1"),
        (changed(["version"], True), "format version True"),
        (changed(["extra"], 0), "its fields are"),
        (changed(["ints"], -1), "ints is -1"),
        (changed(["tensors", 0, 0], MARKER), "not the dtype and rank"),
        (changed(["tensors", 0, 1], 2), "operation 4 of score"),
        (changed(["score"], []), "not a list of 1 to 2048"),
        (changed(["score", 2, 0], MARKER), "operation 2 of score.*does not know. Upgrade"),
        (changed(["score", 2, 0], "load"), "operation 2 of score.*does not know. Upgrade"),
        (changed(["mask", 4, 0], "hypot"), "operation 4 of mask is 'hypot'.*Upgrade"),
        (changed(["score", 2, 2], [0, 2]), "operation 2 of score"),
        (changed(["score", 1, 3], 1), "operation 1 of score"),
        (changed(["score", 1], ["constant", "float32", [], MARKER]), "operation 1 of score"),
        (changed(["score", 1], ["constant", "float32", [], float("inf")]), "operation 1 of score"),
        (changed(["mask", 0], ["score", "float32", [], None]), "operation 0 of mask"),
        (changed(["mask", 4], ["add", "int64", [1, 3], None]), "mask gives int64"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_string_is_refused(text, message):
    with pytest.raises(ValueError, match=message):
        call(text, make_qkv(), torch.randn(8))


def paths(value, prefix=()):
    children = value.items() if isinstance(value, dict) else enumerate(value)
    for step, child in children:
        yield (*prefix, step)
        if isinstance(child, list):
            yield from paths(child, (*prefix, step))


names = st.sampled_from([MARKER, "sub", "cast", "where", "constant", "float64", "bool", "head"])
anything = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 6) | st.floats() | names, st.lists
)


@settings(max_examples=1000, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(list(paths(VERSION_1))), anything)
def test_any_damage_is_refused_or_renders_without_its_text(path, value):
    try:
        program = parse(changed(path, value))
    except ValueError:
        return
    assert MARKER not in render_source(KernelSpec("backward", program, "float32", True, (0,)))

"""Results and gradients of sharded calls are the oracle's, on every rank."""

import pytest
import torch
from harness import AOT, AOT_DYNAMIC, INDUCTOR, Mode, in_modes
from sharded_cases import Case, check_case

pytestmark = pytest.mark.processes
SQUARE = (2, 2)

CASES = [
    Case("r", bias="plain"),
    Case("b", "every_index", batch=7, bias="plain"),
    Case("b", "documents", batch=3, block=16),  # One rank has nothing.
    Case("b r", batch=5, kv_batch=1),
    Case("b", batch=5, kv_batch=1),
    Case("b r", "odd_lists", batch=5, block=16),
    Case("h", "every_index", heads=7, bias="h", heads_inside=True),
    Case("h", "odd_lists", heads=8, kv_heads=4, block=16),
    Case("h", heads=8, kv_heads=2),
    Case("h r", heads=8, kv_heads=1),
    Case("h r", heads=12, kv_heads=3),
    Case("h", heads=6, kv_heads=3, mesh=(2,)),
    Case("h", heads=2),
    Case("s", None),
    Case("s", bias="plain", kv_heads=2, heads_inside=True),
    Case("s", mesh=(2,), bias="s"),
    Case("s", "window"),
    Case("s", "prefix", length=160),
    Case("s", "documents"),
    Case("s", "documents", block=16),
    Case("s", "every_index", keys=131),
    Case("s", "every_index", block=8),
    Case("s", "stripes", length=300, batch=1, heads=1, mesh=(2,)),
    Case("s", "late_rows"),
    Case("s", "odd_lists", block=16),
    Case("s", "odd_lists", block=16, length=128),
    Case("s", length=5, bias="plain"),  # One rank has no queries and no keys.
    Case("s", None, length=1, keys=50),
    Case("s", None, keys=2),
    Case("s", kv_batch=1),
    Case("s r", "window", bias="r"),
    Case("r s", None, length=3, keys=50, bias="plain"),
    Case("h s"),
    Case("s r s"),
    Case("s", balanced=4, length=64, bias="plain"),
    Case("s", "documents", balanced=4, length=77),
    Case("s", "odd_lists", balanced=4, block=16),
    Case("s r", "window", balanced=4),
    Case("bh", "every_index", SQUARE, batch=3, heads=5, bias="hb"),
    Case("hs", "every_index", SQUARE, heads=6, kv_heads=3, bias="plain"),
    Case("sb", "documents", SQUARE, batch=3, balanced=2),
    Case("bs", "window", SQUARE, batch=1),
    Case("rs", mesh=SQUARE, bias="plain"),
    Case("hh hr", mesh=SQUARE, heads=6, kv_heads=2),
    Case("ss", mesh=SQUARE, length=69, balanced=4),
    Case("ss rs", "window", SQUARE),
]


@pytest.mark.quick
@pytest.mark.parametrize("case", CASES, ids=str)
def test_eager(ranks, case):
    ranks(check_case, case)


@pytest.mark.parametrize("mode", [Mode("portable"), Mode(dtype=torch.bfloat16)], ids=str)
def test_other_routes_and_dtypes(ranks, mode):
    ranks(check_case, Case("s", "odd_lists", block=16, bias="plain"), mode)


COMPILED = [
    Case("hs", "documents", SQUARE, length=69, kv_heads=2, bias="hr", balanced=2),
    Case("h r", "window", heads=8, kv_heads=2, block=16, heads_inside=True),
    Case("s", length=5, bias="plain"),
    Case("b", batch=3),
    Case("r s", "odd_lists", block=16),
]


@in_modes(AOT, AOT_DYNAMIC, INDUCTOR)
@pytest.mark.parametrize("case", COMPILED, ids=str)
def test_compiled(ranks, case, mode):
    ranks(check_case, case, mode)

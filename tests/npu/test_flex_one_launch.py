"""The routes for documents, ALiBi and sparse masks: what they take, and what they leave."""

import random

import pytest
import torch
from harness import (
    GE,
    NPU,
    NPU_INDUCTOR,
    causal,
    check,
    in_modes,
    make_qkv,
    may_take_portable,
    routes_taken,
)
from mask_fuzzing import random_mask
from oracle import over_all_pairs

import torch_npu_ext as ext

LENGTH = 48
lengths = torch.tensor([20, 28, 7, 1, 29, 11])
ids = torch.repeat_interleave(lengths).view(2, LENGTH)
positions = torch.cat([torch.arange(length) for length in lengths]).view(2, LENGTH)
offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0)).int()
hashed, returning = (ids * 2654435761) % 2**31, ids % 2
left, right = torch.arange(LENGTH) >= torch.tensor([[0], [13]]), ids != 5
with_hole = right & (torch.arange(LENGTH) != 17)
slopes = torch.tensor([0.5, 0.25, -0.03, 0.0])


def documents(b, h, i, j):
    return (ids[b, i] == ids[b, j]) & (i >= j)


def alibi(s, b, h, i, j):
    return s + slopes[h] * (j - i)


def checked_route(score_mod, mask_mod, *shape, mode=NPU, **options):
    """The route of both ways, once its results and gradients are found right."""
    options = {"batch": 2, "heads": 4, "kv_heads": 2, "dtype": torch.float16} | options
    qkv = make_qkv(*shape or [LENGTH], **options)
    with routes_taken() as taken:
        check(mode.attention(), qkv, score_mod, mask_mod, enable_gqa=True)
    (route,) = {*taken.forward, *taken.backward}
    return route


SEQUENCES = {
    "ids": documents,
    "hashed ids": lambda b, h, i, j: (hashed[b, i] == hashed[b, j]) & (i >= j),
    "offsets": lambda b, h, i, j: (j + b * LENGTH >= offsets[ids[b, i]]) & (i >= j),
    "position_ids": lambda b, h, i, j: (i - j <= positions[b, i]) & (i >= j),
    "starts": lambda b, h, i, j: i - positions[b, i] == j - positions[b, j],
    "equal chunks": lambda b, h, i, j: i // 10 == j // 10,
    "full inside": lambda b, h, i, j: ids[b, i] == ids[b, j],
    "a window inside": lambda b, h, i, j: documents(b, h, i, j) & (i - j < 6),
    "two-sided window": lambda b, h, i, j: (ids[b, i] == ids[b, j]) & ((i - j).abs() < 4),
    "left padding": lambda b, h, i, j: left[b, j] & (i >= j),
    "right padding": lambda b, h, i, j: right[b, j] & (i >= j),
    "padded keys": lambda b, h, i, j: right[b, j] & left[b, j],
    "padded documents": lambda b, h, i, j: documents(b, h, i, j) & right[b, j] & left[b, j],
}
NEAR_MISSES = {
    "an id comes back": lambda b, h, i, j: (returning[b, i] == returning[b, j]) & (i >= j),
    "a hole in the padding": lambda b, h, i, j: with_hole[b, j] & (i >= j),
    "a row is hidden": lambda b, h, i, j: (ids[b, i] == ids[b, j]) & (i != 10),
    "one pair more": lambda b, h, i, j: documents(b, h, i, j) | ((i == 20) & (j == 19)),
    "one pair less": lambda b, h, i, j: documents(b, h, i, j) & ~((i == 15) & (j == 0)),
    "a window for each": lambda b, h, i, j: documents(b, h, i, j) & (i - j < 3 + ids[b, i]),
    "a window by head": lambda b, h, i, j: documents(b, h, i, j) & (i - j < 3 + h),
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_documents_and_padding_are_recognised_however_they_are_spelled(name):
    assert checked_route(None, SEQUENCES[name]) == "fused_documents"


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_of_documents_takes_the_whole_mask(name):
    assert checked_route(None, NEAR_MISSES[name]) == "fused_strips"


@pytest.mark.parametrize(("length", "route"), [(1024, "fused_documents"), (1026, "fused_strips")])
def test_too_many_sequences_go_to_the_next_route(length, route):
    assert checked_route(None, lambda b, h, i, j: i // 2 == j // 2, length) == route


@pytest.mark.parametrize(
    ("score_mod", "mask_mod"),
    [
        (alibi, causal),
        (alibi, documents),
        (alibi, SEQUENCES["left padding"]),
        (alibi, SEQUENCES["right padding"]),
        (alibi, NEAR_MISSES["an id comes back"]),
        (lambda s, b, h, i, j: s - (i - j).abs() * slopes[h], None),
        (lambda s, b, h, i, j: s - (j - i).float().abs() / 8, SEQUENCES["full inside"]),
        (lambda s, b, h, i, j: 2 * (s + torch.exp2(-h - 1.0) * (j - i)), causal),
        (lambda s, b, h, i, j: s + slopes[h] * (b + 1) * (j - i), documents),
    ],
)
def test_alibi_takes_the_slopes_beside_any_mask(score_mod, mask_mod):
    assert checked_route(score_mod, mask_mod) == "fused_alibi"


@pytest.mark.parametrize(
    ("score_mod", "mask_mod", "keys"),
    [
        (alibi, None, LENGTH),
        (alibi, lambda b, h, i, j: i + 1 >= j, LENGTH),
        (alibi, causal, LENGTH + 3),
        (lambda s, b, h, i, j: s + slopes[h] * (j - i + 1), causal, LENGTH),
        (lambda s, b, h, i, j: s + slopes[h] * j, causal, LENGTH),
        (lambda s, b, h, i, j: s + slopes[h] * (j - i).clamp(min=-9), causal, LENGTH),
        (lambda s, b, h, i, j: s + slopes[i % 4] * (j - i), causal, LENGTH),
        (lambda s, b, h, i, j: s + (slopes[h] * (j - i)).long(), causal, LENGTH),
    ],
)
def test_a_near_miss_of_alibi_is_a_bias(score_mod, mask_mod, keys):
    assert checked_route(score_mod, mask_mod, LENGTH, keys) == "fused_strips"


def test_torchair_takes_the_slopes_only_when_forced():
    explained = GE.explain(*make_qkv(heads=4, dtype=torch.float16), alibi, mask_mod=causal)
    causes = {each.route: each.cause for each in explained.declined}
    assert causes["fused_alibi"] == "unconfirmed"


@in_modes(NPU_INDUCTOR, GE._replace(route="fused_alibi"))
def test_alibi_takes_the_slopes_in_a_graph(mode):
    assert checked_route(alibi, causal, mode=mode) == "fused_alibi"


GATHERED = NPU._replace(route="fused_gathered")


@pytest.mark.parametrize(
    "mask_mod",
    [
        lambda b, h, i, j: ((i // 20 - j // 20).abs() <= 1) & ((i % 20 - j % 20).abs() <= 1),
        lambda b, h, i, j: ((i - j).abs() < 9) | (j < 2),
        lambda b, h, i, j: (j // 128 == (i // 128 + b) % 3) & ((i + j) % (h + 2) == 0),
        lambda b, h, i, j: (i >= 200) & (j % 2 == 0) & (j < 100),
    ],
    ids=["neighbourhood", "global keys", "by batch and head", "empty rows"],
)
@pytest.mark.parametrize("shape", [(300, 300), (230, 390)])
def test_gathered_keys_give_the_results_of_the_whole_mask(mask_mod, shape):
    assert checked_route(None, mask_mod, *shape, mode=GATHERED, value_depth=32) == "fused_gathered"


@may_take_portable
@pytest.mark.parametrize("seed", range(60))
def test_random_masks_are_right_under_any_budget(seed, monkeypatch):
    draw = random.Random(-seed)
    length, batch = draw.choice([37, 37, 150, 290]), draw.randint(1, 3)
    queries, keys = draw.choice([(length, length)] * 4 + [(length - 9, length), (length, 30)])
    budget = draw.choice(["256", "256", "0.3", "0.01"])
    monkeypatch.setenv("TORCH_NPU_EXT_BUDGET_MIB", budget)
    mask_mod = random_mask(seed, batch, length)
    score_mod = draw.choice([None, None, None, alibi, lambda s, b, h, i, j: s.tanh()])
    qkv = make_qkv(queries, keys, batch=batch, heads=4, kv_heads=2)
    options = {"enable_gqa": True}
    if draw.random() < 0.4:
        size = draw.choice([16, 128])
        options["block_mask"] = ext.create_block_mask(
            mask_mod, batch, 4, queries, keys, "cpu", size
        )
    check(NPU.attention(), qkv, score_mod, mask_mod, **options)
    check(NPU._replace(route="fused_strips").attention(), qkv, None, mask_mod, **options)
    if budget == "256" and over_all_pairs(mask_mod, (batch, 4, queries, keys)).any():
        check(GATHERED.attention(), qkv, None, mask_mod, **options)


@pytest.mark.parametrize("text", ["0", "-1", "lots", "nan", "inf"])
def test_a_bad_budget_is_refused_by_name(text, monkeypatch):
    monkeypatch.setenv("TORCH_NPU_EXT_BUDGET_MIB", text)
    with pytest.raises(ValueError, match=f"TORCH_NPU_EXT_BUDGET_MIB is '{text}'"):
        NPU.attention()(*make_qkv(LENGTH, batch=2), mask_mod=documents)

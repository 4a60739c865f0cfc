"""docs/recipes.md, against attention with masks and biases that are written out as tensors."""

import re

import pytest
import torch
from harness import ROOT, assert_close


@pytest.fixture(scope="module")
def page():
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/recipes.md").read_text(), re.S):
        exec(code, names)
    return names


def test_each_recipe_computes_what_it_says(page):
    query, key, value = (page[name].double() for name in "qkv")
    scores, ones = query @ key.mT / 8, torch.ones(300, 300, dtype=torch.bool)
    distance = torch.arange(300)[:, None] - torch.arange(300)
    prefix, padded = ones.tril(), ones.repeat(2, 1, 1, 1)
    prefix[:, :40], padded[1, :, :, 170:] = True, False
    documents = torch.block_diag(*(ones[:n, :n] for n in (120, 30, 150)))

    def attend(scores, visible=ones):
        return scores.masked_fill(~visible, -torch.inf).softmax(-1) @ value

    with_sinks = torch.cat(
        [
            scores.masked_fill(~ones.tril(), -torch.inf),
            page["sinks"][..., None].expand(2, 4, 300, 1),
        ],
        -1,
    )
    slopes = torch.tensor([1 / 4, 1 / 16, 1 / 64, 1 / 256]).view(4, 1, 1)
    expected = {
        "causal_out": attend(scores, ones.tril()),
        "window_out": attend(scores, ones.tril().triu(-63)),
        "prefix_out": attend(scores, prefix),
        "padded_out": attend(scores, padded),
        "packed_out": attend(scores, documents.tril()),
        "decoded_out": attend(scores, ones.tril())[:, :, [199]],
        "alibi_out": attend(scores - slopes * distance, ones.tril()),
        "capped_out": attend(30 * (scores / 30).tanh()),
        "biased_out": attend(scores + page["table"][:, distance + 299]),
        "rotary_out": attend(scores + page["query_rope"] @ page["key_rope"].mT / 8, ones.tril()),
        "sink_out": with_sinks.softmax(-1)[..., :-1] @ value,
    }
    assert {name for name in page if name.endswith("_out")} == set(expected)
    for name, right in expected.items():
        assert_close(page[name], right)

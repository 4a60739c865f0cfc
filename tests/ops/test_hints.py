"""The `hints` string, which exported programs store."""

import pytest
import torch
from harness import make_qkv

from torch_npu_ext.meta.attention.hints import Hints, parse_hints
from torch_npu_ext.mods.bands import Band
from torch_npu_ext.mods.tracer import trace

# As docs/format.md gives them.
VERSION_1 = {
    "": Hints(),
    "in_graph": Hints(in_graph=True),
    "learned": Hints(learned=True),
    "ignores_row_max": Hints(ignores_row_max=True),
    "no_lse_grad": Hints(no_lse_grad=True),
    "mark=partial": Hints(mark="partial"),
    "mark=0,0,0": Hints(mark=Band()),
    "mark=2147483640,2147483648,0": Hints(mark=Band(low=-8, high=0)),
    "mark=1101659111425,0,0": Hints(mark=Band(low=2**40 + 1)),
    "in_graph learned mark=0,2147483648,2147483660": Hints(
        in_graph=True, learned=True, mark=Band(high=0, prefix=12)
    ),
}


@pytest.mark.parametrize(("text", "hints"), VERSION_1.items(), ids=VERSION_1)
def test_each_word_is_read_and_written_as_released(text, hints):
    assert parse_hints(text) == hints
    assert str(hints) == text


@pytest.mark.parametrize(
    ("hints", "named"),
    [
        ("paged", "the unknown word 'paged'"),
        ("mark=", "the mark ''"),
        ("mark=documents", "the mark 'documents'"),
        ("mark=0,0", "the mark '0,0'"),
        ("mark=0,0,0,0", "the mark '0,0,0,0'"),
        ("mark=-1,0,0", "the mark '-1,0,0'"),
        ("mark=0,0,1.5", r"the mark '0,0,1\.5'"),
        ("mark=0,0,\N{ARABIC-INDIC DIGIT ONE}", "the mark '0,0,"),
        (f"mark=0,0,{2**63}", f"the mark '0,0,{2**63}'"),
        ("mark=partial mark=0,0,0", "more than one mark"),
    ],
)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_what_this_release_cannot_read_is_refused_by_each_op(hints, named, device):
    qkv = [tensor.to(device) for tensor in make_qkv(grad=False)]
    mods, captures = trace(None, None, torch.float32, qkv[0].device)
    with pytest.raises(ValueError, match=f"hints has {named}.*Upgrade torch_npu_ext"):
        torch.ops.npu_ext.flex_attention(*qkv, mods, *captures, [], [], None, "auto", hints)
    with pytest.raises(ValueError, match=f"hints has {named}.*Upgrade torch_npu_ext"):
        torch.ops.npu_ext.block_states(qkv[0], mods, *captures, [1, 1, 8, 8, 4, 4], hints)

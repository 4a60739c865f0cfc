"""What varlen_attn refuses, and how it says so."""

import pytest
import torch
from harness import CPP, GE, NPU, NPU_INDUCTOR, every_route, in_modes, may_take_portable
from torch.nn.attention import flex_attention as torch_flex
from varlen_oracle import CAUSAL, attention, packed, paged

import torch_npu_ext as ext

LENGTHS = [(2, 20), (3, 40)]


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


BAD_VALUES = [
    (packed, {"cu_seq_q": ints(0, 4, 3)}, ValueError, "cu_seq_q falls from 4 to 3"),
    (packed, {"cu_seq_q": ints(1, 2, 5)}, ValueError, "cu_seq_q begins with 1"),
    (packed, {"cu_seq_q": ints(0, 3, 6)}, ValueError, "cu_seq_q ends at 6"),
    (packed, {"cu_seq_k": ints(0, 30, 61)}, ValueError, "cu_seq_k ends at 61"),
    (packed, {"cu_seq_k": ints(0, -9, 30)}, ValueError, "cu_seq_k falls"),
    (packed, {"seqused_k": ints(21, 5)}, ValueError, "room for 20 keys"),
    (packed, {"max_q": 2}, ValueError, "max_q is 2"),
    (packed, {"max_k": 0}, ValueError, "max_k is 0"),
    (paged, {"cu_seq_q": ints(0, 2**30, 5)}, ValueError, "cu_seq_q falls"),
    (paged, {"seqused_k": ints(-1, 5)}, ValueError, "cannot be negative"),
    (paged, {"seqused_k": ints(20, 2**30)}, ValueError, "more columns"),
    (paged, {"block_table": ints([0, 1], [2, 3])}, ValueError, "more columns"),
    (paged, {"block_table": ints([0, 1, 0], [2, 3, 8])}, IndexError, r"\[1, 2\] is 8"),
    (paged, {"block_table": ints([0, -1, 0], [2, 3, 4])}, IndexError, r"\[0, 1\] is -1"),
]


@every_route
@pytest.mark.parametrize(("make", "changes", "error", "message"), BAD_VALUES)
def test_wrong_lengths_and_pages_raise(mode, make, changes, error, message):
    with torch.no_grad(), pytest.raises(error, match=f"varlen_attn: .*{message}"):
        attention(mode)(**make(LENGTHS).changed(**changes).arguments)


@in_modes(GE, NPU_INDUCTOR)
def test_a_graph_that_cannot_check_them_stays_inside_its_tensors(mode):
    """The simulated ops raise for an index that is out of range."""
    for make, changes, _, _ in BAD_VALUES:
        sizes = {"unused": 0} if make is paged else {}
        batch = make(LENGTHS, dtype=torch.float16, **sizes).changed(**changes)
        torch.compiler.reset()
        with torch.no_grad():
            out, _ = attention(mode)(**batch.arguments, window_size=CAUSAL)
        assert out.isfinite().all()


@pytest.mark.parametrize(
    ("make", "changes", "error", "message"),
    [
        (packed, {"query": torch.zeros(1, 4, 5, 16)}, ValueError, "query has shape"),
        (packed, {"key": torch.zeros(4, 16, 2, 16)}, ValueError, "or pass a block_table"),
        (packed, {"value": torch.zeros(59, 2, 16)}, ValueError, "value key's other sizes"),
        (packed, {"key": torch.zeros(60, 2, 16).double()}, TypeError, "key is torch.float64"),
        (packed, {"dropout_p": 1}, ValueError, "dropout_p is 1"),
        (packed, {"enable_gqa": False}, ValueError, "enable_gqa=True"),
        (packed, {"cu_seq_q": [0, 2, 5]}, TypeError, "cu_seq_q is list"),
        (packed, {"cu_seq_q": torch.zeros(3)}, TypeError, "cu_seq_q is torch.float32"),
        (packed, {"cu_seq_k": None}, ValueError, "cu_seq_k is None"),
        (packed, {"cu_seq_k": ints(0, 60)}, ValueError, "describes 1 sequences"),
        (packed, {"max_q": torch.tensor(3)}, TypeError, "max_q is Tensor"),
        (packed, {"num_splits": -1}, ValueError, "num_splits is -1"),
        (packed, {"window_size": (3,)}, ValueError, "window_size is"),
        (packed, {"window_size": (-2, 0)}, ValueError, "window_size is"),
        (packed, {"return_aux": torch_flex.AuxRequest()}, TypeError, "return_aux is"),
        (packed, {"kernel_options": {"route": "fused_band"}}, ValueError, "Choose one of"),
        (packed, {"kernel_options": {"route": "fused"}}, ValueError, "tensors are on cpu"),
        (packed, {"score_mod": lambda s, *_: s.lgamma()}, NotImplementedError, "closed set"),
        (paged, {"seqused_k": None}, ValueError, "no seqused_k"),
        (paged, {"query": torch.zeros(5, 4, 64).requires_grad_()}, RuntimeError, "no gradient"),
    ],
)
def test_bad_arguments_are_named(make, changes, error, message):
    arguments = make(LENGTHS).changed(**changes).arguments
    for function in (ext.varlen_attn, ext.explain):
        with pytest.raises(error, match=f"varlen_attn: .*{message}"):
            function(**arguments)


@may_take_portable
@in_modes(CPP, CPP._replace(route="portable"), NPU)
def test_a_mods_fault_names_the_sequence_and_the_position_in_it(mode):
    table = torch.ones(39, dtype=torch.bool)
    batch = paged(LENGTHS, dtype=torch.float16)
    with pytest.raises(IndexError, match=r"varlen_attn: .*b=1.*q_idx=39"):
        attention(mode)(**batch.arguments, mask_mod=lambda b, h, i, j: table[i])

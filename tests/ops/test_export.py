"""torch.export, and programs that were saved by a release."""

from pathlib import Path

import pytest
import torch
from harness import assert_close, assert_same_gradients, causal, make_qkv, run_python
from oracle import reference

import torch_npu_ext as ext
from torch_npu_ext.compat.torch_import import TORCH


class Attention(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.linspace(-1, 1, 160).view(2, 80))
        self.register_buffer("ids", torch.arange(40) // 15)
        self.mask = ext.create_block_mask(self.mask_mod, None, None, 40, 40, "cpu", BLOCK_SIZE=8)

    def score_mod(self, s, b, h, i, j):
        return torch.where(j == 3, -torch.inf, 1.5 * torch.tanh(s) + self.table[h, i - j + 39])

    def mask_mod(self, b, h, i, j):
        return (self.ids[i] == self.ids[j]) & (i >= j)

    def forward(self, query, key, value):
        return ext.flex_attention(query, key, value, self.score_mod, self.mask)

    def expected(self, query, key, value):
        return reference(query, key, value, self.score_mod, self.mask_mod)[0]


class AnyLength(Attention):
    def mask_for(self, query, key):
        offset = key.shape[2] - query.shape[2]
        return lambda b, h, i, j: i + offset >= j

    def forward(self, query, key, value):
        mask_mod = self.mask_for(query, key)
        mask = ext.create_block_mask(mask_mod, None, None, query.shape[2], key.shape[2])
        return ext.flex_attention(query, key, value, None, mask)

    def expected(self, query, key, value):
        return reference(query, key, value, None, self.mask_for(query, key))[0]


class OutsideTheClosedSet(Attention):
    def score_mod(self, s, b, h, i, j):
        return s + torch.einsum("d,d", self.table.T[i], self.table.T[j])

    def expected(self, query, key, value):
        bias = self.table.T @ self.table
        return reference(query, key, value, lambda s, b, h, i, j: s + bias[i, j], self.mask_mod)[0]


def dynamic_lengths():
    queries, keys = torch.export.Dim.DYNAMIC, torch.export.Dim.DYNAMIC
    return [{2: queries}, {2: keys}, {2: keys}]


@pytest.mark.processes
@pytest.mark.compiles
@pytest.mark.filterwarnings("ignore:.*outside the closed set")
def test_saved_programs_run_in_a_new_process(tmp_path):
    expected = {}
    for strict in (False, True):
        for module, traced, shapes, used in (
            (Attention(), (40, 40), None, (40, 40)),
            (OutsideTheClosedSet(), (40, 40), None, (40, 40)),
            (AnyLength(), (200, 300), dynamic_lengths(), (130, 700)),
        ):
            example, qkv = make_qkv(*traced, grad=False), make_qkv(*used, grad=False)
            program = torch.export.export(
                module, tuple(example), dynamic_shapes=shapes, strict=strict
            )
            if isinstance(module, OutsideTheClosedSet) and TORCH < (2, 13):
                program = program.run_decompositions({})  # Those releases cannot save a vmap.
            name = f"{type(module).__name__}-{strict}.pt2"
            torch.export.save(program, tmp_path / name)
            expected[name] = (qkv, module.expected(*qkv).detach())
    torch.save(expected, tmp_path / "expected.pt")
    done = run_python(
        """
        import torch, torch_npu_ext
        from harness import assert_close
        for name, (qkv, expected) in torch.load("expected.pt").items():
            assert_close(torch.export.load(name).module()(*qkv), expected)
            print(name)
        """,
        cwd=tmp_path,
    )
    assert done.stdout.split() == list(expected)


def test_an_exported_program_keeps_the_op_and_trains():
    module, qkv = Attention(), make_qkv(40)
    program = torch.export.export(module, tuple(qkv)).run_decompositions()
    assert torch.ops.npu_ext.flex_attention.default in [node.target for node in program.graph.nodes]
    assert_same_gradients([program.module()(*qkv)], [module.expected(*qkv)], qkv)


def test_a_mask_in_a_dynamic_program_still_checks_its_lengths():
    class Fixed(torch.nn.Module):
        mask = ext.create_block_mask(causal, None, None, 40, 40)

        def forward(self, query, key, value):
            return ext.flex_attention(query, key, value, None, self.mask)

    program = torch.export.export(Fixed(), tuple(make_qkv(40)), dynamic_shapes=dynamic_lengths())
    with pytest.raises(ValueError, match="made for 40 queries"):
        program.module()(*make_qkv(30))


def test_a_program_saved_in_format_1_still_runs():
    """The file holds `Attention`. It stands for users' files: never write it again."""
    program = torch.export.load(Path(__file__).with_name("format_1.pt2"))
    qkv = make_qkv(40, depth=4, grad=False)
    assert_close(program.module()(*qkv), Attention().expected(*qkv))


def test_a_program_saved_on_the_oldest_torch_still_runs_and_trains():
    """The file holds `AnyLength`, exported with dynamic lengths on torch 2.10."""
    program = torch.export.load(Path(__file__).with_name("format_1_torch_2_10.pt2"))
    qkv = make_qkv(130, 700, depth=4)
    out, expected = program.module()(*qkv), AnyLength().expected(*qkv)
    assert_close(out, expected)
    assert_same_gradients([out], [expected], qkv)

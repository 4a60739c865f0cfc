"""What surrounds attention in real programs: packaging, checkpointing and counting."""

import functools

import pytest
import torch
from afd_layer import Layer
from afd_ranks import opened
from harness import (
    AOT,
    CPP,
    GE,
    INDUCTOR,
    NPU,
    NPU_INDUCTOR,
    Mode,
    assert_close,
    assert_same_gradients,
    causal,
    in_modes,
    make_qkv,
    moved,
    routes_taken,
)
from oracle import reference
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention import flex_attention as torch_flex
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)
from torch.utils.flop_counter import FlopCounterMode

import torch_npu_ext as ext
from torch_npu_ext.mods.tracer import trace


def packaged(module, inputs, folder, **options):
    program = torch.export.export(module, tuple(inputs), **options)
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(folder / "model.pt2"))
    return torch._inductor.aoti_load_package(path)


class EveryAttentionOp(torch.nn.Module):
    """Each list of each op is empty in one call, and filled in another."""

    def __init__(self):
        super().__init__()
        self.bias = torch.nn.Buffer(torch.randn(400))
        self.no_mods = trace(None, None, torch.float32, torch.device("cpu"))[0]

    def score_mod(self, s, b, h, i, j):
        return 0.5 * s + self.bias[j + 3]

    def forward(self, x):
        qkv, length = (x, x * 2, x + 1), x.shape[2]
        mask = ext.create_block_mask(causal, None, None, length, length, "cpu")
        arguments = (*qkv, self.no_mods, [], [], [], [], [], None, "auto")
        out, lse, row_max, row_sum = torch.ops.npu_ext.flex_attention(*arguments)
        backward = torch.ops.npu_ext.flex_attention_backward
        grad_query = backward(x, lse * 0, out, row_max, row_sum, [], *arguments)[0]
        return ext.flex_attention(*qkv), ext.flex_attention(*qkv, self.score_mod, mask), grad_query


@pytest.mark.compiles
def test_aotinductor_packages_every_attention_op(tmp_path):
    module, length = EveryAttentionOp(), torch.export.Dim("length", min=2, max=390)
    example = [torch.randn(1, 2, 300, 16)]
    loaded = packaged(module, example, tmp_path, dynamic_shapes=({2: length},))
    for x in (example[0], torch.randn(1, 2, 20, 16)):
        query, others = x.clone().requires_grad_(), (x * 2, x + 1)
        plain = reference(query, *others)[0]
        modified = reference(query, *others, module.score_mod, causal)[0]
        expected = plain, modified, *torch.autograd.grad(plain, query, x.double())
        for actual, right in zip(loaded(x), expected, strict=True):
            assert_close(actual, right)


@pytest.mark.compiles
@pytest.mark.parametrize("need_schedule", [0, 1])
def test_aotinductor_packages_the_exchange(need_schedule, tmp_path):
    with opened([1 << 14] * 2) as everyones:
        layer = Layer(everyones, need_schedule)
        layer.check(packaged(layer, [tensor.clone() for tensor in layer.inputs(0)], tmp_path))


TORCHS_OP, OUR_OP = torch.ops.higher_order.flex_attention, torch.ops.npu_ext.flex_attention.default


def all_but_torchs_op(context, op, *args, **kwargs):
    return CheckpointPolicy.MUST_RECOMPUTE if op is TORCHS_OP else CheckpointPolicy.PREFER_SAVE


@in_modes(CPP, AOT, INDUCTOR, NPU, GE, NPU_INDUCTOR)
@pytest.mark.parametrize(
    ("policy", "forwards"),
    [([TORCHS_OP], 1), ([OUR_OP], 1), ([], 2), (all_but_torchs_op, 2)],
    ids=["torchs", "ours", "neither", "recompute"],
)
def test_a_checkpoint_policy_for_torchs_op_holds_under_patch(mode, policy, forwards):
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)

    def layer(*qkv):
        return checkpoint(torch_flex.flex_attention, *qkv, use_reentrant=False, context_fn=contexts)

    qkv = make_qkv(dtype=torch.float16)
    with ext.patch(), routes_taken() as taken:
        assert_same_gradients([mode.compile(layer)(*qkv)], [reference(*qkv)[0]], qkv)
    assert len(taken.forward) == forwards


@in_modes(CPP, Mode("portable"), NPU)
def test_flops_are_counted_as_for_torchs_attention(mode):
    qkv = make_qkv(10, 30, batch=2, heads=4, kv_heads=2, depth=16, value_depth=8)
    with FlopCounterMode(display=False) as theirs, sdpa_kernel(SDPBackend.MATH):
        torch.nn.functional.scaled_dot_product_attention(*qkv, enable_gqa=True)
    on_device = moved(qkv, mode.device)
    with FlopCounterMode(display=False) as forward:
        out = ext.flex_attention(*on_device, mask_mod=causal, enable_gqa=True)
    with FlopCounterMode(display=False) as backward:
        out.sum().backward()
    assert forward.get_total_flops() == theirs.get_total_flops() > 0
    # Grouping saves no products, and the formula of older releases cannot take it.
    shapes = [(2, 4, *tensor.shape[2:]) for tensor in (out, *qkv)]
    assert backward.get_total_flops() == torch.utils.flop_counter.sdpa_backward_flop_count(*shapes)

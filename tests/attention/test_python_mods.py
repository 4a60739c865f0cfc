"""Mods outside the closed set, which run as ATen tiles."""

import math
import warnings

import pytest
import torch
from harness import (
    AOT,
    AOT_DYNAMIC,
    INDUCTOR,
    NPU,
    NPU_INDUCTOR,
    Mode,
    assert_close,
    assert_same_gradients,
    causal,
    check,
    in_modes,
    make_qkv,
)
from oracle import reference

import torch_npu_ext as ext
from torch_npu_ext.compat.torch_import import TORCH

pytestmark = pytest.mark.filterwarnings("ignore:.*outside the closed set")

LENGTH = 140
generator = torch.Generator().manual_seed(0)
q_latent = torch.randn(1, 4, LENGTH, 3, generator=generator).requires_grad_()
k_latent = torch.randn(1, 2, LENGTH, 3, generator=generator).requires_grad_()
top_tiles = torch.randint(9, (1, 4, 9, 3), generator=generator)


@torch.library.custom_op("npu_ext_tests::approximate_tanh", mutates_args=())
def approximate_tanh(x: torch.Tensor) -> torch.Tensor:
    return x.tanh()


approximate_tanh.register_fake(torch.empty_like)
approximate_tanh.register_vmap(lambda info, in_dims, x: (approximate_tanh(x), in_dims[0]))


class Tanh(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return approximate_tanh(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(output)

    @staticmethod
    def backward(ctx, grad):
        return grad * (1 - ctx.saved_tensors[0] ** 2)


class ReverseGradient(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x):
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(ctx, grad):
        return -grad


def latent(s, b, h, i, j):
    return s + torch.einsum("d,d", q_latent[b, h, i], k_latent[b, h // 2, j])


def selected_tiles(b, h, i, j):
    return (top_tiles[b, h, i // 16] == (j // 16).unsqueeze(-1)).any(-1)


def selected_row(s, b, h, i, j):
    row = k_latent[0, 0].index_select(0, j.reshape(1))
    return s + (row[0] if row.ndim == 2 else row).sum()


MODS = {
    "einsum": (latent, causal),
    "any": (None, selected_tiles),
    "index_select": (selected_row, None),
    "custom_op": (lambda s, b, h, i, j: 2 * Tanh.apply(s / 2), None),
    "own_backward": (lambda s, b, h, i, j: ReverseGradient.apply(s), None),
}
EAGER = Mode()


@in_modes(EAGER, AOT, AOT_DYNAMIC, NPU)
@pytest.mark.parametrize("name", MODS)
@pytest.mark.long_with("dynamic")
def test_forward_and_backward(mode, name):
    qkv = make_qkv(LENGTH, heads=4, kv_heads=2)
    check(mode.attention(), qkv, *MODS[name], learned=[q_latent, k_latent], enable_gqa=True)


class Unchanged(ReverseGradient):
    @staticmethod
    def forward(x):
        return x


class Saving(ReverseGradient):
    @staticmethod
    def forward(x):
        return 2 * x

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.save_for_backward(*inputs)


@pytest.mark.parametrize("apply", [ReverseGradient.apply, Unchanged.apply, Saving.apply])
@pytest.mark.parametrize("has_frame", [True, False])
def test_an_autograd_function_is_noticed_however_little_it_does(apply, has_frame, monkeypatch):
    if not has_frame:  # as from torch 2.14 on
        monkeypatch.setattr("torch_npu_ext.compat.autograd.APPLY_CODE", None)
    qkv, bias = make_qkv(), torch.randn(8, requires_grad=True)
    assert "autograd.Function" in ext.explain(*qkv, lambda s, b, h, i, j: apply(s)).reason
    assert ext.explain(*qkv, lambda s, b, h, i, j: s + (2 * bias).exp()[j]).route == "cpp"


@pytest.mark.compiles
def test_all_kinds_of_mod_at_once_with_dynamic_shapes():
    def score_mod(s, b, h, i, j):
        for name in ("einsum", "index_select", "custom_op", "own_backward"):
            s = MODS[name][0](s, b, h, i, j)
        return s

    qkv, learned = make_qkv(LENGTH, heads=4, kv_heads=2), [q_latent, k_latent]
    check(AOT_DYNAMIC.attention(), qkv, score_mod, selected_tiles, learned=learned, enable_gqa=True)


@in_modes(EAGER, INDUCTOR, NPU, NPU_INDUCTOR)
def test_block_lists_stay_binding(mode):
    mask = ext.create_block_mask(selected_tiles, 1, 4, LENGTH, LENGTH, "cpu", 16)
    mask.mask_mod = lambda b, h, i, j: i >= 0
    qkv = make_qkv(LENGTH, heads=4)
    check(mode.attention(), qkv, latent, selected_tiles, block_mask=mask, learned=[q_latent])


@in_modes(EAGER, AOT)
def test_the_score_mod_never_meets_a_hidden_position(mode):
    weight, embedding = torch.randn(4, requires_grad=True), torch.nn.Embedding(LENGTH, 4)

    def with_distance(distance):
        def score_mod(s, b, h, i, j):
            d = distance(i, j)
            learned = embedding(d)[h] - weight[h] * torch.log(1.0 + d)
            return s + q_latent[b, h, i] @ k_latent[b, 0, j] + learned + 8 // (d + 1)

        return score_mod

    qkv = make_qkv(LENGTH, heads=4)
    out = mode.attention()(*qkv, with_distance(lambda i, j: i - j), mask_mod=causal)
    expected = reference(*qkv, with_distance(lambda i, j: (i - j).abs()), causal)[0]
    assert_close(out, expected)
    assert_same_gradients([out], [expected], [*qkv, weight, embedding.weight, q_latent])


@pytest.mark.parametrize(
    "mask_mod",
    [
        lambda b, h, i, j: (j < 1) & (top_tiles[j, 0, 0, 0] >= 0),
        lambda b, h, i, j: torch.where(j < 1, top_tiles[j, 0, 0, 0] >= 0, False),
        lambda b, h, i, j: ~((j >= 1) | (top_tiles[j, 0, 0, 0] < 0)),
    ],
)
def test_a_mask_may_guard_its_own_lookup(mask_mod):
    qkv = make_qkv(heads=4)
    assert_close(ext.flex_attention(*qkv, latent, mask_mod=mask_mod), qkv[2][:, :, [0] * 8])


def test_16_bit_captures_are_computed_and_summed_in_float32():
    table, edges = torch.randn(2, 8).bfloat16().requires_grad_(), 2 ** torch.arange(7)

    def biased(table):
        return lambda s, b, h, i, j: (
            s + table[h, (abs(i - j) >= edges).cumsum(0)[-1]] * (1 + j / 300)
        )

    qkv = make_qkv(600, grad=False)
    out, expected = (
        ext.flex_attention(*qkv, biased(table)),
        reference(*qkv, biased(table.double()))[0],
    )
    assert_close(out, expected)
    assert_same_gradients([out], [expected], [table])


@in_modes(EAGER, AOT)
def test_in_place_operators_stay_inside_their_mod(mode):
    def mask_mod(b, h, i, j):
        visible = i < 6
        i += 2
        visible &= i >= j
        return visible

    qkv = make_qkv(heads=4)
    expected = reference(*qkv, latent, lambda b, h, i, j: (i < 6) & (i + 2 >= j))[0]
    assert_close(mode.attention()(*qkv, latent, mask_mod=mask_mod), expected)


@pytest.mark.parametrize("is_tensor", [torch.is_tensor, lambda x: isinstance(x, torch.Tensor)])
def test_a_mod_that_tests_for_a_tensor_gets_one(is_tensor):
    check(ext.flex_attention, make_qkv(), lambda s, b, h, i, j: s + j if is_tensor(j) else s)


def test_hidden_keys_are_not_computed():
    qkv = make_qkv(2048, heads=4)
    explained = ext.explain(*qkv, latent, mask_mod=lambda b, h, i, j: (i - j).abs() < 32)
    assert 63 / 2048 < explained.computed_share < (128 + 63) / 2048


@in_modes(EAGER, AOT)
def test_slices_and_new_axes_in_a_lookup(mode):
    def score_mod(s, b, h, i, j):
        return s + q_latent[b, :, i, 1].sum() + k_latent[..., j, None, :2].sum()

    qkv = make_qkv(LENGTH, heads=4)
    bias = q_latent[0, :, :, 1].sum(0)[:, None] + k_latent[..., :2].sum((0, 1, 3))
    out = mode.attention()(*qkv, score_mod)
    expected = reference(*qkv, lambda s, b, h, i, j: s + bias[i, j])[0]
    assert_close(out, expected)
    assert_same_gradients([out], [expected], [*qkv, q_latent, k_latent])


# From 2.14 on, `apply` has no Python frame to take the name from.
FUNCTION = "the autograd.Function Tanh" if TORCH < (2, 14) else "an autograd.Function"


@pytest.mark.parametrize(("name", "named"), [("einsum", "einsum"), ("custom_op", FUNCTION)])
def test_one_warning_names_the_operation(name, named):
    qkv = make_qkv(heads=4)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            ext.flex_attention(*qkv, MODS[name][0]).sum().backward(inputs=qkv)
    (message,) = (str(w.message) for w in caught if w.category is UserWarning)
    assert "score_mod uses" in message
    assert named in message
    (declined,) = ext.explain(*qkv, MODS[name][0]).declined
    assert (declined.route, declined.cause) == ("cpp", "python_mod")
    assert named in declined.reason


def test_a_function_that_touches_nothing_keeps_its_backward():
    class Identity(ReverseGradient):
        @staticmethod
        def forward(x):
            return x

    qkv = make_qkv()
    out = ext.flex_attention(*qkv, lambda s, b, h, i, j: Identity.apply(s))
    (reversed_grad,) = torch.autograd.grad(out.sum(), qkv[0])
    assert_close(reversed_grad, -torch.autograd.grad(reference(*qkv)[0].sum(), qkv[0])[0])


def test_backward_sees_the_closure_as_it_was_in_forward():
    qkv, tables = make_qkv(), [torch.randn(8, 3, requires_grad=True) for _ in range(2)]
    outs, expected = [], []
    for weight, table in enumerate(tables, 1):

        def score_mod(s, b, h, i, j):
            return s * weight + (table[i] * table[j]).prod()  # noqa: B023

        outs.append(ext.flex_attention(*qkv, score_mod))
        expected.append(reference(*qkv, score_mod)[0])
    assert_same_gradients(outs, expected, [*qkv, *tables])


def test_changing_a_capture_in_place_before_backward_is_refused():
    table = torch.randn(8, 3)
    out = ext.flex_attention(*make_qkv(), lambda s, b, h, i, j: s + table[j].prod())
    table += 1
    with pytest.raises(RuntimeError, match="changed in place"):
        out.sum().backward()


@pytest.mark.quick
@pytest.mark.compiles
def test_lookups_fault_only_at_visible_positions():
    short, qkv = torch.randn(5, 3), make_qkv()

    def score_mod(s, b, h, i, j):
        return s + short[j].prod()

    out = ext.flex_attention(*qkv, score_mod, mask_mod=lambda b, h, i, j: j < 5)
    assert_close(out, reference(qkv[0], qkv[1][:, :, :5], qkv[2][:, :, :5], score_mod)[0])
    with pytest.raises(IndexError, match=r"score_mod indexes past.*q_idx=5, kv_idx=5"):
        ext.flex_attention(*qkv, score_mod, mask_mod=causal)
    with pytest.raises(RuntimeError, match="score_mod indexes past"):
        AOT.attention()(*qkv, score_mod, mask_mod=causal)


def test_a_mask_that_turns_on_a_bad_lookup_is_refused():
    short = torch.ones(5, 3)
    with pytest.raises(IndexError, match=r"mask_mod indexes past.*kv_idx=5"):
        ext.flex_attention(*make_qkv(), mask_mod=lambda b, h, i, j: short[j].prod() < 0)


def test_a_python_if_after_the_unknown_operation_points_to_where():
    def score_mod(s, b, h, i, j):
        return s if latent(s, b, h, i, j) > 0 else -s

    with pytest.raises(TypeError, match=r"torch\.where"):
        ext.flex_attention(*make_qkv(heads=4), score_mod)


def test_rows_that_see_nothing_and_empty_inputs():
    qkv = make_qkv(heads=4)
    check(ext.flex_attention, qkv, latent, lambda b, h, i, j: i > j)
    check(ext.flex_attention, qkv, latent, lambda b, h, i, j: i < 0)
    out, lse = ext.flex_attention(*make_qkv(8, 0, heads=4), latent, return_lse=True)
    assert not out.any()
    assert (lse == -math.inf).all()


def test_autocast_casts_the_inputs_and_nothing_else():
    qkv = make_qkv(heads=4)
    with torch.autocast("cpu", torch.bfloat16):
        out, lse = ext.flex_attention(*qkv, latent, return_lse=True)
    expected = reference(*(t.bfloat16() for t in qkv), latent)
    assert out.dtype == torch.bfloat16
    assert_close(out, expected[0])
    assert_close(lse, expected[1])


def test_torch_func_grad_and_vmap():
    query, key, value = make_qkv(heads=4, grad=False)
    queries = torch.stack([query, 2 * query])

    def gradients(attend):
        return torch.vmap(torch.func.grad(lambda q: attend(q, key, value, latent).square().sum()))

    expected = gradients(lambda *args: reference(*args)[0])(queries)
    assert_close(gradients(ext.flex_attention)(queries), expected)


def test_forcing_the_cpp_route_names_the_obstacle():
    with pytest.raises(ValueError, match=r"'cpp', which cannot serve this call: .* uses einsum"):
        ext.flex_attention(*make_qkv(heads=4), latent, kernel_options={"route": "cpp"})


def test_an_error_that_is_kept_leaves_no_checkpoint_open():
    """A notebook keeps the last error, and with it the frames of the call."""
    with pytest.raises(IndexError) as kept:
        ext.flex_attention(*make_qkv(LENGTH + 1, heads=4), latent)
    assert torch._C._autograd._top_saved_tensors_default_hooks(True) is None
    assert kept.tb is not None

"""The simulated ops that route tokens to experts and back, and a whole layer made of them."""

import pytest
import torch
from harness import GE, GE_DYNAMIC, NPU, assert_close, in_modes, moved
from language_oracle import GARBAGE_INT32, GARBAGE_INT64, call, moe_layer

from torch_npu_ext import sim
from torch_npu_ext.sim import chips, state

pytestmark = pytest.mark.simulator

ops = torch.ops.npu
EXPERTS, TOP_K, HIDDEN = 6, 2, 8
# Three tokens with two choices each. Sorted by expert, the choices are 1, 4, 2, 0, 3, 5.
CHOSEN = torch.tensor([[4, 1], [2, 4], [1, 4]], dtype=torch.int32)
TOKENS = torch.arange(1.0, 4.0)[:, None].repeat(1, HIDDEN)
ROUTING = {"expert_num": EXPERTS, "expert_tokens_num_type": 1, "expert_tokens_num_flag": True}


def route(x=TOKENS, expert_idx=CHOSEN, **changes):
    options = {**ROUTING, "active_expert_range": [0, EXPERTS], **changes}
    return call(ops.npu_moe_init_routing_v2, x, expert_idx, **options)


def firsts(rows):
    """The first number of each row, with -1 for NaN."""
    return rows[..., 0].nan_to_num(-1).tolist()


@pytest.mark.parametrize(("shape", "dtype"), [((6, 5), torch.float32), ((2, 3, 5), torch.float16)])
def test_gating_takes_the_largest_probabilities_and_numbers_them_by_column(shape, dtype):
    x = torch.randn(shape).to(dtype)
    weights, experts, row_idx = call(ops.npu_moe_gating_top_k_softmax, x, k=2)
    expected = x.double().softmax(-1).topk(2)
    assert_close(weights, expected.values)
    assert experts.tolist() == expected.indices.tolist()
    assert row_idx.view(6, 2).tolist() == [[token, 6 + token] for token in range(6)]


def test_a_finished_token_gets_an_expert_beyond_the_last_which_routing_leaves_out():
    logits, finished = torch.arange(6.0).repeat(3, 1), torch.tensor([False, True, False])
    _, experts, _ = call(ops.npu_moe_gating_top_k_softmax, logits, finished, 2)
    assert experts.tolist() == [[5, 4], [6, 6], [5, 4]]
    assert route(expert_idx=experts)[1].tolist() == [2, 0, -1, -1, 3, 1]


@pytest.mark.parametrize(
    ("changes", "tokens", "row_idx"),
    [
        ({}, [1, 3, 2, 1, 2, 3], [3, 0, 2, 4, 1, 5]),
        ({"row_idx_type": 1}, [1, 3, 2, 1, 2, 3], [1, 4, 2, 0, 3, 5]),
        ({"active_num": 2}, [1, 3], [3, 0, 2, 4, 1, 5]),
        ({"active_expert_range": [2, 5]}, [2, 1, 2, 3, -1, -1], [1, -1, 0, 2, -1, 3]),
        (
            {"active_expert_range": [2, 5], "row_idx_type": 1},
            [2, 1, 2, 3, -1, -1],
            [2, 0, 3, 5, GARBAGE_INT32, GARBAGE_INT32],
        ),
    ],
)
def test_routing_sorts_the_copies_by_expert_and_then_by_token(changes, tokens, row_idx):
    copies, actual_idx, _, scales = route(scale=TOKENS[:, 0], **changes)
    assert firsts(copies) == firsts(scales[:, None]) == tokens
    assert actual_idx.tolist() == row_idx


@pytest.mark.parametrize(
    ("form", "expected"),
    [(0, [1, 1, 4]), (1, [1, 0, 3]), (2, [[2, 1], [4, 3], [0, 0], *[[GARBAGE_INT64] * 2] * 3])],
)
def test_routing_counts_the_active_experts_and_leaves_unasked_scales_undefined(form, expected):
    _, _, group_list, scales = route(expert_tokens_num_type=form, active_expert_range=[2, 5])
    assert group_list.tolist() == expected
    assert scales.isnan().all()


def test_with_a_capacity_routing_drops_the_last_choices_and_pads_with_zeros():
    copies, row_idx, sizes, _ = route(drop_pad_mode=1, expert_capacity=2)
    assert firsts(copies) == [[0, 0], [1, 3], [2, 0], [0, 0], [1, 2], [0, 0]]
    assert row_idx.tolist() == [8, 2, 4, 9, 3, -1]
    assert sizes.tolist() == [0, 2, 1, 0, 3, 0]


def finalize_inputs(mode=0, dtype=torch.float32):
    """The arguments in the op's order, and what it should return."""
    shapes = ((6, HIDDEN), (3, HIDDEN), (3, HIDDEN), (EXPERTS, HIDDEN), (3, TOP_K))
    rows, skip1, skip2, bias, scales = (torch.randn(shape).to(dtype) for shape in shapes)
    is_padded = mode in (1, 3)
    places = [[3, 0], [2, 4], [1, -1 if is_padded else 5]]
    expected = skip1.double() + skip2.double()
    for token, pair in enumerate(places):
        for choice, place in enumerate(pair):
            if place >= 0:
                term = rows[place].double() + bias[CHOSEN[token, choice]].double()
                expected[token] += scales[token, choice].double() * term
    row_idx = torch.tensor(places, dtype=torch.int32)
    arguments = {
        "expanded_permuted_rows": rows.view(3, 2, HIDDEN) if is_padded else rows,
        "skip1": skip1,
        "skip2": skip2,
        "bias": bias,
        "scales": scales,
        "expanded_src_to_dst_row": (row_idx if mode >= 2 else row_idx.T).flatten(),
        "export_for_source_row": CHOSEN,
        "drop_pad_mode": mode,
    }
    return arguments, expected


def finalize(arguments):
    return call(ops.npu_moe_finalize_routing, *arguments.values())


@pytest.mark.parametrize(
    ("mode", "dtype"),
    [(0, torch.float32), (1, torch.float16), (2, torch.bfloat16), (3, torch.float32)],
)
def test_finalize_sums_the_weighted_rows_of_each_token(mode, dtype):
    arguments, expected = finalize_inputs(mode, dtype)
    assert_close(finalize(arguments), expected)


def test_finalize_takes_float32_scales_beside_bfloat16():
    arguments, expected = finalize_inputs(2, torch.bfloat16)
    assert_close(finalize(arguments | {"scales": arguments["scales"].float()}), expected)


def test_without_scales_finalize_only_reorders_the_rows():
    row_idx = torch.tensor([2, 0, 1], dtype=torch.int32)
    out = call(ops.npu_moe_finalize_routing, TOKENS, None, None, None, None, row_idx, None)
    assert firsts(out) == [3, 1, 2]


def test_outside_the_padded_modes_a_dropped_choice_spoils_its_token_even_with_a_scale_of_0():
    arguments, _ = finalize_inputs(2)
    arguments["expanded_src_to_dst_row"][2], arguments["scales"][1, 0] = -1, 0
    assert finalize(arguments).isnan().all(1).tolist() == [False, True, False]


@pytest.mark.compiles
def test_both_versions_of_finalize_run_under_ge():
    def both(by_column, padded):
        return ops.npu_moe_finalize_routing(*by_column), ops.npu_moe_finalize_routing(*padded)

    cases = [finalize_inputs(0), finalize_inputs(3)]
    with sim.counters() as counted:
        results = GE.compile(both)(*(list(arguments.values()) for arguments, _ in cases))
    for result, (_, expected) in zip(results, cases, strict=True):
        assert_close(result, expected)
    assert {"ge::MoeFinalizeRouting", "ge::MoeFinalizeRoutingV2"} <= set(counted.launches)


def layer(x, logits, gate_up, down, form=1, first=0, end=EXPERTS):
    """The part of a layer's result that the experts from `first` to `end` give."""
    weights, experts, _ = ops.npu_moe_gating_top_k_softmax(logits, None, TOP_K)
    options = {**ROUTING, "expert_tokens_num_type": form, "active_expert_range": [first, end]}
    rows, row_idx, groups, _ = ops.npu_moe_init_routing_v2(x, experts, **options)
    grouping = {"group_list": groups, "group_list_type": form, "group_type": 0, "split_item": 2}
    (rows,) = ops.npu_grouped_matmul([rows], [gate_up[first:end]], **grouping)
    (rows,) = ops.npu_grouped_matmul([ops.npu_swiglu(rows)], [down[first:end]], **grouping)
    # Only a padded mode skips the choices of the other experts.
    rows, mode = (rows, 2) if end - first == EXPERTS else (rows[None], 3)
    return ops.npu_moe_finalize_routing(rows, None, None, None, weights, row_idx, None, mode)


def layer_inputs(tokens, dtype=torch.float16):
    """x, the router's logits and the two weights. No token chooses expert 1."""
    shapes = ((tokens, HIDDEN), (tokens, EXPERTS), (EXPERTS, HIDDEN, 10), (EXPERTS, 5, HIDDEN))
    x, logits, gate_up, down = (torch.randn(shape).to(dtype) for shape in shapes)
    logits[:, 1] = -9
    return x, logits, gate_up, down


@pytest.mark.quick
@in_modes(NPU, GE, GE_DYNAMIC)
def test_a_whole_layer_matches_a_loop_over_its_tokens(mode):
    def each_form(*inputs):
        return [layer(*inputs, form) for form in (0, 1, 2)], layer(*inputs, first=2, end=5)

    compiled = mode.compile(each_form)
    for tokens in (7, 13) if mode.dynamic else (7,):
        inputs = layer_inputs(tokens)
        results, share = compiled(*inputs)
        for result in results:
            assert_close(result, moe_layer(*inputs, TOP_K))
        assert_close(share, moe_layer(*inputs, TOP_K, experts=range(2, 5)))


def test_a_captured_layer_routes_the_tokens_of_each_replay(npu):
    places, graph = moved(layer_inputs(7), npu), torch.npu.NPUGraph()
    with torch.npu.graph(graph):
        out = layer(*places)
    inputs = layer_inputs(7)
    for place, tensor in zip(places, inputs, strict=True):
        place.copy_(tensor)
    graph.replay()
    assert_close(out.cpu(), moe_layer(*inputs, TOP_K))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((TOKENS[0],), "rank of x"),
        ((CHOSEN,), "dtype of x"),
        ((TOKENS, None, HIDDEN + 1), "k is 9"),
        ((torch.ones(1, 2048), None, 1025), "from 1 to 1024"),
        ((TOKENS, torch.ones(3)), "dtype of finished"),
        ((TOKENS, torch.ones(3, 1, dtype=torch.bool)), "shape of finished"),
    ],
)
def test_gating_refuses_what_the_device_does_not_take(arguments, message):
    with pytest.raises(RuntimeError, match=f"npu_moe_gating_top_k_softmax: .*{message}"):
        call(ops.npu_moe_gating_top_k_softmax, *arguments)


PADDED = {"drop_pad_mode": 1, "expert_capacity": 2}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": TOKENS[None]}, "rank of x"),
        ({"expert_idx": CHOSEN.long()}, "dtype of expert_idx"),
        ({"expert_idx": CHOSEN[:2]}, "shape of expert_idx"),
        ({"expert_idx": CHOSEN + 3}, "an entry of expert_idx is 7"),
        ({"expert_idx": CHOSEN - 3}, "an entry of expert_idx is -2"),
        ({"scale": torch.ones(6)}, "shape of scale"),
        ({"expert_num": -1}, "expert_num is -1"),
        ({"expert_num": 5121, "expert_tokens_num_type": 2}, "from 1 to 5120"),
        ({"expert_tokens_num_flag": False}, "expert_tokens_num_flag is False"),
        ({"expert_tokens_num_type": 3}, "expert_tokens_num_type is 3"),
        ({"active_expert_range": [0, 7]}, "active_expert_range"),
        ({"active_num": -2}, "active_num is -2"),
        ({"row_idx_type": 2}, "row_idx_type is 2"),
        ({"drop_pad_mode": 2}, "drop_pad_mode is 2"),
        ({**PADDED, "expert_capacity": 4}, "expert_capacity is 4"),
        ({**PADDED, "row_idx_type": 1}, "row_idx_type with drop_pad_mode=1"),
        ({**PADDED, "expert_tokens_num_type": 0}, "expert_tokens_num_type with drop_pad_mode=1"),
        ({**PADDED, "active_expert_range": [1, 6]}, "active_expert_range with drop_pad_mode=1"),
    ],
)
def test_routing_refuses_what_the_device_does_not_take(changes, message):
    with pytest.raises(RuntimeError, match=f"npu_moe_init_routing_v2: .*{message}"):
        route(**changes)


def test_a_950_does_not_cut_the_copies_short(monkeypatch):
    monkeypatch.setattr(state, "chip", chips.CHIPS["950"])
    with pytest.raises(RuntimeError, match="active_num on a 950 is 2"):
        route(active_num=2)


@pytest.mark.parametrize("changes", [{"quant_mode": 1}, {"offset": torch.ones(1)}])
def test_quantised_routing_is_named_as_not_simulated(changes):
    with pytest.raises(NotImplementedError, match=f"does not implement {next(iter(changes))}="):
        route(**changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"drop_pad_mode": 4}, "drop_pad_mode is 4"),
        ({"drop_pad_mode": 3}, "rank of expanded_permuted_rows"),
        ({"expanded_permuted_rows": torch.ones(0, HIDDEN)}, "size of expanded_permuted_rows"),
        ({"expanded_permuted_rows": torch.ones(7, HIDDEN)}, "shape of expanded_permuted_rows"),
        ({"expanded_src_to_dst_row": torch.arange(6)}, "dtype of expanded_src_to_dst_row"),
        ({"expanded_src_to_dst_row": CHOSEN}, "shape of expanded_src_to_dst_row"),
        ({"expanded_src_to_dst_row": CHOSEN.flatten() + 2}, "an entry of expanded_src_to_dst_row"),
        ({"scales": torch.ones(3, TOP_K).half()}, "dtype of scales"),
        ({"skip1": None}, "skip2 is given, but it needs skip1"),
        ({"skip1": torch.ones(HIDDEN)}, "shape of skip1"),
        ({"export_for_source_row": None}, "bias needs it"),
        ({"export_for_source_row": CHOSEN + 2}, "an entry of export_for_source_row is 6"),
        ({"bias": torch.ones(1, HIDDEN)}, "number of choices for a token is 2"),
    ],
)
def test_finalize_refuses_what_the_device_does_not_take(changes, message):
    with pytest.raises(RuntimeError, match=f"npu_moe_finalize_routing: .*{message}"):
        finalize(finalize_inputs()[0] | changes)


def test_finalize_takes_no_k():
    # Older releases have no such argument, and torch says so.
    with pytest.raises(RuntimeError, match=r"aclnnMoeFinalizeRoutingV4|expected at most 8"):
        finalize(finalize_inputs()[0] | {"k": 2})

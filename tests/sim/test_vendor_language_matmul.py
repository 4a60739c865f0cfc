"""The simulated grouped matmul, against one product for each row."""

import pytest
import torch
from harness import GE, assert_close, moved
from language_oracle import GARBAGE_INT64, call, products

from torch_npu_ext.sim import chips, state

pytestmark = pytest.mark.simulator

matmul = torch.ops.npu.npu_grouped_matmul
# Seven rows of four experts, of which the second has none.
SIZES, ENDS, EXPERTS = [2, 0, 4, 1], [2, 2, 6, 7], [0, 0, 2, 2, 2, 2, 3]
PAIRS = [[0, 2], [2, 4], [3, 1], [GARBAGE_INT64, 0]]
GROUP_LISTS = [torch.tensor(form) for form in (ENDS, SIZES, PAIRS)]
K, N = 5, 3


def operands(dtype=torch.float16, rows=7):
    """x, the stacked weight and the stacked bias."""
    bias = torch.randn(4, N).to(torch.float32 if dtype == torch.bfloat16 else dtype)
    return torch.randn(rows, K).to(dtype), torch.randn(4, K, N).to(dtype), bias


def by_rows(form, **changes):
    options = {"group_list": GROUP_LISTS[form], "group_list_type": form}
    return {**options, "split_item": 2, "group_type": 0, **changes}


def weight_gradient(x, dy):
    weight = torch.zeros(4, K, N, dtype=torch.float64, requires_grad=True)
    return torch.autograd.grad(products(x, weight, EXPERTS), weight, dy[:7].double())[0]


@pytest.mark.parametrize(
    ("form", "dtype"), [(0, torch.float16), (1, torch.float32), (2, torch.bfloat16)]
)
def test_each_row_meets_its_own_weight_and_later_rows_are_garbage(form, dtype):
    x, weight, bias = operands(dtype, rows=9)
    (y,) = call(matmul, [x], [weight], bias=[bias], output_dtype=dtype, **by_rows(form))
    assert_close(y[:7], products(x, weight, EXPERTS, bias))
    assert y[7:].isnan().all()


def test_a_list_of_pairs_may_be_in_any_order_but_ends_at_its_first_empty_group():
    x, weight, _ = operands()
    pairs = torch.tensor([[3, 1], [0, 2], [1, 0], [2, 4]])
    (y,) = call(matmul, [x], [weight], **by_rows(2, group_list=pairs))
    assert_close(y[:3], products(x, weight, [3, 0, 0]))
    assert y[3:].isnan().all()


@pytest.mark.parametrize(
    ("is_x_split", "options"),
    [
        (False, by_rows(0, split_item=3)),
        (False, by_rows(2)),
        (True, by_rows(1)),
        (True, by_rows(0, group_list=None)),
        (True, {"group_type": -1}),
        (False, {"group_list": ENDS, "split_item": 1}),
        (False, {"group_list": ENDS, "split_item": 3}),
        (True, {"group_list": ENDS, "split_item": 2}),
    ],
)
def test_lists_of_tensors_give_the_same_rows(is_x_split, options):
    x, weight, bias = operands()
    parts = list(x.split(SIZES)) if is_x_split else [x]
    outputs = call(matmul, parts, list(weight), bias=list(bias), **options)
    assert_close(torch.cat(outputs), products(x, weight, EXPERTS, bias))


def test_ungrouped_products_may_differ_in_every_size():
    x = [torch.randn(shape).half() for shape in ((2, 3, 4), (1, 5, 6))]
    weight = [torch.randn(shape).half() for shape in ((4, 7), (6, 2))]
    for y, left, right in zip(call(matmul, x, weight, group_type=-1), x, weight, strict=True):
        assert_close(y, left.double() @ right.double())


@pytest.mark.parametrize("form", [0, 1])
def test_two_more_calls_give_the_gradients_of_the_input_and_the_weight(form):
    (x, weight, _), dy = operands(rows=9), torch.randn(9, N).half()
    (dx,) = call(matmul, [dy], [weight.mT], **by_rows(form))
    (dweight,) = call(matmul, [x.T], [dy], **by_rows(form, group_type=2, split_item=3))
    assert_close(dx[:7], products(dy, weight.mT, EXPERTS))
    assert_close(dweight, weight_gradient(x, dy))


def test_the_weight_gradient_of_no_rows_at_all_is_garbage():
    options = by_rows(1, group_type=2, group_list=torch.zeros(4, dtype=torch.int64))
    (dweight,) = call(matmul, [torch.ones(0, K).T], [torch.ones(0, N)], **options)
    assert dweight.isnan().all()


X, WEIGHT, DY = torch.ones(7, K).half(), torch.ones(4, K, N).half(), torch.ones(7, N).half()
TRANSPOSED = torch.ones(N, K).half().T


def attempt(x=(X,), weight=(WEIGHT,), **changes):
    return matmul(*moved((list(x), list(weight)), "npu"), **moved(by_rows(0, **changes), "npu"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"group_type": None}, "group_type is None"),
        ({"group_type": 1}, "group_type is 1"),
        ({"split_item": 0}, "split_item with group_type=0"),
        ({"group_type": -1}, "split_item with group_type=-1"),
        ({"group_type": -1, "split_item": 0}, "group_type=-1 takes none"),
        ({"group_list": None}, "group_list is None"),
        ({"group_list": GROUP_LISTS[0].int()}, "dtype of group_list"),
        ({"group_list": torch.tensor([2, 7])}, "shape of group_list"),
        ({"group_list": torch.tensor(SIZES)}, "size of group 1 in group_list is -2"),
        ({"group_list_type": 1}, "total size in group_list is 17"),
        ({"group_list_type": 2}, "shape of group_list"),
        ({"group_list_type": 3}, "group_list_type is 3"),
        ({"group_list_type": 2, "group_list": torch.tensor([[4, 1]] * 4)}, "an id in group_list"),
        ({"x": X.split([1, 1, 4, 1]), "weight": WEIGHT}, r"have \[1, 1, 4, 1\] rows"),
        ({"x": [X, X]}, "length of x, with one weight"),
        ({"x": [X[None]]}, "rank of x"),
        ({"x": [X.T.contiguous().T]}, "only group_type=2 takes a transposed x"),
        ({"weight": [WEIGHT[0]]}, "rank of a single weight"),
        ({"weight": [WEIGHT.mT]}, "shape of a group's weight"),
        ({"weight": [WEIGHT.float()]}, "dtype of weight"),
        ({"weight": [*WEIGHT[:3], TRANSPOSED]}, "partly transposed"),
        ({"weight": [WEIGHT[0]] * 129}, "length of weight is 129"),
        ({"weight": [WEIGHT[:1].expand(1025, K, N)]}, "number of groups is 1025"),
        ({"weight": [torch.ones(4, K, 65536).half()]}, "innermost axis is 65536"),
        ({"x": [X.float()], "weight": WEIGHT.float()}, "with several weights"),
        ({"bias": [torch.ones(4, N)]}, "dtype of bias"),
        ({"bias": [torch.ones(N).half()]}, "shape of bias"),
        ({"output_dtype": torch.float32}, "output_dtype is torch.float32"),
        ({"act_type": 5}, "act_type without quantisation"),
        ({"tuning_config": [8]}, "tuning_config is 8"),
        ({"group_type": 2, "x": [X.T.contiguous()], "weight": [DY]}, "x is not transposed"),
        ({"group_type": 2, "x": [X.T], "weight": [DY.T.contiguous().T]}, "no transposed weight"),
        ({"group_type": 2, "x": [X.T], "weight": [DY], "bias": [DY]}, "group_type=2 takes none"),
        ({"group_list": ENDS}, "rank of weight beside a Python list"),
        ({"group_list": [2, 2, 6, 6], "weight": WEIGHT}, "last entry of group_list"),
        ({"group_list": SIZES, "group_list_type": 1}, "group_list_type beside a Python list"),
    ],
)
def test_what_the_device_does_not_take_is_refused(changes, message):
    with pytest.raises(RuntimeError, match=f"npu_grouped_matmul: .*{message}"):
        attempt(**changes)


def test_a_950_refuses_a_list_of_pairs(monkeypatch):
    monkeypatch.setattr(state, "chip", chips.CHIPS["950"])
    with pytest.raises(RuntimeError, match="only with quantisation"):
        attempt(group_list=GROUP_LISTS[2], group_list_type=2)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weight": [WEIGHT.to(torch.int8)]}, "weight=<quantised tensor of torch.int8>"),
        ({"per_token_scale": [torch.ones(7)]}, "per_token_scale=<list of tensors>"),
        ({"group_type": 2, "weight": [DY, DY]}, "group_type=2 with several weights"),
        ({"group_type": 2, "group_list_type": 2}, "group_list_type=2 with group_type=2"),
    ],
)
def test_what_is_not_simulated_is_named(changes, message):
    with pytest.raises(NotImplementedError, match=message):
        attempt(**changes)


@pytest.mark.compiles
def test_each_form_runs_under_ge():
    def forms(x, weight, bias, dy, ends, sizes, pairs):
        joined = {"split_item": 2, "group_type": 0}
        weights, biases = list(weight.unbind()), list(bias.unbind())
        return [
            matmul([x], [weight], bias=[bias], group_list=ends, **joined),
            matmul([x], [weight], bias=[bias], group_list=pairs, group_list_type=2, **joined),
            matmul([x], weights, bias=biases, group_list=ENDS, **joined),
            matmul([x[:2], x[2:6]], weights[::2], bias=biases[::2], group_type=-1),
            matmul([x.T], [dy], group_list=sizes, group_list_type=1, split_item=3, group_type=2),
        ]

    (x, weight, bias), dy = operands(torch.bfloat16), torch.randn(7, N).bfloat16()
    *results, separate, (dweight,) = GE.compile(forms)(x, weight, bias, dy, *GROUP_LISTS)
    expected = products(x, weight, EXPERTS, bias)
    for (y,) in results:
        assert_close(y, expected)
    assert_close(torch.cat(separate), expected[:6])
    assert_close(dweight, weight_gradient(x, dy))

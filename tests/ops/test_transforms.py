"""torch.func, and what training and serving code wraps around attention."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from harness import (
    AOT,
    CPP,
    INDUCTOR,
    PORTABLE,
    assert_close,
    assert_same_gradients,
    causal,
    check,
    every_route,
    in_modes,
    make_qkv,
    may_take_portable,
    run,
)
from oracle import reference
from torch import func
from torch.autograd import forward_ad
from torch.utils import checkpoint

import torch_npu_ext as ext


def biased(attend):
    def function(query, key, value, table):
        return attend(
            query, key, value, lambda s, b, h, i, j: s + table[h, i - j + 7], mask_mod=causal
        )

    return function


def oracle(*args, **kwargs):
    return reference(*args, **kwargs)[0]


def inputs(grad=False):
    return [*make_qkv(batch=2, grad=grad), torch.randn(2, 15, requires_grad=grad)]


def grad_of(attend):
    return func.grad(lambda *args: biased(attend)(*args).square().sum(), argnums=(0, 1, 2, 3))


def assert_all_close(actual, expected):
    for mine, right in zip(actual, expected, strict=True):
        assert_close(mine, right)


@in_modes(CPP, PORTABLE, AOT)
def test_grad(mode):
    args = inputs()
    transformed = mode.compile(grad_of(mode._replace(backend=None).attention()))
    assert_all_close(transformed(*args), grad_of(oracle)(*args))


@in_modes(CPP, PORTABLE, AOT)
@pytest.mark.parametrize("mapped", [0, 1, 3], ids=["query", "key", "capture"])
def test_vmap(mode, mapped):
    args = inputs(grad=True)
    args[mapped] = torch.randn(*args[mapped].shape, 3, requires_grad=True)
    in_dims = tuple(-1 if n == mapped else None for n in range(4))
    out = mode.compile(func.vmap(biased(mode._replace(backend=None).attention()), in_dims))(*args)
    entries = [[*args[:mapped], entry, *args[mapped + 1 :]] for entry in args[mapped].unbind(-1)]
    expected = torch.stack([biased(oracle)(*entry) for entry in entries])
    assert_close(out, expected)
    assert_same_gradients([out], [expected], args)


def test_vmap_over_nothing():
    query, *rest = inputs()
    out = func.vmap(biased(ext.flex_attention), (0, None, None, None))(query[None][:0], *rest)
    assert out.shape == (0, *query.shape)


@may_take_portable
@every_route
def test_per_sample_gradients(mode):
    query, *rest = inputs()
    queries = torch.stack([query, -query, 2 * query])
    actual = func.vmap(grad_of(mode.attention()), (0, None, None, None))(queries, *rest)
    for number, entry in enumerate(queries):
        assert_all_close([grads[number] for grads in actual], grad_of(oracle)(entry, *rest))


def test_jacrev():
    args = inputs()

    def jacobian(attend):
        return func.jacrev(lambda *args: biased(attend)(*args)[0, 0, 5], argnums=(0, 3))(*args)

    assert_all_close(jacobian(ext.flex_attention), jacobian(oracle))


def test_functionalize():
    args = inputs()
    assert_close(func.functionalize(biased(ext.flex_attention))(*args), biased(oracle)(*args))


def with_dual(function, x):
    with torch.no_grad(), forward_ad.dual_level():
        return function(forward_ad.make_dual(x, torch.ones_like(x)))


def twice_backward(function, x):
    (grad,) = torch.autograd.grad(function(x.requires_grad_()), x, create_graph=True)
    (grad.square().sum() + x.sum()).backward()


@pytest.mark.parametrize("varied", [0, 3], ids=["query", "capture"])
@pytest.mark.parametrize(
    ("transform", "message"),
    [
        (lambda f, x: func.jvp(f, (x,), (torch.ones_like(x),)), "forward-mode"),
        (lambda f, x: func.jacfwd(f)(x), "forward-mode"),
        (lambda f, x: func.hessian(f)(x), "forward-mode"),
        (with_dual, "forward-mode"),
        (lambda f, x: func.grad(lambda y: func.grad(f)(y).sum())(x), "second derivatives"),
        (twice_backward, "second derivatives"),
    ],
    ids=["jvp", "jacfwd", "hessian", "dual", "grad-of-grad", "double-backward"],
)
def test_other_transforms_raise_and_never_give_zeros(transform, message, varied):
    args = inputs()

    def loss(x):
        return biased(ext.flex_attention)(*args[:varied], x, *args[varied + 1 :]).sum()

    with pytest.raises(NotImplementedError, match=message):
        transform(loss, args[varied])


def saving_attention():
    return checkpoint.create_selective_checkpoint_contexts(
        [torch.ops.npu_ext.flex_attention.default]
    )


@in_modes(CPP, INDUCTOR)
@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {"use_reentrant": False, "context_fn": saving_attention},
    ],
    ids=["reentrant", "plain", "selective"],
)
def test_activation_checkpointing(mode, options):
    args, attend = inputs(grad=True), biased(ext.flex_attention)
    out = mode.compile(lambda *args: checkpoint.checkpoint(attend, *args, **options))(*args)
    expected = torch.autograd.grad(biased(oracle)(*args).square().sum(), args)
    out.square().sum().backward()
    assert_all_close([arg.grad for arg in args], expected)


@in_modes(CPP, PORTABLE, INDUCTOR)
def test_inference_mode(mode):
    parameter = torch.randn(2, 15, requires_grad=True)
    with torch.inference_mode():
        args = [*make_qkv(grad=False), parameter]
        out = biased(mode.attention())(*args)
    assert_close(out, biased(oracle)(*args))


@may_take_portable
@every_route
def test_threads_call_at_once_with_their_own_closures(mode):
    def work(number):
        for length in range(1, 200, 33):
            bias = torch.randn(length, requires_grad=True)

            def score_mod(s, b, h, i, j, bias=bias):
                return (s * number).asinh() + bias[j]

            check(mode.attention(), make_qkv(length), score_mod, causal, learned=[bias])
        return number

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(1, 9))) == list(range(1, 9))


@pytest.mark.quick
@pytest.mark.compiles
def test_a_graph_break_at_the_call_falls_back_to_eager_rules():
    def score_mod(s, b, h, i, j):
        torch._dynamo.graph_break()
        return s + (i - j)

    check(torch.compile(ext.flex_attention, backend="aot_eager"), make_qkv(), score_mod, causal)


@pytest.mark.compiles
def test_attributes_set_around_a_compiled_call_are_kept():
    class State:
        phase = None

    @AOT.compile
    def step(state, *qkv):
        state.phase = "before"
        out = ext.flex_attention(*qkv, mask_mod=causal)
        state.phase = "after"
        return out

    state = State()
    step(state, *make_qkv())
    assert state.phase == "after"


@pytest.mark.compiles
def test_compiled_graphs_hold_our_op_and_no_higher_order_op():
    from torch._dynamo.backends.common import aot_autograd

    targets = []

    def collect(graph, _):
        targets.extend(str(node.target) for node in graph.graph.nodes if node.op == "call_function")
        return torch._functorch.aot_autograd.make_boxed_func(graph)

    attend = torch.compile(biased(ext.flex_attention), backend=aot_autograd(fw_compiler=collect))
    attend(*inputs(grad=True)).sum().backward()
    assert [target for target in targets if "flex" in target] == [
        "npu_ext.flex_attention.default",
        "npu_ext.flex_attention_backward.default",
    ]


@pytest.mark.processes
def test_ddp_and_fsdp2_average_the_gradient_of_a_learned_bias(tmp_path):
    worker = Path(__file__).with_name("data_parallel_worker.py")
    done = run(sys.executable, worker, tmp_path / "store", GLOO_SOCKET_IFNAME="lo")
    assert done.stdout.count("matches") == 8  # 2 ranks, 2 wrappers, eager and compiled

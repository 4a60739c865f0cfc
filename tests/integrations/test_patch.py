"""Code that calls torch's own flex_attention, under `patch()`."""

import inspect

import pytest
import torch
from harness import (
    AOT,
    CPP,
    INDUCTOR,
    Mode,
    assert_close,
    causal,
    check,
    in_modes,
    make_qkv,
)
from oracle import reference
from torch.nn.attention import flex_attention as torch_flex
from torch.nn.attention.flex_attention import (
    AuxRequest,
    FlexKernelOptions,
    create_block_mask,
    flex_attention,
)
from transformers import LlamaConfig, LlamaForCausalLM

import torch_npu_ext as ext
from torch_npu_ext.integrations import redirect

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
TORCH_CODE = flex_attention.__code__, create_block_mask.__code__


@pytest.fixture(autouse=True)
def _unpatched_afterwards():
    yield
    ext.unpatch()


def is_patched():
    return (flex_attention.__code__, create_block_mask.__code__) != TORCH_CODE


def our_ops_in(function, *args, **kwargs):
    with torch.autograd.profiler.profile() as profile:
        function(*args, **kwargs)
    names = {event.name for event in profile.function_events}
    return {name.removeprefix("npu_ext::") for name in names if name.startswith("npu_ext::")}


def masked_attention(query, key, value, score_mod=None, mask_mod=causal, **options):
    mask = create_block_mask(mask_mod, None, None, query.shape[2], key.shape[2], query.device)
    return flex_attention(query, key, value, score_mod, mask, **options)


@in_modes(CPP, AOT)
def test_torchs_function_trains_on_the_cpu(mode):
    bias = torch.randn(8, requires_grad=True)
    with ext.patch():
        attend = mode.compile(masked_attention)
        check(attend, make_qkv(), lambda s, b, h, i, j: s + bias[j], causal, learned=[bias])


@pytest.mark.compiles
def test_torchs_function_can_itself_be_compiled_by_inductor():
    with ext.patch():
        mask = create_block_mask(causal, None, None, 8, 8)
        check(INDUCTOR.compile(flex_attention), make_qkv(), None, causal, block_mask=mask)


def test_torchs_arguments_are_all_accepted():
    qkv = make_qkv(heads=4, kv_heads=2)
    options = dict.fromkeys(FlexKernelOptions.__annotations__, 1)
    options |= {"fwd_BLOCK_M": 64, "bwd_num_warps": 4, "BACKEND": "TRITON"}
    with ext.patch():
        out, aux = masked_attention(
            *qkv,
            scale=0.5,
            enable_gqa=True,
            kernel_options=options,
            return_aux=AuxRequest(lse=True, max_scores=True),
        )
    for actual, expected in zip((out, *aux), reference(*qkv, None, causal, 0.5), strict=True):
        assert_close(actual, expected)


@pytest.mark.quick
@pytest.mark.compiles
@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_holds_our_ops_and_outlives_the_patch(strict):
    class Attention(torch.nn.Module):
        def forward(self, query, key, value):
            return masked_attention(query, key, value)

    qkv = make_qkv(grad=False)
    with ext.patch():
        program = torch.export.export(Attention(), tuple(qkv), strict=strict).module()
    assert our_ops_in(program, *qkv) == {"block_states", "flex_attention"}
    assert_close(program(*qkv), reference(*qkv, None, causal)[0])


@pytest.mark.quick
@pytest.mark.compiles
@pytest.mark.parametrize(
    ("function", "patched_at_first"),
    [(flex_attention, True), (lambda *qkv: flex_attention(*qkv) + 1, False)],
)
def test_a_compiled_function_follows_each_change(function, patched_at_first):
    qkv, graphs = make_qkv(grad=False), []
    if patched_at_first:
        ext.patch()
    compiled = torch.compile(function, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    for patched in [patched_at_first, not patched_at_first] * 2:
        ext.patch() if patched else ext.unpatch()
        assert our_ops_in(compiled, *qkv) == ({"flex_attention"} if patched else set())
    assert len(graphs) == 2


def test_backward_may_run_after_the_block():
    qkv = make_qkv()
    with ext.patch():
        out = flex_attention(*qkv)
    (expected,) = torch.autograd.grad(reference(*qkv)[0].sum(), qkv[0])
    assert_close(torch.autograd.grad(out.sum(), qkv[0])[0], expected)


@pytest.mark.quick
@pytest.mark.compiles
@in_modes(CPP, Mode(backend="eager"))
def test_other_devices_keep_torchs_implementation(mode, monkeypatch):
    monkeypatch.setattr(torch_flex, "_validate_device", lambda *qkv: None)  # it refuses `meta`
    on_meta = [tensor.to("meta") for tensor in make_qkv(grad=False)]
    with ext.patch():
        assert our_ops_in(mode.compile(masked_attention), *on_meta) == set()
        assert our_ops_in(create_block_mask, causal, 1, 1, 8, 8) == {"block_states"}


def test_unpatch_restores_torch_exactly():
    def snapshot():
        functions = (torch_flex.flex_attention, torch_flex.create_block_mask)
        return dict(vars(torch_flex)), [(f, dict(vars(f)), inspect.signature(f)) for f in functions]

    before = snapshot()
    ext.patch(), ext.patch()
    assert snapshot() == before
    masked_attention(*make_qkv())
    ext.unpatch()
    assert not is_patched()
    ext.unpatch()
    assert snapshot() == before
    assert our_ops_in(create_block_mask, causal, 1, 1, 8, 8, "cpu") == set()


def test_a_block_undoes_only_its_own_call():
    with ext.patch():
        with pytest.raises(KeyError), ext.patch():
            raise KeyError
        assert is_patched()
    assert not is_patched()

    ext.patch()
    with ext.patch():
        pass
    assert is_patched()
    with ext.patch():
        ext.unpatch()
    assert not is_patched()


def test_blocks_may_overlap_as_those_of_two_threads_do():
    first, second = ext.patch(), ext.patch()
    first.__exit__(None, None, None)
    assert is_patched()
    second.__exit__(None, None, None)
    assert not is_patched()


def test_someone_elses_replacement_is_left_alone(monkeypatch):
    monkeypatch.setattr(redirect, "_unpatched_flex_attention", None)
    monkeypatch.setattr(redirect, "_torch_flex_attention", masked_attention)
    with pytest.raises(RuntimeError, match="Import torch_npu_ext before"):
        ext.patch()
    assert not is_patched()


@pytest.mark.compiles
def test_a_transformers_model_trains_with_its_flex_attention():
    sizes = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2)
    model, tokens = LlamaForCausalLM(config), torch.randint(99, (2, 8))
    padding = torch.arange(8) < torch.tensor([[8], [5]])

    def gradients(implementation):
        model.set_attn_implementation(implementation)
        loss = model(tokens, attention_mask=padding, labels=tokens).loss
        return torch.autograd.grad(loss, list(model.parameters()))

    # transformers compiles the call. Inductor would take ten seconds more.
    with ext.patch(), torch.compiler.set_stance(force_backend="aot_eager"):
        actual = gradients("flex_attention")
    for ours, expected in zip(actual, gradients("eager"), strict=True):
        assert_close(ours, expected)

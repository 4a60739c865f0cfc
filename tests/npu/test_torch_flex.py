"""torch's own flex_attention on `npu`: with torch_npu's patches, and with ours in their place."""

import ast
import inspect
from pathlib import Path

import pytest
import torch
from harness import assert_close, assert_same_gradients, causal, make_qkv
from oracle import reference
from torch.nn.attention import flex_attention as torch_flex
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from torch_npu_ext.compat.torch_import import TORCH
from torch_npu_ext.integrations import torch_flex_on_npu as patches

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
AUTOCAST = torch._C.DispatchKey.AutocastPrivateUse1
OPS = torch.ops.higher_order.flex_attention, torch.ops.higher_order.flex_attention_backward


def torchs_own_device_check():
    """torch_npu keeps no reference to the function that it replaces."""
    source = Path(inspect.getfile(torch_flex)).read_text()
    (node,) = [n for n in ast.parse(source).body if getattr(n, "name", "") == "_validate_device"]
    names = {"Tensor": torch.Tensor}
    exec(ast.unparse(node), names)
    return names["_validate_device"]


def in_place():
    return torch_flex._validate_device, *(op.py_kernels.get(AUTOCAST) for op in OPS)


@pytest.fixture
def bare_torch(npu, monkeypatch):
    """As under a torch_npu release that patches nothing."""
    monkeypatch.setattr(patches._PATCHES[-1], "_ours", None)
    monkeypatch.setattr(torch_flex, "_validate_device", torchs_own_device_check())
    for op in OPS:
        others = {key: kernel for key, kernel in op.py_kernels.items() if key != AUTOCAST}
        monkeypatch.setattr(op, "py_kernels", others)
        monkeypatch.setattr(op, "_dispatch_cache", {})


def check_under_autocast(npu, dtype, *, compiled=False, dynamic=False):
    """Backward runs under autocast too, which is when the backward op needs its kernel."""
    leaves = [*make_qkv(12, 20, heads=4, kv_heads=2), torch.randn(20, requires_grad=True)]
    slopes = torch.rand(4)

    def biased_by(bias, slopes):
        return lambda score, b, h, i, j: score + bias[j] * slopes[h]

    def attend(query, key, value, bias, slopes, mask):
        options = {"enable_gqa": True, "return_aux": AuxRequest(lse=True)}
        return flex_attention(query, key, value, biased_by(bias, slopes), mask, **options)

    if compiled:
        attend = torch.compile(attend, fullgraph=True, dynamic=dynamic)
    mask = create_block_mask(causal, None, None, 12, 20, "cpu").to(npu)
    rounded = [tensor.to(dtype) for tensor in leaves[:3]]
    expected = reference(*rounded, biased_by(leaves[3], slopes), causal)[:2]
    with torch.autocast("npu", dtype=dtype):
        out, aux = attend(*(tensor.to(npu) for tensor in (*leaves, slopes)), mask)
        assert (out.dtype, aux.lse.dtype) == (dtype, torch.float32)
        assert_close(out.cpu(), expected[0])
        assert_close(aux.lse.cpu(), expected[1])
        assert_same_gradients([out.cpu(), aux.lse.cpu()], expected, leaves, dtype)


@pytest.mark.compiles
def test_what_torch_npu_provides_is_kept_and_the_rest_supplied(npu):
    if TORCH < (2, 13):
        assert set(patches.states().values()) == {"installed"}
        return check_under_autocast(npu, torch.bfloat16)
    before = in_place()
    assert all(function.__module__.startswith("torch_npu.") for function in before)
    patches.install()
    assert set(patches.states().values()) == {"not needed, already provided"}
    patches.uninstall()
    assert in_place() == before
    check_under_autocast(npu, torch.bfloat16)


@pytest.mark.compiles
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_ours_serve_eager(npu, bare_torch, dtype):
    patches.install()
    check_under_autocast(npu, dtype)


@pytest.mark.compiles
@pytest.mark.parametrize(("dtype", "dynamic"), [(torch.bfloat16, False), (torch.float32, True)])
def test_ours_serve_inductor(npu, bare_torch, dtype, dynamic):
    patches.install()
    check_under_autocast(npu, dtype, compiled=True, dynamic=dynamic)


@pytest.mark.compiles
def test_float64_is_not_cast(npu, bare_torch):
    patches.install()
    qkv = [tensor.to(npu) for tensor in make_qkv(dtype=torch.float64, grad=False)]
    with torch.autocast("npu"):
        assert flex_attention(*qkv).dtype == qkv[0].dtype


@pytest.mark.quick
@pytest.mark.compiles
def test_installing_is_idempotent_and_reversible(npu, bare_torch):
    bare, qkv = in_place(), [tensor.to(npu) for tensor in make_qkv(grad=False)]
    assert set(patches.states().values()) == {"missing"}
    patches.install()
    installed = in_place()
    patches.install()
    assert in_place() == installed
    assert set(patches.states().values()) == {"installed"}
    with torch.autocast("npu"):
        flex_attention(*qkv)
        patches.uninstall()
        assert in_place() == bare
        with pytest.raises(ValueError, match="only supported on CUDA"):
            flex_attention(*qkv)
        with pytest.raises(NotImplementedError, match="AutocastPrivateUse1"):
            OPS[0](*qkv, None, (), 1.0, {})


def test_each_gap_is_filled_alone_and_a_later_replacement_stays(bare_torch):
    def theirs(*args):
        pass

    OPS[0].py_impl(AUTOCAST)(theirs)
    patches.install()
    assert list(patches.states().values())[1:] == ["installed"] * 2
    torch_flex._validate_device = theirs
    patches.uninstall()
    assert in_place() == (theirs, theirs, None)


def test_other_devices_keep_torchs_checks(bare_torch):
    patches.install()
    if "backward on CPU" in inspect.getsource(torch_flex):  # Older releases have no such check.
        with pytest.raises(NotImplementedError, match="does not support backward on CPU"):
            flex_attention(*make_qkv())
    with pytest.raises(ValueError, match="Found input tensors on meta"):
        flex_attention(*(tensor.to("meta") for tensor in make_qkv()))

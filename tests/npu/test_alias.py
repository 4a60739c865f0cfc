"""`torch_npu._ext`, in each order of importing the three packages."""

import ctypes
import sys
import textwrap
import types
from pathlib import Path

import pytest
import torch
from harness import run_python

import torch_npu_ext as ext
from torch_npu_ext import sim
from torch_npu_ext.integrations import alias
from torch_npu_ext.sim import cann, cuda_build

# torchair lies inside torch_npu, so it can never load first: naming it earlier relies on torch's
# autoload of torch_npu. The three packages thus load in one of three orders.
ORDERS = {
    "ours, torch_npu, torchair": """
        os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
        import torch_npu_ext
        assert "torch_npu" not in sys.modules
        from torch_npu._ext import flex_attention
        is_older = torch_npu_ext.compat.torch_import.TORCH < (2, 13)  # and may import Dynamo itself
        assert is_older or "torch._dynamo" not in sys.modules
        import torchair""",
    "torch_npu by autoload, ours, torchair": "import torch_npu_ext, torchair, torch_npu",
    # This one also stands for a release that lacks a patch, which importing ours must supply.
    "torch_npu, torchair, ours": """
        import torch_npu, torchair, torch
        kernels = torch.ops.higher_order.flex_attention.py_kernels
        kernels.pop(torch._C.DispatchKey.AutocastPrivateUse1, None)
        import torch_npu_ext
        assert torch._C.DispatchKey.AutocastPrivateUse1 in kernels""",
}
LOAD_CANN = """
import ctypes, os, sys
for path in sys.argv[1:]:
    ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
"""
# torch_npu 2.14 aborts beside a CUDA build. The simulator gets round that, and here it is not used.
BESIDE_CUDA = f"""
folder = {str(Path(torch.__file__).parent / "lib")!r}
c10 = ctypes.CDLL(f"{{folder}}/libc10.so")
if find_keys := getattr(c10, "_Z{cuda_build._KEYS}", None):
    ctypes.CDLL(f"{{folder}}/libc10_cuda.so")
    find_keys.restype = ctypes.c_void_p
    ctypes.CDLL(sys.argv[1]).sim_set_keys_aside(ctypes.c_void_p(find_keys()))
"""
CHECK = """
assert torch_npu_ext.flex_attention is sys.modules["torch_npu"]._ext.flex_attention
import torch, torch_npu._ext
from torch_npu._ext import *
assert (explain, read_context) == (torch_npu_ext.explain, torch_npu_ext.afd.read_context)
if "torchair._ge_concrete_graph.fx2ge_converter" in sys.modules:
    ops = torch.ops.npu_ext.flex_attention, torch.ops.npu_ext.flex_attention_backward
    assert all(hasattr(op.default, "_ge_converter") for op in ops)
    print("with converters")
"""


def cann_stand_ins():
    """Their files. Loaded by path, they let torch_npu be imported without our package."""
    if not sim.is_enabled():
        return []

    def path_of(soname):
        link_map = ctypes.POINTER(ctypes.c_char_p)()
        handle, wants_link_map = ctypes.c_void_p(ctypes.CDLL(soname)._handle), 2
        ctypes.CDLL(None).dlinfo(handle, wants_link_map, ctypes.byref(link_map))
        return link_map[1].decode()

    return [path_of(soname) for soname in (cann._RUNTIME, *cann._OTHER_LIBRARIES)]


@pytest.mark.processes
@pytest.mark.parametrize("order", ORDERS)
def test_any_order_of_imports_gives_the_alias(order):
    quick_exit = "sys.stdout.flush(); os._exit(0)"  # tearing torch down takes a second
    prelude = LOAD_CANN + BESIDE_CUDA * bool(torch.version.cuda and sim.is_enabled())
    code = "\n".join([prelude, textwrap.dedent(ORDERS[order]), CHECK, quick_exit])
    done = run_python(code, *cann_stand_ins(), TORCH_DEVICE_BACKEND_AUTOLOAD="1")
    assert ("with converters" in done.stdout) == ("torchair" in ORDERS[order])


def test_the_alias_holds_our_objects_themselves(npu):
    import torch_npu._ext

    expected = {name: getattr(ext.afd, name) for name in ext.afd.__all__}
    names = ("create_block_mask", "explain", "flex_attention", "varlen_attn", "write_kv_cache")
    names += ("balanced_order", "shard_batch", "split_moe")
    expected |= {name: getattr(ext, name) for name in names}
    assert {name: getattr(torch_npu._ext, name) for name in torch_npu._ext.__all__} == expected


def test_only_what_the_vendor_lacks_is_added_to_its_module(npu, monkeypatch):
    import torch_npu._afd

    vendors = torch_npu._afd.create_schedule_context_holder
    assert vendors.__module__ == "torch_npu._afd"
    older = types.ModuleType("torch_npu._afd")
    vars(older).update(__spec__=torch_npu._afd.__spec__, create_schedule_context_holder=vendors)
    monkeypatch.setitem(sys.modules, "torch_npu._afd", older)
    alias.install(torch_npu)
    assert older.create_schedule_context_holder is vendors
    assert older.ffn_worker_scheduler is ext.afd.ffn_worker_scheduler
    assert not hasattr(older, "read_context")
    assert "ffn_worker_scheduler" in alias.states()["our names in torch_npu._afd"]

"""Private names of torch, torch_npu and torchair: only compat/ uses them, and each is still there.

Several are only looked up in a hook or behind `getattr`, where a rename would raise nothing and
simply switch a feature off.
"""

import ast
import importlib
import importlib.util
import pkgutil
import re
from pathlib import Path

import pytest
import torch
from harness import ROOT

from torch_npu_ext.compat import compilers, frames, torchair
from torch_npu_ext.compat.torch_import import TORCH

PACKAGE = ROOT / "torch_npu_ext"
SOURCES = sorted({*PACKAGE.rglob("*.py"), *ROOT.glob("ops/**/*.py"), *ROOT.glob("meta/**/*.py")})
TREES = {path: ast.parse(path.read_text()) for path in SOURCES}
IN_COMPAT = [tree for path, tree in TREES.items() if path.parent.name == "compat"]
MODULE_NAME = re.compile(r"torch(_npu|air)?(\.\w+)+")
# These belong to named tuples, ctypes, sys and transformers, and the last is our own alias.
NOT_THEIRS = {
    *("_replace", "_asdict", "_make", "_fields", "_field_defaults", "_fields_", "_getframe"),
    *("_from_config", "_can_set_attn_implementation", "_supports_flex_attn", "_supports_sdpa"),
    "torch_npu._ext",
}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def is_private_path(name):
    """All of torchair is, but for the functions at its top."""
    if not MODULE_NAME.fullmatch(name):
        return False
    parts = name.split(".")
    is_inside_torchair = parts[0] == "torchair" and len(parts) > 2
    return is_inside_torchair or "experimental" in parts or any(map(is_private, parts))


def our_attributes():
    nodes = [
        n for path, tree in TREES.items() if path.parent.name != "compat" for n in ast.walk(tree)
    ]
    stored = {
        node.attr
        for node in nodes
        if isinstance(node, ast.Attribute)
        and isinstance(node.ctx, ast.Store)
        and ast.unparse(node.value) == "self"
    }
    functions = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    return (
        stored
        | functions
        | {"_npu_ext_mark", "_npu_ext_documents", "_npu_ext_function", "_npu_ext_is_shard"}
    )


def names_in(tree):
    """The full dotted name wherever the source shows it, and else the bare private attribute."""
    imported = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imported |= {a.asname or a.name: a.name for a in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
    yield from filter(is_private_path, imported.values())
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str):
            if is_private_path(node.value):
                yield node.value
        elif isinstance(node, ast.Attribute):
            root, _, rest = ast.unparse(node).partition(".")
            if is_private_path(path := f"{imported.get(root)}.{rest}"):
                yield path
            elif is_private(node.attr) and root not in ("self", "cls"):
                yield node.attr
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "hasattr"):
            name = getattr(node.args[1], "value", None)
            if isinstance(name, str) and is_private(name):
                yield name


def test_only_compat_and_the_simulator_use_private_names():
    allowed = NOT_THEIRS | our_attributes()
    found = {
        (str(path.relative_to(ROOT)), name)
        for path, tree in TREES.items()
        if not {"compat", "sim"} & set(path.relative_to(ROOT).parts)
        for name in names_in(tree)
        if name not in allowed
    }
    assert found == set()


def test_the_search_finds_each_way_to_write_one():
    source = """
import torch
from torch._a import b
from torchair.c import d
torch._C.e(x._f, getattr(x, "_g"), "torch_npu._h", self._mine, torch.nn.Module)
"""
    assert set(names_in(ast.parse(source))) == {
        *("torch._a.b", "torchair.c.d", "torch._C", "torch._C.e", "_f", "_g", "torch_npu._h")
    }


def vendor_file(module):
    """For the modules of torch_npu that cannot be imported without Triton."""
    root = Path(importlib.util.find_spec("torch_npu").origin).parent.parent
    return root / f"{module.replace('.', '/')}.py"


def owner(path):
    return lambda name: hasattr(pkgutil.resolve_name(path), name)


def in_vendor_flex(name):
    return f"def {name}(" in vendor_file("torch_npu._inductor.kernel.flex_attention").read_text()


def has_converter(name):
    importlib.import_module("torchair._ge_concrete_graph.ge_converter.aten.index_copy")
    return hasattr(getattr(torch.ops.aten.index_copy.default, name), "require_meta")


def is_set_by_mark_static(name):
    importlib.import_module("torch._dynamo").mark_static(tensor := torch.ones(2))
    return getattr(tensor, name) == {0}


HCCL = owner("torch_npu._C._distributed_c10d.ProcessGroupHCCL")
# The names whose source does not show what they are looked up on.
PROBES = {
    "_version": owner("torch.Tensor"),
    "_base": owner("torch.Tensor"),
    "_data": owner("os.environ"),
    "_attn_implementation": owner("transformers.PreTrainedConfig"),
    "_swap_data_ptr_": owner("torch.UntypedStorage"),
    "_compute_dq_write_order_from_block_mask": owner("torch.nn.attention.flex_attention"),
    "_schema": lambda name: hasattr(torch.ops.aten.add.Tensor, name),
    "_dispatch_cache": lambda name: hasattr(torch.ops.higher_order.flex_attention, name),
    "_FrameAction": owner("torch._C._dynamo.eval_frame"),
    "_FrameExecStrategy": owner("torch._C._dynamo.eval_frame"),
    "_dynamo_static_indices": is_set_by_mark_static,
    "_dynamo_marked_constant": lambda name: hasattr(
        torch.compiler.assume_constant_result(lambda: None), name
    ),
    "_i_will_not_complain_if_bc_breaks_VariableTracker": owner(
        "torch._dynamo.comptime:ComptimeVar"
    ),
    "_i_will_not_complain_if_bc_breaks_InstructionTranslator": owner(
        "torch._dynamo.comptime:ComptimeContext"
    ),
    "_hop_name_to_variable_class": owner("torch._dynamo.variables.higher_order_ops"),
}
NPU_PROBES = {
    "_ge_converter": has_converter,
    "_NpuFxCompiler": owner("torchair.npu_fx_compiler"),
    "_window_register_and_exchange": HCCL,
    "_get_window_mem": HCCL,
    "_ExperimentalConfig": owner("torch_npu.profiler"),
    "_should_use_streaming_block_mask": in_vendor_flex,
    "torch_npu._inductor.kernel.flex_attention": lambda name: vendor_file(name).exists(),
}
# compat/ looks for these and does without. From 2.13 on, a missing one would be a rename.
NEWER_NAMES = {
    *("_swap_data_ptr_", "_should_use_streaming_block_mask"),
    *(".triton_experimental.", ".NpuDvmScheduling", ".NPUCombinedScheduling"),
    "_compute_dq_write_order_from_block_mask",
    "torch.nn.attention.flex_attention._compute_dq_write_order_from_block_mask",
    "torch_npu._inductor.kernel.flex_attention",
}


def expected_here(names):
    return sorted(set(names) - (set() if TORCH >= (2, 13) else NEWER_NAMES))


def used_in_compat():
    for name in expected_here({name for tree in IN_COMPAT for name in names_in(tree)} - NOT_THEIRS):
        needs_npu = name in NPU_PROBES or name.startswith(("torch_npu", "torchair"))
        yield pytest.param(name, marks=[pytest.mark.npu] if needs_npu else [])


@pytest.mark.parametrize("name", list(used_in_compat()))
def test_each_name_that_compat_uses_exists(name):
    if probe := PROBES.get(name) or NPU_PROBES.get(name):
        assert probe(name)
    else:
        assert "." in name, f"Add a probe for {name}."
        assert pkgutil.resolve_name(name) is not None


@pytest.mark.npu
def test_every_op_has_its_converter_once_torchair_is_loaded():
    importlib.import_module("torchair").get_npu_backend()
    names = [name for name in torch.ops.npu_ext if name != "name"]
    lacking = [
        n for n in names if not hasattr(getattr(torch.ops.npu_ext, n).default, "_ge_converter")
    ]
    # These two reach a graph only as their private twins.
    assert sorted(lacking) == ["attention_worker_scheduler_", "ffn_worker_scheduler_"]


@pytest.mark.npu
@pytest.mark.compiles
@pytest.mark.quick
def test_a_trace_knows_whether_torchair_asked_for_it(npu):
    """If it did not, the AFD ops would get effect tokens in place of their control edges."""
    answers = []

    @torch.compiler.allow_in_graph
    def asking(x):
        answers.append(torchair.is_torchair_tracing())
        return x + 1

    backends = {True: importlib.import_module("torchair").get_npu_backend(), False: "aot_eager"}
    for is_torchair, backend in backends.items():
        torch.compile(lambda x: asking(x), backend=backend, fullgraph=True)(torch.ones(2).to(npu))
        assert answers[-1] is is_torchair


@pytest.mark.npu
@pytest.mark.parametrize("part", expected_here(compilers.VENDOR_SCHEDULERS))
def test_torch_npu_still_has_each_inductor_backend(part):
    folder, name = vendor_file("torch_npu._inductor").with_suffix(""), part.strip(".")
    sources = (path.read_text() for path in folder.rglob("*.py"))
    assert (folder / name).is_dir() or any(f"class {name}(" in text for text in sources)


@pytest.mark.compiles
def test_dynamo_still_times_each_phase():
    compilers.restart_statistics()
    torch.compile(lambda x: x.sin() + 1, fullgraph=True)(torch.ones(3))
    assert [phase for phase, seconds in compilers.seconds_by_phase().items() if not seconds] == []
    assert compilers.dynamo_counts()["calls_captured"] == 2


@pytest.mark.compiles
@pytest.mark.quick
def test_traced_code_knows_its_backend_and_can_leave_a_call_for_after_the_graph():
    """Without that call, a GE graph would return stale results once a rank has died."""
    seen = []

    def note(tensor):
        seen.append(tensor.tolist())

    def inner(x):
        frames.call_after_graph(note, x + 1)
        return x * 2, frames.backend_name()

    for backend in ("eager", "aot_eager", "eager"):
        compiled = torch.compile(lambda x: inner(x), backend=backend, fullgraph=True)
        assert compiled(torch.tensor([len(seen)]))[1] == backend
    assert seen == [[1], [2], [3]]

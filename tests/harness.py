"""Inputs, execution modes and comparisons that the tests share."""

import contextlib
import gc
import os
import shutil
import subprocess
import sys
import textwrap
import types
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pytest
import tiers
import torch
from oracle import reference
from torch.nn.attention.flex_attention import BlockMask

import torch_npu_ext as ext
from torch_npu_ext.compat import releases
from torch_npu_ext.cpu import launch
from torch_npu_ext.cpu.prepared import PreparedForward
from torch_npu_ext.ops.attention import routes

ROOT = Path(__file__).parent.parent
# The oldest one that we accept lacks a few ops and converters that its post releases have.
IS_FIRST_TORCH_NPU = releases.installed("torch_npu") in ("2.10.0", "2.10.0.post2")
# Absolute, for values of order 1, and relative.
TOLERANCES = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


class Mode(NamedTuple):
    route: str = "auto"
    backend: str | None = None
    dynamic: bool = False
    device: str = "cpu"
    dtype: torch.dtype = torch.float32  # For the tests that leave it to the mode.

    def __str__(self):
        name = f"{self.backend or 'eager'}-{self.route}" + "-dynamic" * self.dynamic
        name += "-half" * (self.dtype is torch.float16)
        return name if self.device == "cpu" else f"{self.device}-{name}"

    def compile(self, function):
        """`function` in this mode. It takes and returns CPU tensors, wherever it runs."""
        compiled = self.compile_in_place(function)
        if self.device == "cpu":
            return compiled
        return lambda *args, **kwargs: moved(
            compiled(*moved(args, self.device), **moved(kwargs, self.device)), "cpu"
        )

    def compile_in_place(self, function):
        backend = self.backend
        if backend is None:
            return function
        if backend == "torchair":
            import torchair

            backend = torchair.get_npu_backend()
        return torch.compile(function, backend=backend, dynamic=self.dynamic, fullgraph=True)

    def attention(self):
        options = {"route": self.route}

        def attend(*args, **kwargs):
            return ext.flex_attention(*args, **kwargs, kernel_options=options)

        return self.compile(attend)

    def explain(self, *args, **kwargs):
        mode = self.backend if self.backend in ("torchair", "inductor") else "eager"
        args, kwargs = moved((args, kwargs), self.device)
        return ext.explain(*args, **kwargs, kernel_options={"route": self.route}, mode=mode)


CPP, PORTABLE = Mode("cpp"), Mode("portable")
AOT, AOT_DYNAMIC = Mode(backend="aot_eager"), Mode(backend="aot_eager", dynamic=True)
INDUCTOR, INDUCTOR_DYNAMIC = Mode(backend="inductor"), Mode(backend="inductor", dynamic=True)
NPU, NPU_PORTABLE = Mode(device="npu"), Mode("portable", device="npu")
GE, NPU_INDUCTOR = (Mode(backend=name, device="npu") for name in ("torchair", "inductor"))
GE_DYNAMIC = GE._replace(dynamic=True)
TRITON = Mode("triton", device="npu")


def in_modes(*modes):
    def marks(mode):
        return [pytest.mark.npu] * (mode.device == "npu") + [pytest.mark.compiles] * bool(
            mode.backend
        )

    cases = [pytest.param(mode, id=str(mode), marks=marks(mode)) for mode in modes]
    return pytest.mark.parametrize("mode", cases)


# The fused routes each serve only some calls, so test_routes.py forces them one by one.
ROUTES = (*(Mode(route.name) for route in routes.ROUTES["cpu"]), NPU, NPU_PORTABLE)
every_route = in_modes(*ROUTES)
every_route_and_ge = in_modes(*ROUTES, GE)
every_npu_mode = in_modes(NPU, GE, GE_DYNAMIC, NPU_INDUCTOR)
MODES = (*ROUTES, AOT, AOT_DYNAMIC, INDUCTOR, INDUCTOR_DYNAMIC, GE, GE_DYNAMIC, NPU_INDUCTOR)
may_take_portable = pytest.mark.filterwarnings("ignore:.*slower portable route")


def moved(value, device):
    """`value` with its tensors on `device`, including those that a mod captures.

    The oracle can then keep the original mod, and gradients flow back to the original tensors.
    """
    if isinstance(value, torch.Tensor):
        if value.is_meta or value.is_sparse:
            return value
        if IS_FIRST_TORCH_NPU and value.is_cpu and device != "cpu":
            value = value.clone()  # It refuses some tensors with gaps. A move closes those anyway.
        return value.to(device)
    if isinstance(value, BlockMask) and not value.kv_indices.is_meta:
        mask = value.to(device)
        mask.mask_mod = moved(value.mask_mod, device)
        return mask
    if isinstance(value, dict):
        return {key: moved(entry, device) for key, entry in value.items()}
    if isinstance(value, (list, tuple)):
        entries = [moved(entry, device) for entry in value]
        return type(value)(*entries) if hasattr(value, "_fields") else type(value)(entries)
    if isinstance(value, types.FunctionType) and not _is_installed(value):
        return _moved_function(value, device)
    return value


def _is_installed(function):
    return "site-packages" in function.__code__.co_filename and not function.__closure__


def _moved_function(function, device):
    code, scope = function.__code__, function.__globals__
    used = {
        name: scope[name] for name in code.co_names if scope.get(name, function) is not function
    }
    if "site-packages" not in code.co_filename and any(map(_may_hold_tensors, used.values())):
        # Dynamo would find the original module by its name, and the original tensors in it.
        scope = {**scope, **moved(used, device)}
        scope.pop("__name__", None)
    cells = [types.CellType(moved(c.cell_contents, device)) for c in function.__closure__ or ()]
    copy = types.FunctionType(code, scope, None, moved(function.__defaults__, device), tuple(cells))
    if scope is not function.__globals__ and scope.get(code.co_name) is function:
        scope[code.co_name] = copy
    return copy


def _may_hold_tensors(value):
    return isinstance(value, (torch.Tensor, dict, types.FunctionType))


def causal(b, h, q_idx, kv_idx):
    return q_idx >= kv_idx


def make_qkv(
    length=8, kv_length=None, *, batch=1, heads=2, kv_heads=None, depth=16, value_depth=None,
    dtype=torch.float32, grad=True,
):  # fmt: skip
    kv_shape = (
        batch,
        heads if kv_heads is None else kv_heads,
        length if kv_length is None else kv_length,
    )
    shapes = [
        (batch, heads, length, depth),
        (*kv_shape, depth),
        (*kv_shape, depth if value_depth is None else value_depth),
    ]
    return [torch.randn(shape).to(dtype).requires_grad_(grad) for shape in shapes]


def assert_close(actual, expected, dtype=None):
    """Sums cancel, so the absolute tolerance follows the size of the largest value."""
    tolerance = TOLERANCES[dtype or actual.dtype]
    finite = expected.detach()[expected.isfinite()]
    size = max(1.0, float(finite.abs().max())) if finite.numel() else 1.0
    torch.testing.assert_close(
        actual.double(), expected.double(), rtol=tolerance, atol=tolerance * size
    )


def assert_same_gradients(actual, expected, leaves, dtype=None):
    """Pulls the same random cotangents back through both lists of outputs."""
    cotangents = [torch.randn_like(output) for output in actual]
    options = {"allow_unused": True, "materialize_grads": True}
    ours = torch.autograd.grad(actual, leaves, cotangents, **options)
    theirs = torch.autograd.grad(expected, leaves, [c.double() for c in cotangents], **options)
    for mine, right in zip(ours, theirs, strict=True):
        assert_close(mine, right, dtype)


def check(attend, qkv, score_mod=None, mask_mod=None, *, learned=(), visible=None, **options):
    """Compares out, lse and all gradients. `mask_mod` is the oracle's if there is a block_mask."""
    if "block_mask" not in options:
        options["mask_mod"] = mask_mod
    out, lse = attend(*qkv, score_mod, return_lse=True, **options)
    expected = reference(*qkv, score_mod, mask_mod, options.get("scale"), visible)
    assert out.dtype == qkv[0].dtype
    assert_close(out, expected[0])
    assert_close(lse, expected[1])
    if leaves := [tensor for tensor in (*qkv, *learned) if tensor.requires_grad]:
        assert_same_gradients([out, lse], expected[:2], leaves, out.dtype)


class Taken(NamedTuple):
    forward: list[str]
    backward: list[str]


@contextlib.contextmanager
def routes_taken():
    """The routes that run in the block. Under torchair a route runs once, in the converter."""
    taken = Taken([], [])

    def noting(owner, method, names, name_of):
        real = getattr(owner, method)

        def wrapper(self, *args):
            names.append(name_of(self))
            return real(self, *args)

        return mock.patch.object(owner, method, wrapper)

    with (
        noting(routes.Choice, "forward", taken.forward, lambda choice: choice.route.name),
        noting(routes.Choice, "backward", taken.backward, lambda choice: choice.route.name),
        noting(PreparedForward, "run", taken.forward, lambda _: "cpp"),
    ):
        yield taken


@contextlib.contextmanager
def kernels_used():
    """The kinds of the distinct C++ kernels that the block launches, whenever they were built."""
    specs, kinds, real = set(), [], launch.kernel_function
    with mock.patch.object(launch, "kernel_function", lambda spec: specs.add(spec) or real(spec)):
        yield kinds
    kinds += sorted(spec.kind for spec in specs)


@contextlib.contextmanager
def as_a_950():
    """Simulates that chip, though its name was settled when the process started."""
    from torch_npu_ext.npu import chips as known
    from torch_npu_ext.sim import chips, state

    with (
        mock.patch.object(state, "chip", chips.CHIPS["950"]),
        mock.patch.object(known, "_is_950", return_value=True),
    ):
        yield


def skip_outside_ci(reason):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require_compilers(*names):
    tiers.note("other_compilers")
    require_programs(*names)


def require_programs(*names):
    if missing := [name for name in names if shutil.which(name) is None]:
        skip_outside_ci(f"needs {', '.join(missing)} (see .ci/run for the Debian packages)")


def python_environment(**variables):
    return {**os.environ, "PYTHONPATH": str(ROOT / "tests"), **variables}


def run(*command, cwd=None, status=0, **variables):
    if (
        sys.executable in map(str, command)
        or Path(command[0]).parent == Path(sys.executable).parent
    ):
        tiers.note("processes")
    done = subprocess.run(
        [str(word) for word in command],
        env=python_environment(**variables),
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=900,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def run_python(code, *arguments, **options):
    """Runs code in a fresh interpreter."""
    code = f"import gc; gc.set_threshold{gc.get_threshold()}\n{textwrap.dedent(code)}"
    return run(sys.executable, "-c", code, *arguments, **options)

"""The peers from outside torch: inference engines, each with threads of its own."""

from collections.abc import Callable
from importlib.util import find_spec
from types import ModuleType
from typing import NamedTuple

from packaging.version import Version
from torch import Tensor

from torch_npu_ext.bench.attention import onnx_runtime, open_vino
from torch_npu_ext.bench.attention.forms import Form
from torch_npu_ext.bench.attention.variants import VARIANTS, Variant

ONNX_RUNTIME, OPENVINO = "onnxruntime", "openvino"


class Engine(NamedTuple):
    packages: tuple[str, ...]
    oldest: str
    dtypes: tuple[str, ...]
    library: Callable[[], ModuleType]
    forms: Callable[[Variant, Tensor, Tensor, Tensor], list[Form]]


ENGINES = {
    ONNX_RUNTIME: Engine(
        packages=("onnxruntime", "onnx"),
        oldest="1.24",  # Those before it give another result for a window.
        dtypes=("float32", "float16"),
        library=onnx_runtime.library,
        forms=onnx_runtime.forms,
    ),
    OPENVINO: Engine(
        packages=("openvino",),
        oldest="2026.0",  # Those before it fail to compile float16 on some processors.
        dtypes=("float32", "bfloat16", "float16"),
        library=open_vino.library,
        forms=open_vino.forms,
    ),
}


def why_not(name: str, variant: str, dtype: str) -> str | None:
    """Why this engine cannot run the variant's forward."""
    engine = ENGINES[name]
    if dtype not in engine.dtypes:
        return f"has no attention in {dtype} on a CPU. Use {' or '.join(engine.dtypes)}."
    if not VARIANTS[variant](1, 1, "cpu").is_additive:
        return f"cannot run {variant}, which is no mask or bias. Choose others with --variant."
    if missing := [package for package in engine.packages if find_spec(package) is None]:
        return f"needs the package {missing[0]}. Install this package's peers extra."
    release = engine.library().__version__.partition("-")[0]  # OpenVINO's has a build after it.
    if Version(release) < Version(engine.oldest):
        return f"needs release {engine.oldest} or later, and {release} is installed. Upgrade it."
    return None

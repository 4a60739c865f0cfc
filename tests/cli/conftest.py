import pytest
from harness import skip_outside_ci

from torch_npu_ext.bench.attention.engines import ENGINES, why_not


@pytest.fixture
def with_engines():
    """The `peers` extra has no ONNX Runtime for Python 3.10."""
    for name in ENGINES:
        if reason := why_not(name, "full", "float32"):
            skip_outside_ci(f"{name} {reason}")

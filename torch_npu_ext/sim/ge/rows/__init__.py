"""The rows of the op table, by family. Importing this package registers them all."""

from torch_npu_ext.sim.ge.rows import (  # noqa: F401
    activations,
    communication,
    convolution,
    creation,
    elementwise,
    indexing,
    language,
    losses,
    matmul,
    normalization,
    random,
    reductions,
    shapes,
    vendor,
)

"""Where the definitions that torchair quotes are older than the graphs that torchair emits.

Each entry is something that torchair's own converters produce for an ordinary model, with no
cast or check before it. Nothing else is added: any other gap in a definition is enforced.
"""

import torch

# More dtypes for every input and output that takes float32.
DATA_DTYPES: dict[torch.dtype, frozenset[str]] = {
    torch.bfloat16: frozenset({"Shape", "Identity", "TensorMove", "Muls"}),
    torch.bool: frozenset(),
}

# More dtypes for one input.
INPUT_DTYPES: dict[tuple[str, str], torch.dtype] = {}

# Attributes that the wrapper always sets but its quoted definition leaves out.
CLAUSES = {"AttentionWorkerCombine": ".ATTR(need_schedule, Int, 0)"}

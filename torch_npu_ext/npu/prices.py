"""What work costs on an Ascend 910B2, in seconds. It guides the planner, and is never a result.

Each function prices forward and backward together, so that both take the same route.
"""

# Assumed: we found no measurement of the host's cost for a small op, nor of the backward.
LAUNCH = 15e-6
_BACKWARD_PER_FORWARD = 2.5
# Measured: the least time of one call, in demos/torch_jit/flash of CANN's pto-isa.
_ATTENTION_CALL = 70e-6
# Measured at a head dim of 128, with an explicit mask, in the benchmark of blitz_sparse_attention
# in CANN's ops-transformer. We assume that a shallower head takes as long.
_MASKED_FLOPS, _FULL_DEPTH = 138e12, 128
# From tensor_cast/device.py of Ascend's msmodeling: 60% of 1.6 TiB each second.
_BYTES_PER_SECOND = 0.6 * 1.6 * 2**40


def masked_attention(pairs: int, depth: int, calls: int = 1) -> float:
    flops = (1 + _BACKWARD_PER_FORWARD) * 4 * pairs * max(depth, _FULL_DEPTH)
    return flops / _MASKED_FLOPS + 2 * calls * _ATTENTION_CALL


def traffic(size: int) -> float:
    """Reading or writing this many bytes."""
    return size / _BYTES_PER_SECOND

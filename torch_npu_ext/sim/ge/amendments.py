"""Where the definitions that torchair quotes are older than the graphs that torchair emits.

Each entry is something that torchair's own converters produce for an ordinary model, with no
cast or check before it, or else the attention's slopes and the casts of float8, which CANN's own
definitions have. Nothing else is added: any other gap in a definition is enforced.
"""

import torch

# For each dtype, the inputs and outputs that take it although their definition does not say so.
EXTRA_DTYPES: dict[torch.dtype, dict[str, str]] = {
    # These definitions predate bfloat16.
    torch.bfloat16: {
        "Shape": "x",
        "Identity": "x y",
        "TensorMove": "x y",
        "Empty": "y",
        "ExpandDims": "x y",
        "FlattenV2": "x y",
        "Muls": "x y",
        "Relu": "x y",
        "NLLLoss": "x weight y total_weight",
        "NLLLossGrad": "x y_grad weight total_weight x_grad",
        "Conv2D": "bias",
        "Conv2DBackpropInput": "filter out_backprop y",
        "Conv2DBackpropFilter": "x out_backprop",
        "MaxPoolWithArgmaxV1": "x y",
        "MaxPoolGradWithArgmaxV1": "x grad y",
        "BNInfer": "x scale offset mean variance y",
        "BNInferGrad": "grads x_backprop",
        "BNTrainingUpdateGrad": "grads x",
        "BNTrainingReduceGrad": "grads x y",
        **dict.fromkeys(("HcomAllReduce", "HcomAllGather", "HcomReduceScatter"), "x y"),
        **dict.fromkeys(("HcomBroadcast", "HcomAllToAll", "HcomReduceScatterV"), "x y"),
        "HcomSend": "x",
        "HcomReceive": "y",
        "HcomAllToAllV": "send_data recv_data",
    },
    # Attention masks are cut to triangles, indexed and transposed, but BasicType has no bool.
    torch.bool: {
        "IndexByTensor": "x y",
        "GatherV2": "x y",
        "StridedSliceV2": "x y",
        "Transpose": "x y",
        "Tril": "x y",
        "Triu": "x y",
    },
    torch.float32: {"FlashAttentionScore": "real_shift", "FlashAttentionScoreGrad": "pse_shift"},
    torch.float8_e4m3fn: {"Cast": "x y"},
    torch.float8_e5m2: {"Cast": "x y"},
    # Python integers become int64 constants.
    torch.int64: {"Conv2DBackpropInput": "input_size", "TopKV2": "k"},
}

# A scalar in the first input takes the floating dtype of the second. The converters of baddbmm,
# randint and logsumexp pass a bare Python number there, and declare that supported.
ADAPTING_SCALARS = {"Mul": ("x2", "x1"), "MaskedFill": ("value", "x")}

# Attributes that a wrapper has but its quoted definition leaves out.
EXTRA_CLAUSES = {
    "AttentionWorkerCombine": ".ATTR(need_schedule, Int, 0)",
    "FlashAttentionScore": ".ATTR(pse_type, Int, 1)",
    "FlashAttentionScoreGrad": ".ATTR(pse_type, Int, 1)",
    "MoeFinalizeRoutingV2": ".ATTR(k, Int, 1)",  # the quote spells it K
    "TopKV2": ".ATTR(sort_policy, Int, 1)",  # the one value that the wrapper sets
}

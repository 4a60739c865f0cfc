"""The built-in models: small transformers configs, with random weights."""

from typing import Any, NamedTuple


class BuiltIn(NamedTuple):
    model_type: str
    architecture: str
    config: dict[str, Any]
    length: int = 0  # tokens in each sequence
    documents: tuple[int, ...] = ()  # their lengths, if a sequence packs several


_LAYERS = {
    "hidden_size": 128,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
_VOCABULARY = {"vocab_size": 1024}
_DECODER = {**_LAYERS, **_VOCABULARY, "num_key_value_heads": 2, "head_dim": 32}
_T5 = {"d_model": 128, "d_kv": 32, "d_ff": 384, "num_layers": 2, "num_heads": 4}
_CLASSES = {"num_labels": 16}
_RESNET = {"embedding_size": 16, "hidden_sizes": [32, 64], "depths": [1, 1], "layer_type": "basic"}

# None has dropout: torchair draws other random numbers than eager does.
BUILT_IN = {
    "llama": BuiltIn("llama", "LlamaForCausalLM", _DECODER, 512),
    "gemma2": BuiltIn(
        "gemma2",
        "Gemma2ForCausalLM",
        {**_DECODER, "sliding_window": 128, "query_pre_attn_scalar": 32},
        512,
    ),
    "bert": BuiltIn(
        "bert", "BertForMaskedLM", {**_LAYERS, **_VOCABULARY, "hidden_dropout_prob": 0.0}, 256
    ),
    "t5": BuiltIn(
        "t5",
        "T5ForConditionalGeneration",
        {**_T5, **_VOCABULARY, "dropout_rate": 0.0, "decoder_start_token_id": 0},
        256,
    ),
    "resnet": BuiltIn(
        "resnet", "ResNetForImageClassification", {**_RESNET, **_CLASSES, "image_size": 64}
    ),
    "vit": BuiltIn(
        "vit",
        "ViTForImageClassification",
        {**_LAYERS, **_CLASSES, "image_size": 64, "patch_size": 8},
    ),
    "packed_documents": BuiltIn(
        "llama", "LlamaForCausalLM", _DECODER, 1024, (200, 56, 130, 90, 260, 40, 148, 100)
    ),
}

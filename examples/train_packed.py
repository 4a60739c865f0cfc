"""Fine-tunes a transformers model on packed sequences with the Trainer, beside SDPA.

On an NPU: python examples/train_packed.py [MODEL]
Without one: npu-ext sim examples/train_packed.py [MODEL]

It needs `pip install accelerate`. Without a model's name it trains a tiny random Llama.
"""

import contextlib
import sys
import tempfile

import torch
import torch_npu  # noqa: F401  (This makes `npu` the Trainer's device.)
import transformers

import torch_npu_ext as ext
from torch_npu_ext import sim

STEPS, DOCUMENTS_PER_STEP = 6, 4

ext.register_transformers()
# In place of a tokenized corpus: documents that count upwards, each from its own start.
spans = torch.randint(5, 60, (STEPS * DOCUMENTS_PER_STEP, 2), generator=torch.manual_seed(0))
documents = [{"input_ids": list(range(start, start + length))} for start, length in spans.tolist()]


def load(attention):
    torch.manual_seed(0)
    models = transformers.AutoModelForCausalLM
    options = {"attn_implementation": attention, "dtype": torch.float32}
    if len(sys.argv) > 1:
        return models.from_pretrained(sys.argv[1], **options)
    sizes = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3}
    # Larger weights than usual make the loss depend on what each token sees.
    config = transformers.LlamaConfig(**sizes, num_attention_heads=4, initializer_range=0.2)
    return models.from_config(config, **options)


def train(model):
    """The loss of each step."""
    # With a cache, a model would not tell the documents apart by their position_ids.
    model.config.use_cache = False
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=STEPS,
            per_device_train_batch_size=DOCUMENTS_PER_STEP,
            learning_rate=1e-4 if len(sys.argv) > 1 else 3e-3,
            bf16=True,
            optim="adamw_torch",
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        packing = transformers.DataCollatorWithFlattening()
        trainer = transformers.Trainer(model, arguments, packing, train_dataset=documents)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


expected, model = train(load("sdpa")), load("npu_ext")
with sim.counters() if sim.is_enabled() else contextlib.nullcontext() as counted:
    losses = train(model)
print(f"On {model.device}{', which is SIMULATED' * sim.is_enabled()}:\nstep     sdpa  npu_ext")
for step, pair in enumerate(zip(expected, losses, strict=True), 1):
    print("{:4} {:8.4f} {:8.4f}".format(step, *pair))
torch.testing.assert_close(losses, expected, rtol=0.01, atol=0.01)
if counted is not None:
    print(
        f"{STEPS} steps of {model.config.num_hidden_layers} layers, after one trial of the route:"
    )
    for name, count in counted.launches.items():
        if "attention" in name:
            print(f"{count:4} launches of {name}")
print("The losses are SDPA's.")

"""One module over packed documents: in eager, compiled, and exported to a file."""

import tempfile
from pathlib import Path

# This comes first: where torch_npu is installed but CANN is not, a plain `import torch` fails.
import torch_npu_ext as ext

# isort: split
import torch


class PackedAttention(torch.nn.Module):
    def forward(self, query, key, value, document):
        def same_document(b, h, q_idx, kv_idx):
            return (document[q_idx] == document[kv_idx]) & (q_idx >= kv_idx)

        return ext.flex_attention(query, key, value, mask_mod=same_document)


module = PackedAttention()
query, key, value = (torch.randn(1, 4, 1000, 64) for _ in range(3))
inputs = (query, key, value, torch.arange(1000) // 300)
expected = module(*inputs)

torch.testing.assert_close(torch.compile(module, fullgraph=True)(*inputs), expected)
print("compiled: same result")

with tempfile.TemporaryDirectory() as folder:
    file = Path(folder) / "attention.pt2"
    torch.export.save(torch.export.export(module, inputs), file)
    # Another process only has to import torch_npu_ext before it loads the file.
    torch.testing.assert_close(torch.export.load(file).module()(*inputs), expected)
print("exported and loaded: same result")

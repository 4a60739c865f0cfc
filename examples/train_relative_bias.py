"""Learns a relative-position bias that makes each token attend three places back."""

# This comes first: where torch_npu is installed but CANN is not, a plain `import torch` fails.
import torch_npu_ext as ext

# isort: split
import torch

HEADS, LENGTH, WINDOW = 2, 512, 16

torch.manual_seed(0)
bias = torch.zeros(HEADS, WINDOW, requires_grad=True)


def window(b, h, q_idx, kv_idx):
    return (q_idx >= kv_idx) & (q_idx - kv_idx < WINDOW)


def relative_bias(score, b, h, q_idx, kv_idx):
    # The table covers the window only: positions that the mask hides may be out of range.
    return score + bias[h, q_idx - kv_idx]


mask = ext.create_block_mask(window, None, None, LENGTH, LENGTH, device="cpu")
optimizer = torch.optim.Adam([bias], lr=0.3)
for step in range(41):
    query, key, value = torch.randn(3, 1, HEADS, LENGTH, 32)
    out = ext.flex_attention(query, key, value, relative_bias, mask)
    loss = torch.nn.functional.mse_loss(out[:, :, 3:], value[:, :, :-3])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 0:
        print(f"step {step:2}: loss {loss.item():.4f}")

print("preferred distance of each head:", bias.argmax(1).tolist())
assert bias.argmax(1).tolist() == [3] * HEADS

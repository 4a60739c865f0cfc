"""The data ops and an MoE layer in plain numpy and torch. It shares nothing with the package."""

import numpy as np
import torch
from afd_harness import up

HALVES = (torch.float16, torch.bfloat16)


def as_bytes(tensor):
    return tensor.cpu().clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy()


def quantised(row, smoothing=None):
    """The int8 values and the float32 scale."""
    values = row.float().numpy() * (np.float32(1) if smoothing is None else smoothing.numpy())
    with np.errstate(all="ignore"):
        ratio = np.float32(127) / np.abs(values).max()
        scaled = np.rint(values * ratio)
        return np.where(np.isfinite(scaled), scaled, 0).astype(np.int8), np.float32(1) / ratio


def combined(rows, weights):
    """`rows` is [tokens, slots, hidden]. numpy rounds every product and every sum."""
    wide, total = rows.float().numpy(), np.zeros((len(rows), rows.shape[2]), np.float32)
    with np.errstate(all="ignore"):
        for slot in range(weights.shape[1]):
            total = total + wide[:, slot] * weights[:, slot, None].numpy()
        return torch.from_numpy(total + wide[:, -1]).to(rows.dtype)


def assert_same_bits(actual, expected):
    """But for the payload of a NaN."""
    actual = actual.cpu()
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert torch.equal(actual.isnan(), expected.isnan())
    kept = ~expected.isnan()
    assert as_bytes(actual[kept]).tobytes() == as_bytes(expected[kept]).tobytes()


def awkward(*shape, dtype, random):
    """Values of all sizes, so that a different order of additions or a fused one shows."""
    sizes = 2.0 ** torch.randint(-6, 6, shape, generator=random)
    return (torch.randn(shape, generator=random) * sizes).to(dtype)


def send_tokens(windows, own_rank, *, x, session_id, micro_batch_id, layer_id, expert_ids,
                expert_rank_table, world_size, ffn_token_data_shape, moe_expert_num, scales=None,
                active_mask=None, quant_mode=0, sync_flag=0, ffn_start_rank_id=0, **_):  # fmt: skip
    """`windows` holds each rank's window as a numpy array of bytes."""
    sessions, micro_batches, batch, slots, stride = ffn_token_data_shape
    s, m, layer = int(session_id), int(micro_batch_id), int(layer_id)
    routed, hidden = expert_ids.shape[2], x.shape[2]
    info_bytes = 4 * sessions * micro_batches * (2 + batch * slots)
    active = batch if active_mask is None else int(active_mask.sum())

    def record(rank):
        return windows[rank][:info_bytes].view(np.int32).reshape(sessions, micro_batches, -1)[s, m]

    first = ffn_start_rank_id
    signalled = set() if sync_flag else set(range(first, first + world_size - sessions))
    for token, slot in np.ndindex(active, slots):
        expert = (
            int(expert_ids[0, token, slot]) if slot < routed else moe_expert_num + slot - routed
        )
        replicas, *pairs = expert_rank_table[layer, expert].tolist()
        rank, local_id = pairs[2 * (s % replicas)], pairs[2 * (s % replicas) + 1]
        row = np.ravel_multi_index((s, m, token, slot), ffn_token_data_shape[:4])
        data = windows[rank][up(info_bytes) + row * stride * (1 if quant_mode else 2) :]
        if quant_mode:
            smoothing = None if scales is None else scales[layer % len(scales), expert].cpu()
            values, scale = quantised(x[0, token].cpu(), smoothing)
            at = (hidden + 31) // 32 * 32
            data[:hidden], data[hidden:at] = values.view(np.uint8), 0
            data[at : at + 4] = np.array([scale]).view(np.uint8)
        else:
            data[: 2 * hidden] = as_bytes(x[0, token])
        record(rank)[2 + token * slots + slot] = local_id
        signalled.add(rank)
    for rank in signalled:
        record(rank)[1] = layer
        record(rank)[0] = 1
    flags = windows[own_rank][: 4 * micro_batches * batch * slots].view(np.int32)
    flags.reshape(micro_batches, batch, slots)[m, active:] = 1


def send_results(windows, *, x, session_ids, micro_batch_ids, token_ids, expert_offsets,
                 actual_token_num, token_data_shape, attn_rank_table=None, **_):  # fmt: skip
    *flags_shape, stride = token_data_shape
    for j in range(int(actual_token_num)):
        session = int(session_ids[j])
        window = windows[session if attn_rank_table is None else int(attn_rank_table[session])]
        place = [int(ids[j]) for ids in (micro_batch_ids, token_ids, expert_offsets)]
        slot = np.ravel_multi_index(place, flags_shape)
        start = up(4 * int(np.prod(flags_shape))) + 2 * stride * slot
        window[start : start + 2 * x.shape[1]] = as_bytes(x[j])
        window[4 * slot : 4 * slot + 4].view(np.int32)[0] = 1


def expert_factor(expert, layer):
    """Distinct enough, and exact in bfloat16."""
    return 1 + (expert + 13 * layer) % 64 / 32


def scaling_experts(x, counts, layer):
    factors = torch.tensor([expert_factor(expert, layer) for expert in counts])
    per_row = factors.repeat_interleave(torch.tensor(list(counts.values())))
    return x * per_row[:, None].to(x)


def moe_layer(config, x, expert_ids, weights, layer):
    """What the workers must return for `scaling_experts`, bit for bit."""
    rows = x.to(config.dtype)
    if config.quantize and len(x):
        pairs = map(quantised, rows)
        rows = torch.tensor(np.array([q.astype(np.float32) * scale for q, scale in pairs]))
    ids = torch.cat([expert_ids.long(), torch.full([len(x), 1], config.experts)], dim=1)
    results = rows.to(config.dtype)[:, None] * expert_factor(ids, layer).to(config.dtype)[..., None]
    if not config.shared_expert:
        results[:, -1] = 0
    return combined(results, weights.float()).to(x.dtype)


def random_batch(config, tokens, random, experts=None):
    x = awkward(tokens, config.hidden_size, dtype=config.dtype, random=random)
    scores = torch.rand(tokens, experts or config.experts, generator=random)
    weights, expert_ids = scores.topk(config.top_k)
    return x, expert_ids, weights, int(torch.randint(config.layers, [], generator=random))

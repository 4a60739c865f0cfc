"""Each error names the argument, the value and the way out."""

import math

import pytest
import torch
from harness import (
    AOT,
    INDUCTOR,
    PORTABLE,
    ROUTES,
    assert_close,
    assert_same_gradients,
    causal,
    every_route,
    in_modes,
    make_qkv,
    may_take_portable,
    run_python,
)
from oracle import reference
from torch.nn.attention.flex_attention import AuxRequest, BlockMask

import torch_npu_ext as ext

x = torch.zeros(2, 4, 8, 16)
table = torch.zeros(8, 8)


def mask(batch=None, heads=None, keys=8):
    return ext.create_block_mask(causal, batch, heads, 8, keys, "cpu")


def listing(counts, indices, dtype=torch.int32):
    counts, indices = torch.tensor([[counts]], dtype=dtype), torch.tensor([[indices]], dtype=dtype)
    return BlockMask.from_kv_blocks(counts, indices, None, None, 4, None, (8, 8), False)


def too_long(s, b, h, i, j):
    for _ in range(3000):
        s = s.sin()
    return s


BAD_CALLS = [
    ({"query": x[0]}, ValueError, r"query has shape \(4, 8, 16\)\. Reshape"),
    ({"value": x.tolist()}, TypeError, "value is list"),
    ({"key": x.to_sparse()}, TypeError, "key is a nested or sparse tensor"),
    ({"query": x.long()}, TypeError, "query is torch.int64. Use float32"),
    ({"key": x.double()}, TypeError, "key is torch.float64 but query is torch.float32"),
    ({"value": x.short()}, TypeError, "value is torch.int16 but query is torch.float32"),
    ({"query": x.bfloat16(), "key": x.half()}, TypeError, "key is torch.float16 but query is"),
    ({"dropout_p": 1.0}, ValueError, "dropout_p is 1.0"),
    ({"dropout_p": -0.1}, ValueError, "dropout_p is -0.1"),
    ({"dropout_p": float("nan")}, ValueError, "dropout_p is nan"),
    ({"dropout_p": torch.tensor(0.1)}, TypeError, "dropout_p is Tensor"),
    ({"value": x.to("meta")}, ValueError, "value is on meta but query is on .pu"),
    ({"key": x[:1], "value": x[:1]}, ValueError, "key has batch size 1 but query has 2"),
    ({"key": x[..., :9]}, ValueError, "key has head_dim 9 but query has 16"),
    ({"value": x[:, :, :5]}, ValueError, "value has length 5 but key has 8"),
    ({"value": x[:, :2]}, ValueError, "value has head count 2 but key has 4"),
    (
        {"key": x[:, :2], "value": x[:, :2]},
        ValueError,
        "4 heads but key has 2. Pass enable_gqa=True",
    ),
    ({"key": x[:, :3], "value": x[:, :3], "enable_gqa": True}, ValueError, "a multiple of key's"),
    ({"scale": torch.ones(())}, TypeError, "scale is Tensor"),
    ({"return_lse": True, "return_aux": AuxRequest()}, ValueError, "both return_lse"),
    ({"return_aux": True}, TypeError, "return_aux is True"),
    ({"kernel_options": {"route": "gpu"}}, ValueError, "'gpu'. Choose one of 'cpp', 'fused',"),
    ({"kernel_options": {"rout": "cpp"}}, ValueError, "unknown key 'rout'"),
    ({"kernel_options": "cpp"}, TypeError, "kernel_options is 'cpp'"),
    ({"block_mask": table.bool()}, TypeError, "block_mask is Tensor.*mask_mod="),
    ({"block_mask": mask(), "mask_mod": causal}, ValueError, "both block_mask and mask_mod"),
    ({"block_mask": mask(batch=3)}, ValueError, "batch size 3 but query has 2. Create it with B=2"),
    ({"block_mask": mask(heads=2)}, ValueError, "head count 2 but query has 4. Create it with H=4"),
    ({"block_mask": mask(keys=7)}, ValueError, "8 queries and 7 keys.*8 queries and 8 keys"),
    ({"block_mask": mask().to("meta")}, ValueError, "kv_num_blocks is on meta"),
    (
        {"block_mask": listing([1, 1], [[0], [2]])},
        ValueError,
        r"kv_indices\[0, 0, 1, 0\] is 2.*0 to 1",
    ),
    ({"block_mask": listing([1, 1], [[-1], [0]])}, ValueError, r"kv_indices\[0, 0, 0, 0\] is -1"),
    ({"block_mask": listing([1, 1], [[0], [2**32]], torch.int64)}, ValueError, "out of range"),
    ({"block_mask": listing([1, 2], [[0], [1]])}, ValueError, r"kv_num_blocks\[0, 0, 1\] is 2"),
    ({"block_mask": listing([1], [[0]])}, ValueError, "lists 1 rows.*need 2"),
    ({"block_mask": listing([1, 1], [[0]])}, ValueError, r"counts of shape \(1, 1, 2\)"),
    ({"block_mask": listing([1, 1], [[0], [1]], torch.float32)}, TypeError, "Use torch.int32"),
    ({"score_mod": causal}, TypeError, r"score_mod must be a function of \(score, b, h"),
    ({"mask_mod": table}, TypeError, r"mask_mod must be a function of \(b, h, q_idx, kv_idx\)"),
    ({"mask_mod": lambda b, h, i, j: i - j}, TypeError, "mask_mod returned torch.int64"),
    ({"score_mod": lambda s, b, h, i, j: None}, TypeError, "score_mod returned NoneType"),
    ({"score_mod": lambda s, b, h, i, j: table[i]}, ValueError, r"tensor of shape \(8,\)"),
    ({"score_mod": lambda s, b, h, i, j: s if i > j else -s}, TypeError, r"torch\.where"),
    ({"mask_mod": lambda b, h, i, j: 0 <= i - j < 4}, TypeError, r"mask_mod needs.*torch\.where"),
    ({"score_mod": lambda s, b, h, i, j: math.exp(s)}, TypeError, "torch's functions"),
    ({"score_mod": lambda s, b, h, i, j: s * [1, 2, 3, 4][h]}, TypeError, "indexing a list"),
    ({"score_mod": lambda s, b, h, i, j: table[i, j / 2]}, IndexError, "float32 value.*//"),
    ({"score_mod": lambda s, b, h, i, j: table[h, i, j]}, IndexError, r"3 indices.*\(8, 8\)"),
    ({"score_mod": lambda s, b, h, i, j: s & i}, TypeError, "'and' to torch.float32"),
    ({"score_mod": lambda s, b, h, i, j: torch.where(i, s, 0)}, TypeError, "condition of"),
    ({"mask_mod": lambda b, h, i, j: i < 2**70}, ValueError, "does not fit in 64 bits"),
    ({"mask_mod": lambda b, h, i, j: torch.rand(()) < 0.9}, ValueError, "cannot be random"),
    ({"score_mod": too_long}, ValueError, "more than 2048 operations"),
    (
        {"score_mod": lambda s, b, h, i, j: table.to("meta")[i, j]},
        ValueError,
        "on meta, but runs on .pu",
    ),
]


@every_route
@pytest.mark.parametrize(("changes", "error", "message"), BAD_CALLS, ids=[c[2] for c in BAD_CALLS])
def test_bad_calls(mode, changes, error, message):
    call = {"query": x, "key": x, "value": x, "kernel_options": {"route": mode.route}, **changes}
    with pytest.raises(error, match=message):
        mode.compile(ext.flex_attention)(**call)


@every_route
def test_a_length_beyond_the_limit_is_refused(mode):
    def attend(x):
        query = x[:, :, :1].expand(-1, -1, 2**30 + 1, -1)
        return ext.flex_attention(query, x, x, kernel_options={"route": mode.route})

    with pytest.raises(ValueError, match="limited to 1073741824"):
        mode.compile(attend)(x)


@every_route
def test_a_route_of_another_device_is_refused_even_with_nothing_to_compute(mode):
    other = mode._replace(route="fused" if mode.device == "cpu" else "cpp")
    with pytest.raises(
        ValueError, match=f"cannot serve this call: the tensors are on {mode.device}"
    ):
        other.attention()(x[:0], x[:0], x[:0])


@pytest.mark.quick
@pytest.mark.compiles
def test_a_python_if_is_explained_under_compile_too():
    with pytest.raises(TypeError, match=r"torch\.where"):
        torch.compile(ext.flex_attention, backend="aot_eager")(
            x, x, x, lambda s, b, h, i, j: s if i > j else -s
        )


def test_a_value_kept_from_another_call_is_refused():
    kept = []

    def score_mod(s, b, h, i, j):
        kept.append(j)
        return s + kept[0]

    PORTABLE.attention()(x, x, x, score_mod)
    with pytest.raises(ValueError, match="kept from another call"):
        PORTABLE.attention()(x, x, x, score_mod)


@in_modes(*ROUTES, AOT, INDUCTOR)
def test_a_score_mod_that_reads_past_a_tensor_at_a_visible_position(mode):
    short = torch.zeros(2, 150)
    message = r"index 150 in dimension 1 .* shape \(2, 150\), at b=0, h=0, q_idx=150, kv_idx=150"
    with pytest.raises(IndexError, match=message):
        mode.attention()(*make_qkv(200), lambda s, b, h, i, j: s + short[h, j], mask_mod=causal)


@every_route
@pytest.mark.parametrize(
    ("mods", "error", "message"),
    [
        ({"score_mod": lambda s, b, h, i, j: s + table[0, -9 * h]}, IndexError, "index -9"),
        ({"score_mod": lambda s, b, h, i, j: s + table[0, j + 2**32]}, IndexError, "4294967296"),
        ({"score_mod": lambda s, b, h, i, j: s + table[:0][h, j]}, IndexError, r"shape \(0, 8\)"),
        (
            {"mask_mod": lambda b, h, i, j: table[i, j + 1] > 1},
            IndexError,
            "mask_mod reads index 8",
        ),
        ({"mask_mod": lambda b, h, i, j: i % j == 0}, ZeroDivisionError, "by 0 at.*kv_idx=0"),
    ],
)
def test_other_faults(mode, mods, error, message):
    with pytest.raises(error, match=message):
        mode.attention()(x, x, x, **mods)


@may_take_portable
@every_route
def test_hidden_positions_and_padding_never_fault(mode):
    qkv = make_qkv(37, 45)
    bias, flags = torch.randn(20, requires_grad=True), torch.arange(20) != 4

    def score_mod(s, b, h, i, j):
        return s + bias[j] * torch.log(20 - j) + 50 // (20 - j) / 10

    out = mode.attention()(*qkv, score_mod, mask_mod=lambda b, h, i, j: flags[j] & (j < 20))
    cropped = (qkv[0], qkv[1][:, :, :20], qkv[2][:, :, :20])
    expected = reference(*cropped, score_mod, lambda b, h, i, j: flags[j])[0]
    assert_close(out, expected)
    assert_same_gradients([out], [expected], [*qkv, bias])


@every_route
def test_a_mask_is_not_asked_about_unlisted_blocks_or_unused_entries(mode):
    qkv, flags = make_qkv(), torch.ones(4, dtype=torch.bool)
    block_mask = listing([1, 1], [[0, 99], [0, -5]])
    block_mask.mask_mod = lambda b, h, i, j: flags[j]
    expected = reference(*qkv, None, lambda b, h, i, j: j < 4)[0]
    assert_close(mode.attention()(*qkv, block_mask=block_mask), expected)


@pytest.mark.quick
@pytest.mark.processes
def test_dtensors_are_refused_beside_a_plain_query(tmp_path):
    done = run_python(
        """
        import sys, pytest, torch, torch_npu_ext as ext
        from torch.distributed.tensor import Replicate, distribute_tensor, init_device_mesh
        torch.distributed.init_process_group(
            "gloo", init_method=f"file://{sys.argv[1]}", rank=0, world_size=1
        )
        x = torch.zeros(1, 1, 4, 4)
        spread = distribute_tensor(x, init_device_mesh("cpu", (1,)), [Replicate()])
        for attend in (ext.flex_attention, torch.compile(ext.flex_attention, backend="eager")):
            with pytest.raises(TypeError, match="key is a DTensor.*to_local"):
                attend(x, spread, x)
        with pytest.raises(TypeError, match="captures is a DTensor"):
            ext.flex_attention(x, x, x, lambda s, b, h, i, j: s + spread[b, h, i, j])
        print("refused")
        """,
        tmp_path / "store",
        GLOO_SOCKET_IFNAME="lo",
    )
    assert "refused" in done.stdout

"""The ops as torch sees them: opcheck, schemas, autocast and the checks on arrival."""

import pytest
import torch
from harness import assert_close, assert_same_gradients, causal, make_qkv
from oracle import reference
from torch.utils._python_dispatch import TorchDispatchMode

import torch_npu_ext as ext
import torch_npu_ext.afd
from torch_npu_ext.mods.tracer import trace

ops = torch.ops.npu_ext


def arguments(dtype=torch.float32, route="auto", with_mods=True, layout="bhsd"):
    qkv = make_qkv(9, 20, heads=4, kv_heads=2, value_depth=5, dtype=dtype)
    if layout == "bshd":
        qkv = [
            t.detach().transpose(1, 2).contiguous().transpose(1, 2).requires_grad_() for t in qkv
        ]
    score_dtype = torch.promote_types(dtype, torch.float32)
    if not with_mods:
        mods, captures = trace(None, None, score_dtype, qkv[0].device)
        return [*qkv, mods, *captures, [], [], None, route]
    table = torch.randn(4, 40, dtype=dtype, requires_grad=True)
    mods, captures = trace(
        lambda s, b, h, i, j: s * 0.5 + table[h, i - j + 20], causal, score_dtype, table.device
    )
    mask = ext.create_block_mask(causal, None, None, 9, 20, BLOCK_SIZE=4)
    lists = [mask.kv_num_blocks, mask.kv_indices, mask.full_kv_num_blocks, mask.full_kv_indices]
    return [*qkv, mods, *captures, lists, [9, 20, 4, 4], 0.3, route]


def backward_arguments(forward):
    forward = torch.utils._pytree.tree_map_only(torch.Tensor, torch.detach, forward)
    out, lse, row_max, row_sum = ops.flex_attention(*forward)
    grads = torch.randn_like(out), torch.randn_like(lse)
    return [*grads, out, row_max, row_sum, list(range(len(forward[4]))), *forward]


@pytest.mark.parametrize(
    "options",
    [{}, {"with_mods": False}, {"layout": "bshd", "route": "portable"}, {"dtype": torch.bfloat16}],
    ids=str,
)
def test_opcheck(options):
    forward = arguments(**options)
    results = torch.library.opcheck(ops.flex_attention.default, forward)
    results |= torch.library.opcheck(
        ops.flex_attention_backward.default, backward_arguments(forward)
    )
    assert set(results.values()) == {"SUCCESS"}


def test_opcheck_of_block_states():
    ids = torch.arange(20) // 7
    mods, captures = trace(None, lambda b, h, i, j: ids[i] == ids[j], torch.float32, ids.device)
    results = torch.library.opcheck(
        ops.block_states.default, (torch.empty(()), mods, *captures, [2, 1, 9, 20, 4, 4])
    )
    assert set(results.values()) == {"SUCCESS"}


def test_schemas_are_as_released():
    shared = (
        "Tensor query, Tensor key, Tensor value, str mods, Tensor[] tensors, SymInt[] ints, "
        "float[] floats, Tensor[] block_lists, SymInt[] block_grid, float? scale, str route, "
        'str hints="", float dropout_p=0., Tensor? dropout_seed=None'
    )
    ragged = (
        "Tensor query, Tensor key, Tensor value, Tensor cu_seq_q, Tensor? cu_seq_k, "
        "Tensor? seqused_k, Tensor? block_table, SymInt[] longest, str mods, Tensor[] tensors, "
        'SymInt[] ints, float[] floats, float? scale, int num_splits, str route, str hints="", '
        "float dropout_p=0., Tensor? dropout_seed=None"
    )
    sharded = shared.replace("str mods", "SymInt[] extents, str sharding, str mods")
    grouping = "int sync_group_size=1, int execute_mode=0"
    timeout = "float? timeout_s=None"
    assert [str(getattr(ops, name).default._schema) for name in sorted(ops) if name != "name"] == [
        "npu_ext::attention_to_ffn(Tensor x, Tensor session_id, Tensor micro_batch_id, "
        "Tensor layer_id, Tensor expert_ids, Tensor expert_rank_table, str group, int world_size, "
        "int[] ffn_token_info_table_shape, int[] ffn_token_data_shape, "
        "int[] attn_token_info_table_shape, int moe_expert_num, *, Tensor? scales=None, "
        "Tensor? active_mask=None, int quant_mode=0, int sync_flag=0, int ffn_start_rank_id=0, "
        f"{timeout}) -> ()",
        "npu_ext::attention_worker_combine(Tensor schedule_context, Tensor expert_scales, "
        "Tensor layer_id, int hidden_size, *, int token_dtype=0, int need_schedule=0, "
        f"{timeout}) -> (Tensor, Tensor)",
        f"npu_ext::attention_worker_scheduler(Tensor input, *, {timeout}) -> Tensor",
        f"npu_ext::attention_worker_scheduler_(Tensor(a!) input, *, {timeout}) -> Tensor(a!)",
        "npu_ext::block_states(Tensor like, str mods, Tensor[] tensors, SymInt[] ints, "
        'float[] floats, SymInt[] sizes, str hints="") -> Tensor',
        "npu_ext::ffn_to_attention(Tensor x, Tensor session_ids, Tensor micro_batch_ids, "
        "Tensor token_ids, Tensor expert_offsets, Tensor actual_token_num, str group, "
        "int world_size, int[] token_info_table_shape, int[] token_data_shape, *, "
        f"Tensor? attn_rank_table=None, {timeout}) -> ()",
        "npu_ext::ffn_worker_batching(Tensor schedule_context, int expert_num, "
        "int[] max_out_shape, *, int token_dtype=0, int need_schedule=0, int layer_num=0, "
        f"{timeout}) -> ({', '.join(['Tensor'] * 8)})",
        f"npu_ext::ffn_worker_scheduler(Tensor input, *, {grouping}, {timeout}) -> Tensor",
        f"npu_ext::ffn_worker_scheduler_(Tensor(a!) input, *, {grouping}, {timeout}) -> Tensor(a!)",
        f"npu_ext::flex_attention({shared}) -> (Tensor, Tensor, Tensor, Tensor)",
        "npu_ext::flex_attention_backward(Tensor grad_out, Tensor grad_lse, Tensor out, "
        f"Tensor row_max, Tensor row_sum, int[] differentiated, {shared}) "
        "-> (Tensor, Tensor, Tensor, Tensor[])",
        "npu_ext::pure_all_to_all(Tensor sent, int[] sizes_in, int[] sizes_out, str group) "
        "-> Tensor",
        f"npu_ext::sharded_flex_attention({sharded}) -> (Tensor, Tensor, Tensor, Tensor)",
        "npu_ext::sharded_flex_attention_backward(Tensor grad_out, Tensor grad_lse, Tensor out, "
        f"Tensor row_max, Tensor row_sum, int[] differentiated, {sharded}) "
        "-> (Tensor, Tensor, Tensor, Tensor[])",
        f"npu_ext::varlen_attn({ragged}) -> (Tensor, Tensor, Tensor, Tensor)",
        "npu_ext::varlen_attn_backward(Tensor grad_out, Tensor grad_lse, Tensor out, "
        f"Tensor row_max, Tensor row_sum, int[] differentiated, {ragged}) "
        "-> (Tensor, Tensor, Tensor, Tensor[])",
        "npu_ext::write_kv_cache(Tensor key, Tensor value, Tensor(a!) key_cache, "
        'Tensor(b!) value_cache, Tensor slots, str hints="") -> ()',
    ]


@pytest.mark.parametrize("route", ["cpp", "portable"])
def test_gradcheck(route):
    query, key, value, mods, (table,), *rest = arguments(torch.float64, route)

    def attend(query, key, value, table):
        return ops.flex_attention(query, key, value, mods, [table], *rest)[:2]

    assert torch.autograd.gradcheck(attend, (query, key, value, table), fast_mode=True)


@pytest.mark.parametrize("route", ["cpp", "portable"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_follows_the_active_dtype_and_spares_captures(route, dtype):
    qkv, bias = make_qkv(), (1000 + torch.randn(8)).requires_grad_()

    def score_mod(s, b, h, i, j):
        return s + (bias[j] - 1000)

    expected = reference(*(t.to(dtype) for t in qkv), score_mod)
    with torch.autocast("cpu", dtype):
        out, lse = ext.flex_attention(*qkv, score_mod, None, None, False, True, {"route": route})
        assert (out.dtype, lse.dtype) == (dtype, torch.float32)
        assert_close(lse, expected[1])
        assert_same_gradients([out], expected[:1], [*qkv, bias], dtype)


def test_backward_gets_every_argument_of_forward():
    seen = {}

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen[func] = args
            return func(*args, **(kwargs or {}))

    forward = [*arguments(route="portable"), "in_graph", 0.25, torch.tensor([3, 4])]
    assert len(forward) == len(ops.flex_attention.default._schema.arguments)
    with Noting():
        ops.flex_attention(*forward)[0].sum().backward()
    leaves = torch.utils._pytree.tree_leaves
    got = leaves(seen[ops.flex_attention_backward.default][-len(forward) :])
    for mine, given in zip(got, leaves(forward), strict=True):
        assert torch.equal(mine, given) if torch.is_tensor(given) else mine == given


def test_autocast_leaves_float64_alone():
    with torch.autocast("cpu", torch.bfloat16):
        assert ext.flex_attention(*make_qkv(dtype=torch.float64)).dtype == torch.float64


def test_meta_tensors_get_shapes():
    query, key, value = (t.to("meta") for t in make_qkv(5, 9, value_depth=3))
    assert ext.flex_attention(query, key, value, mask_mod=causal).shape == (1, 2, 5, 3)


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (4, [], r"mods reads \(1, 1, 1\) .* has \(0, 1, 1\)"),
        (4, [torch.zeros(4, 40, dtype=torch.float64)], "2-dim tensor of float32.*torch.float64"),
        (4, [torch.zeros(160)], "2-dim tensor of float32.*1-dim"),
        (7, [torch.zeros(1, 1, 3, dtype=torch.int32)], "1 block_lists and 4 numbers"),
        (8, [9, 20, 0, 4], r"BLOCK_SIZE \(0, 4\)"),
        (8, [9, 20, 2, 4], "lists 3 rows of blocks.*need 5"),
    ],
)
def test_values_that_do_not_fit_the_program_are_refused(position, value, message):
    forward = arguments()
    forward[position] = value
    with pytest.raises(ValueError, match=message):
        ops.flex_attention(*forward)


def test_a_program_recorded_for_another_precision_is_refused():
    forward = arguments()
    with pytest.raises(
        ValueError, match=r"recorded for float32 scores, but query is torch\.float64"
    ):
        ops.flex_attention(*(t.double() for t in forward[:3]), *forward[3:])


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (0, torch.zeros(1, 4, 8, 5), r"\(1, 4, 8, 5\).*in place of.*\(1, 4, 9, 5\)"),
        (3, torch.zeros(1, 4, 9).double(), "got torch.float64"),
        (5, [1], r"differentiated is \[1\]"),
    ],
)
def test_backward_checks_its_own_arguments(position, value, message):
    backward = backward_arguments(arguments())
    backward[position] = value
    with pytest.raises(ValueError, match=message):
        ops.flex_attention_backward(*backward)

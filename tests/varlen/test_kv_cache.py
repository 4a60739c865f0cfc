"""write_kv_cache."""

import pytest
import torch
from harness import AOT, CPP, GE, GE_DYNAMIC, INDUCTOR, NPU, NPU_INDUCTOR, in_modes, moved

import torch_npu_ext as ext

SLOTS = [37, -1, 0, 63, -5, 16]


def operands(slots=SLOTS, dtype=torch.float16, value_depth=8):
    shapes = [(len(slots), 2, 16), (len(slots), 2, value_depth), (4, 16, 2, 16)]
    shapes.append((4, 16, 2, value_depth))
    return [*(torch.randn(shape).to(dtype) for shape in shapes), torch.tensor(slots).int()]


def written(key, value, key_cache, value_cache, slots):
    caches = key_cache.clone(), value_cache.clone()
    for token, slot in enumerate(slots.tolist()):
        if 0 <= slot < 64:
            for cache, rows in zip(caches, (key, value), strict=True):
                cache[slot // 16, slot % 16] = rows[token]
    return caches


def assert_writes(write, device, given):
    expected, there = written(*given), moved(given, device)
    version = there[2]._version
    assert write(*there) is None
    assert there[2]._version > version or given[4].max() < 0
    for cache, right in zip(there[2:4], expected, strict=True):
        assert torch.equal(cache.cpu(), right)


@in_modes(CPP, AOT, INDUCTOR, NPU, GE, GE_DYNAMIC, NPU_INDUCTOR)
def test_each_token_goes_to_its_slot_and_nothing_else_changes(mode):
    write = mode.compile_in_place(ext.write_kv_cache)
    for slots in (SLOTS, [5, 4, 3], [-1, -1]):
        assert_writes(write, mode.device, operands(slots))


@in_modes(CPP, NPU)
@pytest.mark.parametrize("slots", [SLOTS, [-1, -1], []], ids=["some", "skipped", "none"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64], ids=str)
def test_caches_may_be_views_of_one_tensor(mode, slots, dtype):
    key, value, key_cache, value_cache, slots = given = operands(slots, dtype, value_depth=16)
    both = torch.stack([key_cache, value_cache], 2).to(mode.device)
    ext.write_kv_cache(*moved([key, value], mode.device), *both.unbind(2), slots.to(mode.device))
    assert torch.equal(both.cpu(), torch.stack(written(*given), 2))


@in_modes(CPP, NPU)
@pytest.mark.parametrize(
    ("slots", "error", "message"),
    [([3, 64], IndexError, "holds 64"), ([7, -1, 2, -1, 7], ValueError, "7 more than once")],
)
def test_a_wrong_slot_raises_before_anything_is_written(mode, slots, error, message):
    given = operands(slots)
    there = moved([tensor.clone() for tensor in given], mode.device)
    with pytest.raises(error, match=message):
        ext.write_kv_cache(*there)
    assert all(map(torch.equal, moved(there, "cpu"), given))


@in_modes(GE, NPU_INDUCTOR)
def test_a_graph_skips_a_slot_beyond_the_cache(mode):
    assert_writes(mode.compile_in_place(ext.write_kv_cache), "npu", operands([3, 64, 9, 2**30]))


@in_modes(GE)
def test_torchair_refuses_caches_that_the_vendors_op_cannot_take(mode):
    with pytest.raises(RuntimeError, match="give it two separate contiguous caches"):
        mode.compile(ext.write_kv_cache)(*operands(dtype=torch.int64))


@in_modes(GE)
@pytest.mark.parametrize("is_one_tensor", [False, True])
def test_torchair_refuses_slices_that_it_would_copy(mode, is_one_tensor):
    def write(key, value, keys, values, slots):
        ext.write_kv_cache(key, value, keys[0], (keys if is_one_tensor else values)[1], slots)

    key, value, *caches, slots = operands(value_depth=16)
    with pytest.raises(RuntimeError, match="Slice them outside the compiled function"):
        mode.compile(write)(key, value, *(torch.stack([c, c]) for c in caches), slots)


@pytest.mark.parametrize(
    ("position", "change", "error", "message"),
    [
        (0, lambda key: key.float(), TypeError, "key is torch.float32 but key_cache"),
        (1, lambda value: value[1:], ValueError, "value has shape"),
        (2, lambda cache: cache[0], ValueError, "key_cache"),
        (2, lambda cache: cache.requires_grad_(), ValueError, "key_cache requires grad"),
        (3, lambda cache: cache[1:], ValueError, "the same pages"),
        (4, lambda slots: slots.float(), TypeError, "slots is torch.float32"),
        (4, lambda slots: slots.tolist(), TypeError, "slots is list"),
        (4, lambda slots: slots.to("meta"), ValueError, "one device"),
    ],
)
def test_bad_arguments_are_named(position, change, error, message):
    given = operands()
    given[position] = change(given[position])
    with pytest.raises(error, match=f"write_kv_cache: .*{message}"):
        ext.write_kv_cache(*given)


@in_modes(CPP, NPU)
def test_autocast_gives_the_rows_the_dtype_of_the_cache_and_no_gradient_reaches_it(mode):
    def write(key, value, *others):
        with torch.autocast(mode.device, torch.bfloat16):
            ext.write_kv_cache(key.float().requires_grad_(), value.float(), *others)
        assert not others[0].requires_grad

    assert_writes(write, mode.device, operands())

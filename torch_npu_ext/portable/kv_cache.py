"""write_kv_cache on a device whose slots the host may read."""

from torch import Tensor

from torch_npu_ext.meta.attention.kv_cache import check_slots


def write(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor
) -> None:
    if not (is_written := slots >= 0).all():
        key, value, slots = key[is_written], value[is_written], slots[is_written]
    pages, page_size = key_cache.shape[:2]
    check_slots(slots, pages * page_size)
    if len(slots):
        places = (slots // page_size, slots % page_size)
        key_cache.index_put_(places, key)
        value_cache.index_put_(places, value)

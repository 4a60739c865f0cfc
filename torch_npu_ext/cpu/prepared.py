"""A forward call that is checked and packed once, and then run on other tensors of its form."""

import ctypes
import math

from torch import Tensor

from torch_npu_ext.cpu.launch import PackedArguments
from torch_npu_ext.cpu.pages import in_huge_pages
from torch_npu_ext.cpu.route import spec_and_inputs
from torch_npu_ext.meta.attention import flex_attention as meta
from torch_npu_ext.meta.attention.arguments import Arguments


class PreparedForward:
    """It keeps no reference to a tensor, so caching it holds no memory."""

    def __init__(self, call: meta.AttentionCall) -> None:
        spec, inputs = spec_and_inputs("forward", call)
        results = meta.empty_results(call.query, call.value)
        self._packed = PackedArguments(
            spec, {**inputs, **results._asdict()}, call.captures, math.prod(call.extents)
        )
        self._out_layout = (tuple(results.out.shape), results.out.stride())
        self._row_shape, self._row_dtype = tuple(results.lse.shape), results.lse.dtype
        self._row_sums = ctypes.c_int64 * ((results.row_sum.nbytes + 7) // 8)

    def run(self, args: Arguments, only_out: bool) -> list[Tensor]:
        """Returns `[out]` if `only_out`, else `[out, lse, row_max, row_sum]`."""
        query, captures = args.query, args.captures
        results = [in_huge_pages(query.new_empty_strided(*self._out_layout))]
        if not only_out:
            results += [query.new_empty(*self._row_shape, dtype=self._row_dtype) for _ in range(3)]
        addresses = [*map(Tensor.data_ptr, (*args.qkv, *args.block_lists, *results))]
        if only_out:
            # The kernel can leave out lse and row_max, but needs room for the sums. A ctypes array
            # is far cheaper to make than a tensor.
            unwanted = self._row_sums()
            addresses += (0, 0, ctypes.addressof(unwanted))
        addresses += map(Tensor.data_ptr, captures.tensors)
        self._packed.run(addresses, captures)
        return results

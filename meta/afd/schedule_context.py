"""The vendor's byte layout of a schedule context, of its window and of its workspace.

Everything is little-endian and packed. The C++ kernels get their constants from here too.
"""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

CONTEXT_BYTES = 1024
ALIGNMENT = 512
WORD_BYTES = 4  # Flags and ids are int32.

READY = 1  # A flag with any other value is not ready.
RECORD_HEAD_WORDS = 2  # An FFN window's record is a flag, a layer id, and then the expert ids.
INITIAL_EXPERT_ID = 0x7FFFFFFF
TAKEN_EXPERT_ID = 0x7F7F7F7F
LOWEST_EMPTY_ID = 1_000_000  # Batching takes a slot with this id or above as empty.


class Field(NamedTuple):
    offset: int
    code: str  # A format character of the struct module.

    def read(self, context: bytes) -> int:
        return int(struct.unpack_from("<" + self.code, context, self.offset)[0])

    @property
    def span(self) -> slice:
        return slice(self.offset, self.offset + struct.calcsize("<" + self.code))


def _buffers(**offsets: int) -> dict[str, Field]:
    """Each is an absolute address, followed by a size in bytes."""
    return {
        name + suffix: Field(offset + distance, "Q")
        for name, offset in offsets.items()
        for suffix, distance in (("", 0), ("_size", 8))
    }


# These tables are in the order of the info string.
COMMON = {
    "schedule_mode": Field(28, "i"),
    "session_num": Field(0, "I"),
    "micro_batch_num": Field(4, "I"),
    "micro_batch_size": Field(8, "I"),
    "selected_expert_num": Field(12, "I"),
    "expert_num": Field(16, "I"),
    "attn_to_ffn_token_size": Field(20, "I"),
    "ffn_to_attn_token_size": Field(24, "I"),
    "run_flag": Field(128, "i"),
}
_ATTENTION = {**_buffers(token_info_buf=256, token_data_buf=272), "micro_batch_id": Field(288, "I")}
_FFN = {
    **_buffers(token_info_buf=384, token_data_buf=400),
    "polling_index": Field(416, "Q"),
    **_buffers(layer_ids_buf=512, session_ids_buf=528, micro_batch_ids_buf=544, expert_ids_buf=560),
    "out_num": Field(576, "I"),
}
RUN_FLAG = COMMON["run_flag"]
_CHANGING = ("run_flag", "micro_batch_id", "polling_index", "out_num")


class Side:
    """The attention or the FFN side. A context fills the common fields and those of one side."""

    def __init__(self, name: str, mode: int, own: Mapping[str, Field], cursor: str) -> None:
        self.name, self.mode, self.own = name, mode, own
        self.cursor = cursor  # the field that walks through the micro-batches
        self.fields = {**COMMON, **own}
        self.fixed = [name for name in self.fields if name not in _CHANGING]
        layout, end = "<", 0
        for field in sorted(self.fields[name] for name in self.fixed):
            layout += f"{field.offset - end}x{field.code}"
            end = field.span.stop
        # The fields that no op changes, in one quick read.
        self.read_fixed = struct.Struct(layout).unpack_from
        self.read_cursor = struct.Struct(f"<{own[cursor].offset}x{own[cursor].code}").unpack_from


FFN = Side("ffn", 0, _FFN, cursor="polling_index")
ATTENTION = Side("attention", 1, _ATTENTION, cursor="micro_batch_id")
SIDES = {side.mode: side for side in (FFN, ATTENTION)}


@dataclass(frozen=True)
class ContextFields:
    """The values in a schedule context. Those that belong to the other side are 0."""

    schedule_mode: int
    session_num: int
    micro_batch_num: int
    micro_batch_size: int
    selected_expert_num: int
    expert_num: int
    attn_to_ffn_token_size: int
    ffn_to_attn_token_size: int
    run_flag: int = 1
    token_info_buf: int = 0
    token_info_buf_size: int = 0
    token_data_buf: int = 0
    token_data_buf_size: int = 0
    micro_batch_id: int = 0
    polling_index: int = 0
    layer_ids_buf: int = 0
    layer_ids_buf_size: int = 0
    session_ids_buf: int = 0
    session_ids_buf_size: int = 0
    micro_batch_ids_buf: int = 0
    micro_batch_ids_buf_size: int = 0
    expert_ids_buf: int = 0
    expert_ids_buf_size: int = 0
    out_num: int = 0

    @property
    def stopped(self) -> bool:
        return self.run_flag == 0


def decode(context: bytes) -> ContextFields:
    side = SIDES.get(COMMON["schedule_mode"].read(context))
    fields = side.fields if side else COMMON
    return ContextFields(**{name: field.read(context) for name, field in fields.items()})


def encode(values: ContextFields) -> bytearray:
    context = bytearray(CONTEXT_BYTES)
    for name, field in SIDES[values.schedule_mode].fields.items():
        struct.pack_into("<" + field.code, context, field.offset, getattr(values, name))
    return context


def info_string(values: ContextFields) -> str:
    def pairs(fields: Mapping[str, Field]) -> str:
        return ", ".join(f"{name}={getattr(values, name)}" for name in fields)

    side = SIDES.get(values.schedule_mode)
    own = f", {side.name} info: {pairs(side.own)}" if side else ""
    return f"schedule context: {pairs(COMMON)}{own};"


def aligned(size: int, alignment: int = ALIGNMENT) -> int:
    return -(-size // alignment) * alignment


def token_info_shape(values: ContextFields) -> tuple[int, int, int]:
    """The int32 table at the start of a window: one record or one flag for each sender."""
    tokens, slots = values.micro_batch_size, values.selected_expert_num
    if values.schedule_mode == FFN.mode:
        return values.session_num, values.micro_batch_num, RECORD_HEAD_WORDS + tokens * slots
    return values.micro_batch_num, tokens, slots


def token_info_bytes(values: ContextFields) -> int:
    outer, middle, inner = token_info_shape(values)
    return WORD_BYTES * outer * middle * inner


def workspace_buffers(values: ContextFields) -> dict[str, int]:
    """The sizes of the FFN scheduler's results. Each starts at a multiple of the alignment."""
    if values.schedule_mode != FFN.mode:
        return {}
    size = WORD_BYTES * values.session_num
    return {
        **dict.fromkeys(("layer_ids_buf", "session_ids_buf", "micro_batch_ids_buf"), size),
        "expert_ids_buf": size * values.micro_batch_size * values.selected_expert_num,
    }


def workspace_bytes(values: ContextFields) -> int:
    return sum(map(aligned, workspace_buffers(values).values()))


def initial_fields(
    sizes: ContextFields, window: int, window_bytes: int, workspace: int
) -> ContextFields:
    """Adds to the common fields those of a new context, for a window and a workspace address."""
    info_bytes = token_info_bytes(sizes)
    own = {
        "token_info_buf": window,
        "token_info_buf_size": info_bytes,
        "token_data_buf": window + aligned(info_bytes),
        "token_data_buf_size": window_bytes - aligned(info_bytes),
    }
    if sizes.schedule_mode == ATTENTION.mode:
        own["micro_batch_id"] = sizes.micro_batch_num - 1
    for name, size in workspace_buffers(sizes).items():
        own |= {name: workspace, f"{name}_size": size}
        workspace += aligned(size)
    return ContextFields(**vars(sizes) | own)

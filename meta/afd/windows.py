"""Where each record, flag and row lies in a window. Offsets are in bytes from its start.

A window is a table of int32 words, and after it, aligned, a row for each slot. `slots` counts those
of one micro-batch: its tokens times the experts of a token.
"""

from typing import NamedTuple

from torch_npu_ext.meta.afd.schedule_context import RECORD_HEAD_WORDS, WORD_BYTES, aligned


class FfnWindow(NamedTuple):
    """Its table has a record for each micro-batch of each session, which starts with a flag."""

    sessions: int
    micro_batches: int
    slots: int
    row_stride: int

    def record_offset(self, session: int, micro_batch: int) -> int:
        record = session * self.micro_batches + micro_batch
        return record * WORD_BYTES * (RECORD_HEAD_WORDS + self.slots)

    def rows_offset(self, session: int, micro_batch: int) -> int:
        record = session * self.micro_batches + micro_batch
        table_bytes = self.record_offset(self.sessions, 0)
        return aligned(table_bytes) + record * self.slots * self.row_stride

    def bytes_needed(self, row_bytes: int) -> int:
        """The last row needs only its own bytes, and not a whole stride."""
        return self.rows_offset(self.sessions, 0) - self.row_stride + row_bytes


class AttentionWindow(NamedTuple):
    """Its table has a flag for each slot of each micro-batch."""

    micro_batches: int
    slots: int
    row_stride: int

    def flags_offset(self, micro_batch: int) -> int:
        return WORD_BYTES * micro_batch * self.slots

    @property
    def table_bytes(self) -> int:
        return self.flags_offset(self.micro_batches)

    def rows_offset(self, micro_batch: int) -> int:
        return aligned(self.table_bytes) + micro_batch * self.slots * self.row_stride

    def bytes_needed(self, row_bytes: int) -> int:
        """The last row needs only its own bytes, and not a whole stride."""
        return self.rows_offset(self.micro_batches) - self.row_stride + row_bytes

"""Tells kernels which sequence each of a step's tokens belongs to, and keeps what a sequence carries between steps."""

from strata_core.ops.common import Addresses, Floats, Ints, Operation, Size, record


@record
class Segment:
    """The consecutive rows of a step that hold one sequence's tokens."""

    position: int  # of the first of them
    slot: int  # the sequence's place in the page tables and among the recurrent states
    first: int
    last: int  # the row after them


@record
class Batch:
    """A step's sequences. They are read on the device, so one recorded graph serves any of them at any position."""

    segments: Ints  # [tokens, 4]: each row's Segment
    is_mixed: bool = False  # only a decode step is. Otherwise one position and slot are read, which serve every row
    state_stride: Size = 0  # the floats from a recurrent state in one slot to that in the next


@record
class StoreLastRows(Operation):
    """Copies the row of each sequence's last token to its state."""

    source: Floats  # [tokens, width]
    state: Floats  # [width]
    batch: Batch
    tokens: Size
    width: int
    writes = ("state",)


@record
class CopyPages(Operation):
    """Copies pages, each of which may lie on the device or in pinned memory."""

    addresses: Addresses  # [count, 2]: the source and the target, which are aligned to 16 bytes
    count: int
    page_bytes: int  # a multiple of 16

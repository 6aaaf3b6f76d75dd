"""What the operations of several kinds share."""

from dataclasses import dataclass
from typing import Annotated, TypeVar, dataclass_transform

_Record = TypeVar("_Record")

Long = Annotated[int, "int64_t"]
Bytes = Annotated[int, "uint8_t*"]
Halves = Annotated[int, "uint16_t*"]
Ints = Annotated[int, "int32_t*"]
Counters = Annotated[int, "uint32_t*"]
Totals = Annotated[int, "uint64_t*"]
Floats = Annotated[int, "float*"]

MAX_GEMV_TOKENS = 8  # the tokens that share one read of a weight
MAX_EXPERTS = 2048  # in a layer; bounds the local memory of TopK, SortByExpert and CacheLookup
MAX_TOKENS, MAX_PAIRS = 1 << 15, 1 << 18  # in one operation, within the limits of a launch's grid
ACTIVATION_BLOCK = 32  # values that share one 8-bit scale
PACKED_BLOCK_BYTES = 48  # a block's 32 codes, its scale and its sums
GROUP_WORDS = 2 + MAX_GEMV_TOKENS  # a group is its slot, its number of pairs, and those pairs


@dataclass_transform(frozen_default=True)
def record(kind: type[_Record]) -> type[_Record]:
    """Frozen for the type checker alone. A really frozen one is much slower to build, and prompts wait for that."""
    return dataclass(unsafe_hash=True)(kind)


class Operation:
    """A kernel's arguments. One whose first field is `type` is compiled for each weight type."""


@record
class Activations:
    """The input of a product, in each form that is wanted. Rows are padded with zeros to whole blocks."""

    values: Floats  # [tokens, blocks * 32], for float weights
    packed: Bytes  # [tokens, blocks * 48], for quantised weights, in a layout that is the backend's own
    width: int
    rounded: Halves = 0  # [tokens, blocks * 32] as bfloat16, for tiles. With it, only floats need another.


@record
class Matrix:
    """GGUF blocks, row after row. The base is 16-byte aligned, and readable up to the next such boundary."""

    base: Bytes = 0
    slot_stride: Long = 0  # bytes from one slot of a slab to the next
    rows: int = 0


@record
class Groups:
    """Pairs sorted by expert, so that those in a group share one read of its weights."""

    words: Ints = 0  # [0] is the number of groups, and they follow
    capacity: int = 0  # most pairs in a group: up to MAX_GEMV_TOKENS, or for Gemm, TILE_TOKENS
    limit: int = 0  # most groups
    stride: int = GROUP_WORDS  # more only for Gemm

    def bounded(self, experts: int, pairs: int) -> "Groups":
        """With the limit for this many. Each expert has at most one group that is not full."""
        return Groups(self.words, self.capacity, min(pairs, experts + pairs // self.capacity), self.stride)


@record
class Wave:
    """Some of a layer's experts: those whose ranks lie in [first, last)."""

    first: int = 0
    last: int = MAX_EXPERTS
    ranks: Ints = 0  # [experts]; null means that each one's rank is its id

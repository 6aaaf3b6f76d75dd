"""Copies between another library's arrays, whose addresses change with every call, and a recorded graph's own."""

from enum import IntEnum
from typing import Annotated

from strata_core.ops.common import Counters, Long, Operation, Totals, record
from strata_core.ops.tensor import NULL

MAX_ARRAYS = 3  # that a call takes, and that it gives

_Offset = Annotated[int, "uint8_t*"]


class Element(IntEnum):
    FLOAT32 = 0
    FLOAT16 = 1
    BFLOAT16 = 2
    INT8 = 3
    INT16 = 4
    INT32 = 5
    INT64 = 6
    UINT8 = 7
    UINT16 = 8
    UINT32 = 9
    UINT64 = 10


@record
class Strided:
    """An array of [tokens, parts, width] in any layout, and its place in the arena."""

    target: Counters = NULL  # float32, or int32 for ids, with no gaps
    element: Element = Element.FLOAT32
    parts: int = 0
    width: int = 0
    strides: tuple[Long, Long, Long] = (0, 0, 0)  # in bytes


@record
class CopyIn(Operation):
    """Reads a call's arrays, and notes where its results are to go. It is launched anew for each call.

    With `experts`, the second array holds ids and the third their weights. An id that is neither an expert's nor -1
    becomes expert 0 with a weight of NaN, so that no kernel strays and no result passes for a right one.
    """

    # The arrays, then the results. The binding adds each call's addresses to these, and expects to find them first.
    addresses: tuple[_Offset, _Offset, _Offset, _Offset, _Offset, _Offset]
    arrays: tuple[Strided, Strided, Strided]
    tokens: int
    noted: Totals  # [MAX_ARRAYS]
    experts: int = 0
    stray: Totals = NULL  # [1], pinned: gets one such id, if there is any
    writes = "arrays", "noted", "stray"


@record
class CopyOut(Operation):
    """Writes results where the last CopyIn noted."""

    sources: tuple[Counters, Counters, Counters]
    words: tuple[int, int, int]
    noted: Totals

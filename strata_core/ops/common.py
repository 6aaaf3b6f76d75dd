"""The base class of operations, and the types that several of them share."""

from collections.abc import Iterator
from dataclasses import dataclass, is_dataclass
from operator import attrgetter
from typing import Annotated, ClassVar, TypeVar, dataclass_transform

from strata_core.ops.tensor import NULL, Dim, Tensor

_Record = TypeVar("_Record")

Size = Annotated[int | Dim, "int32_t"]
Long = Annotated[int, "int64_t"]
Bytes = Annotated[Tensor, "uint8_t*"]
Halves = Annotated[Tensor, "uint16_t*"]
Ints = Annotated[Tensor, "int32_t*"]
Counters = Annotated[Tensor, "uint32_t*"]
Totals = Annotated[Tensor, "uint64_t*"]
Addresses = Annotated[Tensor, "uint64_t*"]
Floats = Annotated[Tensor, "float*"]

MAX_GEMV_TOKENS = 8  # the tokens that share one read of a weight
MAX_TOKENS = 1 << 15  # in one operation, within the limits of a launch's grid
ACTIVATION_BLOCK = 32  # values that share one 8-bit scale
PACKED_BLOCK_BYTES = 48  # a block's 32 codes, its scale and its sums


@dataclass_transform()
def record(kind: type[_Record]) -> type[_Record]:
    """Makes a hashable dataclass. A frozen one is much slower to build, and prefill would wait for that."""
    return dataclass(unsafe_hash=True)(kind)


def tensors_in(value: object) -> Iterator[Tensor]:
    """Yields the tensors in a record or a tuple, however deeply they are nested."""
    if isinstance(value, Tensor):
        if value:
            yield value
    elif isinstance(value, tuple) or is_dataclass(value):
        for item in value if isinstance(value, tuple) else vars(value).values():
            if not isinstance(item, int | float):
                yield from tensors_in(item)


class Operation:
    """A kernel's arguments. One whose first field is `type` is compiled for each weight type.

    It may read any of its tensors, and declares which fields it writes. A GPU may start it while the kernel before it
    still runs, so it also declares what it reads before it waits for that one, weights aside.
    """

    writes: ClassVar[tuple[str, ...]] = ()
    reads_early: ClassVar[tuple[str, ...]] = ()

    def tensors(self, fields: tuple[str, ...]) -> list[Tensor]:
        return [tensor for field in fields for tensor in tensors_in(attrgetter(field)(self))]


@record
class Activations:
    """The input of a GEMV or GEMM, in each form that is wanted. Rows are padded with zeros to whole blocks."""

    values: Floats  # [tokens, blocks * 32], for float weights
    packed: Bytes  # [tokens, blocks * 48]: 8-bit blocks for quantised weights, in a layout that is the backend's own
    width: int
    rounded: Halves = NULL  # [tokens, blocks * 32] as bfloat16, for quantised weights on matrix cores
    for_gemm: bool = False

"""Describes what a sequence keeps on the device between steps: KV caches, recurrent states and position tables."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from strata_core import ops
from strata_core.ops.tensor import Tensor
from strata_core.util.errors import InputError


class Entry(NamedTuple):
    tensor: Tensor
    purpose: str
    rows: Callable[[range], NDArray[np.float32]] | None  # computes a table's contents, for some positions


class SequenceCache:
    """A layer asks for its tensors by a key of its own, usually itself. The engine allocates them after a dry run."""

    def __init__(self, capacity: int, kv_type: str) -> None:
        self.capacity, self._is_int8 = capacity, kv_type == "int8"
        self.entries: dict[Hashable, Entry] = {}
        self.states: dict[Hashable, Tensor] = {}
        self.pages: dict[Tensor, Tensor] = {}  # by page table

    def tensor(
        self,
        key: Hashable,
        purpose: str,
        shape: tuple[int, ...],
        type: DTypeLike = np.float32,
        rows: Callable[[range], NDArray[np.float32]] | None = None,
    ) -> Tensor:
        """Returns a tensor that needs no checkpoint: it is constant, or can be cut back to any position."""
        if key not in self.entries:
            self.entries[key] = Entry(Tensor(shape, type), purpose, rows)
        return self.entries[key].tensor

    def state(self, key: Hashable, *shape: int) -> Tensor:
        """Returns a recurrent state. Each token overwrites it, so a sequence can go back only to a checkpoint."""
        return self.states.setdefault(key, Tensor(shape))

    def kv(self, key: Hashable, kv_heads: int, head_size: int) -> ops.KvCache:
        if self._is_int8 and head_size % ops.ACTIVATION_BLOCK:
            raise InputError(
                f"kv int8 needs heads of a multiple of {ops.ACTIVATION_BLOCK}, and this model's are {head_size}"
            )
        shape = -(-self.capacity // ops.PAGE_TOKENS), kv_heads
        purpose = f"keys and values for {self.capacity:,} tokens"
        pages = self.tensor(key, purpose, (shape[0] * kv_heads, ops.page_bytes(head_size, self._is_int8)), np.uint8)
        table = self.tensor((key, "table"), purpose, shape, np.uint64)
        self.pages[table] = pages
        return ops.KvCache(table, kv_heads, kv_heads, head_size, self.capacity, self._is_int8)

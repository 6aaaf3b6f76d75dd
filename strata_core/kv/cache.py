"""Describes what a sequence keeps on the device between steps: KV caches, recurrent states and position tables."""

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike, NDArray

from strata_core import ops
from strata_core.ops.tensor import NULL, Tensor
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
        count = kv_heads * self.capacity * head_size
        nbytes, scale_bytes = (count, 2 * count // ops.ACTIVATION_BLOCK) if self._is_int8 else (2 * count, 0)
        purpose = f"keys and values for {self.capacity:,} tokens"
        whole = self.tensor(key, purpose, (2 * (nbytes + scale_bytes),), np.uint8)
        # The elements of both come first, since they must be 16-byte aligned and the scales need not.
        elements, scales = whole.view(2, nbytes), whole[2 * nbytes :].view(2, scale_bytes)
        keys, values = (ops.KvTensor(elements[half], scales[half] if scale_bytes else NULL) for half in range(2))
        return ops.KvCache(keys, values, kv_heads, head_size, self.capacity)

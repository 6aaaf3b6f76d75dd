"""What the layers of a model have in common."""

import math
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from strata_core.nn.weights import Weight, project
from strata_core.ops import MAX_GEMV_TOKENS, Activate, Activations, Operation, WeightedSum
from strata_core.runtime.backend import Backend
from strata_core.runtime.matmul import Inputs, allocate_inputs
from strata_core.runtime.overlay import Overlay, own_work_space
from strata_core.weights.disk import Disk
from strata_core.weights.gguf_file import Tensor
from strata_core.weights.shards import LOOKUP_TABLE

Block = Generator[
    Operation, None, WeightedSum
]  # yields its operations, and returns its output as a sum still to be taken


@dataclass(frozen=True)
class Batch:
    """The tokens of one step."""

    tokens: int
    position: int  # the address of the first one's
    is_prefill: bool


class Span(NamedTuple):
    address: int
    nbytes: int


class Family(ABC):
    """All of a model's layers of one kind, and the buffers that they share. Making one checks the file."""

    state: Span | None = None  # what each token overwrites, unlike keys and values

    def allocate(self, backend: Backend, context: int) -> None:
        """What lasts from step to step."""
        self._backend, self._take = backend, own_work_space(backend.memory)

    def lay_over(self, overlay: Overlay) -> None:
        """Comes before `take_work_space`, if what that takes is free once the next joint has read the output."""
        self._take = overlay.for_a_layer()

    @abstractmethod
    def take_work_space(self, chunk: int) -> None:
        """What one step needs. If it is called again, what it took before has been freed."""

    def replay(self, batch: Batch) -> Iterator[Operation]:
        """Takes the state, put back as it was before the last window, through that window's first tokens."""
        return iter(())

    def _take_for_replay(self, width: int) -> int:
        """Room for what a window's tokens gave the state."""
        return self._backend.memory.allocate(4 * MAX_GEMV_TOKENS * width, "recurrent state")

    def _take_state(self, floats: int) -> int:
        self.state = Span(self._backend.memory.allocate(4 * floats, "recurrent state"), 4 * floats)
        return self.state.address

    def _floats(self, *shape: int) -> int:
        return self._take(4 * math.prod(shape))

    def _inputs(self, chunk: int, width: int, readers: Sequence[Weight]) -> Inputs:
        return allocate_inputs(
            self._backend, chunk, MAX_GEMV_TOKENS, width, (weight.type for weight in readers), self._take
        )

    def _project(self, weights: Sequence[Weight], x: Activations, out: int, batch: Batch) -> Iterator[Operation]:
        return project(self._backend, weights, x, out, batch.tokens)

    def _project_floats(
        self, weights: Sequence[Weight], source: int, via: Inputs, out: int, batch: Batch
    ) -> Iterator[Operation]:
        yield Activate(source, x := via.of(batch.is_prefill), batch.tokens)
        yield from self._project(weights, x, out, batch)


class Mixer(Family):
    """Layers through which a token sees those before it."""

    layers: Sequence[int]
    cut_multiple = 1  # once allocated: a prompt keeps its bits if it is cut at multiples of this

    def store_as(self, kv: str) -> None:
        """Comes before `allocate`, and bears on any keys and values."""

    @abstractmethod
    def __call__(self, layer: int, x: Activations, batch: Batch) -> Block: ...


def table_rows(table: Tensor, rows: NDArray[np.integer], disk: Disk | None) -> NDArray[np.uint8]:
    """As stored. Tables stay in the file: a token needs a row or a few, and VRAM is better spent on experts."""
    if not disk and table.name != LOOKUP_TABLE:
        return np.take(table.data, rows, axis=0)
    row_bytes = table.rows(0, 1).nbytes
    offsets = table.offset + row_bytes * rows.astype(np.int64)
    if disk:
        distinct, places = np.unique(offsets, return_inverse=True)
        return disk.gather(table.shard, distinct.tolist(), row_bytes)[places]
    table.shard.expect(np.sort(offsets), row_bytes)
    return np.take(table.data, rows, axis=0)

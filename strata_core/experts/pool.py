"""Slots of one size on the device: their slabs, and the records of what they hold."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from strata_core import ops
from strata_core.experts import policy
from strata_core.experts.plan import Indices, PoolPlan
from strata_core.ops.tensor import NULL, Tensor
from strata_core.runtime.memory import Memory


@dataclass(frozen=True)
class Routing:
    """A step's choices of experts in one layer."""

    layer: int
    ids: Tensor  # each pair's expert
    tokens: int
    pairs: int
    groups: ops.Groups
    visit: int = 0  # how many times the layer has already run in the step


@dataclass
class SlotRecords:
    """The host's copy of what `ops.Pool` records of each slot."""

    owner: NDArray[np.int32]
    score: NDArray[np.uint32]
    last_used: NDArray[np.uint32]
    clock: NDArray[np.uint32]

    @classmethod
    def empty(cls, slots: int) -> Self:
        return cls(np.full(slots, -1, np.int32), *(np.zeros(size, np.uint32) for size in (slots, slots, 1)))


class Pool:
    def __init__(self, memory: Memory, plan: PoolPlan, experts: int, order: Sequence[int] = ()) -> None:
        """`order` lists a looped model's layers as they run."""
        layers, slots = len(plan.layers), plan.slots
        self._memory, self.plan, self.shape = memory, plan, (layers, experts)
        self.slabs = tuple(memory.empty((slots, stride), np.uint8, "expert cache") for stride in plan.strides)
        self.is_lent = np.zeros(slots, bool)  # to the KV cache. An interrupted step spoils the records, but not this.

        def record(dtype: type, *shape: int) -> Tensor:
            return memory.empty(shape, dtype, "cache records")

        self.records = ops.Pool(
            slots,
            layers,
            slot_of=record(np.int32, layers, experts),
            rates=record(np.uint32, layers, ops.RATES, experts),
            history=record(np.int16, layers, ops.HISTORY, ops.HISTORY_WIDTH),
            matches=record(np.uint32, ops.HISTORY),
            owner=record(np.int32, slots),
            score=record(np.uint32, slots),
            last_used=record(np.uint32, slots),
            clock=record(np.uint32, 1),
            stale_after=policy.STALE_TOKENS * layers,
        )
        rows = [self.row(layer) for layer in order if layer in plan.layers]
        waits = memory.place(policy.waits(rows, layers), "cache records") if len(rows) > layers else NULL
        # By a layer's row, and by how many times it has already run.
        self._waits = {(row, rows[:place].count(row)): waits[place] for place, row in enumerate(rows) if waits}

    def row(self, layer: int) -> int:
        return self.plan.layers.index(layer)

    @property
    def lent(self) -> int:
        """The number of slots that hold pages of the KV cache."""
        return int(np.count_nonzero(self.is_lent))

    def page_addresses(self, slots: Indices, page_bytes: int) -> NDArray[np.int64]:
        """Returns [slots, plan.slot_pages]: where the pages of the KV cache lie in these slots."""
        offsets = (page_bytes * np.arange(slab.stride // page_bytes) for slab in self.slabs)
        parts = zip(self.slabs, offsets, strict=True)
        return np.hstack([slab.address + slab.stride * slots[:, None] + within for slab, within in parts])

    def clear(self) -> None:
        """Forgets every resident, and all that the policy has learnt. Lent slots stay lent."""
        records, held = self.records, SlotRecords.empty(self.plan.slots)
        held.score[self.is_lent] = ops.SCORE_LENT
        self.write(held)
        self._memory.upload(records.rates, np.zeros(records.rates.shape, np.uint32))
        self._memory.upload(records.history, np.full(records.history.shape, -1, np.int16))
        self._memory.upload(records.matches, np.zeros(records.matches.shape, np.uint32))

    def lookup(self, routing: Routing, wave: range, statistics: Tensor, misses: Tensor, lru: bool) -> ops.CacheLookup:
        """Returns the lookup of a wave's experts, which counts in `statistics` and lists the misses in `misses`."""
        return ops.CacheLookup(
            routing.ids,
            routing.pairs,
            self.shape[1],
            wave.start,
            wave.stop,
            routing.groups,
            self.records,
            self.row(routing.layer),
            statistics,
            misses,
            lru,
            policy.ageing(routing.tokens),
            policy.VOTES_AHEAD,
            waits=self._waits.get((self.row(routing.layer), routing.visit), NULL),
        )

    def read(self) -> SlotRecords:
        records = self.records
        return SlotRecords(
            *map(self._memory.download, (records.owner, records.score, records.last_used, records.clock))
        )

    def write(self, held: SlotRecords) -> None:
        for name, array in (*vars(held).items(), ("slot_of", self.slots_by_expert(held.owner))):
            self._memory.upload(getattr(self.records, name), array)

    def slots_by_expert(self, owner: NDArray[np.int32]) -> NDArray[np.int32]:
        """Returns the inverse of `owner`, as [layers, experts]."""
        slot_of, taken = np.full(self.shape, -1, np.int32), np.flatnonzero(owner >= 0)
        slot_of.flat[owner[taken]] = taken
        return slot_of

    def resident_slots(self, layer: int) -> NDArray[np.int32]:
        """Returns the slot of each of a layer's experts, or -1, as the device has it."""
        return self._memory.download(self.records.slot_of[self.row(layer)])

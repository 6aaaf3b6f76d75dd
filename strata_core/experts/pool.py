"""Slots of one size on the device: their slabs, and the records of what they hold."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

from strata_core import ops
from strata_core.experts import policy
from strata_core.experts.plan import PoolPlan
from strata_core.runtime.memory import Memory


@dataclass(frozen=True)
class Routing:
    """A step's choices of experts in one layer."""

    layer: int
    ids: int  # the address of each pair's expert
    tokens: int
    pairs: int
    groups: ops.Groups


@dataclass
class Holdings:
    """The host's copy of what `ops.Pool` records of each slot."""

    owner: NDArray[np.int32]
    score: NDArray[np.uint32]
    last_used: NDArray[np.uint32]
    clock: NDArray[np.uint32]

    @classmethod
    def empty(cls, slots: int) -> Self:
        return cls(np.full(slots, -1, np.int32), *(np.zeros(size, np.uint32) for size in (slots, slots, 1)))


class Pool:
    def __init__(self, memory: Memory, plan: PoolPlan, experts: int) -> None:
        self._memory, self.plan, self.shape = memory, plan, (len(plan.layers), experts)
        self.slabs = tuple(memory.allocate(plan.slots * stride, "expert cache") for stride in plan.strides)
        layers, entries = len(plan.layers), len(plan.layers) * experts
        by_layer = entries, ops.RATES * entries, layers * ops.HISTORY * ops.HISTORY_WIDTH // 2
        words = *by_layer, ops.HISTORY, plan.slots, plan.slots, plan.slots, 1  # in the order of ops.Pool
        addresses = (memory.allocate(4 * count, "cache records") for count in words)
        self.records = ops.Pool(plan.slots, layers, *addresses, stale_after=policy.STALE_TOKENS * layers)  # type: ignore[misc]

    def row(self, layer: int) -> int:
        return self.plan.layers.index(layer)

    def clear(self) -> None:
        """Forget every resident, and all that the policy has learnt."""
        self.write(Holdings.empty(self.plan.slots))
        self._memory.upload(self.records.rates, np.zeros((ops.RATES, *self.shape), np.uint32))
        self._memory.upload(
            self.records.history, np.full((self.shape[0], ops.HISTORY, ops.HISTORY_WIDTH), -1, np.int16)
        )
        self._memory.upload(self.records.matches, np.zeros(ops.HISTORY, np.uint32))

    def resolve(self, routing: Routing, wave: range, statistics: int, misses: int, lru: bool) -> ops.CacheLookup:
        """`statistics` and `misses` are where it is to count and to list."""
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
        )

    def read(self) -> Holdings:
        empty = vars(Holdings.empty(self.plan.slots))
        return Holdings(
            *(self._memory.download(getattr(self.records, name), a.shape, a.dtype) for name, a in empty.items())
        )

    def write(self, held: Holdings) -> None:
        for name, array in (*vars(held).items(), ("slot_of", self.slots_by_expert(held.owner))):
            self._memory.upload(getattr(self.records, name), array)

    def slots_by_expert(self, owner: NDArray[np.int32]) -> NDArray[np.int32]:
        """The inverse of `owner`, as [layers, experts]."""
        slot_of, taken = np.full(self.shape, -1, np.int32), np.flatnonzero(owner >= 0)
        slot_of.flat[owner[taken]] = taken
        return slot_of

    def resident_slots(self, layer: int) -> NDArray[np.int32]:
        """Each of a layer's experts' slot, or -1, as the device has it."""
        experts = self.shape[1]
        return self._memory.download(self.records.slot_of + 4 * experts * self.row(layer), (experts,), np.int32)

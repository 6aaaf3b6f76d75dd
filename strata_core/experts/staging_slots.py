"""The slots that prefill borrows from a pool to stage its misses."""

import numpy as np

from strata_core.experts.plan import Indices
from strata_core.experts.policy import eviction_keys
from strata_core.experts.pool import Pool
from strata_core.ops import SCORE_EMPTY, SCORE_LEAST, SCORE_TRANSIENT


class StagingSlots:
    """From a prefill until the next decode step, a pool's true records are here, and the device's are out of date."""

    def __init__(self, pool: Pool, lru: bool) -> None:
        self.pool, self._held = pool, pool.read()
        held = self._held
        keys = eviction_keys(held.score, held.clock + 1 - held.last_used, 0, pool.records.layers, lru)
        # Of these, the first `_lent` are lent. The first `_empty` had no owner, and have not been given one.
        self._coldest = np.argsort(keys, kind="stable")
        self._lent, self._empty, self._turn = 0, int(np.sum(held.owner < 0)), 0
        self.slot_of = pool.slots_by_expert(held.owner)  # the owners of lent slots have none

    @property
    def lent(self) -> Indices:
        return self._coldest[: self._lent]

    def places(self, layer: int) -> Indices:
        """Returns a copy of each expert's slot, or -1."""
        return np.array(self.slot_of[self.pool.row(layer)])

    def borrow(self, most: int, layers_at_once: int) -> None:
        """Takes enough slots for all that any layer lacks, that many times over, up to `most`. None may be in use."""
        each_has_its_own = self.pool.plan.slots == self.slot_of.size
        if each_has_its_own or self._lent >= most:
            return
        # Each slot that is taken may leave one more expert to bring in.
        while self._lent < (needed := min(most, layers_at_once * int((self.slot_of < 0).sum(axis=1).max()))):
            owners = self._held.owner[self._coldest[self._lent : needed]]
            self.slot_of.flat[owners[owners >= 0]] = -1
            self._lent = needed

    def next_half(self) -> Indices:
        """Returns the two halves in turn: one is filled while the other is read. A half may have no slots."""
        self._turn ^= 1
        return self.lent[self._turn ^ 1 :: 2]

    def room(self, layer: int) -> int:
        """Counts the empty slots that are not lent, as far as the layer's share of the pool goes."""
        if self._empty <= self._lent:
            return 0
        share = -(-self.pool.plan.slots // self.pool.shape[0]) - int(np.sum(self.places(layer) >= 0))
        return min(max(0, share), self._empty - self._lent)

    def keep(self, layer: int, experts: Indices) -> Indices:
        """Gives empty slots to as many of the first of these as there is room for, and returns the slots."""
        if not (room := self.room(layer)):
            return experts[:0]
        row, count, kept = self.pool.row(layer), self.pool.shape[1], experts[:room]
        self._empty -= len(kept)
        slots = self._coldest[self._empty : self._empty + len(kept)]
        self._held.owner[slots], self._held.score[slots] = row * count + kept, SCORE_TRANSIENT
        self._held.last_used[slots] = self._held.clock
        self.slot_of[row, kept] = slots
        return slots

    def end(self) -> tuple[Indices, Indices, int]:
        """Writes the records back. Returns the slots to refill, their owners, and how many were evicted instead."""
        held, lent = self._held, self.lent
        owed, dropped = lent[held.score[lent] >= SCORE_LEAST], lent[held.score[lent] == SCORE_TRANSIENT]
        held.owner[dropped], held.score[dropped] = -1, SCORE_EMPTY
        self.pool.write(held)
        return owed, held.owner[owed], len(dropped)

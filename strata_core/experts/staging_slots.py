"""The slots that prefill borrows from a pool to stage its misses, and the order in which the KV cache takes slots."""

import numpy as np

from strata_core.experts.plan import Indices
from strata_core.experts.policy import eviction_keys
from strata_core.experts.pool import Pool
from strata_core.ops import SCORE_EMPTY, SCORE_LEAST, SCORE_LENT, SCORE_TRANSIENT


class StagingSlots:
    """From a prefill or a loan to the KV cache until the next decode step, a pool's true records are here."""

    def __init__(self, pool: Pool, lru: bool) -> None:
        self.pool, self._held = pool, pool.read()
        held = self._held
        keys = eviction_keys(held.score, held.clock + 1 - held.last_used, 0, pool.records.layers, lru)
        # Of these, the first `_borrowed` stage misses. The first `_empty` had no owner, and have not been given one.
        order = np.argsort(keys, kind="stable")
        self._coldest = order[~pool.is_lent[order]]
        self._borrowed, self._empty, self._turn = 0, int(np.sum(held.owner[self._coldest] < 0)), 0
        self.slot_of = pool.slots_by_expert(held.owner)  # the owners of borrowed slots have none

    @property
    def borrowed(self) -> Indices:
        return self._coldest[: self._borrowed]

    @property
    def usable(self) -> int:
        """The number of slots that the KV cache does not have."""
        return len(self._coldest)

    def withdraw(self, count: int) -> tuple[Indices, int]:
        """Gives the coldest slots to the KV cache, between steps. Returns them, and how many experts that evicts."""
        slots, self._coldest = self._coldest[:count], self._coldest[count:]
        self._borrowed, self._empty = max(0, self._borrowed - count), max(0, self._empty - count)
        owners = self._held.owner[slots]
        self.slot_of.flat[owners[owners >= 0]] = -1
        self._held.owner[slots], self._held.score[slots], self.pool.is_lent[slots] = -1, SCORE_LENT, True
        return slots, int(np.count_nonzero(owners >= 0))

    def restore(self, slots: Indices) -> None:
        """Takes slots back from the KV cache, between steps. They are empty, and so the coldest."""
        self._coldest = np.concatenate([slots, self._coldest])
        if self._borrowed > self._empty:  # the owners of some borrowed slots are still owed a refill
            self._borrowed += len(slots)
        self._empty += len(slots)
        self._held.score[slots], self.pool.is_lent[slots] = SCORE_EMPTY, False

    def places(self, layer: int) -> Indices:
        """Returns a copy of each expert's slot, or -1."""
        return np.array(self.slot_of[self.pool.row(layer)])

    def borrow(self, most: int, layers_at_once: int) -> None:
        """Takes enough slots for all that any layer lacks, that many times over, up to `most`. None may be in use."""
        each_has_its_own = self.usable == self.slot_of.size
        if each_has_its_own or self._borrowed >= most:
            return
        # Each slot that is taken may leave one more expert to bring in.
        while self._borrowed < (needed := min(most, layers_at_once * int((self.slot_of < 0).sum(axis=1).max()))):
            owners = self._held.owner[self._coldest[self._borrowed : needed]]
            self.slot_of.flat[owners[owners >= 0]] = -1
            self._borrowed = needed

    def next_half(self) -> Indices:
        """Returns the two halves in turn: one is filled while the other is read. A half may have no slots."""
        self._turn ^= 1
        return self.borrowed[self._turn ^ 1 :: 2]

    def room(self, layer: int) -> int:
        """Counts the empty slots that are not borrowed, as far as the layer's share of the pool goes."""
        if self._empty <= self._borrowed:
            return 0
        share = -(-self.usable // self.pool.shape[0]) - int(np.sum(self.places(layer) >= 0))
        return min(max(0, share), self._empty - self._borrowed)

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
        held, borrowed = self._held, self.borrowed
        owed, dropped = borrowed[held.score[borrowed] >= SCORE_LEAST], borrowed[held.score[borrowed] == SCORE_TRANSIENT]
        held.owner[dropped], held.score[dropped] = -1, SCORE_EMPTY
        self.pool.write(held)
        return owed, held.owner[owed], len(dropped)

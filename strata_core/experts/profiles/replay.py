"""Counts the misses of a cache that starts empty, as tokens are decoded one at a time.

The rules are the device's. A token visits each layer in turn, all the experts of a visit are in the cache together,
and one that is named twice in a visit counts once. The cache is one pool, with at least the slots of one visit.
"""

from itertools import pairwise

import numpy as np
from numpy.typing import NDArray


class Replay:
    """The uses in `ids`, [layers, tokens, choices] padded with -1, in order. A use is one expert in one visit."""

    def __init__(self, ids: NDArray[np.int16], experts: int) -> None:
        self.layers, self.tokens, _ = ids.shape
        visits = np.sort(ids.transpose(1, 0, 2), axis=2).reshape(self.tokens * self.layers, ids.shape[2])
        is_use = np.diff(visits, axis=1, prepend=-1) > 0  # neither padding nor a repeat
        widths = is_use.sum(axis=1)
        used, visit_layers = visits[is_use], np.flatnonzero(widths) % self.layers
        self._edges: list[int] = [0, *np.cumsum(widths[widths > 0]).tolist()]  # of each visit's uses
        self.uses, self.widest = len(used), int(widths.max(initial=0))

        keys = np.repeat(visit_layers, widths[widths > 0]) * experts + used
        order = np.argsort(keys, kind="stable")
        again = np.diff(keys[order]) == 0
        self.distinct = self.uses - int(again.sum())
        self._next = np.full(self.uses, self.uses, np.int32)  # the same expert's next use, or `uses` for never
        self._next[order[:-1][again]] = order[1:][again]

    def lru_misses(self, slots: int) -> int:
        """Counts the misses under LRU. Among experts last used in the same visit, the lowest id is evicted first."""
        due, following = bytearray(self.uses + 1), self._next.data  # a resident is marked at its next use
        misses = oldest = 0
        for start, stop in pairwise(self._edges):
            missed = due.count(0, start, stop)
            misses += missed
            slots -= missed
            while slots < 0:
                if following[oldest] >= stop:  # else its expert has been used since, or is in this visit
                    due[following[oldest]] = 0
                    slots += 1
                oldest += 1
            for use in following[start:stop]:
                due[use] = 1
        return misses

    def fewest_misses(self, slots: int) -> int:
        """Counts the misses under Belady's optimal policy, which evicts the expert whose next use is furthest off."""
        due, following, never = bytearray(self.uses), self._next.data, self.uses  # a resident is marked at its next use
        misses = furthest = 0
        for start, stop in pairwise(self._edges):
            missed = due.count(0, start, stop)
            misses += missed
            slots -= missed
            while slots < 0:
                furthest = due.rfind(1, stop, furthest + 1)
                due[furthest] = 0
                slots += 1
            for use in following[start:stop]:
                if use == never:
                    slots += 1
                else:
                    due[use] = 1
                    if use > furthest:
                        furthest = use
        return misses

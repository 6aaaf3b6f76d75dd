"""The eviction policy: its constants, and a NumPy model that the devices' decisions are tested against.

A slot's eviction score has two parts, which are both updated when a step visits its layer. The lowest is evicted.

- Its expert has three rates of use: moving averages with different half-lives.
- The layer remembers the experts of its last HISTORY tokens. Those that were routed like the newest, over the last
  few layers, give votes to the tokens that followed them, which cast them for their experts. That is the forecast.

The score is discounted by up to half, the more layers run before its own. It also halves for every STALE_TOKENS that
the slot goes unused, so a layer that is no longer visited gives its slots up. Prefill updates neither part: the experts
that it leaves in empty slots are evicted first. A slot that is lent to the KV cache is never evicted.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
from numpy.typing import ArrayLike, NDArray

from strata_core.ops import AHEAD, HISTORY, HISTORY_WIDTH, RATES, SCORE_EMPTY, SCORE_LEAST, SCORE_LENT, Decay

HALF_LIVES = (1, 8, 64)  # in tokens
WEIGHTS = (1, 2, 1)
VOTES_AHEAD = (16, 6, 3, 2, 1, 1, 1, 1)  # for the tokens that came 1, 2, ... after one that is like the newest
STALE_TOKENS = 128
_RATE_ONE = 1 << 27  # an expert that every token uses: its rates then add up to a quarter of a certain forecast
_NEVER = (1 << 32) - 1

Integers = NDArray[np.integer]


@cache
def ageing(tokens: int) -> Decay:
    """Returns how a decode batch of this many tokens decays and increments the rates of use."""
    kept = [0.5 ** (tokens / half_life) for half_life in HALF_LIVES]
    keep = [int(share * 65536) for share in kept]
    gain = [int(weight * (1 - share) / tokens * _RATE_ONE) for weight, share in zip(WEIGHTS, kept, strict=True)]
    return Decay((keep[0], keep[1], keep[2]), (gain[0], gain[1], gain[2]), tokens)


def waits(order: Sequence[int], layers: int) -> NDArray[np.int32]:
    """Returns [len(order), layers]: at each place of a looped model's step, how long each layer has yet to wait.

    That is the number of visits before its next, scaled so that a whole step is `layers` long.
    """
    coming = ([*order[place + 1 :], *order] for place in range(len(order)))
    return np.array(
        [[each.index(layer) * layers // len(order) for layer in range(layers)] for each in coming], np.int32
    )


def eviction_keys(score: Integers, age: Integers, wait: Integers | int, layers: int, lru: bool) -> NDArray[np.int64]:
    """Returns each slot's sort key. The least is evicted first, and the lower slot on a tie.

    `wait` is the number of other layers that run before the slot's layer does.
    """
    score, age = score.astype(np.int64), age.astype(np.int64)
    fresh = score >> np.minimum(age // (STALE_TOKENS * layers), 31)
    ranked = _NEVER - age if lru else SCORE_LEAST + (fresh * (65536 - wait * (32768 // layers)) >> 16)
    keys = np.where(score < SCORE_LEAST, score, np.where(age == 0, _NEVER, ranked))
    return np.where(score == SCORE_LENT, _NEVER, keys)


class PolicyModel:
    """The reference model of one pool. `visit` mirrors the CacheLookup operation."""

    def __init__(self, layers: int, experts: int, slots: int, lru: bool = False, order: Sequence[int] = ()) -> None:
        """`order` lists a looped model's layers as they run."""
        self._order = list(order or range(layers))
        self._waits = waits(self._order, layers)
        self.slot_of = np.full((layers, experts), -1)
        self.hits = self.misses = self.evictions = 0
        self._lru, self._now = lru, 0
        self._rates = np.zeros((layers, RATES, experts), np.int64)
        self._history = np.full((layers, HISTORY, HISTORY_WIDTH), -1)  # the newest token first
        self._matches = np.zeros(HISTORY, np.int64)
        self._owner = np.full(slots, -1)
        self._score = np.zeros(slots, np.int64)
        self._last_used = np.zeros(slots, np.int64)

    def visit(self, layer: int, ids: ArrayLike, wave: range | None = None, declined: int = 0, visit: int = 0) -> None:
        """Looks up a layer's experts, and admits the misses.

        `ids` is [tokens, choices], with -1 for none. The `declined` misses of least score are offloaded to the CPU.
        `visit` is the number of times that the layer has already run in the step.
        """
        self._now += 1
        batch, slot_of, rates = np.asarray(ids), self.slot_of[layer], self._rates[layer]
        in_wave = np.zeros(len(slot_of), bool)
        in_wave[slice(wave.start, wave.stop) if wave else slice(None)] = True
        uses = np.bincount(batch[batch >= 0], minlength=len(slot_of)) * in_wave
        resident, change = slot_of >= 0, ageing(len(batch))

        keep, gain = np.array(change.keep)[:, None], np.array(change.increment)[:, None]
        rates[:, in_wave] = ((rates * keep >> 16) + np.minimum(uses, change.tokens) * gain)[:, in_wave]
        score = SCORE_LEAST + rates.sum(axis=0) + self._forecast(layer, uses > 0)
        self._score[slot_of[resident & in_wave]] = score[resident & in_wave]
        if in_wave[-1]:  # so that every wave sees the same vote
            self._remember(layer, batch[:, :HISTORY_WIDTH])
        self._last_used[slot_of[resident & (uses > 0)]] = self._now
        self.hits += int(np.sum(resident & (uses > 0)))
        missing = np.flatnonzero(~resident & (uses > 0))
        self.misses += len(missing)
        wait = self._waits[np.flatnonzero(np.equal(self._order, layer))[visit]]
        self._admit(layer, np.sort(missing[np.argsort(score[missing], kind="stable")][declined:]), score, wait)

    def set_lent(self, is_lent: NDArray[np.bool_]) -> None:
        """Lends these slots to the KV cache, which evicts their experts, and takes back any others that it had."""
        owners = self._owner[is_lent]
        self.slot_of.flat[owners[owners >= 0]] = -1
        self.evictions += int(np.sum(owners >= 0))
        self._score[self._score == SCORE_LENT] = SCORE_EMPTY
        self._owner[is_lent], self._score[is_lent] = -1, SCORE_LENT

    def _forecast(self, layer: int, is_used: NDArray[np.bool_]) -> Integers:
        """Returns each expert's share of the votes, out of 2³¹."""
        likeness = self._matches * ((1 << 31) // (int(self._matches.max()) + 1)) >> 15
        for _ in range(3):
            likeness = likeness * likeness >> 16
        by_token = np.correlate(np.append(likeness >> 1, [0] * AHEAD), VOTES_AHEAD)  # the current one's come first
        cast, votes = int(by_token.sum()), np.append(by_token[0] * is_used, 0)  # the last entry takes those for -1
        np.add.at(votes, self._history[layer], by_token[1:, None])
        return np.asarray(np.minimum(votes[:-1], cast) * (_NEVER // (cast + 1)) >> 1)

    def _remember(self, layer: int, batch: Integers) -> None:
        history, (tokens, choices) = self._history[layer], batch.shape
        shared = (np.isin(history, batch[-1]) & (history >= 0)).sum(axis=1)
        self._matches += 16 * shared * shared - self._matches // 8
        history[tokens:] = history[:-tokens]
        history[:tokens] = -1
        history[:tokens, :choices] = batch[::-1]

    def _admit(self, layer: int, missing: Integers, score: Integers, wait_by_layer: Integers) -> None:
        layers, experts = self.slot_of.shape
        wait = wait_by_layer[self._owner // experts]
        keys = eviction_keys(self._score, self._now - self._last_used, wait, layers, self._lru)
        for expert, slot in zip(missing, np.argsort(keys, kind="stable"), strict=False):
            if self._owner[slot] >= 0:
                self.slot_of.flat[self._owner[slot]] = -1
                self.evictions += 1
            self.slot_of[layer, expert], self._owner[slot] = slot, layer * experts + expert
            self._score[slot], self._last_used[slot] = score[expert], self._now

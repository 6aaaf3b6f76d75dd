"""Computes the hit rate against the cache's size for LRU, our policy and Belady's optimum, and suggests a size."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from strata_core.experts.profiles.policy_replay import policy_misses
from strata_core.experts.profiles.profile import Profile
from strata_core.experts.profiles.replay import Replay
from strata_core.ops import MAX_EXPERTS
from strata_core.util.errors import InputError

ENOUGH = 0.95
RULE = f"the smallest size shown at which our policy gets {ENOUGH:.0%} of the hits that a cache of every expert gets"
_SIXTEENTHS = (1, 2, 4, 6, 8, 10, 12, 14)


@dataclass(frozen=True)
class Point:
    slots: int
    nbytes: int
    lru: float  # these three are hit rates
    policy: float
    best: float


def usual_sizes(experts: int, least: int) -> list[int]:
    return [slots for share in _SIXTEENTHS if (slots := experts * share // 16) >= least]


def require_slots(slots: int, least: int) -> None:
    if slots < least:
        raise InputError(f"a cache of {slots:,} experts is too small: one token needs {least}")


class Curve:
    """The hit rates at each cache size, from a replay of a profile's last `tokens` tokens."""

    def __init__(self, profile: Profile, tokens: int) -> None:
        if profile.experts > MAX_EXPERTS:  # the format holds more than the kernel that replays it
            raise InputError(f"the profile has {profile.experts:,} experts in a layer; the limit is {MAX_EXPERTS:,}")
        ids = profile.recent[:, -tokens:]
        ids = ids[(ids >= 0).any(axis=(1, 2))]  # `open_experts` may have been asked for only some layers
        if not ids.size:
            raise InputError("the profile holds no tokens")
        self.experts, self.expert_bytes = profile.hits.size, float(profile.expert_bytes.mean())
        self._ids, self._layer_experts = ids, profile.experts
        self._whole = whole = Replay(ids, profile.experts)
        self.tokens, self.layers = whole.tokens, whole.layers
        self.least_slots, self.experts_used = whole.widest, whole.distinct
        self.uses_per_token = whole.uses / whole.tokens

    def sizes(self, asked: Iterable[int] | None) -> list[int]:
        """Returns the cache sizes to replay, in slots and in rising order. The last holds every expert."""
        given = usual_sizes(self.experts, self.least_slots) if asked is None else asked
        sizes = sorted({self.experts, *(min(slots, self.experts) for slots in given)})
        require_slots(sizes[0], self.least_slots)
        return sizes

    def points(self, sizes: Iterable[int]) -> Iterator[Point]:
        for slots in sizes:
            rates = (1 - misses / self._whole.uses for misses in self._misses(slots))
            yield Point(slots, round(slots * self.expert_bytes), *rates)

    def _misses(self, slots: int) -> tuple[int, int, int]:
        whole = self._whole
        if slots >= whole.distinct:  # nothing is ever evicted
            return whole.distinct, whole.distinct, whole.distinct
        return whole.lru_misses(slots), policy_misses(self._ids, self._layer_experts, slots), whole.fewest_misses(slots)


def suggested(points: Sequence[Point]) -> Point:
    """Returns the smallest point with ENOUGH of the hit rate of the last, whose cache holds every expert."""
    return next(point for point in points if point.policy >= ENOUGH * points[-1].policy)

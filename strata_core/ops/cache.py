"""The device's side of the expert cache: its records, the lookup, and fetching misses."""

from enum import IntEnum

from strata_core.ops.common import Bytes, Counters, Halves, Ints, Long, Operation, Totals, record
from strata_core.ops.moe import Groups
from strata_core.ops.tensor import NULL, Tensor

# These size the eviction policy, which `strata_core.experts.policy` explains.
RATES = 3
HISTORY, HISTORY_WIDTH = 256, 16  # the tokens that a layer remembers, and the most experts for each
AHEAD = 8  # the tokens that a forecast covers
# Eviction scores start at the last of these. The others mark a slot as empty, as filled by a prefill, or as holding
# pages of the KV cache. The first two are evicted before any other, and the third never.
SCORE_EMPTY, SCORE_TRANSIENT, SCORE_LENT, SCORE_LEAST = range(4)

SHARE_ONE = 1 << 16  # the CPU's fraction of the misses is counted in these parts of an expert
CUTS = 16  # and an expert's gate and up can be cut between CPU and GPU in these


class Statistic(IntEnum):
    """Indices into a layer's totals."""

    HITS = 0
    MISSES = 1
    EVICTIONS = 2


class Summary(IntEnum):
    """Indices into the summary of an offload job. All zeros means that there is no job."""

    AMOUNT = 0  # of experts, times SHARE_ONE
    CUT_EXPERT = 1
    CUT_OFF = 2  # the CPU has this many CUTS of that expert's gate and of its up: their last rows
    SUMMARY_WORDS = 3


@record
class OffloadJob:
    """The pairs whose experts the CPU computes."""

    summary: Ints = NULL
    begun: Ints = NULL  # [pairs]: its expert if the CPU has any part of that, else -1
    whole: Ints = NULL  # [pairs]: the same, but -1 for the expert that is cut


@record
class OffloadSplit:
    """Asks CacheLookup to give the CPU the misses of least score. Whole ones are not admitted; the best always is."""

    fraction: Counters = NULL  # [1]: of the misses, times SHARE_ONE. Null means none.
    inner_fraction: int = 0  # gate and up's part of an expert's bytes, likewise
    job: OffloadJob = OffloadJob()
    most_admitted: int = 0  # if not 0, the CPU takes all further misses too, and no expert is cut


@record
class Part:
    """Where one of an expert's three matrices comes from, and its slab."""

    source: Bytes = NULL
    source_stride: Long = 0  # by expert
    slab: Bytes = NULL
    slot_stride: Long = 0
    nbytes: Long = 0  # 0 leaves the part out


@record
class Misses:
    """Experts to copy into slots."""

    words: Ints = NULL  # [0] is their number, then an expert and its slot for each
    parts: tuple[Part, Part, Part] = (Part(), Part(), Part())
    blocks: int = 0  # how many blocks of threads do the copying; 0 when there is nothing to do
    cut: Ints = NULL  # a Summary. Bytes that lie beyond its cut are left out...
    is_beyond_cut: bool = False  # ...or all the others are

    @property
    def slabs(self) -> tuple[Tensor, ...]:
        return tuple(part.slab for part in self.parts)


@record
class Pool:
    """The records of slots of one size."""

    slots: int
    layers: int
    slot_of: Ints  # [layers, experts]: a slot, or -1
    rates: Counters  # [layers, RATES, experts]
    history: Halves  # [layers, HISTORY, HISTORY_WIDTH]: ids, the newest token's first, and 0xFFFF for none
    matches: Counters  # [HISTORY]: how far each of those tokens was routed as the newest, in the last few layers
    owner: Ints  # [slots]: layer * experts + expert, or -1
    score: Counters  # [slots]: the eviction score; the lowest goes first
    last_used: Counters  # [slots], on the pool's clock
    clock: Counters  # [1]: counts the lookups
    stale_after: int  # ticks without a use that halve a slot's score


@record
class Decay:
    """One lookup changes each of a layer's rates of use to rate * keep / 2¹⁶ + min(uses, tokens) * increment."""

    keep: tuple[int, int, int]
    increment: tuple[int, int, int]
    tokens: int


@record
class CacheLookup(Operation):
    """Finds a slot for each chosen expert in [first, last), evicting as needed, and then does as SortByExpert does.

    The caller sees to it that the distinct ones among them do not outnumber the slots that are not lent. Misses are
    listed by ascending expert, and take the victims in the order in which those are evicted.
    """

    ids: Ints
    pairs: int
    experts: int
    first: int
    last: int
    groups: Groups
    pool: Pool
    layer: int  # among the pool's
    statistics: Totals  # [len(Statistic)]
    misses: Ints  # Misses.words
    lru: bool
    decay: Decay
    votes_ahead: tuple[int, int, int, int, int, int, int, int]  # [AHEAD]
    split: OffloadSplit = OffloadSplit()  # only for a wave of all the experts
    waits: Ints = NULL  # [layers]: how long until each runs, from 0 to layers - 1; null if they run once each, in turn
    writes, reads_early = ("groups", "pool", "statistics", "misses", "split.job"), ("pool", "split.fraction")


@record
class Fetch(Operation):
    """Copies misses from host memory that the device can read."""

    misses: Misses
    writes = ("misses.slabs",)


@record
class FetchThroughRing(Operation):
    """Copies misses from memory that only the host can read. The host waits for the device, so this ends a graph."""

    misses: Misses  # its words are in pinned memory
    ring: Bytes  # pinned
    ring_bytes: Long
    threads: int = 0  # the most that fill it; 0 is all of the queue's
    writes = "misses.slabs", "ring"

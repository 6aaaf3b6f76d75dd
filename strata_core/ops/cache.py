"""The expert cache's side of the device."""

from enum import IntEnum

from strata_core.ops.common import (
    Bytes,
    Counters,
    Groups,
    Halves,
    Ints,
    Long,
    Operation,
    Totals,
    Wave,
    record,
)

# The cache's policy; `strata_core.experts.policy` explains it and is its reference.
RATES = 3
HISTORY, HISTORY_WIDTH = 256, 16  # the tokens that a layer remembers, and the most experts for each
AHEAD = 8  # the tokens that a forecast covers
SCORE_EMPTY, SCORE_TRANSIENT, SCORE_LEAST = 0, 1, 2

SHARE_ONE = 1 << 16  # the CPU's share of the misses is counted in these parts of an expert
CUTS = 16  # and an expert's gate and up can be cut between CPU and GPU in these


class Statistic(IntEnum):
    """Indices into a layer's totals."""

    HITS = 0
    MISSES = 1
    EVICTIONS = 2


class Summary(IntEnum):
    """Words that sum up what a layer hands to the host. All zeros is nothing."""

    AMOUNT = 0  # of experts, times SHARE_ONE
    CUT_EXPERT = 1
    CUT_OFF = 2  # the host has this many CUTS of that one's gate and of its up: their last rows
    SUMMARY_WORDS = 3


@record
class OffloadJob:
    """The pairs whose experts the host computes."""

    summary: Ints = 0
    begun: Ints = 0  # [pairs]: its expert if the host has any of that, else -1
    whole: Ints = 0  # [pairs]: the same, but for the one that is cut


@record
class OffloadSplit:
    """Asks CacheLookup to hand over the misses of least worth. Whole ones are not admitted; the best always is."""

    fraction: Counters = 0  # [1]: of the misses, times SHARE_ONE. Null means none.
    inner_fraction: int = 0  # gate and up's of an expert's bytes, likewise
    job: OffloadJob = OffloadJob()
    most_admitted: int = 0  # if not 0, the CPU takes all further misses too, and no expert is cut


@record
class Part:
    """Where one of an expert's three matrices comes from, and its slab."""

    source: Bytes = 0
    source_stride: Long = 0  # by expert
    slab: Bytes = 0
    slot_stride: Long = 0
    nbytes: Long = 0  # 0 leaves the part out


@record
class Misses:
    """Experts to copy into slots."""

    words: Ints = 0  # [0] is their number, then an expert and its slot for each
    parts: tuple[Part, Part, Part] = (Part(), Part(), Part())
    blocks: int = 0  # how many blocks of threads do the copying; 0 when there is nothing to do
    cut: Ints = 0  # a Summary, or null. Bytes that lie beyond its cut are left out...
    is_beyond_cut: bool = False  # ...or all the others are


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
    score: Counters  # [slots]
    last_used: Counters  # [slots], on the pool's clock
    clock: Counters  # [1]: counts the calls of CacheLookup
    stale_after: int  # ticks without a use that halve a slot's worth


@record
class Decay:
    """How one visit to a layer changes each of its experts' rates: rate * keep / 2¹⁶ + min(uses, tokens) * gain."""

    keep: tuple[int, int, int]
    increment: tuple[int, int, int]
    tokens: int


@record
class SortByExpert(Operation):
    """Sorts the pairs of a wave's experts, whose slots are known, into groups. Those may come in any order."""

    ids: Ints  # [pairs]; those of -1, or outside the wave, are passed over
    pairs: int
    experts: int
    wave: Wave
    groups: Groups
    slots: Ints = 0  # [experts]; null means that expert e lies in slot e
    statistics: Totals = 0  # [len(Statistic)], or null. Each chosen expert is a hit.


@record
class CacheLookup(Operation):
    """Finds a slot for each chosen expert in [first, last), evicting as needed, and then does as SortByExpert does.

    The caller sees to it that the distinct ones among them do not outnumber the slots. Misses are listed by ascending
    expert, and take the victims in the order in which they fall. The operation just before must not be another CacheLookup.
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


@record
class Fetch(Operation):
    """Copies misses from host memory that the device can read."""

    misses: Misses


@record
class FetchThroughRing(Operation):
    """Copies misses from memory that only the host can read. The host waits for the device, so this splits a step."""

    misses: Misses  # its words are in pinned memory
    ring: Bytes  # pinned
    ring_bytes: Long
    threads: int = 0  # the most that fill it; 0 is all of the queue's

"""The device's side of the CPU's share: it posts an errand in pinned memory, rings, and later collects the results."""

from enum import IntEnum

from strata_core.ops.cache import Misses, OffloadJob
from strata_core.ops.common import Bytes, Counters, Floats, Ints, Operation, record

STAGING_PIECE = 32 << 10  # bytes: a few microseconds of one core's copying, and of one block's fetching


class Bell(IntEnum):
    """Words of a doorbell. The device writes one cache line, and the host another."""

    RUNG = 0  # how many errands have been posted
    JOB = 1  # the number of the host's step that the last one asks for
    TIMED_OUT = 2  # once set, results are void, and the device neither rings nor waits until the host clears it
    WAS_LATE = 3  # an answer came late
    ANSWERED = 32
    BELL_WORDS = 64


@record
class OffloadSubmit(Operation):
    """A Fetch. Meanwhile, if anything was handed over, it posts that with the inputs, and rings."""

    misses: Misses
    job: OffloadJob
    posted: OffloadJob  # pinned
    pairs: int
    inputs: Floats
    posted_inputs: Floats  # pinned
    input_floats: int  # a multiple of 4
    bell: Counters  # pinned
    own_bell: Counters  # the device's copy of what it has written there
    job_number: int
    posted_misses: Ints = 0  # pinned, or null: gets the list of misses, for StageMisses


@record
class Staging:
    """Pinned memory through which misses pass piece by piece, where the device cannot read the file's mapping."""

    pieces: Bytes  # [pieces, STAGING_PIECE]
    flags: Counters  # [pieces]: the job whose bytes each piece holds, as Bell.RUNG counts them


@record
class StageMisses(Operation):
    """The CPU copies the posted misses from the file's mapping into the staging buffer."""

    misses: Misses
    staging: Staging
    bell: Counters


@record
class FetchStaged(Operation):
    """The device copies each piece into its slot as soon as the CPU has staged it. It gives up as OffloadWait does."""

    misses: Misses
    staging: Staging
    bell: Counters
    own_bell: Counters
    timeout: int
    late_after: int  # after this many looks for one piece, it reports a late answer


@record
class Results:
    """What experts make of their pairs."""

    inner: Floats  # [pairs, 2, width]: gate and up. The width is a multiple of 4 * CUTS.
    outputs: Floats  # [pairs, hidden], a multiple of 4
    pairs: int
    width: int
    hidden: int


@record
class OffloadWait(Operation):
    """Copies the host's results over the device's own."""

    job: OffloadJob
    posted: Results  # pinned
    own: Results
    bell: Counters = 0  # null if the answer is known to be there
    own_bell: Counters = 0
    timeout: int = 0  # looks at the bell before it gives up
    fraction: Counters = (
        0  # OffloadSplit's, which it clears if the answer takes over `late_after` looks. Null means never.
    )
    late_after: int = 0

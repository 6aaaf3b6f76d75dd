"""CPU offload: the device posts a job in pinned memory, rings a doorbell, and later waits for the results."""

from enum import IntEnum

from strata_core.ops.cache import Misses, OffloadJob
from strata_core.ops.common import Bytes, Counters, Floats, Ints, Operation, record
from strata_core.ops.tensor import NULL

STAGING_PIECE = 32 << 10  # bytes: a few microseconds of one core's copying, and of one block's fetching


class Bell(IntEnum):
    """Indices into a doorbell. The device writes one cache line, and the host another."""

    RUNG = 0  # how many jobs have been posted
    JOB = 1  # the number of the last one's command list on the CPU
    TIMED_OUT = 2  # once set, results are void, and the device neither rings nor waits until the host clears it
    WAS_LATE = 3  # an answer came late
    ANSWERED = 32
    BELL_WORDS = 64


@record
class OffloadSubmit(Operation):
    """Does as Fetch does. Meanwhile, if there is a job for the CPU, it posts that with the inputs, and rings."""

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
    posted_misses: Ints = NULL  # pinned: gets the list of misses, for StageMisses
    writes = "misses.slabs", "posted", "posted_inputs", "bell", "own_bell", "posted_misses"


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
    writes = ("staging",)


@record
class FetchStaged(Operation):
    """The device copies each piece into its slot as soon as the CPU has staged it."""

    misses: Misses
    staging: Staging
    bell: Counters
    own_bell: Counters
    timeout: int  # polls for one piece before it gives up
    late_after: int  # and before it reports a late answer
    writes = "misses.slabs", "bell", "own_bell"


@record
class Results:
    """The experts' results for each pair."""

    inner: Floats  # [pairs, 2, width]: gate and up. The width is a multiple of 4 * CUTS.
    outputs: Floats  # [pairs, hidden], a multiple of 4
    pairs: int
    width: int
    hidden: int


@record
class OffloadWait(Operation):
    """Waits for the CPU's results, and copies them over the device's own."""

    job: OffloadJob
    posted: Results  # pinned
    own: Results
    bell: Counters = NULL  # null if the answer is known to be there
    own_bell: Counters = NULL
    timeout: int = 0  # polls of the doorbell before it gives up
    fraction: Counters = NULL  # OffloadSplit's, which it clears if the answer takes over `late_after` polls
    late_after: int = 0
    writes = "own", "bell", "own_bell", "fraction"

"""The device's side of the CPU's share: it posts an errand in pinned memory, rings, and later collects the results."""

from enum import IntEnum

from strata_core.backend.operations.cache import Handover, Misses
from strata_core.backend.operations.common import Bytes, Counters, Floats, Ints, Operation, record

STAGING_PIECE = 32 << 10  # bytes: a few microseconds of one core's copying, and of one block's fetching


class Bell(IntEnum):
    """Words of a doorbell. The device writes one cache line, and the host another."""

    RUNG = 0  # how many errands have been posted
    ERRAND = 1  # the number of the host's step that the last one asks for
    GAVE_UP = 2  # once set, results are void, and the device neither rings nor waits until the host clears it
    WITHDREW = 3  # an answer came late
    ANSWERED = 32
    BELL_WORDS = 64


@record
class Delegate(Operation):
    """A Pull. Meanwhile, if anything was handed over, it posts that with the inputs, and rings."""

    misses: Misses
    handover: Handover
    posted: Handover  # pinned
    pairs: int
    inputs: Floats
    posted_inputs: Floats  # pinned
    input_floats: int  # a multiple of 4
    bell: Counters  # pinned
    own_bell: Counters  # the device's copy of what it has written there
    errand: int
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
    """The device copies each piece into its slot as soon as the CPU has staged it. It gives up as Collect does."""

    misses: Misses
    staging: Staging
    bell: Counters
    own_bell: Counters
    patience: int
    haste: int  # after this many looks for one piece, it reports a late answer


@record
class Results:
    """What experts make of their pairs."""

    inner: Floats  # [pairs, 2, width]: gate and up. The width is a multiple of 4 * CUTS.
    outputs: Floats  # [pairs, hidden], a multiple of 4
    pairs: int
    width: int
    hidden: int


@record
class Collect(Operation):
    """Copies the host's results over the device's own."""

    handover: Handover
    posted: Results  # pinned
    own: Results
    bell: Counters = 0  # null if the answer is known to be there
    own_bell: Counters = 0
    patience: int = 0  # looks at the bell before it gives up
    fraction: Counters = 0  # Share's, which it clears if the answer takes over `haste` looks. Null means never.
    haste: int = 0

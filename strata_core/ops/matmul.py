"""Weights, in their GGUF blocks, times activations."""

from strata_core.ops.cache import Misses
from strata_core.ops.common import Activations, Bytes, Floats, Groups, Ints, Matrix, Operation, record
from strata_core.weights.types import QuantType

TILE_TOKENS, SHORT_TILE_TOKENS = 128, 32  # the tokens that share one read of a weight on matrix cores


@record
class Dequantise(Operation):
    type: QuantType
    blocks: Bytes  # [rows, bytes of `columns` weights]
    out: Floats  # [rows, columns]
    rows: int
    columns: int
    scale: float


@record
class Gemv(Operation):
    """Multiplies activations by up to three matrices of one type, whose outputs lie side by side.

    Without groups, input row t gives output row t. With them, pair p reads input row p / pairs_per_input, takes
    the matrices in its group's slot, and gives output row p; the rows of other pairs are left alone.
    """

    type: QuantType
    matrices: tuple[Matrix, Matrix, Matrix]
    input: Activations
    out: Floats  # [tokens or pairs, out_stride]
    out_stride: int
    tokens: int = 0
    groups: Groups = Groups()
    pairs_per_input: int = 1
    fetch: Misses = Misses()  # pulled as by Fetch, beside the arithmetic, for a later operation to use
    # True promises that the operation just before this one wrote neither the matrices nor the groups,
    # so that loading them may begin while it still runs.
    prefetches: bool = True
    threads: int = 128  # to a block; with `lanes`, a GPU's division of the work (see `geometry.py`)
    lanes: int = 8  # threads that share a row
    cut: Ints = 0  # for the CPU alone: a Summary, whose cut expert's rows are left out up to the cut


@record
class Gemm(Operation):
    """A Gemv for many tokens. Quantised weights and their activations are rounded to bfloat16; floats to 16 bits."""

    type: QuantType
    gemv: Gemv
    is_short: bool  # a block takes SHORT_TILE_TOKENS, as must a group at most. It changes no bit.

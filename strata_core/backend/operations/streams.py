"""The gated residual, whose state is several streams."""

from strata_core.backend.operations.common import Activations, Bytes, Floats, Ints, Matrix, Operation, record
from strata_core.weights.types import QuantType

GATED_SLICE = 1280  # columns of a gated residual's down product that are summed together
MAX_STREAMS, TILE_STREAMS = 8, 4
MAX_RANK = 1024


@record
class Streams:
    """The sizes of a gated residual, and the buffers that pass between its three operations."""

    tokens: int  # up to MAX_WINDOW, for GatedDown and GatedUp
    count: int  # up to MAX_STREAMS
    hidden: int  # a multiple of 8
    rank: int  # a multiple of 8, up to MAX_RANK
    normalised: Floats  # [tokens, count * hidden]
    partials: Floats  # [tokens, slices, rank + count]: the down and inject products of each GATED_SLICE of columns


@record
class GatedNorm(Operation):
    """state[c] += injection[c] * output, if there is one; then each stream is normalised, if there is a gain."""

    streams: Streams
    state: Floats  # [tokens, count, hidden]
    output: Floats  # [tokens, hidden], or null
    injection: Floats  # [tokens, count]. Null means that each stream begins as the output.
    gain: Floats  # [count * hidden], or null
    epsilon: float
    split: bool  # a block for each token and stream, rather than each token
    # If it has a width, these forms of `normalised` are made, and its values are that or null. They are whole blocks.
    forms: Activations = Activations(0, 0, 0)


@record
class GatedDown(Operation):
    """Fills the partials from column `first` on with two matrices' products. Types are the floats and Q8_0."""

    type: QuantType
    streams: Streams
    matrices: tuple[Matrix, Matrix]  # [rows, count * hidden]
    first: int
    staged: bool  # the activations pass through double-buffered tiles in local memory
    accumulators: int  # 4 or 8, and no fewer than the tokens


@record
class GatedUp(Operation):
    """out = the mean over streams of sigmoid(weights · silu(down / count)) * normalised."""

    type: QuantType
    streams: Streams
    weights: Bytes  # [count * hidden, rank]
    out: Floats  # [tokens, hidden]
    injection: Floats  # [tokens, count], or null: 2 * sigmoid(inject / count)


@record
class TileGatedDown(Operation):
    """GatedDown for many tokens. Types are BF16 and Q8_0, and both factors are rounded to bfloat16."""

    type: QuantType
    streams: Streams  # `hidden` must be whole blocks
    matrices: tuple[Matrix, Matrix]
    input: Activations  # `normalised`, rounded


@record
class TileGatedUp(Operation):
    """Likewise GatedUp, after GatedLow, for up to TILE_STREAMS."""

    type: QuantType
    streams: Streams
    weights: Bytes
    low: Activations  # rounded, as is the next
    normalised: Activations
    out: Activations


@record
class GatedLow(Operation):
    """What comes between down and up, where GatedUp does not do it."""

    streams: Streams
    slices: int  # its partials are [tokens, slices, stride]: `rank` of the down product's, and then any of inject's
    stride: int
    out: Floats  # [tokens, rank]: silu(down / count)
    injection: Floats  # as in GatedUp


@record
class GatedMean(Operation):
    """What follows an ordinary product for up: out = the mean over streams of sigmoid(gates) * normalised."""

    streams: Streams
    gates: Floats  # [tokens, count, hidden]
    out: Activations


@record
class Recall(Operation):
    """Adds a value to each stream, by how well that stream's key matches it. All norms are over one stream.

    With d = norm(key) · norm(state) / sqrt(hidden), the term is sigmoid(sign(d) * sqrt(|d|)) * value.
    """

    streams: Streams  # `normalised` gets the norm of each term
    state: Floats  # [tokens, count, hidden]
    recalled: Floats  # [tokens, count + 1, hidden]: the keys, then the value
    key_gain: Floats  # [count * hidden]
    state_gain: Floats
    term_gain: Floats
    epsilon: float


@record
class PairNorms(Operation):
    """Sets the norm of each token's embedding beside the norm of each stream of the token before it."""

    streams: Streams
    embedded: Floats  # [tokens, hidden]
    state: Floats  # [tokens, count, hidden]
    before: Floats  # [count, hidden]: the state before the first token. At position 0, it counts as zeros.
    position: Ints  # [1]
    embedded_gain: Floats  # [hidden]
    state_gain: Floats  # [count * hidden]
    epsilon: float
    out: Floats  # [tokens, count, 2, hidden]

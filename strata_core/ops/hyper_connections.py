"""The gated residual, whose state is several streams."""

from strata_core.ops.common import Activations, Bytes, Floats, Ints, Matrix, Operation, record
from strata_core.weights.types import QuantType

HYPER_SLICE = 1280  # columns of a gated residual's down product that are summed together
MAX_STREAMS, TILE_STREAMS = 8, 4
MAX_RANK = 1024


@record
class HyperState:
    """The sizes of a gated residual, and the buffers that pass between its three operations."""

    tokens: int  # up to MAX_GEMV_TOKENS, for HyperDown and HyperUp
    count: int  # up to MAX_STREAMS
    hidden: int  # a multiple of 8
    rank: int  # a multiple of 8, up to MAX_RANK
    normalised: Floats  # [tokens, count * hidden]
    partials: Floats  # [tokens, slices, rank + count]: the down and inject products of each HYPER_SLICE of columns


@record
class HyperNorm(Operation):
    """state[c] += injection[c] * output, if there is one; then each stream is normalised, if there is a gain."""

    hyper: HyperState
    state: Floats  # [tokens, count, hidden]
    output: Floats  # [tokens, hidden], or null
    injection: Floats  # [tokens, count]. Null means that each stream begins as the output.
    norm_weight: Floats  # [count * hidden], or null
    epsilon: float
    split: bool  # a block for each token and stream, rather than each token
    # If it has a width, these forms of `normalised` are made, and its values are that or null. They are whole blocks.
    forms: Activations = Activations(0, 0, 0)


@record
class HyperDown(Operation):
    """Fills the partials from column `first` on with two matrices' products. Types are the floats and Q8_0."""

    type: QuantType
    hyper: HyperState
    matrices: tuple[Matrix, Matrix]  # [rows, count * hidden]
    first: int
    staged: bool  # the activations pass through double-buffered tiles in local memory
    accumulators: int  # 4 or 8, and no fewer than the tokens


@record
class HyperUp(Operation):
    """out = the mean over streams of sigmoid(weights · silu(down / count)) * normalised."""

    type: QuantType
    hyper: HyperState
    weights: Bytes  # [count * hidden, rank]
    out: Floats  # [tokens, hidden]
    injection: Floats  # [tokens, count], or null: 2 * sigmoid(inject / count)


@record
class HyperDownGemm(Operation):
    """HyperDown for many tokens. Types are BF16 and Q8_0, and both factors are rounded to bfloat16."""

    type: QuantType
    hyper: HyperState  # `hidden` must be whole blocks
    matrices: tuple[Matrix, Matrix]
    input: Activations  # `normalised`, rounded


@record
class HyperUpGemm(Operation):
    """Likewise HyperUp, after HyperActivate, for up to TILE_STREAMS."""

    type: QuantType
    hyper: HyperState
    weights: Bytes
    low: Activations  # rounded, as is the next
    normalised: Activations
    out: Activations


@record
class HyperActivate(Operation):
    """What comes between down and up, where HyperUp does not do it."""

    hyper: HyperState
    slices: int  # its partials are [tokens, slices, stride]: `rank` of the down product's, and then any of inject's
    stride: int
    out: Floats  # [tokens, rank]: silu(down / count)
    injection: Floats  # as in HyperUp


@record
class HyperMean(Operation):
    """What follows an ordinary product for up: out = the mean over streams of sigmoid(gates) * normalised."""

    hyper: HyperState
    gates: Floats  # [tokens, count, hidden]
    out: Activations


@record
class NgramGate(Operation):
    """Adds a value to each stream, by how well that stream's key matches it. All norms are over one stream.

    With d = norm(key) · norm(state) / sqrt(hidden), the term is sigmoid(sign(d) * sqrt(|d|)) * value.
    """

    hyper: HyperState  # `normalised` gets the norm of each term
    state: Floats  # [tokens, count, hidden]
    recalled: Floats  # [tokens, count + 1, hidden]: the keys, then the value
    key_norm: Floats  # [count * hidden]
    state_norm: Floats
    output_norm: Floats
    epsilon: float


@record
class MtpNorms(Operation):
    """Sets the norm of each token's embedding beside the norm of each stream of the token before it."""

    hyper: HyperState
    embedded: Floats  # [tokens, hidden]
    state: Floats  # [tokens, count, hidden]
    before: Floats  # [count, hidden]: the state before the first token. At position 0, it counts as zeros.
    position: Ints  # [1]
    embedding_norm: Floats  # [hidden]
    state_norm: Floats  # [count * hidden]
    epsilon: float
    out: Floats  # [tokens, count, 2, hidden]

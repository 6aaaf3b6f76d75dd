"""Hyper-connections, whose residual is several streams, and the other operations on those streams."""

from strata_core.ops.batch import Batch
from strata_core.ops.common import MAX_GEMV_TOKENS, Activations, Bytes, Floats, Operation, Size, record
from strata_core.ops.matmul import Matrix
from strata_core.ops.tensor import NULL
from strata_core.weights.types import QuantType

HYPER_SLICE = 1280  # columns of the down projection that are summed together
MAX_STREAMS, TILE_STREAMS = 8, 4
MAX_RANK = 1024


@record
class HyperState:
    """The sizes of a hyper-connection, and the buffers that pass between its operations."""

    tokens: Size  # up to MAX_GEMV_TOKENS, for HyperDown and HyperUp
    count: int  # of streams, up to MAX_STREAMS
    hidden: int  # a multiple of 8
    rank: int = 0  # a multiple of 8, up to MAX_RANK
    normalised: Floats = NULL  # [tokens, count * hidden]
    partials: Floats = NULL  # [tokens, slices, rank + count]: the down and inject projections of each HYPER_SLICE


@record
class HyperNorm(Operation):
    """Computes state[c] += injection[c] * output, if there is an output, then each stream's RMSNorm, if weighted."""

    hyper: HyperState
    state: Floats  # [tokens, count, hidden]
    output: Floats  # [tokens, hidden], or null
    injection: Floats  # [tokens, count]. Null means that each stream begins as the output.
    norm_weight: Floats  # [count * hidden], or null
    epsilon: float
    split: bool  # a block takes a token and a stream, rather than a token
    # If it has a width, these forms of `normalised` are made, and its values are that or null. They are whole blocks.
    forms: Activations = Activations(NULL, NULL, 0)
    writes = "state", "hyper.normalised", "forms"


@record
class HyperDown(Operation):
    """Fills the partials from column `first` on with two matrices' projections. Types are the floats and Q8_0."""

    type: QuantType
    hyper: HyperState
    matrices: tuple[Matrix, Matrix]  # [rows, count * hidden]
    first: int
    staged: bool  # the activations pass through double-buffered tiles in shared memory
    accumulators: int = MAX_GEMV_TOKENS  # or 4, for no more tokens than that
    float_matrix: Matrix = Matrix()  # for GPUs alone: F32 weights, whose projections follow the others
    writes = ("hyper.partials",)


@record
class HyperUp(Operation):
    """Computes out = the mean over streams of sigmoid(weights · silu(down / count)) * normalised."""

    type: QuantType
    hyper: HyperState
    weights: Bytes  # [count * hidden, rank]
    out: Floats  # [tokens, hidden]
    injection: Floats  # [tokens, count], or null: 2 * sigmoid(inject / count)
    writes = "out", "injection"


@record
class HyperDownGemm(Operation):
    """Does as HyperDown does on matrix cores. Types are BF16 and Q8_0, and both operands are rounded to bfloat16."""

    type: QuantType
    hyper: HyperState  # `hidden` must be whole blocks
    matrices: tuple[Matrix, Matrix]
    input: Activations  # `normalised`, rounded
    is_second_f32: bool = False  # the second matrix is F32, and not of `type`
    writes = ("hyper.partials",)


@record
class HyperUpGemm(Operation):
    """Does as HyperUp does on matrix cores, after HyperActivate, for up to TILE_STREAMS."""

    type: QuantType
    hyper: HyperState
    weights: Bytes
    low: Activations  # rounded, as is the next
    normalised: Activations
    out: Activations
    writes = ("out",)


@record
class HyperActivate(Operation):
    """Sums the partials and applies the activation between down and up, where HyperUp does not do it."""

    hyper: HyperState
    slices: int  # its partials are [tokens, slices, stride]: `rank` of the down projection's, and then any of inject's
    stride: int
    out: Floats  # [tokens, rank]: silu(down / count)
    injection: Floats  # as in HyperUp
    writes = "out", "injection"


@record
class HyperMean(Operation):
    """Follows an ordinary GEMM for up, and computes out = the mean over streams of sigmoid(gates) * normalised."""

    hyper: HyperState
    gates: Floats  # [tokens, count, hidden]
    out: Activations
    writes = ("out",)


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
    writes = "state", "hyper.normalised"


@record
class MtpNorms(Operation):
    """Sets the RMSNorm of each token's embedding beside the RMSNorm of each stream of the token before it."""

    hyper: HyperState
    embedded: Floats  # [tokens, hidden]
    state: Floats  # [tokens, count, hidden]
    before: Floats  # [count, hidden]: the state before a sequence's first row. At position 0, it counts as zeros.
    batch: Batch
    embedding_norm: Floats  # [hidden]
    state_norm: Floats  # [count * hidden]
    epsilon: float
    out: Floats  # [tokens, count, 2, hidden]
    writes = ("out",)

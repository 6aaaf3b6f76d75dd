"""State-space operations, which carry a recurrent state of fixed size from token to token.

A state is given for slot 0, and each sequence uses that of its own slot. At position 0, it counts as zeros.
"""

from strata_core.ops.batch import Batch
from strata_core.ops.common import Activations, Bytes, Floats, Operation, Size, record

MAX_REACH = 16  # the tokens that a convolution may look back
MAX_DELTA_SIZE = 128
DELTA_RUN = 32  # the tokens that ChunkedDeltaRule takes together
DELTA_KEY_BYTES, DELTA_HEAD_BYTES = 17408, 5376  # its scratch for those: for each head of keys, and for each head


@record
class CausalConv(Operation):
    """Computes out = silu(a causal convolution of each channel along the tokens)."""

    source: Floats  # [tokens, stride], of which the first `width` are the channels. Both are multiples of 4.
    stride: int
    weights: Floats  # [taps, width], the oldest token's first
    taps: int
    dilation: int
    history: Floats  # [(taps - 1) * dilation, width], up to MAX_REACH rows: the last tokens' sources, kept up to date
    batch: Batch
    out: Floats  # [tokens, width]
    tokens: Size
    width: int
    head_size: int = MAX_DELTA_SIZE  # at most that. It divides the work, even if no head is normalised
    unit_heads: int = 0  # this many heads, from the first, are then scaled to a length of 1
    writes, reads_early = ("history", "out"), ("history", "batch")


@record
class ShortConv(Operation):
    """Computes out = scale * (source + a causal convolution of each channel along the tokens)."""

    source: Floats  # [tokens, width]
    weights: Floats  # [taps, width], the newest token's first
    dynamic: Floats  # [tokens, width / head_size, taps], or null: added to the weights of each head's channels
    head_size: int
    taps: int  # at least 2
    scale: float
    history: Floats  # [taps - 1, width]: the last tokens' sources, kept up to date
    batch: Batch
    out: Floats  # [tokens, width]
    tokens: Size
    width: int
    writes = "history", "out"


@record
class DeltaRule(Operation):
    """The gated delta rule. For each token in turn: S *= decay; S += k ⊗ beta * (v - k·S); o = q·S / sqrt(size).

    Head h takes the query and the key of head h % key_heads. Its o goes through RMSNorm, and is multiplied by the
    silu, or the sigmoid, of its gates.
    """

    qkv: Floats  # [tokens, 2 * key_heads + heads, size]
    controls: Floats  # [tokens, 2, heads]: b and a, where beta = sigmoid(b)
    rates: Floats  # [heads]: the decay is exp(rate * softplus(a + bias))
    biases: Floats
    state: Floats  # [heads, size, size], in a layout that is the backend's own
    batch: Batch
    gates: Floats  # [tokens, gate_stride], of which the first heads * size count
    gate_stride: int
    norm_weight: Floats  # [size]
    epsilon: float
    by_sigmoid: bool
    out: Activations  # of width heads * size
    tokens: Size
    key_heads: int
    heads: int
    size: int  # a multiple of 32, up to MAX_DELTA_SIZE
    writes, reads_early = ("state", "out"), ("state", "batch")


@record
class ChunkedDeltaRule(Operation):
    """Computes the same on matrix cores, with float16 operands. Only cuts at multiples of DELTA_RUN change no bit.

    It takes one sequence.
    """

    recur: DeltaRule
    scratch: Bytes
    values: Floats  # [tokens, heads, size], also scratch
    writes = "recur.state", "recur.out", "scratch", "values"

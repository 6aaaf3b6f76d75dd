"""Operations on each token's row: copies, sums, activation functions and RMSNorm."""

from enum import IntEnum

from strata_core.ops.batch import Batch
from strata_core.ops.common import Activations, Floats, Ints, Operation, Size, record
from strata_core.ops.moe import Wave, WeightedSum
from strata_core.ops.tensor import NULL


class Activation(IntEnum):
    """The function that an MLP applies to its gate and up values, g and u."""

    NONE = 0  # g alone
    SWIGLU = 1  # silu(g) * u
    GEGLU = 2  # gelu(g) * u, in the tanh form
    CLAMPED_SWIGLU = 3  # silu(min(g, limit)) * clamp(u, ±limit)
    OPENAI_SWIGLU = 4  # g * sigmoid(1.702 g) * (u + 1), after the same clamps
    SITU = 5  # limit * tanh(g / limit) * sigmoid(g) * up_limit * tanh(u / up_limit)


@record
class Copy(Operation):
    """Copies a few 4-byte words between pinned and device memory as part of a step."""

    source: Ints
    target: Ints
    words: Size
    writes = ("target",)


@record
class Add(Operation):
    """Computes out = a + b."""

    a: Floats  # [tokens, width], as are the others
    b: Floats
    out: Floats
    tokens: Size
    width: int
    writes = ("out",)


@record
class Gather(Operation):
    """Computes out[i] = source[rows[i]]."""

    source: Floats  # [any number of rows, source_stride]
    source_stride: int
    rows: Ints  # [count]
    out: Floats  # [count, width]
    count: Size
    width: int
    writes = ("out",)


@record
class Transpose(Operation):
    """Swaps the first two axes of each token's row."""

    source: Floats  # [tokens, source_stride], each starting with [outer, inner, size]
    source_stride: int
    out: Floats  # [tokens, inner, outer, size]
    tokens: Size
    outer: int
    inner: int
    size: int
    writes = ("out",)


@record
class Activate(Operation):
    """Computes out = activation(gate + its bias, up + its bias). With Activation.NONE it only quantises.

    An expert's `scales` multiply gate and up before their biases, and the result in place of the down projection's.
    """

    source: Floats  # [rows, 2, width] of gate and up, or [rows, width] with Activation.NONE
    out: Activations
    rows: Size
    activation: Activation = Activation.NONE
    limit: float = 0.0
    experts: Ints = NULL  # [rows]; a row whose expert is -1, or outside the wave, is left alone
    biases: Floats = NULL  # [experts, 2, width]
    wave: Wave = Wave()
    scales: Floats = NULL  # [experts, 3]: of gate, up and down
    up_limit: float = 0.0
    writes = ("out",)


@record
class RmsNorm(Operation):
    """Computes x = source + sum, and then out = x / sqrt(mean(x²) + epsilon) * norm_weight."""

    source: Floats  # [tokens, width], and the width is a multiple of 4
    sum: WeightedSum  # empty for a plain RMSNorm
    norm_weight: Floats  # [width]
    epsilon: float
    out: Activations
    tokens: Size
    residual: Floats = NULL  # [tokens, width]: x, if it is wanted
    writes = "residual", "out"


@record
class QkNorm(Operation):
    """Applies, in place, one RMSNorm across all of a token's query heads and another across all of its key heads."""

    qkv: Floats  # [tokens, stride], each starting with its queries and then its keys
    stride: int
    norm_weights: Floats  # [query_width + key_width]
    epsilon: float
    tokens: Size
    query_width: int
    key_width: int
    writes = ("qkv",)


@record
class HeadNorm(Operation):
    """Multiplies each head by any weights, and then divides it by its root mean square or clips its L2 norm.

    With `log_floor`, it is then multiplied by 1 + log_scale * ln(max(1, (position + 1) / log_floor)).
    """

    source: Floats  # [tokens, source_stride], each starting with [heads, size]
    source_stride: int
    out: Floats  # likewise; it may be the source
    out_stride: int
    tokens: Size
    heads: int
    size: int
    epsilon: float
    clip: float = 0.0  # the greatest L2 norm; 0 means RMSNorm
    weights: Floats = NULL  # [heads, size]
    batch: Batch = Batch(NULL)
    log_floor: int = 0
    log_scale: float = 0.0
    writes = ("out",)


@record
class Rescale(Operation):
    """Multiplies some columns by a factor in place. With a soft cap, they then become cap * tanh(x / cap)."""

    values: Floats  # [tokens, stride], of which the first `width` count
    stride: int
    tokens: Size
    width: int
    factor: float = 1.0
    cap: float = 0.0
    writes = ("values",)

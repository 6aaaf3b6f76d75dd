"""What lies between the products."""

from enum import IntEnum

from strata_core.ops.common import Activations, Floats, Ints, Operation, Wave, record


class Activation(IntEnum):
    """What an expert makes of its gate and up values, g and u."""

    NONE = 0  # g alone
    SWIGLU = 1  # silu(g) * u
    GEGLU = 2  # gelu(g) * u, in the tanh form
    CLAMPED_SWIGLU = 3  # silu(min(g, limit)) * clamp(u, ±limit)
    OPENAI_SWIGLU = 4  # g * sigmoid(1.702 g) * (u + 1), after the same clamps


@record
class WeightedSum:
    """For each token, scale * the sum over j, in order, of weights[j] * (values[j] + biases[experts[j]])."""

    values: Floats = 0  # [tokens, count, width]
    count: int = 0
    scale: float = 1.0
    weights: Floats = 0  # [tokens, count]; null means 1
    experts: Ints = 0  # [tokens, count], or null. Where it is -1, the value and weight are ignored, even NaN.
    biases: Floats = 0  # [experts, width], or null. Without `experts`, each term takes the first row.
    shared: Floats = 0  # [tokens, width], or null: one more term, the last
    shared_gates: Floats = 0  # [tokens]: its weight, before a sigmoid


@record
class Copy(Operation):
    """Copies a few 4-byte words between pinned and device memory as part of a step."""

    source: Ints
    target: Ints
    words: int


@record
class Add(Operation):
    """out = a + b."""

    a: Floats  # [tokens, width], as are the others
    b: Floats
    out: Floats
    tokens: int
    width: int


@record
class Gather(Operation):
    """out[i] = source[rows[i]]."""

    source: Floats  # [any number of rows, source_stride]
    source_stride: int
    rows: Ints  # [count]
    out: Floats  # [count, width]
    count: int
    width: int


@record
class Activate(Operation):
    """out = activation(gate + its bias, up + its bias). Rows whose expert is -1 are left alone."""

    source: Floats  # [rows, 2, width] of gate and up, or [rows, width] with Activation.NONE
    out: Activations
    rows: int
    activation: Activation = Activation.NONE
    limit: float = 0.0
    experts: Ints = 0  # [rows], or null
    biases: Floats = 0  # [experts, 2, width], or null
    wave: Wave = Wave()  # with `experts`, rows whose own are outside it are left alone too


@record
class Combine(Operation):
    """out = terms."""

    sum: WeightedSum
    out: Floats  # [tokens, width]
    tokens: int
    width: int


@record
class RmsNorm(Operation):
    """residual += terms, then out = residual / sqrt(mean(residual²) + epsilon) * gain."""

    residual: Floats  # [tokens, width], and the width is a multiple of 4
    sum: WeightedSum
    norm_weight: Floats  # [width]
    epsilon: float
    out: Activations
    tokens: int


@record
class TopK(Operation):
    """Picks each token's top_k logits, best first and the lower id on a tie, and takes the softmax over them.

    A NaN ranks below every number, so the ids are always distinct and in range.
    """

    logits: Floats  # [tokens, experts]
    ids: Ints  # [tokens, top_k]
    weights: Floats  # [tokens, top_k]
    tokens: int
    experts: int
    top_k: int
    biases: Floats = 0  # [experts], or null: added to the logits

"""Operations across a model's depth: attention residuals, and the gates between the passes of a looped model."""

from strata_core.ops.common import Floats, Operation, Size, record

MAX_DEPTH_STATES = 12


@record
class DepthAttention(Operation):
    """Computes out = the sum of n * softmax(query · n / sqrt(width)), where n is each state after a plain RMSNorm."""

    # [MAX_DEPTH_STATES], each [tokens, width]
    states: tuple[Floats, Floats, Floats, Floats, Floats, Floats, Floats, Floats, Floats, Floats, Floats, Floats]
    count: int
    query: Floats  # [width]
    epsilon: float
    out: Floats  # [tokens, width]
    tokens: Size
    width: int
    writes = ("out",)


@record
class GatedBlend(Operation):
    """Computes out = (1 - tanh(forget)) * x + tanh(gain) * message."""

    x: Floats  # [tokens, width], as are `message` and `out`
    message: Floats
    gates: Floats  # [tokens, 2, width]: forget and gain
    out: Floats
    tokens: Size
    width: int
    writes = ("out",)

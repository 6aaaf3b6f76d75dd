"""Operations that are no single kernel. Which kernels they become depends on the step's number of tokens."""

from strata_core.ops.attention import DecodeAttention, ScoreGroups
from strata_core.ops.common import Activations, Operation, record
from strata_core.ops.rows import Activation
from strata_core.ops.tensor import NULL, Dim, Tensor


@record
class MatMul(Operation):
    """Computes out = input · weightsᵀ for up to three matrices, whose outputs lie side by side."""

    weights: tuple[Tensor, ...]
    input: Activations
    out: Tensor
    writes = ("out",)


@record
class Attention(Operation):
    """Runs attention, after any sparse selection, for as many tokens at a time as their scratch holds."""

    attend: DecodeAttention
    select: ScoreGroups | None
    tokens_at_once: int
    is_flash: bool
    writes = "attend.out", "attend.scratch", "select"


@record
class RoutedExperts(Operation):
    """Computes each pair's expert, through the expert cache. The weighted sum is a separate operation."""

    layer: int
    input: Activations
    ids: Tensor  # [tokens, top_k]
    weights: Tensor  # the same; they are only recorded, for a profile
    inner: Tensor  # [pairs, 2 * width]: gate and up
    hidden: Activations  # [pairs, width]
    out: Tensor  # [pairs, hidden]
    tokens: Dim
    activation: Activation
    limit: float
    biases: Tensor  # of gate and up, or null
    is_prefill: bool
    in_model: bool  # every layer follows in turn, and no id is -1
    next_ids: Tensor = NULL  # a prediction of the next layer's ids, to prefetch from the disk
    writes = "inner", "hidden", "out"

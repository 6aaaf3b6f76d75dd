"""Pairs of operations that a GPU's decode step runs as one kernel. `runtime/fusion.py` finds them."""

from strata_core.ops.cache import CacheLookup
from strata_core.ops.common import Floats, Operation, record
from strata_core.ops.moe import SortByExpert, TopK
from strata_core.ops.rows import RmsNorm


@record
class NormAndRouter(Operation):
    """Applies an RMSNorm, and multiplies its result by a router's float32 weights."""

    norm: RmsNorm
    router: Floats  # [experts, width]
    logits: Floats  # [tokens, experts]
    experts: int
    writes = "norm.residual", "norm.out", "logits"


@record
class TopKAndSort(Operation):
    """Routes one token, and makes a group for each of its experts. Expert e lies in slot e."""

    top_k: TopK
    sort: SortByExpert
    writes = "top_k.ids", "top_k.weights", "sort.groups", "sort.statistics"
    reads_early = ("sort.statistics",)


@record
class TopKAndLookup(Operation):
    """Routes one token, and looks its experts up in the cache."""

    top_k: TopK
    lookup: CacheLookup
    writes = "top_k.ids", "top_k.weights", *(f"lookup.{field}" for field in CacheLookup.writes)
    reads_early = tuple(f"lookup.{field}" for field in CacheLookup.reads_early)


FUSED = NormAndRouter, TopKAndSort, TopKAndLookup

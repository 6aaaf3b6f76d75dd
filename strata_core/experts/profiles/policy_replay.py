"""Replays routing through our policy with the CPU's kernel, which is some tens of times faster than `PolicyModel`."""

import numpy as np
from numpy.typing import NDArray

from strata_core import ops
from strata_core.experts.plan import PoolPlan
from strata_core.experts.pool import Pool, Routing
from strata_core.ops.tensor import Tensor
from strata_core.runtime.registry import open_backend


def policy_misses(ids: NDArray[np.integer], experts: int, slots: int, window: int = 1, lru: bool = False) -> int:
    """Counts the misses of one pool that starts empty.

    `ids` is [layers, tokens, choices]. `window` is the tokens in a decode batch, whose experts must fit in the slots.
    """
    layers, tokens, choices = ids.shape
    pairs = window * choices
    with open_backend("cpu") as backend:
        memory = backend.memory
        pool = Pool(memory, PoolPlan(tuple(range(layers)), (), slots), experts)
        pool.clear()
        routed = memory.allocate_pinned((layers, window, choices), np.int32, "a replay")
        totals = memory.place(np.zeros(len(ops.Statistic), np.int64), "a replay")
        misses, words = (
            memory.allocate(4 * (1 + count), "a replay") for count in (2 * experts, pairs * ops.GROUP_WORDS)
        )
        visits = (Routing(n, Tensor.of(routed[n]), window, pairs, ops.Groups(words, window)) for n in range(layers))
        step = backend.record(pool.lookup(visit, range(experts), totals, misses, lru) for visit in visits)
        for first in range(0, tokens - window + 1, window):
            routed[:] = ids[:, first : first + window]
            step.run()
        return int(memory.download(totals)[ops.Statistic.MISSES])

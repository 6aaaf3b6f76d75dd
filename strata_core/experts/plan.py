"""Divides one budget into pools of equal slots. It touches no device."""

from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

from strata_core.experts.budget import Budget
from strata_core.runtime.memory import ALIGNMENT
from strata_core.util.errors import InputError
from strata_core.util.sizes import format_size, round_up
from strata_core.weights.experts import ExpertSet

Indices = NDArray[np.integer]  # of experts, or of slots


@dataclass(frozen=True)
class PoolPlan:
    layers: tuple[int, ...]
    strides: tuple[int, ...]  # bytes of a slot in the gate, up and down slabs
    slots: int = 0

    @property
    def slot_bytes(self) -> int:
        return sum(self.strides)

    def slot_pages(self, page_bytes: int) -> int:
        """Counts the pages of the KV cache that fit in a slot, whose three parts lie apart."""
        return sum(stride // page_bytes for stride in self.strides)


@dataclass(frozen=True)
class CachePlan:
    pools: tuple[PoolPlan, ...]  # empty when the experts are read in place from the mapped file
    experts: int  # in the whole model

    @property
    def slots(self) -> int:
        return sum(pool.slots for pool in self.pools)

    @property
    def is_complete(self) -> bool:
        return self.slots == self.experts

    @property
    def nbytes(self) -> int:
        return sum(pool.slots * pool.slot_bytes for pool in self.pools)

    def __str__(self) -> str:
        share = self.slots / self.experts
        return f"{format_size(self.nbytes)} for {self.slots:,} of {self.experts:,} experts ({share:.0%})"


def plan_cache(experts: ExpertSet, budget: Budget, max_allocation: int, name: str = "expert cache") -> CachePlan:
    """Divides `budget`, which is not `auto`, into pools that give every layer the same share of its experts."""
    by_size: dict[tuple[int, ...], list[int]] = {}
    for number, layer in experts.layers.items():
        by_size.setdefault(tuple(round_up(part.nbytes, ALIGNMENT) for part in layer.parts), []).append(number)
    pools = [PoolPlan(tuple(layers), strides) for strides, layers in by_size.items()]
    total = len(experts.layers) * experts.count
    if budget.unit == "share":
        budget = Budget("slots", budget.amount * total)

    pools = _share_out(pools, budget, experts.count)
    if any(pool.slots < experts.top_k for pool in pools):
        # Too little to divide: one pool, with slots that any expert fits.
        largest = tuple(map(max, zip(*by_size, strict=True)))
        pools = _share_out([PoolPlan(tuple(experts.layers), largest)], budget, experts.count)
        if pools[0].slots < experts.top_k:
            least = format_size(experts.top_k * sum(largest))
            raise InputError(
                f"the {name} is too small: it holds {pools[0].slots} experts, "
                f"and one token needs {experts.top_k} ({least})"
            )
    return CachePlan(tuple(part for pool in pools for part in _split(pool, max_allocation)), total)


def _share_out(pools: list[PoolPlan], budget: Budget, layer_experts: int) -> list[PoolPlan]:
    costs = [pool.slot_bytes if budget.unit == "bytes" else 1 for pool in pools]
    wanted = [len(pool.layers) * layer_experts for pool in pools]
    share = min(Fraction(1), budget.amount / sum(cost * count for cost, count in zip(costs, wanted, strict=True)))
    slots = [int(share * count) for count in wanted]
    left = budget.amount - sum(cost * count for cost, count in zip(costs, slots, strict=True))
    for i, cost in enumerate(costs):
        if cost <= left and slots[i] < wanted[i]:
            slots[i] += 1
            left -= cost
    return [replace(pool, slots=count) for pool, count in zip(pools, slots, strict=True)]


def _split(pool: PoolPlan, max_allocation: int) -> list[PoolPlan]:
    """Halves a pool, layers and slots alike, until each slab is an allocation that the device allows."""
    if pool.slots * max(pool.strides) <= max_allocation or len(pool.layers) == 1:
        return [pool]
    cut = len(pool.layers) // 2
    slots = pool.slots * cut // len(pool.layers)
    first = replace(pool, layers=pool.layers[:cut], slots=slots)
    second = replace(pool, layers=pool.layers[cut:], slots=pool.slots - slots)
    return [*_split(first, max_allocation), *_split(second, max_allocation)]

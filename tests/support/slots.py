"""Looks inside an expert cache."""

import numpy as np

from strata_core.api.model import Model, engine_of


def routed_experts(opened):
    return (engine_of(opened).runner.executor if isinstance(opened, Model) else opened._executor).experts


def slot_table(opened):
    """Returns [layers, experts]: each one's slot in its pool, or -1, as the next decode step will find them."""
    routed = routed_experts(opened)
    with routed.cache.changing():
        routed.cache.refill()
    return np.array([routed.cache.pools[layer].resident_slots(layer) for layer in routed.cache.experts.layers])


def check_slots(opened):
    """Every slot that a record names holds its expert's bytes from the file. Returns the table of slots."""
    routed, table = routed_experts(opened), slot_table(opened)
    memory = routed._backend.memory
    for (number, layer), slots in zip(routed.cache.experts.layers.items(), table, strict=True):
        pool = routed.cache.pools[number]
        for part, slab in zip(layer.parts, pool.slabs, strict=True):
            for expert in np.flatnonzero(slots >= 0).tolist():
                held = memory.download(slab[int(slots[expert])][: part.nbytes])
                start = part.offset + expert * part.stride
                assert np.array_equal(held, part.tensor.shard.data[start : start + part.nbytes]), (number, expert)
    return table


def lent_slots(opened):
    return sum(len(staging.borrowed) for staging in routed_experts(opened).cache._schedule.staging.values())

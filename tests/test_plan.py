"""Budgets, and their division into pools. No device is involved."""

from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import pytest

from strata_core.experts.budget import Budget, parse_budget
from strata_core.experts.plan import plan_cache
from strata_core.util.errors import InputError
from strata_core.weights.experts import ExpertSet, find_experts
from strata_core.weights.gguf_file import ModelFile
from support.tiny_models import write_experts

NO_LIMIT = 1 << 62


def experts_of(sizes, count=16, top_k=4):
    """`sizes` holds, for each layer, the bytes of one expert's gate, up and down."""
    layers = [SimpleNamespace(parts=[SimpleNamespace(nbytes=int(size)) for size in parts]) for parts in sizes]
    return ExpertSet(dict(enumerate(layers)), count, 0, 0, top_k, frozenset())


def plan(experts, budget, max_allocation=NO_LIMIT):
    return plan_cache(experts, parse_budget(budget), max_allocation)


@pytest.mark.parametrize(
    ("given", "unit", "amount"),
    [
        (" Auto ", "auto", 0),
        (12, "slots", 12),
        (np.int64(12), "slots", 12),
        ("12", "slots", 12),
        ("4GiB", "bytes", 4 << 30),
        ("8GB", "bytes", 8 << 30),
        ("512 MiB", "bytes", 512 << 20),
        ("1.5g", "bytes", 3 << 29),
        ("100B", "bytes", 100),
        ("12.5%", "share", Fraction(1, 8)),
        ("100 %", "share", 1),
    ],
)
def test_budgets_as_people_write_them(given, unit, amount):
    assert parse_budget(given) == Budget(unit, amount)


@pytest.mark.parametrize("given", ["", "lots", "-1", -1, "1.5", 0.25, True, None, "101%", "4 GiBs", "1e9", "9" * 5000])
def test_what_is_no_budget(given):
    with pytest.raises(InputError, match="the expert cache must be"):
        parse_budget(given)


def test_layers_of_one_size_share_a_pool_and_all_get_the_same_share(tmp_path):
    path = write_experts(tmp_path / "e.gguf", layers=3, types={"": "Q4_K", "blk.1.ffn_down": "Q6_K"})
    with ModelFile(path) as file:
        pools = plan(find_experts(file), "50%").pools
    q4, q6 = 256 * 144, 256 * 210
    assert [(pool.layers, pool.strides, pool.slots) for pool in pools] == [
        ((0, 2), (q4, q4, q4), 16),
        ((1,), (q4, q4, q6), 8),
    ]


def test_a_budget_too_small_to_divide_makes_one_pool_that_fits_any_expert():
    (pool,) = plan(experts_of([(160, 160, 32), (48, 48, 320)]), 4).pools
    assert (pool.layers, pool.strides, pool.slots) == ((0, 1), (160, 160, 320), 4)


@pytest.mark.parametrize("budget", [0, 3, "0%", "10%", "191B"])
def test_fewer_slots_than_one_token_needs(budget):
    with pytest.raises(InputError, match=r"too small: it holds [0-3] experts, and one token needs 4 \(192 B\)"):
        plan(experts_of([(16, 16, 16)] * 2), budget)


@pytest.mark.parametrize("budget", ["100%", 10**9, "1TiB"])
def test_no_slot_is_planned_beyond_the_experts(budget):
    assert plan(experts_of([(16, 16, 16), (32, 32, 32)]), budget).slots == 32


def test_slabs_are_split_under_the_largest_allocation():
    planned = plan(experts_of([(1024, 1024, 2048)] * 7), "100%", max_allocation=2 * 16 * 2048)
    assert all(pool.slots * 2048 <= 2 * 16 * 2048 and pool.slots == 16 * len(pool.layers) for pool in planned.pools)
    assert [layer for pool in planned.pools for layer in pool.layers] == list(range(7))


@pytest.mark.parametrize("unit", ["slots", "bytes", "share"])
def test_a_budget_is_never_exceeded_and_hardly_wasted(unit):
    rng, planned_count = np.random.default_rng(0), 0
    for _ in range(500):
        kinds = rng.integers(1, 5000, (rng.integers(1, 5), 3))
        sizes = kinds[rng.integers(len(kinds), size=rng.integers(1, 30))]
        count = int(rng.integers(1, 65))
        experts = experts_of(sizes, count, int(rng.integers(1, min(count, 8) + 1)))
        percent, total, largest = int(rng.integers(101)), len(sizes) * count, int((sizes.max(axis=0) + 15).sum())
        allowed = (int(sizes.sum()) * count if unit == "bytes" else total) * percent // 100
        budget = {"slots": allowed, "bytes": f"{allowed}B", "share": f"{percent}%"}[unit]
        cost, limit = largest if unit == "bytes" else 1, int(rng.choice([NO_LIMIT, 3 * count * largest]))
        try:
            planned = plan(experts, budget, limit)
        except InputError:
            assert allowed < experts.top_k * cost
            continue
        planned_count += 1
        assert allowed - cost < (planned.nbytes if unit == "bytes" else planned.slots) <= allowed
        assert sorted(layer for pool in planned.pools for layer in pool.layers) == list(range(len(sizes)))
        for pool in planned.pools:
            assert experts.top_k <= pool.slots <= count * len(pool.layers)
            assert pool.slots * max(pool.strides) <= limit
            assert (sizes[list(pool.layers)] <= pool.strides).all() and not any(np.mod(pool.strides, 16))
    assert planned_count > 400

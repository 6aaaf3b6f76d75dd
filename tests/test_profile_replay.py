"""The replays against plain simulations and exhaustive search, and the curve and charts made of them."""

from dataclasses import replace
from functools import cache
from itertools import combinations
from xml.etree import ElementTree

import numpy as np
import pytest

from strata_core.experts.policy import PolicyModel
from strata_core.experts.profiles.charts import svg_chart, text_chart
from strata_core.experts.profiles.curve import Curve, Point, suggested
from strata_core.experts.profiles.policy_replay import policy_misses
from strata_core.experts.profiles.profile import Profile
from strata_core.experts.profiles.replay import Replay
from strata_core.util.errors import InputError


def visits(ids):
    """Returns each visit as a set of (layer, expert), in the order of decoding."""
    layers, tokens, _ = ids.shape
    return [frozenset((n, int(e)) for e in ids[n, token] if e >= 0) for token in range(tokens) for n in range(layers)]


def searched_misses(needs, slots):
    """Tries every choice of experts to keep, at every visit."""

    @cache
    def fewest(index, held):
        if index == len(needs):
            return 0
        need, others = needs[index], held - needs[index]
        choices = combinations(others, min(len(others), slots - len(need)))
        return len(need - held) + min(fewest(index + 1, need.union(kept)) for kept in choices)

    return fewest(0, frozenset())


def listed_lru_misses(needs, slots):
    held, misses = [], 0
    for need in needs:
        misses += len(need.difference(held))
        held = ([pair for pair in held if pair not in need] + sorted(need))[-slots:]
    return misses


def tiny_case(seed):
    """Makes a small routing, with padding and repeats."""
    rng = np.random.default_rng(seed)
    layers, choices = rng.integers(1, 4, 2)
    ids = rng.integers(-1, 4, (layers, rng.integers(1, 10), choices)).astype(np.int16)
    return ids, int(rng.integers(choices, choices + 5))


def test_the_best_possible_is_what_exhaustive_search_finds_and_lru_what_a_list_gives():
    gaps = 0
    for ids, slots in map(tiny_case, range(300)):
        replay, needs = Replay(ids, 4), visits(ids)
        assert (replay.uses, replay.distinct) == (sum(map(len, needs)), len(frozenset().union(*needs)))
        assert replay.fewest_misses(slots) == searched_misses(needs, slots)
        assert replay.lru_misses(slots) == listed_lru_misses(needs, slots)
        gaps += replay.lru_misses(slots) > replay.fewest_misses(slots)
    assert gaps > 100


def skewed_profile(layers, tokens):
    """Some of a layer's 16 experts are far hotter than others, and more so in later layers."""
    skew = np.linspace(0.5, 2, layers)[:, None, None] * np.log(np.arange(1, 17))
    ids = np.argsort(skew - np.random.default_rng(0).gumbel(size=(layers, tokens, 16)))[..., :2].astype(np.int16)
    each, hits = np.ones(layers, np.int64), np.ones((layers, 16), np.int64)
    return Profile("skewed", 2, np.arange(layers), 1000 * each, tokens * each, 0 * each, hits, 1.0 * hits, ids)


def test_the_curve_is_of_the_last_tokens():
    profile = skewed_profile(3, 90)
    last, model = profile.recent[:, -60:], PolicyModel(3, 16, 10)
    for token, layer in np.ndindex(60, 3):
        model.visit(layer, last[layer, [token]])
    small, full = Curve(profile, 60).points([10, 48])
    assert (small.slots, small.nbytes) == (10, 10_000)
    assert small.policy == pytest.approx(model.hits / 360)
    assert small.lru == pytest.approx(1 - listed_lru_misses(visits(last), 10) / 360)
    assert full.lru == full.policy == full.best == pytest.approx(1 - len(frozenset().union(*visits(last))) / 360)


def test_a_layer_may_have_as_many_experts_as_the_kernel_holds():
    def profile(experts):
        ids = np.arange(experts, dtype=np.int16).reshape(1, 1, -1)
        return replace(skewed_profile(2, 1), hits=np.ones((2, experts)), recent=np.tile(ids, (2, 3, 1)))

    assert next(Curve(profile(2048), 3).points([2048])).policy == 0
    with pytest.raises(InputError, match="2,049 experts in a layer"):
        Curve(profile(2049), 3)


def test_routing_that_repeats_itself_is_foreseen():
    """The same forty tokens, which come round and round or in any order. Rates of use cannot tell those apart."""
    rng = np.random.default_rng(0)
    repeating = np.tile(rng.random((6, 40, 32)).argsort()[..., :4], (1, 10, 1))
    shuffled = repeating[:, rng.permutation(400)]
    ours, lru = ([policy_misses(ids, 32, 72, lru=lru) for ids in (repeating, shuffled)] for lru in (False, True))
    assert ours[0] < 0.8 * ours[1] and lru[0] > 0.95 * lru[1]


def test_sizes_end_with_every_expert_and_hold_a_visit():
    curve = Curve(skewed_profile(1, 5), 5)
    assert curve.sizes(None) == [2, 4, 6, 8, 10, 12, 14, 16]
    assert curve.sizes([99, 5, 3, 5]) == [3, 5, 16]
    with pytest.raises(InputError, match="one token needs 2"):
        curve.sizes([1])


POINTS = [Point(1, 1024, 0.0, 0.2, 0.4), Point(2, 2048, 0.78, 0.74, 0.8), Point(3, 3072, 0.7, 0.77, 0.8)]
POINTS.append(Point(4, 4096, 0.8, 0.8, 0.8))


def test_the_suggestion_is_the_first_size_near_a_full_cache():
    assert suggested(POINTS).slots == 3


def test_the_text_chart_is_to_scale():
    first, second, *_ = text_chart(POINTS)
    assert first == "1.00 KiB L" + "#" * 10 + "." * 10
    assert second == "2.00 KiB |" + "#" * 37 + ".L."


def test_the_svg_is_to_scale_and_keeps_a_name_as_text():
    root = ElementTree.fromstring(svg_chart(POINTS, POINTS[2], "<script>&\0\x1b"))
    assert root.find("{*}text").text == "<script>&  "
    best, policy, lru = (line.get("points").split() for line in root.findall("{*}polyline"))
    assert (best[0], policy[0], lru[0], lru[-1]) == ("190.0,230.0", "190.0,290.0", "190.0,350.0", "580.0,110.0")

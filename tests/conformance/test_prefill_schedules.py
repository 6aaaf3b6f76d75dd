"""Prefill through a cache that lacks some experts: both schedules, the slots that they borrow, and the refill."""

import itertools
import re
from unittest.mock import Mock

import numpy as np
import pytest

import strata_core as strata
from strata_core import ops
from strata_core.api.model import engine_of
from strata_core.experts.sources import RamSource
from strata_core.runtime.queue import Queue
from support.arena import relative_error
from support.expert_oracle import expert_sum
from support.slots import check_slots, lent_slots, routed_experts
from support.tiny_models import write_experts, write_model

SMALL = {"hidden": 64, "expert_width": 32}
IDS = np.random.default_rng(0).integers(256, size=24).tolist()
WALKS = {"staged": 1 << 20, "streamed": 0}


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    """Its layers lie in two pools, which a prefill enters in turn."""
    path, types = tmp_path_factory.mktemp("model") / "m.gguf", {"": "Q8_0", "blk.1.ffn_down": "F16"}
    return write_model(path, layers=4, heads=2, kv_heads=1, types=types, **SMALL)


@pytest.fixture(scope="module")
def experts_path(tmp_path_factory):
    return write_experts(tmp_path_factory.mktemp("experts") / "e.gguf", layers=3, **SMALL)


@pytest.fixture
def submitted(monkeypatch):
    """Every operation that a prompt gives to a queue."""
    seen, submit = [], Queue.submit
    monkeypatch.setattr(Queue, "submit", lambda queue, operation: (seen.append(operation), submit(queue, operation)))
    return seen


def call_for(ids, seed=0):
    rng, ids = np.random.default_rng(seed), np.array(ids)
    return rng.standard_normal((len(ids), 64), np.float32), ids, rng.random(ids.shape, np.float32)


def decode(model, ids):
    context = engine_of(model).emptied()
    return np.vstack([context.decode([token]).copy() for token in ids])


@pytest.mark.parametrize("tiled", [False, True])
def test_no_schedule_grouping_refill_chunk_or_size_changes_a_bit(backend_name, model_path, settings, tiled):
    if tiled and backend_name == "cpu":
        pytest.skip("tiles are for GPUs")
    settings(MATRIX_TILES=int(tiled), PROMPT_GUESS_MIB=1)
    with strata.load(model_path, backend_name, "100%", 64) as model:
        prompt, tokens = model.logits(IDS), decode(model, IDS[:3])
    for slots, walk, grouped, by_parts, registered, chunk in (
        (4, "streamed", 1, 0, 1, 24),
        (20, "staged", 0, 1, 1, 24),
        (20, "streamed", 1, 1, 0, 16),
        (45, "streamed", 0, 0, 1, 24),
        (45, "staged", 1, 0, 0, 9),
        (63, "streamed", 1, 1, 1, 8),
    )[:: 1 + tiled]:
        settings(PREFILL_STREAM_MIN=WALKS[walk], PREFILL_GROUP_GATHER=grouped)
        settings(REFILL_PARTS=by_parts, REGISTER_MAPPING=registered)
        with strata.load(model_path, backend_name, slots, 64, prefill=chunk) as model:
            for _ in range(2):  # from an empty cache, and from one that decoding has filled
                assert np.array_equal(model.logits(IDS), prompt), (slots, walk)
                assert np.array_equal(decode(model, IDS[:3]), tokens), (slots, walk)
            check_slots(model)


def test_every_interleaving_of_resident_and_staged_experts(backend_name, experts_path, settings):
    """Batches end after every second miss, and the experts' pairs fall short of a group, fill one, and pass it."""
    settings(PROMPT_WAVE=2, MATRIX_TILES=0)
    call = call_for(np.random.default_rng(0).permutation(np.repeat(np.arange(6), [8, 9, 7, 1, 16, 17]))[:, None])
    others = [(layer, expert) for layer in (1, 2) for expert in range(16)]
    with strata.open_experts(experts_path, backend_name, "100%") as experts:
        expected = experts(0, *call)
    assert relative_error(expected, expert_sum(experts_path, 0, *call)) < 0.03
    with strata.open_experts(experts_path, backend_name, 16) as experts:
        for pattern in itertools.product([False, True], repeat=6):
            experts._memory.cache.clear()
            experts._memory.cache.load([(0, expert) for expert in np.flatnonzero(pattern)] + others)
            before = experts.stats
            assert np.array_equal(experts(0, *call), expected), pattern
            assert ((experts.stats - before).hits, (experts.stats - before).misses) == (sum(pattern), 6 - sum(pattern))


@pytest.mark.parametrize("walk", WALKS)
@pytest.mark.parametrize("late", ["main", "copy"])
def test_either_queue_may_be_as_late_as_the_other_lets_it(model_path, settings, monkeypatch, walk, late):
    """The late queue runs nothing until it is waited for, so a missing wait changes the result."""
    settings(PREFILL_STREAM_MIN=WALKS[walk], PROMPT_GUESS_MIB=1)
    with strata.load(model_path, "cpu", 20, 64) as model:
        expected = model.logits(IDS)
        cache, memory, held = routed_experts(model).cache, engine_of(model).backend.memory, []
        slow, fast = cache.queues if late == "main" else reversed(cache.queues)

        def catch_up(*_):
            while held:
                Queue.submit(slow, held.pop(0))

        slow.submit, slow.synchronise, fast.follow = held.append, catch_up, catch_up
        if late == "main":
            monkeypatch.setattr(memory, "copy", lambda *what, copy=memory.copy: (catch_up(), copy(*what)))
        assert np.array_equal(model.logits(IDS), expected)
        fast.follow = lambda _: None
        assert not np.array_equal(model.logits(IDS), expected)


def test_a_cache_of_one_slot(backend_name, tmp_path):
    path, call = write_experts(tmp_path / "e.gguf", top_k=1, **SMALL), call_for(np.arange(12)[:, None] % 5)
    with strata.open_experts(path, backend_name, 1) as experts:
        for layer in (0, 1, 1):
            assert relative_error(experts(layer, *call), expert_sum(path, layer, *call)) < 0.03


@pytest.mark.parametrize(("grouped", "launches"), [(1, 1), (0, 5)])
def test_residents_share_a_launch_and_nothing_is_copied_for_them(
    backend_name, experts_path, settings, submitted, grouped, launches
):
    settings(PREFILL_GROUP_GATHER=grouped)
    call = call_for(np.arange(20).reshape(10, 2) % 5 * 3)
    with strata.open_experts(experts_path, backend_name, 40) as experts:
        experts(0, *call)
        assert np.flatnonzero(check_slots(experts) >= 0).tolist() == [0, 3, 6, 9, 12]  # and no other was touched
        submitted.clear()
        experts(0, *call)
    kinds = [type(operation) for operation in submitted]
    assert (kinds.count(ops.SortByExpert), kinds.count(ops.Fetch), kinds.count(ops.FetchThroughRing)) == (
        launches,
        0,
        0,
    )


@pytest.mark.parametrize(("by_parts", "registered"), [(0, 0), (0, 1), (1, 0), (1, 1)])
@pytest.mark.parametrize("walk", WALKS)
def test_lent_slots_are_refilled_after_the_first_token(
    backend_name, model_path, settings, submitted, walk, by_parts, registered
):
    settings(PREFILL_STREAM_MIN=WALKS[walk], REFILL_PARTS=by_parts, REGISTER_MAPPING=registered)
    with strata.load(model_path, backend_name, 24, 64) as model:
        decode(model, IDS[:8])
        before = check_slots(model)
        assert np.count_nonzero(before >= 0) == 24
        engine_of(model).emptied().prefill(IDS)
        assert lent_slots(model)
        submitted.clear()
        assert np.array_equal(check_slots(model), before)
    copies = {type(operation) for operation in submitted} - {ops.Copy}
    assert copies == {ops.Fetch if by_parts and registered else ops.FetchThroughRing}


def test_a_prompt_borrows_the_coldest_slots_and_no_more_than_it_can_use(backend_name, tmp_path):
    path = write_experts(tmp_path / "e.gguf", layers=2, experts=64, **SMALL)
    with strata.open_experts(path, backend_name, 64) as experts:
        for first in [*range(0, 64, 8), 0]:
            experts(0, *call_for([range(first, first + 8)]))
        experts(1, *call_for(np.arange(9)[:, None]))
        (loan,) = experts._memory.cache._schedule.staging.values()
        assert np.flatnonzero(loan.slot_of[0] < 0).tolist() == list(range(8, 17))


def test_streamed_prefill_copies_a_layer_before_its_router_has_run(backend_name, model_path, settings, submitted):
    settings(PREFILL_STREAM_MIN=len(IDS))
    with strata.load(model_path, backend_name, 60, 64) as model:
        for tokens, is_ahead in (len(IDS), True), (len(IDS) - 1, False):
            routed_experts(model).cache.clear()
            submitted.clear()
            engine_of(model).emptied().prefill(IDS[:tokens])
            second_layer = routed_experts(model).cache.matrices(1)[0].base.address
            pull = next(
                i
                for i, op in enumerate(submitted)
                if type(op) is ops.Fetch and op.misses.parts[0].slab.address == second_layer
            )
            assert (pull < [i for i, op in enumerate(submitted) if type(op) is ops.TopK][1]) == is_ahead


def test_a_staged_prefill_fetches_what_the_last_prompt_missed_before_the_router_and_only_once(
    backend_name, model_path, settings, submitted, monkeypatch
):
    brought, bring = [], RamSource.bring

    def watched(source, queue, pool, layer, experts, slots):
        is_early = sum(type(op) is ops.TopK for op in submitted) <= layer
        brought.extend((layer, expert, is_early) for expert in experts.tolist())
        bring(source, queue, pool, layer, experts, slots)

    def third_prompt(mib, registered=1):
        settings(PROMPT_GUESS_MIB=mib, REGISTER_MAPPING=registered)
        with strata.load(model_path, backend_name, 32, 64) as model:
            for _ in range(3):  # the first fills the cache
                submitted.clear(), brought.clear()
                logits = model.logits(IDS)
            return logits.tobytes(), model.stats, sorted(each[:2] for each in brought)

    monkeypatch.setattr(RamSource, "bring", watched)
    plain = third_prompt(0)
    assert brought and not any(is_early for *_, is_early in brought)
    assert third_prompt(1, registered=0) == plain and not any(is_early for *_, is_early in brought)
    assert third_prompt(1) == plain
    assert {layer for layer, _, is_early in brought if is_early} == {1, 2, 3}


@pytest.mark.parametrize("slots", [4, 9, 32, 63])
def test_wrong_prefetches_change_no_bit_and_no_slot(backend_name, model_path, settings, slots):
    settings(PROMPT_GUESS_MIB=1, PROMPT_WAVE=3)
    rng = np.random.default_rng(slots)
    with (
        strata.load(model_path, backend_name, "100%", 64) as full,
        strata.load(model_path, backend_name, slots, 64, prefill=16) as model,
    ):
        for tokens in (24, 1, 3, 17, 2):
            ids = rng.integers(256, size=tokens).tolist()
            assert np.array_equal(model.logits(ids), full.logits(ids))
            if tokens == 3:
                assert np.array_equal(decode(model, ids), decode(full, ids))
        check_slots(model)


@pytest.mark.parametrize("walk", WALKS)
def test_a_prompt_that_is_interrupted_leaves_no_record_without_its_bytes(
    backend_name, model_path, settings, monkeypatch, walk
):
    settings(PREFILL_STREAM_MIN=WALKS[walk], PROMPT_GUESS_MIB=1)
    with strata.load(model_path, backend_name, 24, 64) as model:
        expected, submit = model.logits(IDS), Queue.submit
        for count in (12, 30, 51):
            decode(model, IDS[:2])
            left = iter(range(count, -1, -1))

            def interrupted(queue, operation, left=left):
                if not next(left):
                    raise KeyboardInterrupt
                submit(queue, operation)

            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                patch.setattr(Queue, "submit", interrupted)
                model.logits(IDS)
            with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # and again, while it recovers
                patch.setattr(Queue, "synchronise", Mock(side_effect=KeyboardInterrupt))
                model.logits(IDS)
            check_slots(model)
            assert np.array_equal(model.logits(IDS), expected)


@pytest.mark.parametrize(("cache", "copies"), [(24, True), ("100%", False)])
def test_timing_accounts_for_each_chunk(backend_name, model_path, settings, capsys, cache, copies):
    settings(PREFILL_TIMING=1)
    with strata.load(model_path, backend_name, cache, 64, prefill=16) as model:
        model.logits(IDS)
    lines = re.findall(r"prompt of (\d+) tokens: (\S+) ms = (.*); PCIe busy (\S+)%", capsys.readouterr().err)
    assert [line[0] for line in lines] == ["16", "8"]
    for _, total, listed, busy in lines:
        phases = {name: float(time) for name, time in map(str.split, listed.split(", "))}
        assert phases.keys() >= {"attention", "dense", "experts", "routing", "waiting"}
        assert sum(phases.values()) == pytest.approx(float(total), abs=0.5)
        assert 0 <= float(busy) <= 100 * copies

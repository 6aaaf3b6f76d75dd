"""A context that grows and shrinks, against the same steps with plenty of room."""

import sys
from contextlib import contextmanager

import numpy as np
import pytest

import strata_core as strata
from strata_core import ops
from strata_core.api.model import engine_of
from strata_core.engine import context_plan, memory_plan, page_supply
from strata_core.engine.executor import Executor
from strata_core.engine.pager import Pager
from strata_core.engine.sampler import Sampling
from strata_core.experts.policy import PolicyModel
from strata_core.kv.cache import SequenceCache
from strata_core.runtime.memory import NoRoomError
from support import sequences
from support.routing import position_errors, recorded_routing
from support.slots import check_slots, routed_experts
from support.tiny_models import reference_logits, write_model

LAYERS, EXPERTS, TOP_K, HIDDEN, WIDTH, TRAINED = 2, 20, 2, 64, 64, 4096
SHAPE = {"layers": LAYERS, "experts": EXPERTS, "top_k": TOP_K, "hidden": HIDDEN, "expert_width": WIDTH}
SHAPE |= {"heads": 2, "kv_heads": 1, "head_dim": 32, "types": {"": "F16"}}
PAGE_BYTES, KEPT_SLOTS = 8192, 8 * TOP_K
SLOT_BYTES = 3 * PAGE_BYTES
IDS = np.random.default_rng(0).integers(256, size=TRAINED).tolist()


def write(folder, architecture="qwen3moe", metadata=None, **changes):
    keys = {"{arch}.context_length": TRAINED} | (metadata or {})
    return write_model(folder / "m.gguf", architecture, **SHAPE | changes, metadata=keys)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="module")
def sliding(tmp_path_factory):
    """A gpt-oss, whose first layer has a window of 100. Its heads are of a size that matrix cores take."""
    rng, tensors = np.random.default_rng(0), {}
    shapes = {"attn_q.bias": 128, "attn_k.bias": 64, "attn_v.bias": 64, "attn_output.bias": HIDDEN}
    shapes |= {"attn_sinks.weight": 2, "ffn_gate_inp.bias": EXPERTS, "post_attention_norm.weight": HIDDEN}
    shapes |= {f"ffn_{part}_exps.bias": (EXPERTS, 128) for part in ("gate", "up")}
    shapes["ffn_down_exps.bias"] = EXPERTS, HIDDEN
    for layer in range(LAYERS):
        tensors |= {f"blk.{layer}.{name}": rng.random(shape, np.float32) for name, shape in shapes.items()}
        tensors |= {f"blk.{layer}.{name}_norm.weight": None for name in ("attn_q", "attn_k", "ffn")}
    window = {"{arch}.attention.sliding_window": 100}
    return write(
        tmp_path_factory.mktemp("model"), "gpt-oss", window, head_dim=64, expert_width=128, extra_tensors=tensors
    )


@pytest.fixture
def load(backend_name, monkeypatch):
    """Loads a model on a device that can spare this many slots' worth for the expert cache and the KV cache."""
    monkeypatch.setattr(context_plan, "USUAL_CONTEXT", 128)
    monkeypatch.setattr(page_supply, "_BLOCK_BYTES", 2 * PAGE_BYTES)
    monkeypatch.setattr(memory_plan._CachePlanner, "_reads_in_place", lambda _: False)

    def load(path, slots=1e4, prefill=96, **options):
        def spare(backend, placement):
            return int(slots * SLOT_BYTES) - backend.memory.taken()["expert cache"] + paged(backend, placement)

        def paged(backend, placement):  # which the plan takes off again, once the cache is made
            return placement.paged_bytes * bool(backend.memory.taken()["expert cache"])

        with monkeypatch.context() as patch:
            patch.setattr(memory_plan, "_spare_bytes", spare)
            return strata.load(path, backend_name, prefill=prefill, **options)

    return load


def answer(model, prompt, count=3):
    """Returns the logits after a prompt, and after each of some more tokens."""
    return sequences.answer(model, prompt, IDS[:count])


def pools(model):
    return list(dict.fromkeys(routed_experts(model).cache.pools.values()))


def lent(model):
    return sum(pool.lent for pool in pools(model))


def kv_bytes(model):
    return sum(size for purpose, size in engine_of(model).backend.memory.taken().items() if "keys and" in purpose)


@pytest.mark.parametrize(
    "options", [{}, {"kv": "int8"}, {"host_cache": 8}, {"prefill": 512}], ids=["f16", "int8", "disk", "streamed"]
)
def test_the_context_takes_slots_and_gives_them_back(load, path, settings, options):
    settings(PREFILL_STREAM_MIN=200)
    with load(path, **options) as roomy, load(path, 24, **options) as model:
        assert 700 < model.max_context < roomy.max_context == TRAINED and not lent(model) and not kv_bytes(model)
        full = model.max_context - 3
        for prompt, slots in (IDS[:190], range(2, 4)), (IDS[:full], [24 - KEPT_SLOTS]), (IDS[1:20], [1]):
            assert np.array_equal(answer(model, prompt), answer(roomy, prompt))
            assert lent(model) in slots
            check_slots(model)
        answer(model, IDS[2:60], 4)
        assert np.sum(check_slots(model) >= 0) > KEPT_SLOTS + 2 and not kv_bytes(model)


@pytest.mark.parametrize("seed", range(3))
def test_no_history_changes_a_result(load, tmp_path, settings, monkeypatch, seed):
    """The layers' experts differ in size, so there are two pools."""
    rng, path = np.random.default_rng(seed), write(tmp_path, experts=32, types={"": "F16", "1.ffn_down": "F32"})
    settings(PREFILL_STREAM_MIN=64, PROMPT_WAVE=1 + seed, CACHE_POLICY="lru" if seed == 1 else "forecast")

    def interrupted(executor, program, *sizes, run=Executor.run, **options):
        with executor.experts.cache.changing():
            run(executor, program, *sizes, **options)
            raise KeyboardInterrupt

    with load(path) as roomy, load(path, (46, 50, 77)[seed]) as model:
        assert len(pools(model)) == 2
        for _ in range(12):
            shared, length = np.sort(rng.integers(1, min(model.max_context - 70, 900), size=2))
            prompt, count = IDS[:shared] + rng.integers(256, size=length - shared).tolist(), rng.choice([0, 3, 70])
            if rng.random() < 0.3:
                with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
                    patch.setattr(Executor, "run", interrupted)
                    answer(model, prompt)
            assert np.array_equal(answer(model, prompt, count), answer(roomy, prompt, count))
            if count:
                check_slots(model)


def test_sequences_that_outgrow_the_slots_are_set_aside(load, path):
    """Any two fit at first, and none fits beside another at the end."""
    prompts, sampling = [IDS[first:][:310] for first in (0, 1, 2)], Sampling(temperature=1, seed=1)
    with load(path) as roomy, load(path, 24) as model:
        alone = [list(engine_of(roomy).continuation(prompt, 90, sampling, frozenset())) for prompt in prompts]
        together = zip(*(engine_of(model).continuation(p, 90, sampling, frozenset()) for p in prompts), strict=True)
        steps, loans = zip(*((tokens, lent(model)) for tokens in together), strict=True)
        assert np.array_equal(np.transpose(steps), alone) and max(loans) >= 7
        list(engine_of(model).continuation(IDS[9:20], 4, sampling, frozenset()))
        assert lent(model) == 1
        check_slots(model)


def test_the_lookup_follows_its_model_as_slots_are_lent(load, path, tmp_path):
    policy, tables = PolicyModel(LAYERS, EXPERTS, 20), []
    with load(path, 20, expert_profile=tmp_path / "profile") as model:
        for position in range(260):
            sequence = engine_of(model).emptied() if position == 200 else engine_of(model).sequence
            sequence.decode([IDS[position]])
            tables.append((pools(model)[0].is_lent.copy(), check_slots(model) if position % 8 == 0 else None))
        evictions = model.stats.evictions
    for (is_lent, table), routing in zip(tables, recorded_routing(tmp_path / "profile").swapaxes(0, 1), strict=True):
        policy.set_lent(is_lent)
        for layer, ids in enumerate(routing):
            policy.visit(layer, ids[None])
        assert table is None or np.array_equal(table, policy.slot_of)
    assert [tables[position][0].sum() for position in (0, 199, 200)] == [1, 3, 1] and evictions == policy.evictions


def test_a_cache_of_every_expert_is_fixed_while_free_memory_holds_the_context(load, path):
    with load(path) as roomy, load(path, LAYERS * EXPERTS + 4) as model:
        for prompt, is_fixed in (IDS[:380], True), (IDS[:700], False), (IDS[:100], True), (IDS[1:500], False):
            assert np.array_equal(answer(model, prompt), answer(roomy, prompt))
            assert routed_experts(model).cache.is_fixed == is_fixed == (not lent(model))
            assert np.all(check_slots(model) >= 0) == is_fixed
        assert routed_experts(roomy).cache.is_fixed


def test_the_cpu_takes_its_share_once_a_full_cache_has_lent_slots(load, path, backend, settings):
    if not backend.offers(ops.OffloadSubmit):
        pytest.skip("only a GPU has a share to give")
    with load(path) as roomy:
        short, long = answer(roomy, IDS[:50]), answer(roomy, IDS[:500], 20)
    settings(CPU_SHARE=0.5)
    with load(path, LAYERS * EXPERTS + 1, max_context=600) as model:
        assert routed_experts(model).offload and np.array_equal(answer(model, IDS[:50]), short)
        assert np.median(position_errors(answer(model, IDS[:500], 20), long)) < 0.02 and lent(model)
        check_slots(model)


@pytest.mark.parametrize("cache", [8, "auto"], ids=["a named cache", "slots smaller than a page"])
def test_pages_come_from_free_memory_and_go_back(load, tmp_path, cache):
    path = write(tmp_path, expert_width=32)
    with load(path) as roomy, load(path, 30, expert_cache=cache) as model:
        for prompt, tokens in (IDS[:20], 128), (IDS[:600], 640), (IDS[1:20], 128):
            engine_of(model).emptied()
            assert np.array_equal(answer(model, prompt), answer(roomy, prompt))
            assert kv_bytes(model) == LAYERS * PAGE_BYTES * tokens // ops.PAGE_TOKENS and not lent(model)


def test_a_context_that_cannot_fit_is_refused_and_nothing_is_lost(load, path):
    with load(path, 20) as model:
        expected = answer(model, IDS[:100])
        with pytest.raises(strata.StrataError, match="overflow the context of 384: free some memory"):
            engine_of(model).continuation(IDS[:385], 1, Sampling(), frozenset())
        assert engine_of(model).sequence.reusable(IDS[:101]) == 100
        assert np.array_equal(answer(model, IDS[:100]), expected)
    with pytest.raises(strata.StrataError, match="max_context must be auto or an integer"):
        load(path, max_context="long")


@pytest.mark.parametrize("cache", [8, "auto"])
def test_memory_that_another_program_took_is_borrowed_instead_or_refused(load, path, monkeypatch, cache):
    def refuse(*_):
        raise NoRoomError

    with load(path) as roomy, load(path, expert_cache=cache) as model, load(path, 44, expert_cache=cache) as tight:
        sequence = engine_of(model).sequence
        sequence.prefill(IDS[:128])
        with monkeypatch.context() as patch:
            for opened in model, tight:
                patch.setattr(engine_of(opened).backend.memory, "allocate", refuse)
            if cache == "auto":
                assert np.array_equal(answer(tight, IDS[:200]), answer(roomy, IDS[:200])) and lent(tight)
            else:
                with pytest.raises(strata.StrataError, match=r"no room for 16.00 KiB more of KV cache, for 129 tokens"):
                    sequence.decode(IDS[:1])
        assert np.array_equal(sequence.decode(IDS[:1])[0], answer(roomy, IDS[:128], 1)[1])


@contextmanager
def interrupting(line):
    """Raises KeyboardInterrupt at this line of those that Pager.cover runs, in the engine and the cache."""
    left, depth, usual = line, 0, sys.gettrace()

    def trace(frame, event, _):
        nonlocal left, depth
        if frame.f_code is Pager.cover.__code__:
            depth += (event == "call") - (event == "return")
        if not depth or not any(
            f"strata_core/{part}/" in frame.f_code.co_filename for part in ("engine", "kv", "experts")
        ):
            return None
        left -= event == "line"
        if left < 0:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        yield
    finally:
        sys.settrace(usual)


def test_an_interruption_while_pages_move_loses_none(load, path, backend_name):
    if backend_name != "cpu":
        pytest.skip("it takes over a thousand prefills, and tests only the host")
    with load(path) as roomy, load(path, LAYERS * EXPERTS + 2, prefill=512) as model:
        short, long = answer(roomy, IDS[1:20], 1), answer(roomy, IDS[:300], 1)
        for line in range(10_000):
            try:
                with interrupting(line):
                    answer(model, IDS[:300], 0), answer(model, IDS[1:20], 0)
                break
            except KeyboardInterrupt:
                assert np.array_equal(answer(model, IDS[:300], 1), long)
                assert np.array_equal(answer(model, IDS[1:20], 1), short)
                assert routed_experts(model).cache.is_fixed
        assert 100 < line < 2000


def test_a_sliding_window_keeps_few_pages_and_the_end_of_the_prompt(load, sliding, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(SequenceCache, "_layout", lambda cache, _, usual=SequenceCache._layout: usual(cache, 0))
        whole = load(sliding, expert_cache=8)
    with whole, load(sliding, expert_cache=8) as model:
        turns = (IDS[:900], 0, 400), (IDS[:895] + IDS[:50], 895, 3), (IDS[:700], 699, 3), (IDS[:200] + IDS[:9], 0, 3)
        for prompt, reused, count in turns:
            assert engine_of(model).sequence.reusable(prompt) == reused
            assert np.array_equal(answer(model, prompt, count), answer(whole, prompt, count))
        engine_of(model).emptied(), engine_of(whole).emptied()
        assert np.array_equal(answer(model, IDS[:2000]), answer(whole, IDS[:2000]))
        assert kv_bytes(model) < 0.7 * kv_bytes(whole)


def test_rejected_drafts_and_turns_leave_a_sliding_window_right(load, sliding):
    prompt = IDS[:40] * 6

    def generation(model, prompt):
        return engine_of(model).continuation(prompt, 200, Sampling(temperature=0.3, seed=1), frozenset())

    with load(sliding) as plain, load(sliding, 48, draft="lookup") as model:
        resumed = generation(model, prompt)
        start = [next(resumed) for _ in range(150)]
        model.logits(IDS[1:300])
        assert [*start, *resumed] == list(generation(plain, prompt))
        assert engine_of(model).scheduler.drafted > engine_of(model).scheduler.accepted and lent(model)


def test_far_positions_are_rotated_by_the_sum_of_two_angles(load, path):
    ids = IDS[: 2 * ops.ROPE_POSITIONS + 40]
    with load(path, prefill=512) as model, load(path, max_context=100) as short:
        logits, expected = model.logits(ids), reference_logits(path, ids)
        assert np.array_equal(logits[:100], short.logits(ids[:100]))
        assert engine_of(model).backend.memory.taken()["rotations"] == (ops.ROPE_POSITIONS + 4) * 32 * 4
    errors = position_errors(logits, expected)
    assert max(map(np.median, np.split(errors, [ops.ROPE_POSITIONS, 2 * ops.ROPE_POSITIONS]))) < 2e-3

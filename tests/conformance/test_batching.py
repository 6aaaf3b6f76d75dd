"""Requests that share a model, against each one run alone."""

import threading
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest

from strata_core.engine import context_plan, host_pages, page_supply, scheduler, tracing
from strata_core.engine.engine import Engine
from strata_core.engine.executor import Executor, LostStepError
from strata_core.engine.logits import Logits
from strata_core.engine.pipeline import Pipeline
from strata_core.engine.request import parse_request
from strata_core.engine.runner import ModelRunner
from strata_core.engine.sampler import Sampler, Sampling
from strata_core.engine.sequence import Sequence
from strata_core.experts.profiles.history import History
from strata_core.models.architectures import read_network
from strata_core.runtime.registry import open_backend
from strata_core.util.errors import StrataError
from strata_core.weights.gguf_file import ModelFile
from support.oracles import converted_models

NAMES = ["qwen3moe", "gpt-oss", "qwen35moe", "mtp"]
WINDOWED = ["gemma4", "inkling2_loop", "deepseek4", "glm-flash"]  # with unusual pages, or also with recurrent states
CONTEXT, SEPARATOR = 400, 199
IDS = np.random.default_rng(0).integers(SEPARATOR, size=4 * CONTEXT).tolist()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return converted_models(tmp_path_factory)


@pytest.fixture
def load(folder, monkeypatch):
    """Loads an engine whose sequences share the pages of this many full `contexts`."""
    monkeypatch.setattr(page_supply, "_BLOCK_BYTES", 1)
    monkeypatch.setattr(host_pages, "_BLOCK_BYTES", 1 << 18)
    monkeypatch.setattr(tracing, "logits_for", Logits)  # a Witness sees only what the host samples

    def load(name, backend="cpu", draft="off", contexts=8, stages=1, **options):
        def plan(*arguments, usual=context_plan.ContextPlanner.plan):
            planned = usual(*arguments)
            pages = min(planned.own_pages, contexts * planned.pages)
            return replace(planned, own_pages=pages, shared_pages=pages)

        with monkeypatch.context() as patch, ModelFile(folder / f"{name}-F32.gguf") as file:
            patch.setattr(context_plan.ContextPlanner, "plan", plan)
            request = replace(parse_request(prefill=64), **options)
            last, *earlier = (open_backend(backend) for _ in range(stages))
            return Engine(last, read_network(file, draft), request, CONTEXT, History(), draft, earlier)

    return load


@pytest.fixture
def steps(monkeypatch):
    """Collects whether each step is a prefill, and its number of tokens for each sequence."""
    seen, forward = [], ModelRunner.forward

    def recorded(runner, sequences, is_prefill, logit_rows):
        seen.append((is_prefill, [len(sequence.ids) - sequence.length for sequence in sequences]))
        return forward(runner, sequences, is_prefill, logit_rows)

    monkeypatch.setattr(ModelRunner, "forward", recorded)
    return seen


class Witness(Sampler):
    """Keeps the logits that each token was drawn from."""

    def __init__(self, seed):
        super().__init__(Sampling(temperature=1, seed=seed))
        self.logits = []

    def pick(self, logits, history):
        self.logits.append(logits.copy())
        return super().pick(logits, history)


def submit(engine, prompt, count, seed=0, waits=True, is_exact=True):
    request = engine.request(prompt, count, sampler := Witness(seed), frozenset(), is_exact, {SEPARATOR})
    return SimpleNamespace(request=request, logits=sampler.logits, tokens=engine.tokens(request, waits))


def alone(engine, prompt, count, seed=0):
    engine.emptied()
    job = submit(engine, prompt, count, seed)
    return [token for token, _ in job.tokens], job.logits


def serve(engine, jobs):
    """Runs jobs that do not wait, as the server does, and returns their numbers in the order of their ends."""
    ended = []
    while len(ended) < len(jobs):
        ended += [number for number, job in enumerate(jobs) if None not in job.tokens and number not in ended]
        engine.step()
    return ended


def check_pages(engine):
    """Every page is either free or in one block, whose count of users is right."""
    pager = engine.runner.pager
    pager.recover()  # a stage's failure may come to light in the middle of a change
    users = Counter(block for sequence in pager.prefixes.sequences for block in sequence.blocks())
    held = defaultdict(list)
    for block, count in users.items():
        assert block.users == count
        held[block.allocator] += block.pages.tolist()
    for allocator in (each for stage in pager._stages for each in (stage.device, stage.ram)):
        assert sorted(held[allocator]) == np.flatnonzero(~allocator._is_free[: allocator.count]).tolist()
        assert allocator.free == allocator.count - len(held[allocator])


def check_mixed_steps(engine):
    """Three sequences share a prompt's start, decode in uneven segments, and have some of those tokens rejected."""
    prompts = IDS[:70], IDS[:66] + IDS[200:205], IDS[300:303]
    plan = [(1, 0), (1, 0), (1, 0)], [(4, 2), (1, 0), (3, 0)], [(1, 0), (5, 4), (2, 1)], [(2, 0), (2, 0), (2, 0)]

    def run(numbers):
        engine.emptied()
        sequences, logits = {number: Sequence(engine.runner) for number in numbers}, defaultdict(list)
        for number, sequence in sequences.items():
            sequence.start(prompts[number])
            while sequence.length < len(prompts[number]):
                sequence.read_prompt(prompts[number])
        for sizes in plan:
            batch = {sequence: IDS[sequence.length + n :][: sizes[n][0]] for n, sequence in sequences.items()}
            Sequence.decode_batch(batch)
            rows = iter(engine.runner.logits.read(sum(map(len, batch.values()))).copy())
            for number in numbers:
                logits[number] += [next(rows) for _ in range(sizes[number][0])]
            Sequence.reject(batch, [sizes[number][1] for number in numbers])
        return logits

    for number, logits in run([2, 0, 1]).items():
        assert np.array_equal(logits, run([number])[number])


@pytest.mark.parametrize("name", [*NAMES[1:], "inkling2_loop", "deepseek4"])
def test_a_token_in_a_mixed_step_gets_the_bits_that_it_gets_alone(load, backend_name, name):
    with load(name, backend_name, "mtp" if name == "mtp" else "lookup") as engine:
        check_mixed_steps(engine)


@pytest.mark.parametrize("name", ["gpt-oss", "mtp"])
def test_a_mixed_step_on_tiles(tiles, load, backend_name, name):
    with load(name, backend_name, "lookup") as engine:
        check_mixed_steps(engine)


def test_a_conversation_comes_back_from_ram(load, backend_name):
    first, second = IDS[:330], IDS[CONTEXT:][:330]
    with load("qwen35moe", backend_name, contexts=1) as engine:
        _, expected = alone(engine, first, 2)
        list(submit(engine, second, 2).tokens)
        assert engine.backend.memory.taken(pinned=True)["conversation cache"]
        list((job := submit(engine, first, 2)).tokens)
        assert job.request.reused >= 320 and np.array_equal(job.logits, expected)


@pytest.mark.parametrize(
    ("name", "seed", "stages"),
    [
        *product(NAMES, range(6), [1]),
        *product(WINDOWED, (1, 2), [1]),
        *product(NAMES[1:], (0, 3), [2]),
        ("mtp", 2, 3),
        ("inkling2_loop", 1, 3),
    ],
)
def test_arrivals_cancellations_and_shortages_change_no_bit(load, monkeypatch, settings, name, seed, stages):
    rng, prompts, jobs = np.random.default_rng([seed, (NAMES + WINDOWED).index(name)]), [IDS[:150]], []
    draft = ("off", "mtp" if name == "mtp" else "lookup")[seed % 2]
    options = {"contexts": (1, 2, 1)[seed % 3], "parallel": (8, 3, 2, 1, 4, 8)[seed]}
    options["conversation_bytes"] = (1 << 30, 1 << 30, 1 << 20, 1 << 30, 0, 1 << 30)[seed]
    settings(DRAFT_CONFIDENCE=0)
    monkeypatch.setattr(scheduler, "_TURN_TOKENS", 5)
    monkeypatch.setattr(Executor, "is_asynchronous", seed != 2)  # so steps are launched ahead, as on a GPU

    def faulty(executor, *arguments, run=Executor.run, **named):
        run(executor, *arguments, **named)
        if rng.random() < 0.02:
            raise (KeyboardInterrupt, LostStepError)[rng.integers(2)]

    with load(name) as plain, load(name, draft=draft, stages=stages, **options) as engine:
        for number in range(14):
            shared = prompts[rng.integers(len(prompts))][: rng.integers(300)]
            own = rng.integers(SEPARATOR + 1, size=rng.integers(1, 70)).tolist()
            prompts.append(shared + own)
            jobs.append(submit(engine, prompts[-1], count := int(rng.integers(1, 30)), number, waits=False))
            jobs[-1].expected, jobs[-1].got = alone(plain, prompts[-1], count, number), []
        if draft == "lookup":  # random text never repeats itself
            for job in jobs:
                text = job.request.prompt + job.expected[0]
                job.request.drafter.draft = lambda most, text=text, history=job.request.history: [
                    token if rng.random() < 0.7 else 0 for token in text[len(history) :][:most]
                ]
        if seed == 5:
            monkeypatch.setattr(engine.backend.memory, "_host_room", engine.backend.memory._left_to_the_system + 2**19)
        monkeypatch.setattr(Executor, "run", faulty)
        waiting, active = list(jobs), []
        while waiting or active:
            if waiting and rng.random() < 0.3:
                active.append(waiting.pop(0))
            for job in [job for job in active if rng.random() < 0.8]:  # the others' readers have paused
                job.got += [token for token, _ in iter(lambda job=job: next(job.tokens, None), None)]
                if len(job.got) == len(job.expected[0]) or rng.random() < 0.005:
                    job.tokens.close()
                    active.remove(job)
            try:
                engine.step()
            except KeyboardInterrupt:
                continue
            check_pages(engine)
        for job in jobs:
            tokens, logits = job.expected
            assert job.got == tokens[: len(job.got)] and np.array_equal(job.logits, logits[: len(job.logits)])
        engine.step()
        assert not engine.runner.pager.prefixes.running()


def test_requests_share_steps_and_a_common_prompt(load, steps):
    with load("qwen3moe") as engine:
        serve(engine, [submit(engine, [*IDS[:128], number], 4, waits=False) for number in range(3)])
    assert steps == [*((True, [size]) for size in (64, 64, 1, 1, 1)), *[(False, [1, 1, 1])] * 3]


def test_a_long_prefill_stops_another_answer_for_one_chunk_at_a_time(load, steps, monkeypatch):
    monkeypatch.setattr(scheduler, "monotonic", lambda: 1 + sum(3 if is_prefill else 1 for is_prefill, _ in steps))
    with load("qwen3moe") as engine:
        serve(engine, [submit(engine, IDS[:200], 1, waits=False), submit(engine, IDS[500:505], 12, waits=False)])
    assert "".join("dP"[is_prefill] for is_prefill, _ in steps) == "PPdddPdddPdddPdd"


def test_stages_give_an_answer_the_time_of_a_chunk_that_they_only_queued(load, monkeypatch):
    steps, forward, drain, clock = [], Pipeline.forward, Pipeline.drain, SimpleNamespace(now=1, queued=0)

    def timed(runner, sequences, is_prefill, logit_rows):
        steps.append("dP"[is_prefill])
        clock.queued += 3 if is_prefill else 1
        forward(runner, sequences, is_prefill, logit_rows)

    def waited(runner):  # the time of a step passes only for whoever waits for it
        clock.now, clock.queued = clock.now + clock.queued, 0
        drain(runner)

    monkeypatch.setattr(Pipeline, "forward", timed)
    monkeypatch.setattr(Pipeline, "drain", waited)
    monkeypatch.setattr(scheduler, "monotonic", lambda: clock.now)
    with load("qwen3moe", stages=2) as engine:
        serve(engine, [submit(engine, IDS[:200], 1, waits=False), submit(engine, IDS[500:505], 12, waits=False)])
    assert "".join(steps) == "PPdddPdddPdddPdd"


@pytest.mark.parametrize(("conversation_bytes", "order"), [(1 << 30, [1, 0]), (0, [0, 1])])
def test_requests_take_turns_if_ram_can_hold_them(load, monkeypatch, conversation_bytes, order):
    monkeypatch.setattr(scheduler, "_TURN_TOKENS", 5)
    with load("qwen3moe", parallel=1, conversation_bytes=conversation_bytes) as engine:
        assert serve(engine, [submit(engine, [1], 30, waits=False), submit(engine, [2], 3, waits=False)]) == order


def test_the_next_step_is_launched_ahead_of_every_token_but_the_first_and_the_last(load, steps, monkeypatch):
    monkeypatch.setattr(Executor, "is_asynchronous", True)
    with load("qwen35moe") as engine:
        assert [len(steps) for _ in submit(engine, IDS[:5], 4).tokens] == [1, 3, 4, 4]


def test_other_work_between_a_launch_and_its_sampling_changes_no_token(load, monkeypatch):
    with load("qwen35moe") as engine:
        (expected, _), got = alone(engine, IDS[:5], 6), []
        monkeypatch.setattr(Executor, "is_asynchronous", True)
        for token, _ in submit(engine, IDS[:5], 6).tokens:
            got.append(token)
            engine.logits(IDS[20:30])
        assert got == expected


@pytest.mark.parametrize("is_cancelled", [False, True])
def test_closing_waits_for_a_launched_step_before_any_stage_is_freed(load, monkeypatch, is_cancelled):
    def note(owner, name):
        usual = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: (events.append(name), usual(*given))[1])

    monkeypatch.setattr(Executor, "is_asynchronous", True)
    with load("qwen3moe", stages=2) as engine:
        next(tokens := submit(engine, IDS[:5], 6).tokens), next(tokens)
        events = []
        note(engine.backend, "synchronise")
        note(Engine, "_drop_attributes")  # which destroys the recorded graphs
        if is_cancelled:
            tokens.close()
            engine.step()
    assert events == ["synchronise", "_drop_attributes"]


@pytest.mark.parametrize("is_asynchronous", [False, True])
def test_a_paused_generator_stops_and_a_failure_ends_no_other(load, monkeypatch, is_asynchronous):
    def fail(*_):
        raise StrataError("a fault of its own")

    monkeypatch.setattr(Executor, "is_asynchronous", is_asynchronous)
    with load("qwen3moe") as engine:
        expected, _ = alone(engine, [3], 20)
        paused, failing, other = (submit(engine, [token], 20) for token in (1, 2, 3))
        next(paused.tokens), next(failing.tokens)
        failing.request._sampler.pick = fail
        assert [token for token, _ in other.tokens] == expected
        assert len(paused.logits) == (3 if is_asynchronous else 2)  # with the step that was launched ahead
        with pytest.raises(StrataError, match="of its own"):
            list(failing.tokens)


def test_threads_get_the_tokens_that_they_get_alone(load):
    with load("qwen35moe", parallel=3) as engine:
        expected, got = {n: alone(engine, IDS[: 20 * n], 40, n)[0] for n in range(1, 6)}, {}

        def generate(n):
            got[n] = [token for token, _ in submit(engine, IDS[: 20 * n], 40, n).tokens]

        threads = [threading.Thread(target=generate, args=[n]) for n in expected]
        for action in threading.Thread.start, threading.Thread.join:
            for thread in threads:
                action(thread)
    assert got == expected


@pytest.mark.parametrize(("name", "kept"), [("gpt-oss", 64), ("qwen35moe", 70)])
def test_a_checkpoint_follows_the_system_prompt(load, name, kept):
    system = [*IDS[:70], SEPARATOR]
    with load(name) as engine:
        _, expected = alone(engine, system + IDS[900:920], 2)
        alone(engine, system + IDS[500:825], 2)
        list((job := submit(engine, system + IDS[900:920], 2)).tokens)
        assert kept <= job.request.reused <= len(system) and np.array_equal(job.logits, expected)


@pytest.mark.parametrize("name", ["gpt-oss", "qwen35moe"])
def test_an_edit_in_a_long_history_resumes_near_it(load, name):
    history = [SEPARATOR if position % 70 == 69 else token for position, token in enumerate(IDS[:395])]
    edited = history[:280] + IDS[950:960]
    with load(name) as engine:
        _, expected = alone(engine, edited, 2)
        alone(engine, history, 2)
        list((job := submit(engine, edited, 2)).tokens)
        assert 256 <= job.request.reused <= 280 and np.array_equal(job.logits, expected)


def test_an_indexers_group_that_crosses_a_shared_pages_end_is_each_sequences_own(load, monkeypatch):
    def groups_of_five(file, key, length=None, usual=ModelFile.integers):
        return [0, 0, 5, 0] if "ratios" in key else usual(file, key, length)

    monkeypatch.setattr(ModelFile, "integers", groups_of_five)
    with load("qwen4exp") as engine:
        _, expected = alone(engine, IDS[:72], 30)
        engine.emptied()
        next((job := submit(engine, IDS[:72], 30)).tokens)
        list((other := submit(engine, IDS[:64] + IDS[500:510], 1)).tokens), list(job.tokens)
        assert other.request.reused == 64 and np.array_equal(job.logits, expected)


@pytest.mark.parametrize("name", NAMES[:3])
@pytest.mark.parametrize("is_allowed", [0, 1])
def test_only_a_request_that_allows_it_reuses_generated_tokens(load, settings, name, is_allowed):
    settings(REUSE_GENERATED=is_allowed)
    with load(name) as engine:
        first = submit(engine, IDS[:30], 20, is_exact=False)
        prompt = IDS[:30] + [token for token, _ in first.tokens] + IDS[:5]
        loose, exact = submit(engine, prompt, 1, is_exact=False), submit(engine, prompt, 1)
        list(loose.tokens), list(exact.tokens)
        assert loose.request.reused == (49 if is_allowed else 22 if name == "qwen35moe" else 30)
        assert np.array_equal(exact.logits, alone(engine, prompt, 1)[1])
        assert np.allclose(loose.logits, exact.logits, atol=1e-2)


@pytest.mark.parametrize("name", NAMES[:3])
@pytest.mark.parametrize("conversation_bytes", [0, 1 << 30])
def test_a_prompts_scores_outlast_other_requests(load, name, conversation_bytes):
    with load(name, contexts=1, parallel=1, conversation_bytes=conversation_bytes) as engine:
        expected, scores = [score for chunk in engine.prompt_scores(IDS[:150], 1) for score in chunk], []
        for chunk in engine.prompt_scores(IDS[:150], 1):
            scores += chunk
            list(submit(engine, IDS[500:850], 2).tokens)
        assert scores == expected and [score.token for score in scores] == IDS[:150]

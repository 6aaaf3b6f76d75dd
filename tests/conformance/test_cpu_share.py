"""The CPU computing misses beside a GPU, against float64 NumPy, the policy's model and the file."""

import os
import threading
import time
from functools import partial
from unittest import mock

import numpy as np
import pytest

import strata_core as strata
from strata_core import ops
from strata_core.api.model import engine_of
from strata_core.experts.offload import offload
from strata_core.experts.offload.policy import OffloadPolicy
from strata_core.experts.policy import PolicyModel
from strata_core.runtime.memory import Memory, NoRoomError
from strata_core.runtime.registry import load_plugin
from support.arena import relative_error
from support.expert_oracle import expert_sum
from support.routing import recorded_routing, reference_oracle
from support.slots import check_slots, routed_experts
from support.tiny_models import write_experts, write_model

EXPERTS, TOP_K, HIDDEN, SLOTS = 16, 4, 256, 17
TOLERANCE = 0.03  # as without a share


@pytest.fixture
def gpu(backend_name):
    if not any(found.operation is ops.OffloadSubmit for found in load_plugin(backend_name).implementations):
        pytest.skip("only a GPU has a share to give")
    return backend_name


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_experts(tmp_path_factory.mktemp("share") / "m.gguf", types={"": "Q8_0"})


def routed(rng, tokens):
    ids = np.array([rng.choice(EXPERTS, TOP_K, replace=False) for _ in range(tokens)])
    return rng.standard_normal((tokens, HIDDEN), np.float32), ids, rng.random(ids.shape, np.float32) + 0.5


def make_auto_share(monkeypatch):
    """Makes `auto` offload, whatever the device and its timings."""
    monkeypatch.setattr(offload, "_is_wanted", lambda *_: True)
    monkeypatch.setattr(OffloadPolicy, "pays", lambda *_: True)
    monkeypatch.setattr(OffloadPolicy, "decode_fraction", lambda *_: 0.5)
    monkeypatch.setattr(OffloadPolicy, "is_paused", False)


def host_share(opened):
    """Counts the experts that the CPU has computed in decode steps since the last call."""
    return routed_experts(opened).offload._worker.doorbell.take_totals()[0]


@pytest.mark.parametrize(
    ("share", "declined"), [(0.25, [0, 0, 0, 0, 1]), (0.45, [0, 0, 1, 1, 1]), (1, [0, 0, 1, 2, 3])]
)
def test_the_misses_of_least_score_go_to_the_cpu_and_cut_ones_are_finished(gpu, path, settings, share, declined):
    settings(CPU_SHARE=share)
    rng, model = np.random.default_rng(0), PolicyModel(2, EXPERTS, SLOTS)
    with strata.open_experts(path, gpu, SLOTS) as experts:
        for layer in [0, 1] * 5:
            call = routed(rng, 1)
            assert relative_error(experts(layer, *call), expert_sum(path, layer, *call)) < TOLERANCE
            misses = np.sum(model.slot_of[layer, call[1]] < 0)
            model.visit(layer, call[1], declined=declined[misses])
            assert np.array_equal(check_slots(experts), model.slot_of)
            taken = host_share(experts)
            assert declined[misses] <= taken <= share * misses + 0.2
            assert bool(taken) == bool(misses)
        assert (experts.stats.hits, experts.stats.misses) == (model.hits, model.misses)


@pytest.mark.parametrize("is_mapped", [1, 0])
@pytest.mark.parametrize("tokens", [4, 8, 21])
def test_decode_and_prefill_take_biases_and_unchosen_pairs(gpu, tmp_path, settings, tokens, is_mapped):
    settings(CPU_SHARE=0.55, REGISTER_MAPPING=is_mapped)
    rng, names = (
        np.random.default_rng(0),
        [f"blk.{n}.ffn_{part}_exps.bias" for n in (0, 1) for part in ("gate", "up", "down")],
    )
    biases = {name: rng.standard_normal((EXPERTS, HIDDEN), np.float32) for name in names}
    path = write_experts(tmp_path / "m.gguf", "gpt-oss", types={"": "Q8_0"}, extra_tensors=biases)
    with strata.open_experts(path, gpu, SLOTS) as experts:
        for layer in (0, 1, 0):
            x, ids, weights = routed(rng, tokens)
            ids[1, 2] = -1
            y, expected = experts(layer, x, ids, weights), expert_sum(path, layer, x, ids, weights, "OPENAI_SWIGLU", 7)
            assert relative_error(y, expected) < TOLERANCE
        check_slots(experts)


@pytest.mark.parametrize(("share", "is_mapped"), [("0.5", 1), ("auto", 1), ("auto", 0)])
def test_a_whole_model_agrees_with_itself_unshared(gpu, tmp_path, settings, monkeypatch, share, is_mapped):
    settings(REGISTER_MAPPING=is_mapped)
    path, ids, logits = write_model(tmp_path / "m.gguf"), list(range(3, 40)), {}

    def decoded(model):
        context = engine_of(model).emptied()
        return [context.prefill(ids[:25]).copy(), *(context.decode([i]).copy() for i in ids[25:])]

    for setting in ("0", share):
        settings(CPU_SHARE=setting)
        with strata.load(path, gpu, "30%") as model:
            logits[setting] = decoded(model)
            check_slots(model)
        make_auto_share(monkeypatch)
    assert not np.array_equal(logits[share], logits["0"])
    assert np.median(list(map(relative_error, logits[share], logits["0"]))) < 0.02

    # In a run of its own, since recording the routing brings the host into each step.
    with strata.load(path, gpu, "30%", expert_profile=tmp_path / "profile") as model:
        shared = np.vstack(decoded(model))
    reference_oracle(path, ids, recorded_routing(tmp_path / "profile")).check(shared, median=0.05, worst=0.07, first=24)


def test_auto_is_told_each_steps_own_misses(gpu, tmp_path, settings, monkeypatch):
    settings(CPU_SHARE="auto")
    make_auto_share(monkeypatch)
    totals = []
    with (
        strata.load(write_model(tmp_path / "m.gguf"), gpu, "30%", 64) as model,
        mock.patch.object(OffloadPolicy, "saw_decode", autospec=True) as steps,
    ):
        for token in range(12):
            engine_of(model).sequence.decode([token])
            totals.append(model.stats.misses)
    _, _, layers, misses, cpu_experts, _ = zip(*(call.args for call in steps.call_args_list), strict=True)
    assert list(misses) == np.diff([0, *totals]).tolist()
    assert set(layers) == {2} and len(set(misses)) > 1 and any(cpu_experts)


@pytest.mark.parametrize(
    ("share", "declined"), [(0.01, [0, 0, 0, 0, 0]), (0.45, [0, 0, 1, 1, 2]), (1, [0, 0, 1, 2, 3])]
)
def test_on_the_ring_the_cpu_computes_some_misses_and_stages_the_others(gpu, path, settings, share, declined):
    settings(CPU_SHARE=share, REGISTER_MAPPING=0)
    rng, model = np.random.default_rng(0), PolicyModel(2, EXPERTS, SLOTS)
    with strata.open_experts(path, gpu, SLOTS) as experts:
        for layer in [0, 1] * 5:
            call = routed(rng, 1)
            assert relative_error(experts(layer, *call), expert_sum(path, layer, *call)) < TOLERANCE
            misses = np.sum(model.slot_of[layer, call[1]] < 0)
            model.visit(layer, call[1], declined=declined[misses])
            assert np.array_equal(check_slots(experts), model.slot_of)
            assert host_share(experts) == declined[misses]
        assert [step.segments for step in experts._executor.commands.recorded.values()] == [1, 1]


def test_misses_that_the_ring_has_no_room_for_go_to_the_cpu(gpu, path, settings):
    settings(CPU_SHARE=0.01, REGISTER_MAPPING=0, RING_MIB=1)  # which stages three experts
    call = routed(np.random.default_rng(0), 4)
    with strata.open_experts(path, gpu, SLOTS) as experts:
        assert relative_error(experts(0, *call), expert_sum(path, 0, *call)) < TOLERANCE
        assert np.count_nonzero(check_slots(experts) >= 0) == 3
        assert host_share(experts) == len(np.unique(call[1])) - 3


def test_a_refused_mapping_is_copied_and_keeps_the_share_and_one_graph(gpu, path, settings, monkeypatch):
    settings(CPU_SHARE=0.5)
    calls = [(layer, *routed(np.random.default_rng(layer), tokens)) for tokens in (1, 4, 21) for layer in (0, 1)]
    with strata.open_experts(path, gpu, SLOTS) as experts:
        pinned = experts._backend.memory.taken(pinned=True)
        usual = [experts(*call) for call in calls]
    monkeypatch.setattr(Memory, "_register", lambda *_: 0)
    with strata.open_experts(path, gpu, SLOTS) as experts:
        assert experts._backend.memory.taken(pinned=True)["a copy of the experts"] > pinned["a copy of the experts"]
        assert all(np.array_equal(experts(*call), y) for call, y in zip(calls, usual, strict=True))
        assert {step.segments for step in experts._executor.commands.recorded.values()} == {1}
        assert host_share(experts)
        check_slots(experts)


def test_without_pinned_memory_for_it_there_is_no_share(gpu, path, settings, monkeypatch, caplog):
    settings(CPU_SHARE=0.5)
    allocate, call = Memory.allocate, routed(np.random.default_rng(0), 2)

    def sparing(memory, nbytes, purpose, pinned=False):
        if purpose == "the CPU's share" and nbytes > 1 << 18:
            raise NoRoomError("no room")
        return allocate(memory, nbytes, purpose, pinned)

    monkeypatch.setattr(Memory, "allocate", sparing)
    with strata.open_experts(path, gpu, SLOTS) as experts:
        assert relative_error(experts(0, *call), expert_sum(path, 0, *call)) < TOLERANCE
        assert "the CPU's share" not in experts._backend.memory.taken(pinned=True)
    assert "takes no share: no room" in caplog.text


class Deaf:
    """A doorbell whose thread never starts."""

    def __init__(self, doorbell):
        self._doorbell = doorbell

    def attend(self):
        pass

    def __getattr__(self, name):
        return getattr(self._doorbell, name)


@pytest.mark.parametrize("is_mapped", [1, 0])
def test_a_stalled_host_costs_one_wait_and_the_step_is_run_again_without_it(gpu, path, settings, is_mapped):
    settings(CPU_SHARE=0.5, REGISTER_MAPPING=is_mapped)
    rng = np.random.default_rng(0)
    with strata.open_experts(path, gpu, SLOTS) as experts:
        share = routed_experts(experts).offload
        host, timeout, share._timeout = share._worker, share._timeout, 1 << 18
        doorbell, host.doorbell, call = host.doorbell, Deaf(host.doorbell), routed(rng, 2)
        assert relative_error(experts(0, *call), expert_sum(path, 0, *call)) < TOLERANCE
        assert host.bell[ops.Bell.TIMED_OUT]
        unrepeatable = partial(experts._executor.run, can_repeat=False)
        with (
            mock.patch.object(experts._executor, "run", unrepeatable),
            pytest.raises(strata.StrataError, match="stalled"),
        ):
            experts(1, *call)
        host.doorbell, share._timeout, call = doorbell, timeout, routed(rng, 3)
        assert relative_error(experts(1, *call), expert_sum(path, 1, *call)) < TOLERANCE
        assert host_share(experts)
        check_slots(experts)


class Late(Deaf):
    """Its thread starts once the device has tired of it."""

    def __init__(self, doorbell, bell):
        super().__init__(doorbell)
        self._bell = bell

    def attend(self):
        self._doorbell.stop()
        self._waker = threading.Thread(target=self._attend_late)
        self._waker.start()

    def rest(self):
        self._waker.join()
        self._doorbell.rest()

    def _attend_late(self):
        deadline = time.monotonic() + 10
        while not self._bell[ops.Bell.WAS_LATE] and time.monotonic() < deadline:
            time.sleep(0.001)
        self._doorbell.attend()


def test_a_late_answer_ends_the_share_of_its_step_alone(gpu, tmp_path, settings, monkeypatch):
    settings(CPU_SHARE="auto")
    make_auto_share(monkeypatch)
    monkeypatch.setattr(offload, "_TIMEOUT", {"gpu": 1 << 24, "processor": 1 << 30})
    monkeypatch.setattr(offload, "_LATE", 2**-14)
    with strata.load(write_model(tmp_path / "m.gguf", layers=3), gpu, 5, 64) as model:
        context, host = engine_of(model).sequence, routed_experts(model).offload._worker
        for token in range(8):
            context.decode([token])
        host.doorbell = Late(host.doorbell, host.bell)
        for token in range(8, 10):
            before = int(host.bell[ops.Bell.RUNG])
            context.decode([token])
            assert host.bell[ops.Bell.RUNG] == before + 1
            assert not host.bell[ops.Bell.TIMED_OUT]


@pytest.mark.parametrize("is_mapped", [1, 0])
def test_two_late_answers_pause_offloading(gpu, path, settings, monkeypatch, is_mapped):
    settings(CPU_SHARE="auto", REGISTER_MAPPING=is_mapped)
    monkeypatch.setattr(offload, "_is_wanted", lambda *_: True)
    monkeypatch.setattr(OffloadPolicy, "pays", lambda *_: True)
    monkeypatch.setattr(offload, "_TIMEOUT", {"gpu": 1 << 24, "processor": 1 << 30})
    monkeypatch.setattr(offload, "_LATE", 2**-14)
    monkeypatch.setattr("strata_core.experts.offload.policy.monotonic", lambda: 1)
    rng = np.random.default_rng(0)
    with strata.open_experts(path, gpu, SLOTS) as experts:
        worker = routed_experts(experts).offload._worker
        worker.doorbell = Late(worker.doorbell, worker.bell)
        for layer in (0, 1, 0):
            call = routed(rng, 1)
            assert relative_error(experts(layer, *call), expert_sum(path, layer, *call)) < TOLERANCE
        assert worker.bell[ops.Bell.RUNG] == 2


def test_an_interrupted_prefill_leaves_no_offload_job_behind(gpu, tmp_path, settings, monkeypatch):
    settings(CPU_SHARE=0.5)
    ids = list(range(3, 30))

    def interrupt(*_):
        raise KeyboardInterrupt

    with strata.load(write_model(tmp_path / "m.gguf"), gpu, "30%") as model:
        expected = model.logits(ids)
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(offload.CpuOffload, "wait", interrupt)
            model.logits(ids)
        assert np.array_equal(model.logits(ids), expected)  # both from an empty cache


def test_prefetches_keep_no_expert_out_of_an_empty_slot(gpu, tmp_path, settings):
    """What the CPU computes is not kept, and so is the likeliest prefetch for the next prompt."""
    path, residents = write_model(tmp_path / "m.gguf", layers=3, hidden=64, expert_width=64, heads=2), []
    for mib in (0, 1):
        settings(CPU_SHARE=0.5, PROMPT_GUESS_MIB=mib)
        with strata.load(path, gpu, 47, 64) as model:
            for _ in range(5):
                model.logits([3, 4])
            residents.append(np.count_nonzero(check_slots(model) >= 0))
    assert residents[0] == residents[1] > 3 * TOP_K


def running(threads):
    states = (open(f"/proc/self/task/{thread}/stat").read().rpartition(")")[2].split()[0] for thread in threads)  # noqa: PTH123, SIM115
    return sum(state == "R" for state in states)


def test_workers_sleep_when_idle_and_end_at_close(gpu, path, settings):
    rng = np.random.default_rng(0)
    with strata.open_experts(path, gpu, SLOTS) as experts:  # the driver's own threads start here
        experts(0, *routed(rng, 4))
    before = set(os.listdir("/proc/self/task"))  # noqa: PTH208
    settings(CPU_SHARE=1, THREADS=2)
    with strata.open_experts(path, gpu, SLOTS) as experts:
        experts(0, *routed(rng, 4))
        workers, deadline = set(os.listdir("/proc/self/task")) - before, time.monotonic() + 30  # noqa: PTH208
        assert len(workers) >= 2
        while running(workers):
            assert time.monotonic() < deadline
    assert not workers & set(os.listdir("/proc/self/task"))  # noqa: PTH208


def test_the_cpu_applies_the_experts_scales(gpu, tmp_path, settings):
    settings(CPU_SHARE=1)
    rng, parts = np.random.default_rng(0), ("gate", "up", "down")
    scales = {f"blk.0.ffn_{part}_exps.scale": rng.uniform(0.3, 3, EXPERTS).astype(np.float32) for part in parts}
    path, call = write_experts(tmp_path / "m.gguf", extra_tensors=scales), routed(rng, 1)
    with strata.open_experts(path, gpu, SLOTS) as experts:
        assert relative_error(experts(0, *call), expert_sum(path, 0, *call)) < TOLERANCE
        assert host_share(experts)

"""A model that is divided between stages, against the same model on one device. The device is named several times."""

import asyncio
import json
import logging
import os
import re
import signal
import threading
import time
from itertools import pairwise
from pathlib import Path

import numpy as np
import pytest

import strata_core as strata
from strata_core.api.model import engine_of
from strata_core.cli.main import main
from strata_core.engine import context_plan, model_memory, page_supply
from strata_core.engine.generation import Prompter
from strata_core.engine.model_memory import ModelMemory
from strata_core.engine.pipeline import Pipeline
from strata_core.engine.query import Query
from strata_core.engine.sampler import Sampling
from strata_core.engine.sequence import Sequence
from strata_core.engine.stage import StageRunner
from strata_core.engine.weights_in_ram import layers_for_ram
from strata_core.experts.offload.offload import CpuOffload
from strata_core.models.architectures import ARCHITECTURES
from strata_core.runtime.backend import Backend
from strata_core.runtime.memory import NoRoomError
from strata_core.runtime.registry import choose_device
from strata_core.serve import worker
from strata_core.util.errors import BackendError, InputError
from strata_core.weights.gguf_file import ModelFile
from support.oracles import converted_models
from support.tiny_models import write_model

IDS = np.random.default_rng(0).integers(199, size=400).tolist()


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The file with the most layers of each architecture, and those with MTP heads."""
    folder, found = converted_models(tmp_path_factory), {}
    for path in sorted(folder.glob("*-F32.gguf"), key=lambda path: ModelFile(path).integer("{arch}.block_count")):
        found[path.name.removesuffix("-F32.gguf") if "mtp" in path.name else ModelFile(path).architecture] = path
    return found | {"granitemoe": write_model(tmp_path_factory.mktemp("model") / "g.gguf", "granitemoe", layers=3)}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_model(
        tmp_path_factory.mktemp("model") / "m.gguf", layers=4, hidden=128, expert_width=64, heads=2, kv_heads=1
    )


def load(path, backend, stages, **options):
    device = [choose_device(backend)[1].index] * stages
    return strata.load(path, backend, device=device, **{"max_context": 400, "prefill": 32} | options)


def observe(model, is_short):
    """Returns logits of a prompt in chunks, of decoding after a reused prefix, and of batches, some with drafts."""
    engine = engine_of(model)
    length = 9 if is_short else 100
    seen, prompts = [model.logits(IDS[: min(length, 40)])], [IDS[:length], IDS[: length - 5] + IDS[:3], IDS[300:303]]
    sequences = [Sequence(engine.runner) for _ in prompts]
    for sequence, prompt in zip(sequences, prompts, strict=True):
        sequence.start(prompt)
        seen.append([[sequence.length]])
        while sequence.length < len(prompt):
            sequence.read_prompt(prompt)
        seen += [engine.runner.logits.read(1).copy(), sequence.decode([7]).copy()]
    for sizes, rejected in ((1, 1, 1), (0, 0, 0)), ((4, 1, 3), (2, 0, 1)), ((1, 1, 1), (0, 0, 0)):
        batch = {sequence: IDS[sequence.length :][:size] for sequence, size in zip(sequences, sizes, strict=True)}
        Sequence.decode_batch(batch)
        seen.append(engine.runner.logits.read(sum(sizes)).copy())
        Sequence.reject(batch, rejected)
    if engine.network.model.mtp:
        seen += [sequences[0].draft(ids).copy() for ids in ([5], [5, 6])]
    return np.concatenate([np.ravel(each) for each in seen])


def check_same_bits(path, backend, monkeypatch, **options):
    """Holds 2 and 3 stages, and one with some dense weights in RAM, to one stage."""

    def all_but_a_byte(weights, _):
        return layers_for_ram(weights, sum(weight.tensor.nbytes for weight in weights) - 1)

    is_short = backend == "sycl"  # whose processor is slow
    with load(path, backend, 1, **options) as model:
        expected, layers = observe(model, is_short), engine_of(model).network.weights.layers
    for stages in range(2, min(3 - is_short, layers) + 1):
        with load(path, backend, stages, **options) as model:
            assert np.array_equal(observe(model, is_short), expected)
    monkeypatch.setattr(ModelMemory, "_is_filled_by", lambda *_: True)
    monkeypatch.setattr(model_memory, "layers_for_ram", all_but_a_byte)
    refusals, plan_memory = [NoRoomError("no room")], model_memory.plan_memory

    def refusing_once(*arguments):
        if refusals:
            raise refusals.pop()
        return plan_memory(*arguments)

    monkeypatch.setattr(model_memory, "plan_memory", refusing_once)
    with load(path, backend, 1, **options) as model:
        assert engine_of(model).runner.plan.layers_in_ram >= 2 and np.array_equal(observe(model, is_short), expected)


@pytest.mark.parametrize("name", [*ARCHITECTURES, "mtp", "qwen35moe-mtp"])
def test_every_architecture_keeps_its_bits(files, backend_name, name, monkeypatch):
    if backend_name == "sycl" and name != "mtp":
        pytest.skip("it is cut as on the CPU")
    draft = "mtp" if "mtp" in name else "lookup"
    check_same_bits(files[name], backend_name, monkeypatch, draft=draft, expert_cache="75%")


def test_resident_experts_on_tiles_keep_their_bits(tiles, path, backend_name, monkeypatch):
    check_same_bits(path, backend_name, monkeypatch, expert_cache="100%")


@pytest.mark.parametrize("options", [{}, {"ssd_streaming": True, "expert_cache": 24}], ids=["resident", "disk"])
def test_each_stage_has_only_its_own_layers(path, settings, backend_name, options):
    settings(IO_PREFETCH=1)
    with load(path, backend_name, 1, **options) as one, load(path, backend_name, 2, **options) as two:
        assert list(two.generate(IDS[:34], 3)) == list(one.generate(IDS[:34], 3))
        assert two.stats.hits + two.stats.misses == one.stats.hits + one.stats.misses > 0
        whole, last = (engine_of(model).backend.memory.taken() for model in (one, two))
        assert 2 * last["keys and values for 400 tokens"] == whole["keys and values for 400 tokens"]
        assert 2 * last["expert cache"] == whole["expert cache"]
        assert last["dense weights"] < 0.6 * whole["dense weights"]


def test_stages_may_be_on_different_backends(path, backend_name, settings):
    settings(MATRIX_TILES=0)  # so that every backend rounds a prompt's activations in the same way
    own = f"{backend_name}:{choose_device(backend_name)[1].index}"
    with load(path, "cpu", 1, draft="lookup") as model:
        expected = observe(model, is_short=True)
    for device in f"{own},cpu:0", f"cpu:0,{own}":
        with strata.load(path, device=device, max_context=400, prefill=32, draft="lookup") as model:
            assert np.median(np.abs(observe(model, is_short=True) - expected)) < 0.03 * expected.std()


def test_stages_of_one_kind_pass_a_decode_step_on_by_events(path, backend_name, monkeypatch):
    events = []

    def noted(name, usual):
        return lambda *arguments: (events.append(name), usual(*arguments))[1]

    with load(path, backend_name, 3, expert_cache="100%") as model:
        sequence = engine_of(model).sequence
        sequence.prefill(IDS[:3])
        monkeypatch.setattr(StageRunner, "launch", noted("launch", StageRunner.launch))
        monkeypatch.setattr(StageRunner, "run", noted("run and wait", StageRunner.run))
        sequence.decode([1])
    assert events == ["launch"] * 3


@pytest.mark.parametrize("chunks", [1, 3])
def test_the_residual_goes_from_pinned_memory_to_pinned_memory_before_it_is_overwritten(path, monkeypatch, chunks):
    """Each copy starts late, which gives the first stage time for another chunk if it does not wait."""
    is_direct, receive = [], StageRunner.receive

    def late(runner, step, residual):
        time.sleep(0.05)
        is_direct.extend(not rows.flags.owndata for rows in residual)
        receive(runner, step, residual)

    monkeypatch.setattr(StageRunner, "receive", late)
    with load(path, "cpu", 1) as one, load(path, "cpu", 2) as two:
        assert np.array_equal(*(engine_of(model).sequence.prefill(IDS[: 32 * chunks]) for model in (one, two)))
    assert is_direct == [True] * chunks


def test_stages_share_the_cpus_workers(path, backend_name, settings, monkeypatch):
    if backend_name == "cpu":
        pytest.skip("only a GPU offloads")
    with load(path, backend_name, 1, draft="lookup") as model:
        expected = observe(model, is_short=True)
    settings(CPU_SHARE=0.5)
    offloads, split = set(), CpuOffload.split
    monkeypatch.setattr(CpuOffload, "split", lambda offload, *rest: (offloads.add(offload), split(offload, *rest))[1])
    with load(path, backend_name, 2, draft="lookup", expert_cache=56) as model:
        assert np.median(np.abs(observe(model, is_short=True) - expected)) < 0.03 * expected.std()
    assert len(offloads) == 2 and len({offload._worker._host for offload in offloads}) == 1


def meeting(monkeypatch, stages, is_wanted):
    """Makes each wanted step of a later stage wait until the first stage has begun the next one, if there is one."""
    begun, changed, run = [[] for _ in range(stages)], threading.Condition(), StageRunner.run

    def waiting(runner, step, received):
        stage = runner._memory.layers.start * stages // 4
        if left := is_wanted(step):
            with changed:
                begun[stage].append(step)
                changed.notify_all()
                assert not stage or changed.wait_for(lambda: len(begun[0]) >= min(left, len(begun[1]) + 1), 20)
        return run(runner, step, received)

    monkeypatch.setattr(StageRunner, "run", waiting)
    return begun


def test_stages_work_on_successive_chunks_at_once_while_the_kv_cache_grows(path, monkeypatch):
    monkeypatch.setattr(context_plan, "USUAL_CONTEXT", 64)
    monkeypatch.setattr(page_supply, "_BLOCK_BYTES", 1)
    begun = meeting(monkeypatch, 2, lambda step: 10 * step.is_prefill)
    with load(path, "cpu", 2) as model:
        list(model.generate(IDS[:320], 1))
        assert engine_of(model).backend.memory.taken()["further keys and values"]
    assert list(map(len, begun)) == [10, 10]


def test_the_servers_statistics_do_not_keep_stages_from_working_at_once(path, monkeypatch):
    monkeypatch.setattr(worker, "_STATS_SECONDS", -1)
    queued, queue_chunk = [], Pipeline._queue_chunk
    monkeypatch.setattr(
        Pipeline, "_queue_chunk", lambda runner, step: (queued.append(len(runner._chunks)), queue_chunk(runner, step))
    )

    async def answer(engine):
        served = worker.Worker(engine, Prompter(engine, engine.tokenizer, None), 1)
        job = served.submit(Query([IDS[:160]], Sampling(), max_tokens=1), "test")
        await asyncio.to_thread(job.has_ended.wait, 20)
        await served.close()

    with load(path, "cpu", 2) as model:
        asyncio.run(answer(engine_of(model)))
    assert queued == [0, 1, 2, 2, 2]


def test_stages_work_on_the_parts_of_a_batch_at_once(path, monkeypatch):
    begun = meeting(monkeypatch, 2, lambda step: 2 * (not step.is_prefill))
    with load(path, "cpu", 2, expert_cache=48) as model:
        Sequence.decode_batch({Sequence(engine_of(model).runner): [token] for token in range(5)})
    assert [[step.tokens for step in steps] for steps in begun] == [[2, 3], [2, 3]]


@pytest.mark.parametrize("failing", [0, 3, 11, 19])
def test_a_chunk_that_fails_after_it_was_queued_leaves_nothing_in_the_prefix_cache(path, monkeypatch, failing):
    calls, run = iter(range(1000)), StageRunner.run

    def faulty(runner, step, received):
        if next(calls) == failing:
            raise BackendError("the device fell over")
        return run(runner, step, received)

    with load(path, "cpu", 1) as one, load(path, "cpu", 2) as two:
        monkeypatch.setattr(StageRunner, "run", faulty)
        with pytest.raises(BackendError, match="fell over"):
            list(two.generate(IDS[:320], 4))
        assert not engine_of(two).sequence.reusable(IDS[:320])
        assert list(two.generate(IDS[:320], 4)) == list(one.generate(IDS[:320], 4))


def test_a_stage_registers_only_the_pages_of_its_own_layers(path, monkeypatch):
    monkeypatch.setattr("strata_core.runtime.memory._REGION_GAP", 0)
    with load(path, "cpu", 1) as one, load(path, "cpu", 4) as four:
        assert np.array_equal(one.logits(IDS[:9]), four.logits(IDS[:9]))
        registered = sum(region.nbytes for region, _ in engine_of(four).backend.memory._mappings.values())
    assert 0.2 < registered / path.stat().st_size < 0.3


def test_a_loop_stays_in_one_stage(files, caplog):
    with caplog.at_level(logging.INFO), load(files["inkling2_loop"], "cpu", 3) as model:
        order = engine_of(model).network.weights.order
    starts = [int(start) for start in re.findall(r", layers? (\d+)", caplog.text)]
    stages = [np.searchsorted(starts, layer, "right") for layer in order]
    assert len(starts) == 3 and len(order) > len(set(order)) and all(a <= b for a, b in pairwise(stages))


def test_a_forked_child_is_refused_the_model_whose_threads_it_lacks(path):
    with load(path, "cpu", 2) as model:
        expected = model.logits(IDS[:70])
        if not (child := os.fork()):
            signal.alarm(20)
            try:
                model.logits(IDS[:70])
            except InputError as error:
                os._exit("several stages" not in str(error))
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0 and np.array_equal(model.logits(IDS[:70]), expected)


def test_a_profile_covers_every_stage_and_warms_them(path, tmp_path):
    for stages in 1, 2:
        with load(path, "cpu", stages, expert_profile=tmp_path / str(stages)) as model:
            list(model.generate(IDS[:70], 4))
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()
    with load(path, "cpu", 2, expert_cache=60, warm_from=tmp_path / "2") as model:
        model.logits(IDS[:1])
        assert model.stats.hit_rate > 0.8


@pytest.mark.parametrize("device", [[0, 0], [0] * 5], ids=["loaded", "refused"])
def test_closing_leaves_no_thread_mapping_or_open_device(tmp_path, monkeypatch, device):
    path, threads, opened = write_model(tmp_path / "m.gguf"), threading.active_count(), []
    monkeypatch.setattr(Backend, "_open", lambda each, usual=Backend._open: (opened.append(each), usual(each))[1])
    try:
        with strata.load(path, "cpu", device=device, prefill=8) as model:
            model.logits(IDS[:30])
        assert str(path) not in Path("/proc/self/maps").read_text()
    except InputError as error:
        assert "make at most 2 stages, too few for 5 devices" in str(error)
    assert not any(thread.name.startswith("strata-stage") for thread in threading.enumerate()[threads:])
    assert len(set(opened)) == len(device) and all(backend._closed for backend in opened)


def test_the_small_cache_that_a_profile_times_is_enough_for_every_stage(path, capsys):
    assert main(["profile", str(path), "--ids", "1,2,3,4", "--backend", "cpu", "--device", "0,0,0", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["timings"]["small"]["slots"] == 16


def test_a_refusal_names_the_stage_whose_part_is_too_small(path, capsys):
    with pytest.raises(InputError, match=r"^stage 1 of 2: the expert cache is too small: it holds 3 experts"):
        load(path, "cpu", 2, expert_cache=6)
    assert main(["inspect", str(path), "--vram", "24GiB,1MiB"]) == 1
    assert "error: stage 2 of 2: " in capsys.readouterr().err


@pytest.mark.parametrize("device", [[], "", "0,", "cpu", "0;1", [0, None], [0, -1], [0, 1.0], [[0]], [0] * 65, b"\0"])
def test_a_malformed_list_of_devices_is_refused(path, device):
    with pytest.raises(InputError, match="device"):
        strata.load(path, "cpu", device=device)

"""Where engines tend to break: far addresses, a small ring, a device's limit on one allocation, and threads."""

import mmap
import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import gguf
import numpy as np
import pytest

import strata_core as strata
from strata_core import ops
from strata_core.api.model import engine_of
from strata_core.ops.tensor import Tensor
from strata_core.runtime.lowering import matmul_kernels
from strata_core.runtime.queue import Queue
from strata_core.runtime.registry import choose_device
from strata_core.weights.reference import dequantise, random_blocks
from strata_core.weights.types import TYPES
from support.arena import relative_error
from support.expert_oracle import expert_sum
from support.slots import check_slots
from support.tiny_models import write_experts, write_model

SMALL = {"hidden": 64, "expert_width": 32}
IDS = np.random.default_rng(0).integers(256, size=12).tolist()


def untouched(backend, nbytes):
    """Returns memory of which a test uses only a few pages."""
    if nbytes > min(backend.memory.free_bytes(), backend.device.max_allocation):
        pytest.skip("this device cannot allocate so much")
    return backend.memory.allocate(nbytes, "a test")


@pytest.mark.parametrize(
    ("way", "out_stride"), [("pulled", 16), ("by ring", 16), ("tiled", 16), ("pulled", 1 << 30), ("tiled", 1 << 30)]
)
def test_an_expert_its_slot_and_its_output_beyond_4_gib(arena, way, out_stride):
    """Both the stride and the index fit 32 bits, and their product does not."""
    backend, rng, kind, stride, expert, slot = arena.backend, np.random.default_rng(0), TYPES["Q8_0"], 1 << 28, 17, 16
    memory, pair = backend.memory, 2
    if way == "tiled" and not backend.offers(ops.Gemm):
        pytest.skip("tiles are for GPUs")
    blocks, x = random_blocks(kind, 16, 256, rng), rng.standard_normal((3, 256), np.float32)
    source = slab = untouched(backend, max(expert * stride + blocks.nbytes, 4 * (pair * out_stride + 16)))
    memory.upload(slab[expert * stride :], blocks)
    words = memory.allocate_pinned((3,), np.int32, "a test")
    words[:] = 1, expert, slot
    if way == "by ring":
        mapping = np.frombuffer(mmap.mmap(-1, expert * stride + blocks.nbytes), np.uint8)
        mapping[expert * stride :], source = blocks.ravel(), Tensor.of(mapping)
    parts = ops.Part(source, stride, slab, stride, blocks.nbytes), ops.Part(), ops.Part()
    misses = ops.Misses(Tensor.of(words), parts, 2)
    ring = memory.allocate(blocks.nbytes, "a test", pinned=True)
    arena.run(ops.Fetch(misses) if source is slab else ops.FetchThroughRing(misses, ring, blocks.nbytes))

    groups = ops.Groups(arena.put([1, slot, 1, pair, *[0] * ops.GROUP_WORDS], np.int32), 1, 1)
    rows = (arena.rounded_activations if way == "tiled" else arena.activations)(*x.shape)
    (whole,) = matmul_kernels(backend, [(kind, ops.Matrix(slab, stride, 16))], rows, slab, groups=groups)
    product = replace(getattr(whole, "gemv", whole), out_stride=out_stride, prefetches=True)
    arena.run(ops.Activate(arena.put(x), rows, len(x)), replace(whole, gemv=product) if way == "tiled" else product)
    y = memory.download(slab[4 * pair * out_stride :].view(16, type=np.float32))
    assert relative_error(y, x[pair] @ dequantise(blocks, kind).astype(float).T) < 0.02


@pytest.mark.parametrize("from_disk", [False, True])
def test_experts_that_lie_beyond_4_gib_of_their_file(backend_name, tmp_path, settings, from_disk):
    settings(REGISTER_MAPPING=0)  # which would fill the hole with pinned zeros
    near, far, hole = write_experts(tmp_path / "near.gguf", **SMALL), tmp_path / "far.gguf", 1 << 32
    reader, rng = gguf.GGUFReader(near, "c"), np.random.default_rng(0)
    for tensor in reader.tensors:
        tensor.field.parts[-1][0] += hole  # its offset
    with far.open("wb") as file:
        file.write(reader.data[: reader.data_offset])
        file.seek(hole, os.SEEK_CUR)
        file.write(reader.data[reader.data_offset :])
    with strata.open_experts(far, backend_name, 4, ssd_streaming=from_disk) as experts:
        for tokens in (1, 9):
            ids = rng.integers(16, size=(tokens, 4))
            call = rng.standard_normal((tokens, 64), np.float32), ids, np.ones(ids.shape)
            assert relative_error(experts(1, *call), expert_sum(near, 1, *call)) < 0.03
        assert experts.stats.bytes_by_tier["disk" if from_disk else "mapping"]


def test_the_ring_is_rewritten_only_when_its_copies_are_done(arena):
    """Five experts pass through the room of two. The stand-in for HIP puts each copy off for as long as it may."""
    memory, nbytes, slots = arena.backend.memory, 4096, [3, 0, 4, 1, 2]
    experts = np.random.default_rng(0).integers(256, size=(5, nbytes), dtype=np.uint8)
    slab = arena.empty(*experts.shape, dtype=np.uint8)
    ring, words = memory.allocate(2 * nbytes, "a test", pinned=True), memory.allocate_pinned((11,), np.int32, "a test")
    words[:] = 5, *np.ravel(list(enumerate(slots)))
    parts = ops.Part(Tensor.of(experts), nbytes, slab, nbytes, nbytes), ops.Part(), ops.Part()
    arena.run(ops.FetchThroughRing(ops.Misses(Tensor.of(words), parts, 1), ring, 2 * nbytes))
    assert np.array_equal(arena.get(slab)[slots], experts)


def test_a_full_mailbox_is_rewritten_only_when_its_copies_are_done(arena, monkeypatch):
    monkeypatch.setattr("strata_core.runtime.queue._MAILBOX_WORDS", 8)
    queue, tables = Queue(arena.backend, arena.backend.runtimes()[0]), np.arange(20).reshape(5, 4)
    target = arena.empty(*tables.shape, dtype=np.int32)
    for index, table in enumerate(tables):
        queue.send(target[index], table)
    queue.synchronise()
    assert np.array_equal(arena.get(target), tables)


def test_the_hosts_cache_is_rewritten_only_when_its_copies_are_done(backend_name, tmp_path):
    """Six experts pass through its two slots."""
    path, rng = write_experts(tmp_path / "e.gguf", layers=1, top_k=2, **SMALL), np.random.default_rng(0)
    call = rng.standard_normal((3, 64), np.float32), np.arange(6).reshape(3, 2), np.ones((3, 2))
    with strata.open_experts(path, backend_name, 6, host_cache=2) as experts:
        assert relative_error(experts(0, *call), expert_sum(path, 0, *call)) < 0.03
        check_slots(experts)


def test_a_cache_above_the_largest_allocation_is_split(backend_name, tmp_path, monkeypatch, settings):
    settings(RING_MIB=1)
    path, rng = write_experts(tmp_path / "e.gguf", layers=4, hidden=256, expert_width=128), np.random.default_rng(0)
    call = rng.standard_normal((2, 256), np.float32), [[0, 5, 9, 15], [15, 1, 2, 3]], rng.random((2, 4))

    def results():
        with strata.open_experts(path, backend_name, "75%", prefill=8) as experts:
            return len(set(experts._memory.cache.pools.values())), [experts(layer, *call) for layer in range(4)]

    (whole, expected), (plugin, device) = results(), choose_device(backend_name)
    monkeypatch.setattr(plugin, "devices", lambda: [replace(device, max_allocation=1 << 20)])  # 30 of the 48 slots
    split, actual = results()
    assert (whole, split) == (1, 2)
    assert np.array_equal(actual, expected)


@pytest.mark.parametrize(("cache", "stream_from"), [("100%", 0), ("75%", 0), ("75%", 1000)])
def test_a_model_with_split_slabs_gives_the_same_bits(
    backend_name, tmp_path, monkeypatch, settings, cache, stream_from
):
    settings(RING_MIB=1, PREFILL_STREAM_MIN=stream_from)
    path = write_model(tmp_path / "m.gguf", layers=4, expert_width=128, heads=2, kv_heads=1)

    def results():
        with strata.load(path, backend_name, cache, 16) as model:
            logits = model.logits(IDS), engine_of(model).sequence.decode([1])
            return len(engine_of(model).runner.plan.cache.pools), np.vstack(logits)

    (whole, expected), (plugin, device) = results(), choose_device(backend_name)
    monkeypatch.setattr(plugin, "devices", lambda: [replace(device, max_allocation=3 << 19)])  # 45 of the 64 experts
    split, actual = results()
    assert (whole, split) == (1, 2)
    assert np.array_equal(actual, expected)


def test_threads_share_one_model_while_a_second_runs_beside_it(backend_name, tmp_path):
    paths = [write_model(tmp_path / f"{seed}.gguf", heads=2, kv_heads=1, seed=seed, **SMALL) for seed in range(2)]

    def use(model, ids):
        return model.logits(ids).tobytes(), "".join(model.generate(ids, max_tokens=6))

    with strata.load(paths[0], backend_name, 6, 32) as first, strata.load(paths[1], backend_name, 9, 32) as second:
        jobs = [(model, IDS[start:]) for start in (0, 5) for model in (first, second)]
        expected = [use(*job) for job in jobs]
        with ThreadPoolExecutor(len(jobs)) as pool:
            assert list(pool.map(use, *zip(*jobs * 2, strict=True))) == expected * 2
        first.close()
        assert use(*jobs[1]) == expected[1] != expected[0]

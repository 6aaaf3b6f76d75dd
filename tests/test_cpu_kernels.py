"""The CPU's kernels on each instruction set, and at the edges that are their own."""

import ctypes
import mmap
import platform
import subprocess
from dataclasses import replace
from functools import cache, partial

import numpy as np
import pytest
from conformance import test_attention, test_products, test_rows
from conformance.test_products import EXACT, multiply, oracle

import strata_core as strata
from strata_core import ops
from strata_core.api.model import engine_of
from strata_core.runtime.backend import Backend
from strata_core.settings.resolve import resolve
from strata_core.weights.reference import dequantise, random_blocks
from strata_core.weights.types import TYPES
from strata_cpu import CpuPlugin, plugin, probe
from support.arena import Arena, exactly_quantisable, relative_error
from support.oracles import is_required
from support.qemu import QemuPlugin
from support.tiny_models import write_model

AVX2 = ["avx2", "fma", "f16c"]
FEATURES = {"native": None, "avx-vnni": [*AVX2, "avx_vnni"], "avx2": AVX2, "portable": []}
EMULATED = {"aarch64-neon": ("neoverse-n1", "fp asimd asimddp"), "aarch64-portable": ("cortex-a72", "fp asimd")}

# The native, AVX2 and NEON builds try every decoder, since their vectors may have 16, 8 and 4 lanes.
# The others need only each width of code and each kind of load. The portable IQ3_XXS takes the shared decoder.
WIDTHS = ["Q4_K", "Q6_K", "Q8_0", "IQ3_XXS"]
LOADS = ["Q5_1", "MXFP4", "Q2_0", "TQ1_0", "F32", "F16", "BF16"]
TRIED = {"native": list(TYPES), "avx-vnni": WIDTHS, "avx2": list(TYPES), "portable": WIDTHS + LOADS}
TRIED |= {"aarch64-neon": list(TYPES), "aarch64-portable": ["Q4_K", "Q6_K", "Q8_0"]}

every_build = pytest.mark.parametrize("build", ["native", "avx2", "portable", "aarch64-neon"])
every_type = pytest.mark.parametrize(("build", "name"), [(build, name) for build in TRIED for name in TRIED[build]])


@cache
def plugin_of(build):
    if build in EMULATED:
        if not is_required("arm"):
            pytest.skip("it needs a cross-compiler and qemu; set STRATA_TEST_TOOLCHAINS=arm")
        return QemuPlugin(*EMULATED[build])
    if (features := FEATURES[build]) is None:
        return plugin
    if missing := set(features) - set(probe.features().split()):
        pytest.skip(f"this processor lacks {', '.join(sorted(missing))}")
    baseline = ["-march=x86-64"] if platform.machine() == "x86_64" else []
    return CpuPlugin([*baseline, *(f"-m{feature.replace('_', '')}" for feature in features)])


@pytest.fixture
def arena(build):
    (device,) = plugin.devices()
    settings = resolve(device.architecture, "cpu", {"SELF_CHECK": 0, "THREADS": 3})
    with Backend(plugin_of(build), device, settings) as backend:
        made = Arena(backend)
        yield made
        made.check_guards()


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@every_type
def test_gemvs_conform(arena, rng, name):
    test_products.test_random_blocks_with_ragged_rows_and_columns(arena, rng, TYPES[name])
    test_products.test_a_token_gets_the_same_bits_in_any_batch(arena, rng, TYPES[name])
    test_products.test_zero_gives_zero_and_nan_stays_in_its_own_token(arena, rng, TYPES[name])


@every_type
def test_a_prompts_tokens_get_the_bits_of_a_decode_batch(arena, rng, name):
    kind = TYPES[name]
    for columns in (1024 + kind.block_weights, 1536 - kind.block_weights):  # a ragged end alone in a block, and not
        blocks, x = random_blocks(kind, 11, columns, rng), rng.standard_normal((79, columns), np.float32)
        in_batches = [multiply(arena, kind, [blocks], x[first : first + 8]) for first in range(0, len(x), 8)]
        assert np.array_equal(multiply(arena, kind, [blocks], x), np.vstack(in_batches))


@every_type
@pytest.mark.parametrize("tokens", [2, 9])
def test_a_matrix_may_end_where_readable_memory_does(arena, rng, name, tokens):
    kind = TYPES[name]
    columns = 256 + kind.block_weights
    blocks, x = random_blocks(kind, 16, columns, rng), exactly_quantisable(rng, tokens, columns)
    end = -(-blocks.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE), np.uint8)
    pages[end - blocks.nbytes : end] = blocks.ravel()
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + end), mmap.PAGESIZE, 0) == 0
    rows, out = arena.activations(*x.shape), arena.empty(tokens, 16)
    with arena.backend.memory.mapped_briefly(pages[end - blocks.nbytes : end]) as weights:
        matrices = ops.Matrix(weights, rows=16), ops.Matrix(), ops.Matrix()
        arena.run(ops.Activate(arena.put(x), rows, tokens), ops.Gemv(kind, matrices, rows, out, 16, tokens=tokens))
    assert relative_error(arena.get(out), oracle(x, blocks, kind)) < EXACT


@every_build
@pytest.mark.parametrize("name", ["Q8_0", "Q2_0", "IQ4_NL"])
@pytest.mark.parametrize("tokens", [2, 9])
def test_a_ragged_row_takes_nothing_from_the_next(arena, rng, name, tokens):
    kind = TYPES[name]
    blocks, x = random_blocks(kind, 16, 320, rng), exactly_quantisable(rng, tokens, 320)
    expected = multiply(arena, kind, [blocks], x)
    blocks[5, :2], expected[:, 5] = np.float16([np.nan]).view(np.uint8), np.nan
    assert np.array_equal(multiply(arena, kind, [blocks], x), expected, equal_nan=True)


@pytest.mark.parametrize("build", [*FEATURES, *EMULATED])
@pytest.mark.parametrize(("name", "codes", "byte"), [("Q8_0", 2, 0x80), ("Q4_K", 16, 0xFF), ("Q6_K", 0, 0xFF)])
def test_the_largest_codes_saturate_no_sum(arena, rng, name, codes, byte):
    kind, code_bytes = TYPES[name], {"Q8_0": 32, "Q4_K": 128, "Q6_K": 192}[name]
    blocks = random_blocks(kind, 8, 256, rng)
    blocks.reshape(-1, kind.block_bytes)[:, codes : codes + code_bytes] = byte
    x = np.outer([127, -127], np.ones(256)).astype(np.float32)
    assert relative_error(multiply(arena, kind, [blocks], x), oracle(x, blocks, kind)) < EXACT


@pytest.mark.parametrize("build", ["native", "avx2"])
@pytest.mark.parametrize("name", ["IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"])
def test_activations_with_the_weights_signs_saturate_no_sum(arena, rng, name):
    blocks = random_blocks(TYPES[name], 16, 4096, rng)
    x = 127 * np.sign(dequantise(blocks, TYPES[name]))
    assert relative_error(multiply(arena, TYPES[name], [blocks], x), oracle(x, blocks, TYPES[name])) < EXACT


@every_build
@pytest.mark.parametrize(
    "shape",
    [*test_attention.CASES.values(), (2, 1, 40, 254, 4), (4, 1, 8, 16126, 4), (26, 2, 40, 120, 32)],
    ids=[*test_attention.CASES, "into a second split", "splits that grow at 16128", "many tasks to a KV head"],
)
def test_attention_conforms(arena, shape):
    case = test_attention.Case(*shape)
    together = case.run(arena, case.tokens, 32)
    assert relative_error(together, case.expected()) < 2e-3
    assert np.array_equal(case.run(arena, 1), together)


@every_build
@pytest.mark.parametrize("in_8_bits", [False, True])
@pytest.mark.parametrize(("window", "position"), [(5, 0), (70, 300), (300, 540), (16128, 16500)])
def test_tokens_share_tiles_in_a_sliding_window(arena, window, position, in_8_bits):
    case = test_attention.Case(4, 2, 32, position, 40, in_8_bits=in_8_bits)
    behind = np.arange(position, position + 40)[:, None] - np.arange(position + 40)
    case.is_hidden = lambda: (behind < 0) | (behind >= window)
    run = partial(case.run, arena, wrap=partial(replace, window=window))
    together = run(40, 32)
    assert relative_error(together, case.expected()) < 2e-3
    assert np.array_equal(run(40, 1), together)


@every_build
def test_attention_follows_scores_that_keep_growing(arena):
    case = test_attention.Case(4, 2, 64, 600, 9, gains=False)
    case.past[0] *= np.linspace(1, 60, case.capacity, dtype=np.float16)[:, None]
    together = case.run(arena, 9, 9)
    assert relative_error(together, case.expected()) < 2e-3
    assert np.array_equal(case.run(arena, 1), together)


@every_build
@pytest.mark.parametrize("head", [4, 6], ids=["key", "value"])
def test_a_nan_reaches_only_the_tokens_that_attend_to_it(arena, head):
    case = test_attention.Case(4, 2, 64, 10, 12)
    expected = case.run(arena, 12, 12)
    case.qkv[7, head], expected[7:, :128] = np.nan, np.nan
    assert np.array_equal(case.run(arena, 12, 12), expected, equal_nan=True)


@every_build
def test_rows_conform(arena, rng):
    for activation in filter(None, ops.Activation):
        test_rows.test_activations_with_biases_clamps_and_padding(arena, rng, activation, 77)
    test_rows.test_rmsnorm_adds_the_weighted_sum_first(arena, rng, 100, 3)


@every_build
def test_every_float16_is_read_exactly(arena):
    halves, out = np.arange(1 << 16, dtype=np.uint16).view(np.float16), arena.empty(1 << 16)
    arena.run(ops.Dequantise(TYPES["F16"], arena.put(halves), out, 1, len(halves), 1.0))
    assert np.array_equal(arena.get(out), halves, equal_nan=True)


@every_build
def test_values_are_stored_as_the_nearest_float16(arena):
    exact = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (exact + np.append(exact[1:], np.float32(65536))) / 2
    beyond = np.resize(np.float32([1e9, -np.inf, np.nan, 1e-30]), 256)
    values = np.hstack([exact, -ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), beyond]).reshape(-1, 256)
    tokens, qkv = len(values), np.stack([np.zeros_like(values)] * 2 + [values], axis=1)
    pages = arena.empty(-(-tokens // ops.PAGE_TOKENS), 2, ops.PAGE_TOKENS, 256, dtype=np.float16)
    table = arena.put(pages.address + pages.row_bytes * np.arange(pages.rows), np.uint64)
    memory = ops.KvCache(table, 1, 1, 256, tokens)
    batch, turns = arena.batch(0), arena.put(np.zeros_like(values))
    arena.run(ops.Rope(arena.put(qkv, np.float32), memory, batch, turns, 0, 0, 0.0, False, tokens, 1))
    with np.errstate(over="ignore"):
        stored = arena.get(pages)[:, 1].reshape(-1, 256)[:tokens]
        assert np.array_equal(stored, values.astype(np.float16), equal_nan=True)


@pytest.mark.parametrize("build", EMULATED)
def test_an_arm_cpu_gets_sdot_only_if_it_has_it(build):
    builder = plugin_of(build).builder
    builder.build(["Q4_K"])
    listing = subprocess.check_output(["aarch64-linux-gnu-objdump", "-d", builder.path("Q4_K")], text=True)
    assert ("\tsdot\t" in listing) == (build == "aarch64-neon")


def test_the_number_of_threads_changes_no_bit(tmp_path, monkeypatch, rng):
    path, ids = write_model(tmp_path / "m.gguf", types={"": "Q4_K"}), rng.integers(256, size=300).tolist()
    results = []
    for threads in (1, 2, 7):
        monkeypatch.setenv("STRATA_THREADS", str(threads))
        with strata.load(path, "cpu", "50%", max_context=301) as model:
            results.append(np.vstack([model.logits(ids), engine_of(model).sequence.decode([1])]))
    assert np.isfinite(results[0]).all()
    assert all(np.array_equal(result, results[0]) for result in results[1:])

"""Each primitive's gfx1151 code, on the interpreter, against NumPy; and that the interpreter does refuse."""

import struct
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from strata_core.runtime.builder import UNTYPED, Builder

from .code_object import CodeObject
from .gfx11.machine import Machine, translate
from .gfx11.memory import MemoryFault

BLOCKS, THREADS, MASK = (3, 2), 64, 21
COUNT, LOCAL_BYTES = BLOCKS[0] * BLOCKS[1] * THREADS, 16 * THREADS + 4

rng, index = np.random.default_rng(0), np.arange(COUNT)
a, b, c = rng.integers(1 << 32, size=(3, COUNT), dtype=np.uint32)
a[:3], b[:3] = (0x80808080, 0x7F7F7F7F, 0x00000001), (0x80808080, 0x80808080, 0xFFFFFFFF)
x = (rng.standard_normal(COUNT) * 8).astype(np.float32)
x[:7] = 0.5, 1.5, -2.5, 0, 1e-7, 1 + 2**-11, 1 + 3 * 2**-11  # ties, and a subnormal float16


def bytes_of(words, dtype):
    return words.view(dtype).reshape(-1, 4).astype(np.int64)


def picked():
    choices = c[:, None] >> np.arange(0, 16, 4) & 7
    table = np.hstack([bytes_of(a, np.uint8), bytes_of(b, np.uint8)])
    return (np.take_along_axis(table, choices, axis=1) << np.arange(0, 32, 8)).sum(axis=1)


EXPECTED = {
    "dot4": (bytes_of(a, np.int8) * bytes_of(b, np.int8)).sum(axis=1) + (c >> 1 & 0xFFFFFF),
    "pick_bytes": picked(),
    "funnel_right": (b.astype(np.uint64) << 32 | a) >> c % 32,
    "count_ones": np.bitwise_count(a),
    "from_half": a.astype(np.uint16).view(np.float16).astype(np.float32),
    "to_half": x.astype(np.float16).view(np.uint16),
    "multiply_add": (x.astype(np.float64) ** 2 - x * x).astype(np.float32),  # zero unless it alone is fused
    "round_to_int": np.rint(x).astype(np.int32),
    "square_root": np.sqrt(np.abs(x)),
    "exponential": np.exp(x),
    **{f"shuffle_xor by {mask}": a[index ^ mask] for mask in (1, 2, 4, 8, 16, MASK)},
    "stage and subgroup_barrier": b[index ^ 1],
    "barrier": c[index ^ 32],
    "add_local": index % THREADS * 3,  # the interpreter runs lanes and waves in order
}


@pytest.fixture(scope="module")
def code(toolchain):
    folder = Path(__file__).with_name("primitives")
    builder = Builder(replace(toolchain, target="rocm-primitives", kernels=folder))
    builder.build([UNTYPED])
    return CodeObject(builder.path(UNTYPED))


def run(code, operand_rows=COUNT, result_words=COUNT * len(EXPECTED), local_bytes=LOCAL_BYTES):  # noqa: B008
    machine, results = Machine(), np.zeros(result_words, np.uint32)
    machine.load(code)
    operands = np.stack([a, b, c, x.view(np.uint32)], axis=1)[:operand_rows]
    argument = struct.pack("2Q2i", machine.place(operands), machine.place(results), BLOCKS[0], MASK)
    machine.launch(*code.kernels, BLOCKS, THREADS, local_bytes, argument)
    return dict(zip(EXPECTED, results.reshape(-1, COUNT), strict=True))


@pytest.fixture(scope="module")
def results(code):
    return run(code)


@pytest.mark.parametrize("name", EXPECTED)
def test_primitive(results, name):
    if (expected := EXPECTED[name]).dtype == np.float32:
        np.testing.assert_allclose(results[name].view(np.float32), expected, rtol=3e-6 if name == "exponential" else 0)
    else:
        np.testing.assert_array_equal(results[name], expected.astype(np.uint32))


def test_bytes_are_moved_by_single_instructions(code):
    assert {"v_perm_b32", "v_alignbit_b32"} <= code.opcodes(*code.kernels)


@pytest.mark.parametrize(
    "short",
    [{"operand_rows": COUNT - 1}, {"result_words": COUNT * len(EXPECTED) - 1}, {"local_bytes": LOCAL_BYTES - 1}],
)
def test_the_interpreter_faults_just_beyond_a_buffer(code, short):
    with pytest.raises(MemoryFault):
        run(code, **short)


@pytest.mark.parametrize(
    "text",
    ["v_sad_u8 v0, v1, v2, v3", "s_sleep 1", "global_atomic_add_u32 v0, v1, s[0:1]", "v_add_f32_e64 v0, v1, v2 clamp"],
)
def test_the_interpreter_refuses_what_it_does_not_know(text):
    with pytest.raises(NotImplementedError):
        translate(text)

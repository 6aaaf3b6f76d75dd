import gguf
import numpy as np
import pytest

from strata_core.util.errors import InputError
from strata_core.weights.reference import dequantise, random_blocks
from strata_core.weights.types import KNOWN_BY_ID, TYPES, quant_type
from support.blocks import ggml_blocks, source_weights, stored

QUANTISED = [name for name, type in TYPES.items() if not type.is_float]


def test_the_table_agrees_with_the_gguf_package():
    for type in KNOWN_BY_ID.values():
        if type.name != "Q2_0":
            theirs = gguf.GGMLQuantizationType[type.name]
            assert (type.id, type.block_weights, type.block_bytes) == (theirs, *gguf.GGML_QUANT_SIZES[theirs])


def test_a_type_is_found_by_name_or_enum():
    assert quant_type("q4_k") is quant_type(gguf.GGMLQuantizationType.Q4_K) is TYPES["Q4_K"]


@pytest.mark.parametrize("name", ["Q9_9", gguf.GGMLQuantizationType.I32, None, 8, []])
def test_other_types_are_refused(name):
    with pytest.raises(InputError, match="not supported"):
        quant_type(name)


def test_a_row_needs_only_its_own_types_block():
    assert TYPES["Q2_0"].row_bytes(640) == 180
    with pytest.raises(InputError, match=r"640.*Q4_K"):
        TYPES["Q4_K"].row_bytes(640)


def test_q2_0_decodes_to_ggmls_bits():
    np.testing.assert_array_equal(dequantise(stored("Q2_0 probe"), "Q2_0"), stored("Q2_0 probe decoded", np.float32))


@pytest.mark.parametrize("name", QUANTISED)
def test_ggmls_blocks_decode_to_what_was_quantised(name):
    # The ternary types scale by a block's largest weight, and so round most others to zero.
    least = 0.5 if name in ("TQ1_0", "TQ2_0", "Q2_0") else 0.85
    assert np.corrcoef(dequantise(ggml_blocks(name), name).ravel(), source_weights().ravel())[0, 1] > least


@pytest.mark.parametrize("columns", [256, 8192])
@pytest.mark.parametrize("name", TYPES)
def test_random_blocks_are_centred_and_scaled(name, columns):
    blocks = random_blocks(TYPES[name], 64, columns, np.random.default_rng(0))
    weights = dequantise(blocks, TYPES[name]) * columns**0.5
    assert weights.shape == (64, columns)
    assert 0.75 < weights.std() < 1.3
    assert abs(weights.mean()) < 0.15


@pytest.mark.parametrize("name", QUANTISED)
def test_random_blocks_vary_in_every_byte(name):
    blocks = random_blocks(name, 64, 256, np.random.default_rng(0)).reshape(-1, TYPES[name].block_bytes)
    assert (blocks != blocks[0]).any(axis=0).all()


def test_no_rows_and_part_of_a_block():
    assert dequantise(np.zeros((3, 0, 34), np.uint8), "Q8_0").shape == (3, 0, 32)
    with pytest.raises(InputError, match="34-byte"):
        dequantise(np.zeros((1, 35), np.uint8), "Q8_0")

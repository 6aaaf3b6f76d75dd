"""The NumPy reference for dequantising each type, and random blocks with which to check a kernel."""

from functools import cache

import numpy as np
from numpy.typing import NDArray

from strata_core.util.errors import InputError
from strata_core.weights.types import QuantType, quant_type

# Where a block keeps its float16 scale, if not in its first two bytes.
_SCALE_AT = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208, "TQ1_0": 52, "TQ2_0": 64}

# These types have unsigned codes and a float16 offset after the scale. This offset, in scales, centres random codes.
_CENTRING_OFFSET = {"Q4_1": -7.5, "Q5_1": -15.5, "Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}


def dequantise(blocks: NDArray[np.uint8], type: QuantType | str) -> NDArray[np.float32]:
    """Dequantises uint8 [..., row_bytes] to float32 [..., columns]."""
    import gguf

    type = quant_type(type)
    if blocks.dtype != np.uint8 or blocks.ndim == 0 or blocks.shape[-1] % type.block_bytes:
        raise InputError(
            f"{type.name} needs uint8 rows of whole {type.block_bytes}-byte blocks, not {blocks.dtype} {blocks.shape}"
        )
    shape = (*blocks.shape[:-1], blocks.shape[-1] // type.block_bytes * type.block_weights)
    if blocks.size == 0:
        return np.zeros(shape, np.float32)
    rows = np.ascontiguousarray(blocks).reshape(-1, blocks.shape[-1])
    if type.name == "Q2_0":
        return _dequantise_q2_0(rows.reshape(-1, type.block_bytes)).reshape(shape)
    return gguf.dequantize(rows, gguf.GGMLQuantizationType(type.id)).reshape(shape)


def _dequantise_q2_0(blocks: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Decodes blocks of a float16 scale and 64 2-bit codes, lowest bits first: weight = (code - 1) * scale."""
    scales = blocks[:, :2].view(np.float16).astype(np.float32)
    codes = (blocks[:, 2:, None] >> np.array([0, 2, 4, 6], np.uint8)) & 3
    return (codes.reshape(-1, 64).astype(np.float32) - 1) * scales


def random_blocks(type: QuantType | str, rows: int, columns: int, rng: np.random.Generator) -> NDArray[np.uint8]:
    """Returns random uint8 [rows, row_bytes], whose weights centre on zero with an RMS near 1 / sqrt(columns)."""
    type = quant_type(type)
    row_bytes = type.row_bytes(columns)
    rms = max(columns, 1) ** -0.5
    if type.is_float:
        weights = rng.standard_normal((rows, columns), np.float32) * np.float32(rms)
        if type.name == "BF16":
            return (weights.view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
        return weights.astype(np.float16 if type.name == "F16" else np.float32).view(np.uint8)
    count = rows * columns // type.block_weights
    return _scaled_blocks(type, count, rms / _rms_at_unit_scale(type), rng).reshape(rows, row_bytes)


@cache
def _rms_at_unit_scale(type: QuantType) -> float:
    weights = dequantise(_scaled_blocks(type, 256, 1.0, np.random.default_rng(0)).reshape(1, -1), type)
    return float(np.sqrt(np.mean(np.square(weights))))


def _scaled_blocks(type: QuantType, count: int, scale: float, rng: np.random.Generator) -> NDArray[np.uint8]:
    """Returns random blocks with scales near `scale`. Any bits are valid codes, but random scales are huge or NaN."""
    blocks = rng.integers(0, 256, (count, type.block_bytes), dtype=np.uint8)
    scales = scale * rng.uniform(0.5, 1.5, (count, 4 if type.name == "NVFP4" else 1))
    if type.name == "MXFP4":  # a bare exponent
        blocks[:, :1] = np.round(np.log2(scales)) + 127
        return blocks
    if type.name == "NVFP4":  # four unsigned E4M3 numbers: the nearest that is not zero
        exponent, mantissa = np.divmod(np.arange(1, 127), 8)
        values = np.where(exponent == 0, mantissa * 2.0**-9, (8 + mantissa) * 2.0 ** (exponent - 10))
        blocks[:, :4] = 1 + np.searchsorted((values[:-1] + values[1:]) / 2, scales)
        return blocks

    scales *= rng.choice([-1.0, 1.0], scales.shape)  # centres the types whose codes are lopsided
    halves = scales.astype(np.float16)
    if type.name == "IQ1_M":  # the scale is spread over the top nibbles of the last four 16-bit words
        nibbles = (halves.view(np.uint16) >> np.array([0, 4, 8, 12], np.uint16)) & 15
        blocks[:, 49::2] = (blocks[:, 49::2] & 15) | (nibbles << 4)
        return blocks
    at = _SCALE_AT.get(type.name, 0)
    blocks[:, at : at + 2] = halves.view(np.uint8)
    if type.name in _CENTRING_OFFSET:
        offsets = scales * _CENTRING_OFFSET[type.name] * rng.uniform(0.9, 1.1, scales.shape)
        blocks[:, at + 2 : at + 4] = offsets.astype(np.float16).view(np.uint8)
    return blocks

"""Holds newly built kernels to the reference, since most devices and compilers are ones we have never met."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from strata_core import ops
from strata_core.ops import SHORT_TILE_TOKENS, TILE_TOKENS, Activate, Gemm, Matrix
from strata_core.runtime.builder import UNTYPED
from strata_core.runtime.matmul import allocate_activations, products
from strata_core.util.errors import BackendError
from strata_core.util.writing import published
from strata_core.weights.reference import dequantise, random_blocks
from strata_core.weights.types import QuantType

if TYPE_CHECKING:
    from strata_core.runtime.backend import Backend

# Rounding activations to 8 bits costs about 0.005; one wrong lane, nibble or scale costs over 0.1.
TOLERANCE = 0.02
_ROWS, _COLUMNS = 37, 1280
_WINDOWS, _TILED = (1, 2, 3, 8), (SHORT_TILE_TOKENS + 3, TILE_TOKENS + 3)  # one for each instantiation of the kernel
_REPORT = "please report the output of `strata doctor --test`"


def product_error(
    backend: "Backend", kind: QuantType, implementation: str | None = None, *, tiled: bool = False
) -> float:
    """The worst relative error of any token, against gguf's dequantiser in float64. NaN counts as infinite."""
    rng, memory, windows = np.random.default_rng(0), backend.memory, _TILED if tiled else _WINDOWS
    blocks = random_blocks(kind, _ROWS, _COLUMNS, rng)
    x = rng.standard_normal((max(windows), _COLUMNS), np.float32)
    expected = x.astype(np.float64) @ dequantise(blocks, kind).astype(np.float64).T
    weights, source = memory.place(blocks, "a check"), memory.place(x, "a check")
    out, rows = memory.allocate(4 * expected.size, "a check"), allocate_activations(memory, *x.shape)
    if tiled:
        rows = replace(rows, rounded=memory.allocate(2 * x.size, "a check"))
    errors: list[float] = []
    for tokens in windows:
        memory.upload(out, np.full(expected.shape, np.nan, np.float32))
        (product,) = products(backend, [(kind, Matrix(weights, rows=_ROWS))], rows, out, tokens=tokens)
        if isinstance(product, Gemm):
            product = replace(product, is_short=tokens < TILE_TOKENS)
        backend.record([Activate(source, rows, tokens), product], implementation).run()
        difference = memory.download(out, (tokens, _ROWS)) - expected[:tokens]
        errors.extend(np.linalg.norm(difference, axis=1) / np.linalg.norm(expected[:tokens], axis=1))
    for address in filter(None, (weights, source, out, rows.values, rows.packed, rows.rounded)):
        memory.free(address)
    return float(np.nan_to_num(errors, nan=np.inf).max())


def attention_error(backend: "Backend") -> float:
    """The same for tiled attention, which covers what products do not: tiles of float16, and transposed ones."""
    rng, memory, tokens, errors = np.random.default_rng(0), backend.memory, 37, []
    for size in ops.TILE_HEAD_SIZES:
        qkv = rng.standard_normal((tokens, 3, size)).astype(np.float16)
        queries, keys, values = qkv.astype(np.float64).swapaxes(0, 1)
        weights = np.tril(np.exp(queries @ keys.T / size**0.5))
        expected = weights / weights.sum(axis=1, keepdims=True) @ values
        arrays = qkv.astype(np.float32), qkv[:, 1].copy(), qkv[:, 2].copy(), np.zeros(1, np.int32)
        source, *stored, position = placed = [memory.place(array, "a check") for array in arrays]
        past = ops.KvCache(ops.KvTensor(stored[0]), ops.KvTensor(stored[1]), 1, size, tokens)
        out = allocate_activations(memory, tokens, size)
        backend.record(
            [ops.FlashAttention(ops.DecodeAttention(source, past, position, 0, out, size**-0.5, 0, tokens, 1))]
        ).run()
        difference = memory.download(out.values, expected.shape) - expected
        errors.extend(np.linalg.norm(difference, axis=1) / np.linalg.norm(expected, axis=1))
        for address in (*placed, out.values, out.packed):
            memory.free(address)
    return float(np.nan_to_num(errors, nan=np.inf).max())


def _passes(backend: "Backend", unit: str, kernel: str, check: Callable[[], bool]) -> bool:
    """The verdict on a kernel is kept beside its library, for each kind of device."""
    if backend.builder is None:
        return check()
    # A product's input is quantised by an untyped kernel, so the verdict depends on that library too.
    context = hashlib.sha256((backend.builder.key(UNTYPED) + backend.device.name).encode()).hexdigest()[:16]
    record = backend.builder.path(unit).with_suffix(f".{kernel}.{context}.checked")
    with suppress(OSError):
        return record.read_text() == "right"
    is_right = check()
    with suppress(OSError), published(record) as draft:  # in a read-only cache it is just checked again
        draft.write_text("right" if is_right else "wrong")
    return is_right


def needs_portable_product(backend: "Backend", kind: QuantType, portable: str) -> bool:
    def check() -> bool:
        if product_error(backend, kind) <= TOLERANCE:
            return True
        if (error := product_error(backend, kind, portable)) <= TOLERANCE:
            return False
        raise BackendError(f"no {kind.name} product is right on {backend.device.name} (error {error:.2g}): {_REPORT}")

    if is_wrong := not _passes(backend, kind.name, "gemv", check):
        logging.getLogger("strata").warning(
            f"the fast {kind.name} product gave wrong results on {backend.device.name}, "
            f"so the portable one is used; {_REPORT}"
        )
    return is_wrong


def tiles_are_right(backend: "Backend", kind: QuantType) -> bool:
    try:
        if not _passes(backend, kind.name, "gemm", lambda: product_error(backend, kind, tiled=True) <= TOLERANCE):
            fault = f"the tiled {kind.name} product gave wrong results"
        elif not _passes(backend, UNTYPED, "attention", lambda: attention_error(backend) <= TOLERANCE):
            fault = "tiled attention gave wrong results"
        else:
            return True
    except BackendError as error:  # a driver may refuse the instructions
        fault = f"the tiles did not run ({error})"
    logging.getLogger("strata").warning(
        f"{fault} on {backend.device.name}, so prompts take the slower decode kernels; {_REPORT}"
    )
    return False

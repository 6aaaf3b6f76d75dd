"""A short check of a backend against float64 NumPy, for machines that have only the installed package."""

import math
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from strata_core.api.experts import Experts
from strata_core.engine.request import parse_request
from strata_core.runtime.backend import Backend
from strata_core.runtime.self_check import TOLERANCE, attention_error, matmul_error
from strata_core.util.errors import BackendError
from strata_core.util.writing import naming_failures
from strata_core.weights.experts import ExpertLayer, ExpertMatrices, ExpertSet
from strata_core.weights.gguf_file import FileTensor
from strata_core.weights.reference import dequantise, random_blocks
from strata_core.weights.shards import Shard, map_file
from strata_core.weights.types import TYPES, QuantType

_EXPERTS, _TOP_K, _SLOTS, _WIDTH = 16, 4, 6, 256
_CALLS = (1, 1, 3, 8, 20, 1)  # tokens: decode, batches with more experts than slots, a prefill, decode again
_EXPERTS_TOLERANCE = 2 * TOLERANCE  # activations are rounded twice


@dataclass(frozen=True)
class Result:
    name: str
    passed: bool
    detail: str


def _mapped_experts(path: Path, blocks: NDArray[np.uint8], kind: QuantType) -> ExpertSet:
    """Writes one layer to a real file, since whether the device can read a mapped file is part of the check."""
    with naming_failures(path):
        path.write_bytes(blocks.tobytes())
    shard, nbytes = Shard(path, np.frombuffer(map_file(path), np.uint8), path.stat()), blocks.nbytes // 3
    gate, up, down = (
        ExpertMatrices(FileTensor(name, (_EXPERTS, _WIDTH, _WIDTH), kind.id, shard, index * nbytes, nbytes), _WIDTH)
        for index, name in enumerate(("gate", "up", "down"))
    )
    layer = ExpertLayer((gate, up, down), "SWIGLU", 0.0, None, None)
    return ExpertSet({0: layer}, _EXPERTS, _WIDTH, _WIDTH, _TOP_K, frozenset())


def _experts_error(backend: Backend, kind: QuantType) -> float:
    """Returns the worst relative error of any token through the expert cache, and closes the backend."""
    rng = np.random.default_rng(0)
    blocks = random_blocks(kind, 3 * _EXPERTS * _WIDTH, _WIDTH, rng)
    gate, up, down = dequantise(blocks, kind).astype(np.float64).reshape(3, _EXPERTS, _WIDTH, _WIDTH)
    errors = []
    with (
        tempfile.TemporaryDirectory(prefix="strata-") as folder,
        Experts(backend, _mapped_experts(Path(folder, "experts"), blocks, kind), parse_request(_SLOTS)) as experts,
    ):
        for tokens in _CALLS:
            x, weights = rng.standard_normal((tokens, _WIDTH), np.float32), rng.uniform(0.5, 1, (tokens, _TOP_K))
            ids = rng.random((tokens, _EXPERTS)).argsort()[:, :_TOP_K]
            g, u = (np.einsum("tkoi,ti->tko", matrices[ids], x) for matrices in (gate, up))
            expected = np.einsum("tkoi,tki,tk->to", down[ids], g / (1 + np.exp(-g)) * u, weights)
            difference = experts(0, x, ids, weights) - expected
            errors.extend(np.linalg.norm(difference, axis=1) / np.linalg.norm(expected, axis=1))
    return float(np.nan_to_num(errors, nan=math.inf).max())


def _judged(name: str, measure: Callable[[], float], limit: float) -> Result:
    try:
        error = measure()
    except BackendError as failure:
        return Result(name, False, str(failure))
    return Result(name, error <= limit, f"error {error:.2g}, limit {limit:g}")


def check(backend: Backend, types: list[QuantType]) -> Iterator[Result]:
    """Yields each check's result. `backend` needs SELF_CHECK off, or a wrong kernel would be replaced, and pass."""
    try:
        backend.prepare(types)
    except BackendError as failure:
        yield Result("build", False, str(failure))
        return
    for kind in types:
        yield _judged(f"{kind.name} product", partial(matmul_error, backend, kind), TOLERANCE)
        if backend.has_tiles:
            yield _judged(f"{kind.name} tiles", partial(matmul_error, backend, kind, tiled=True), TOLERANCE)
    if backend.has_tiles:
        yield _judged("attention tiles", partial(attention_error, backend), TOLERANCE)
    kind = TYPES["Q8_0"] if TYPES["Q8_0"] in types else types[0]
    name = f"{kind.name} experts through {_SLOTS} slots"
    yield _judged(name, partial(_experts_error, backend, kind), _EXPERTS_TOLERANCE)

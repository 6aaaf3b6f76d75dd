"""The work that is timed. Each probe opens on a backend, closes it, and offers runs that return what they computed."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from strata_core import ops
from strata_core.api.experts import Experts
from strata_core.api.gated_residual import GatedWeights, gated_products
from strata_core.engine.engine import Engine
from strata_core.engine.request import parse_request
from strata_core.experts.history import History
from strata_core.models.architectures import read_network
from strata_core.nn.weights import Weight
from strata_core.runtime.backend import Backend
from strata_core.weights.experts import find_experts
from strata_core.weights.gguf_file import ModelFile
from strata_core.weights.reference import random_blocks
from strata_core.weights.types import TYPES

Run = Callable[[], NDArray[np.float32]]  # a row for each token, and the same rows every time
Runs = dict[str, Run]
Probe = Callable[[Backend, Path], AbstractContextManager[Runs]]

_STEPS, _WINDOW, _PROMPTS = 8, 4, (48, 96, 192, 384)
_KEPT_LOGITS = 1024
_GATED_STREAMS, _GATED_HIDDEN, _GATED_RANK, _GATED_COPIES = 4, 2560, 320, 16  # Qwen3.8-Flash-Next's, past any L2


@contextmanager
def resident(backend: Backend, path: Path) -> Iterator[Runs]:
    """The whole model, with every expert on the device."""
    with ModelFile(path) as file:
        network = read_network(file)
        ids = [token % network.vocabulary for token in range(max(_PROMPTS))]
        model = Engine(backend, file, network, parse_request("100%", "auto", False), len(ids), History(), "off")

    def decode(size: int) -> NDArray[np.float32]:
        context, starts = model.emptied(), range(0, _STEPS * size, size)
        return np.array([context.window(ids[first : first + size])[0, :_KEPT_LOGITS].copy() for first in starts])

    def prompts() -> NDArray[np.float32]:
        return np.vstack([model.emptied().prompt(ids[:size], _WINDOW)[:, :_KEPT_LOGITS].copy() for size in _PROMPTS])

    with model:
        yield {"decode": partial(decode, 1), "windows": partial(decode, _WINDOW), "prompts": prompts}


@contextmanager
def missing(backend: Backend, path: Path) -> Iterator[Runs]:
    """The experts alone, behind a cache that holds a third of them, so that they keep crossing the link."""
    with ModelFile(path) as file:
        found = find_experts(file)
    rng, slots = np.random.default_rng(0), max(found.count * len(found.layers) // 3, found.top_k)

    def visits(tokens: int, repeats: int) -> Run:
        x, weights = rng.standard_normal((tokens, found.hidden), np.float32), np.ones((tokens, found.top_k), np.float32)
        routes = rng.random((repeats, len(found.layers), tokens, found.count)).argsort()[..., : found.top_k]
        return lambda: np.array(
            [experts(layer, x, ids, weights)[0] for route in routes for layer, ids in enumerate(route)]
        )

    with Experts(backend, found, parse_request(slots, "auto", False)) as experts:
        yield {"misses": visits(1, _WINDOW), "prompt misses": visits(min(_PROMPTS), 1)}


@contextmanager
def gated(backend: Backend, path: Path) -> Iterator[Runs]:
    """A chain of a gated residual's reads, each with its own copy of the weights."""
    with backend:
        rng, memory, kind = np.random.default_rng(0), backend.memory, TYPES["BF16"]
        width = _GATED_STREAMS * _GATED_HIDDEN
        shapes = (_GATED_RANK, width), (width, _GATED_RANK), (_GATED_STREAMS, width)
        arrays = [np.ones(width, np.float32).view(np.uint8), *(random_blocks(kind, *shape, rng) for shape in shapes)]
        copies = [
            GatedWeights(*(Weight(array, kind, address=memory.place(array, "weights")) for array in arrays))
            for _ in range(_GATED_COPIES)
        ]
        state = memory.place(rng.standard_normal((_WINDOW, width), np.float32), "work space")
        sums = -(-width // ops.HYPER_SLICE) * (_GATED_RANK + _GATED_STREAMS)
        normalised, partials, out, injection = (
            memory.allocate(4 * _WINDOW * size, "work space") for size in (width, sums, _GATED_HIDDEN, _GATED_STREAMS)
        )

        def reads(tokens: int) -> Run:
            streams = ops.HyperState(tokens, _GATED_STREAMS, _GATED_HIDDEN, _GATED_RANK, normalised, partials)
            split, operations = backend.settings.text("GR_PATH") != "plain", list[ops.Operation]()
            for weights in copies * 4:
                operations.append(ops.HyperNorm(streams, state, 0, 0, weights.gain.address, 1e-6, split))
                operations += gated_products(backend, weights, streams, out, injection)
            step = backend.record(operations)

            def run() -> NDArray[np.float32]:
                step.run()
                return memory.download(out, (tokens, _GATED_HIDDEN))

            return run

        yield {"gated": reads(1), "gated windows": reads(_WINDOW)}

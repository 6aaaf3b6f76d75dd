"""The work that is timed. Each probe opens on a backend, closes it, and offers runs that return what they computed."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from strata_core import nn
from strata_core.api.experts import Experts
from strata_core.engine.array_layer import Work, place_works
from strata_core.engine.engine import Engine
from strata_core.engine.executor import Executor
from strata_core.engine.request import parse_request
from strata_core.engine.weight_loader import checked_weight, load_weights
from strata_core.experts.profiles.history import History
from strata_core.models.architectures import read_network
from strata_core.ops.graph import Graph
from strata_core.ops.tensor import Tensor
from strata_core.runtime.backend import Backend
from strata_core.runtime.self_check import build_and_check
from strata_core.weights.experts import find_experts
from strata_core.weights.gguf_file import ModelFile
from strata_core.weights.reference import random_blocks
from strata_core.weights.types import TYPES, QuantType

Run = Callable[[], NDArray[np.float32]]  # a row for each token, and the same rows every time
Runs = dict[str, Run]
Probe = Callable[[Backend, Path], AbstractContextManager[Runs]]

_STEPS, _BATCH, _PROMPTS = 8, 4, (48, 96, 192, 384)
_KEPT_LOGITS = 1024
_STREAMS, _HIDDEN, _RANK, _COPIES = 4, 2560, 320, 16


@contextmanager
def resident(backend: Backend, path: Path) -> Iterator[Runs]:
    """Runs the whole model, with every expert on the device."""
    with ModelFile(path) as file:
        network = read_network(file)
        ids = [token % network.vocabulary for token in range(max(_PROMPTS))]
        model = Engine(backend, network, parse_request("100%", "auto", False), len(ids), History(), "off")

    def decode(size: int) -> NDArray[np.float32]:
        sequence, starts = model.emptied(), range(0, _STEPS * size, size)
        return np.array([sequence.decode(ids[first : first + size])[0, :_KEPT_LOGITS].copy() for first in starts])

    def prompts() -> NDArray[np.float32]:
        return np.vstack([model.emptied().prefill(ids[:size], _BATCH)[:, :_KEPT_LOGITS].copy() for size in _PROMPTS])

    with model:
        yield {"decode": partial(decode, 1), "windows": partial(decode, _BATCH), "prompts": prompts}


@contextmanager
def missing(backend: Backend, path: Path) -> Iterator[Runs]:
    """Runs the experts alone, behind a cache that holds a third of them, so that they keep crossing PCIe."""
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
        yield {"misses": visits(1, _BATCH), "prompt misses": visits(min(_PROMPTS), 1)}


def hyper_connection_chain(backend: Backend, kind: QuantType, copies: int, reads: int, tokens: int) -> Run:
    """Returns a run of so many reads at Qwen3.8-Flash-Next's sizes, which go round several copies of the weights."""
    rng, memory, width = np.random.default_rng(0), backend.memory, _STREAMS * _HIDDEN
    shapes = (_RANK, width), (width, _RANK), (_STREAMS, width)
    given = [checked_weight(np.ones((1, width), np.float32), None, "norm")]
    given += [checked_weight(random_blocks(kind, *shape, rng), kind.name, "matrix") for shape in shapes]
    build_and_check(backend, [kind])
    layers = []
    for _ in range(copies):
        load_weights(memory, weights := [w._replace(tensor=Tensor(w.tensor.shape, w.tensor.type)) for w in given])
        norm, down, up, inject = (weight.tensor for weight in weights)
        layers.append(nn.HyperConnection(norm, down, up, inject, 1e-6))
    graph = Graph(tokens, backend.settings)
    state = graph.empty(graph.tokens, _STREAMS, _HIDDEN)
    *_, x = (layers[index % copies].read(state)[0] for index in range(reads))
    place_works(backend, [work := Work.compile(graph, [state], [x])])
    memory.upload(state, rng.standard_normal(state.shape, np.float32))
    executor = Executor(backend, 1)

    def run() -> NDArray[np.float32]:
        executor.run(work.program, tokens)
        return memory.download(x)

    return run


@contextmanager
def gated(backend: Backend, path: Path) -> Iterator[Runs]:
    """Runs chains of a hyper-connection's reads, over more weights than any L2 cache holds."""
    with backend:
        chain = partial(hyper_connection_chain, backend, TYPES["BF16"], _COPIES, 4 * _COPIES)
        yield {"gated": chain(1), "gated windows": chain(_BATCH)}

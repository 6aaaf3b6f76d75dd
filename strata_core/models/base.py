"""The forward pass of a model whose every block is a mixer of tokens and then a mixture of experts."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from strata_core import ops
from strata_core.engine.placement import place_weights
from strata_core.engine.request import Request
from strata_core.experts.history import History
from strata_core.experts.runner import RoutedExperts
from strata_core.nn.moe import Mixture
from strata_core.nn.mtp import DraftInput
from strata_core.nn.ngrams import NGrams
from strata_core.nn.norm import Residual
from strata_core.nn.step import Batch, Block, Family, Mixer, Span, table_rows
from strata_core.nn.weights import DenseWeights, project
from strata_core.runtime.backend import Backend
from strata_core.runtime.matmul import allocate_inputs, from_row
from strata_core.runtime.memory import ALIGNMENT
from strata_core.util.errors import file_error
from strata_core.util.sizes import round_up
from strata_core.weights.gguf_file import ModelFile


def main_layers(file: ModelFile) -> range:
    """Those that follow them in a file draft further tokens."""
    count = file.integer("{arch}.block_count") - file.integer("{arch}.nextn_predict_layers", 0, minimum=0)
    if not 0 < count <= len(file.tensors):
        raise file_error(file.path, f"does not have tensors for {count} layers")
    return range(count)


class Transformer:
    """Constructing one touches no device; `allocate` and `start` do that."""

    def __init__(
        self,
        weights: DenseWeights,
        residual: Residual,
        mixers: Sequence[Mixer],
        mixture: Mixture,
        *,
        embedding_scale: float = 1.0,
        ngrams: NGrams | None = None,
        draft_input: DraftInput | None = None,
    ) -> None:
        """The layers have named their `weights`. With a `draft_input`, the last of them is the block that drafts."""
        file, hidden, experts = weights.file, residual.hidden, mixture.experts
        self._draft_input, self._layers = draft_input, main_layers(file)
        self.experts = replace(experts, layers={n: experts.layers[n] for n in self._layers})  # those of a profile
        self._weights, self._shards, self._embedding_scale = weights, file.shards, embedding_scale
        self._residual, self._mixture, self._ngrams = residual, mixture, ngrams
        self._mixers = dict(sorted((layer, mixer) for mixer in mixers for layer in mixer.layers))
        self._families: list[Family] = [residual, *(m for m in mixers if m.layers), mixture]
        self._families += filter(None, [ngrams, draft_input])

        self.vocabulary = weights.tensor("token_embd.weight").shape[0]
        self._embedding = weights.tensor("token_embd.weight", (self.vocabulary, hidden))
        head = "output.weight" if "output.weight" in file.tensors else "token_embd.weight"
        self._head = weights.matrix(head, self.vocabulary, hidden)
        drafting = {
            str(n) for n in range(len(self._mixers), min(file.integer("{arch}.block_count"), len(file.tensors)))
        }
        unread = (name for name in file.tensors if name.startswith("blk.") and name.split(".")[1] in drafting)
        weights.refuse_others([*experts.tensor_names, *unread])
        tables = [self._embedding.type, *([ngrams.table.type] if ngrams else [])]
        self.types = [*tables, *weights.types, *experts.types]

    @property
    def routed(self) -> RoutedExperts:
        return self._mixture.routed

    @property
    def states(self) -> list[Span]:
        """What each token overwrites. A model that has any cannot simply go back to an earlier position."""
        return [family.state for family in self._families if family.state]

    def allocate(self, backend: Backend, request: Request, context: int) -> None:
        """Takes what lasts from step to step."""
        self._backend, memory = backend, backend.memory
        for mixer in self._mixers.values():
            mixer.store_as(request.kv)
        backend.prepare(self.types)
        for family in self._families:
            family.allocate(backend, context)
        self.cut_multiple = max(mixer.cut_multiple for mixer in self._mixers.values())
        self.logits = memory.allocate(4 * ops.MAX_GEMV_TOKENS * self.vocabulary, "logits")
        experts = self._mixture.experts
        host_bytes = experts.nbytes + (self._weights.nbytes if backend.device.unified_memory else 0)
        self._placement = place_weights(backend, request, self._shards, host_bytes, experts.largest_tensor)
        self._disk = self._placement.disk
        self._weights.allocate(backend, may_map=self._placement.in_place)

    def plan(self, request: Request, context: int, take_work_space: Callable[[int], None]) -> None:
        """Takes the rest of what it will need, or fails. `take_work_space` takes the caller's own, for a chunk."""

        def take_all_work_space(chunk: int) -> None:
            take_work_space(chunk)
            for family in self._families:
                if isinstance(family, Mixer | NGrams):
                    family.lay_over(self.routed.overlay)
                family.take_work_space(chunk)
            # The head takes a prompt's tokens a window at a time, so that form is kept for all of them.
            self._x = allocate_inputs(self._backend, chunk, chunk, self._residual.hidden, self.types)
            if self._draft_input:  # whose block runs before the head has read the model's own
                self._draft_x = allocate_inputs(
                    self._backend, chunk, ops.MAX_GEMV_TOKENS, self._residual.hidden, self.types
                )

        self.routed.allocate(
            replace(request, chunk_multiple=self.cut_multiple), self._placement, context, take_all_work_space
        )

    def start(self, history: History) -> None:
        """Copies the weights in."""
        self.routed.announce()
        self._weights.copy(self._backend.memory, self._disk)
        self.routed.start(history, loads_all=True)

    def _embedding_bytes(self, tokens: int) -> int:
        return round_up(self._embedding.rows(0, tokens).nbytes, ALIGNMENT)

    def input_bytes(self, tokens: int) -> int:
        """A step's input is its tokens' rows of the embedding, and then of any n-gram table, as they are stored."""
        ngrams = self._ngrams.table.rows(0, tokens * self._ngrams.heads).nbytes if self._ngrams else 0
        return self._embedding_bytes(tokens) + round_up(ngrams, ALIGNMENT)

    def write_input(self, target: NDArray[np.uint8], ids: Sequence[int], first: int, is_draft: bool = False) -> None:
        """For `ids[first:]`."""
        rows = table_rows(self._embedding, np.array(ids[first:]), self._disk)
        target[: rows.size] = rows.ravel()
        if (ngrams := self._ngrams) and not is_draft:
            rows = table_rows(ngrams.table, ngrams.rows(ids, first).ravel(), self._disk)
            target[self._embedding_bytes(len(ids) - first) :][: rows.size] = rows.ravel()

    def _embed(self, given: int, batch: Batch) -> ops.Operation:
        kind, residual = self._embedding.type, self._residual
        return ops.Dequantise(kind, given, residual.embedded, batch.tokens, residual.hidden, self._embedding_scale)

    def _block(self, layer: int, joint: int, output: ops.WeightedSum, x: ops.Activations, batch: Batch) -> Block:
        yield from self._residual.join(joint, output, x, batch)
        output = yield from self._mixers[layer](layer, x, batch)
        yield from self._residual.join(joint + 1, output, x, batch)
        return (yield from self._mixture(layer, x, batch))

    def forward(self, given: int, batch: Batch) -> Iterator[ops.Operation]:
        """`given` is the address of the input."""
        yield self._embed(given, batch)
        if ngrams := self._ngrams:
            rows, table = given + self._embedding_bytes(batch.tokens), ngrams.table
            yield ops.Dequantise(table.type, rows, ngrams.embedded, batch.tokens * ngrams.heads, table.shape[1], 1.0)
        output = ops.WeightedSum()
        for layer in self._layers:
            output = yield from self._block(layer, 2 * layer, output, self._x.of(batch.is_prefill), batch)
        yield from self._residual.join(2 * len(self._layers), output, self._x.window, batch)
        if self._draft_input:
            yield from self._follow(self._draft_input, given, batch)

    def _follow(self, draft_input: DraftInput, given: int, batch: Batch) -> Iterator[ops.Operation]:
        """Gives the block that drafts its keys and values for the tokens just read."""
        residual, layer, x = self._residual, draft_input.layer, self._draft_x.of(batch.is_prefill)
        yield self._embed(given, batch)
        yield from draft_input.follow(residual.embedded, residual.stream, batch)
        if batch.is_prefill:  # which the cache expects in every layer
            yield from self._block(layer, 2 * layer + 1, ops.WeightedSum(), x, batch)
        else:
            yield from residual.join(2 * layer + 1, ops.WeightedSum(), x, batch)
            yield from self._mixers[layer](layer, x, batch)

    def draft(self, given: int, batch: Batch, is_first: bool) -> Iterator[ops.Operation]:
        """In place of `forward`, for one token beyond those read. Unless it `is_first`, the last step drafted too."""
        assert self._draft_input
        residual, layer, x = self._residual, self._draft_input.layer, self._x.window
        yield self._embed(given, batch)
        yield from self._draft_input.lead(residual.embedded, residual.stream, batch, is_first)
        output = yield from self._block(layer, 2 * layer + 1, ops.WeightedSum(), x, batch)
        yield from residual.join(2 * layer + 3, output, x, batch)

    def replay(self, batch: Batch) -> Iterator[ops.Operation]:
        for family in self._families:
            yield from family.replay(batch)

    def predict(self, first: int, tokens: int) -> Iterator[ops.Operation]:
        """Fills `logits` for up to MAX_GEMV_TOKENS of the tokens of the last forward pass."""
        return project(self._backend, [self._head], from_row(self._x.window, first), self.logits, tokens)

"""The input of a block that drafts (MTP): each token's embedding, with the model's last state for the one before."""

from collections.abc import Iterator

from strata_core import ops
from strata_core.nn.step import Batch, Family
from strata_core.nn.weights import DenseWeights, project
from strata_core.runtime.backend import Backend
from strata_core.runtime.matmul import allocate_inputs


class DraftInput(Family):
    """It reads the residual's state, and puts the block's own first state in its place."""

    def __init__(self, weights: DenseWeights, layer: int) -> None:
        file, prefix, self.layer = weights.file, f"blk.{layer}.nextn.", layer
        self._hidden, self._count = (
            file.integer("{arch}." + k) for k in ("embedding_length", "hyper_connection.count")
        )
        self._epsilon, self._width = file.number("{arch}.attention.layer_norm_rms_epsilon"), self._count * self._hidden
        self._projection = weights.matrix(prefix + "eh_proj.weight", self._hidden, 2 * self._hidden)
        self._gains = (
            weights.vector(prefix + "enorm.weight", self._hidden),
            weights.vector(prefix + "hnorm.weight", self._width),
        )

    def allocate(self, backend: Backend, context: int) -> None:
        super().allocate(backend, context)
        self._last = self._take_state(self._width)  # the model's state for the context's last token
        self._window = self._take_for_replay(self._width)

    def take_work_space(self, chunk: int) -> None:
        rows, window_rows = chunk * self._count, ops.MAX_GEMV_TOKENS * self._count
        self._paired = self._floats(rows, 2 * self._hidden)
        self._via = allocate_inputs(self._backend, rows, window_rows, 2 * self._hidden, [self._projection.type])

    def _pair(self, embedded: int, state: int, before: int, batch: Batch) -> ops.Operation:
        streams = ops.HyperState(batch.tokens, self._count, self._hidden, 0, 0, 0)
        gains = self._gains[0].address, self._gains[1].address
        return ops.MtpNorms(streams, embedded, state, before, batch.position, *gains, self._epsilon, self._paired)

    def _replace(self, state: int, batch: Batch) -> Iterator[ops.Operation]:
        yield ops.Activate(self._paired, x := self._via.of(batch.is_prefill), rows := batch.tokens * self._count)
        yield from project(self._backend, [self._projection], x, state, rows)

    def _keep_last(self, states: int, batch: Batch) -> ops.Operation:
        return ops.Copy(states + 4 * (batch.tokens - 1) * self._width, self._last, self._width)

    def follow(self, embedded: int, state: int, batch: Batch) -> Iterator[ops.Operation]:
        """For the tokens that the model has just read."""
        yield self._pair(embedded, state, self._last, batch)
        yield self._keep_last(state, batch)
        if not batch.is_prefill:
            yield ops.Copy(state, self._window, batch.tokens * self._width)
        yield from self._replace(state, batch)

    def lead(self, embedded: int, state: int, batch: Batch, is_first: bool) -> Iterator[ops.Operation]:
        """For one token that it has not. Unless that `is_first`, the last step drafted the one before."""
        yield self._pair(embedded, 0, self._last if is_first else state, batch)
        yield from self._replace(state, batch)

    def replay(self, batch: Batch) -> Iterator[ops.Operation]:
        yield self._keep_last(self._window, batch)

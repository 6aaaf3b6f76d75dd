"""Runs a model's steps: it loads the weights, writes each step's inputs, and calls the executor."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from strata_core.engine.executor import Executor
from strata_core.engine.model_memory import ModelMemory
from strata_core.engine.pager import Pager
from strata_core.engine.tracing import MAX_DECODE_TOKENS, ForwardPass
from strata_core.engine.weight_loader import copy_weights
from strata_core.experts.profiles.history import History
from strata_core.experts.runner import ExpertRunner
from strata_core.runtime.memory import host_view
from strata_core.weights.disk import Disk
from strata_core.weights.gguf_file import FileTensor
from strata_core.weights.shards import LOOKUP_TABLE

Logits = NDArray[np.float32]  # [rows, vocabulary]: a view of pinned memory, valid until the next step

_KEPT_GRAPHS = 80


class ModelRunner:
    def __init__(self, memory: ModelMemory, history: History) -> None:
        self._memory, self._programs, backend = memory, memory.programs, memory.backend
        self.plan, self.context, self.chunk_multiple = memory.plan, memory.context, memory.chunk_multiple
        self.is_recurrent = bool(memory.states)
        copy_weights(backend.memory, memory.to_copy, memory.disk)
        for table, _, contents in memory.cache.entries.values():
            if contents:
                backend.memory.upload(table, contents())
        self.pager = Pager(backend.memory, memory.pages, memory.page_tables, self.context.page_bytes)
        experts = None
        if cache := memory.expert_cache:
            top_k = cache.experts.top_k
            experts = ExpertRunner(
                backend, cache, memory.groups, history, self.plan.chunk, top_k, MAX_DECODE_TOKENS * top_k
            )
        self.executor = Executor(backend, _KEPT_GRAPHS, memory.queues, experts)

        inputs = self._programs.pinned_inputs
        self._position, self._last_row, self._logit_rows = map(
            host_view, (inputs.position, inputs.last_row, inputs.logit_rows)
        )
        self._table_rows = {lookup: host_view(rows).view(np.uint8) for lookup, rows in inputs.table_rows.items()}
        self._logits: Logits = host_view(self._programs.pinned_logits)

    def _write_header(self, position: int, tokens: int, logit_rows: range) -> None:
        self._position[0], self._last_row[0], self._logit_rows[: len(logit_rows)] = position, tokens - 1, logit_rows

    def _run(self, forward: ForwardPass, ids: Sequence[int], first: int, position: int, logit_rows: int) -> Logits:
        tokens = len(ids) - first
        self._write_header(position, tokens, range(tokens - logit_rows, tokens))
        for lookup in forward.lookups:
            rows = _table_rows(lookup.table, lookup.row_ids(ids, first).ravel(), self._memory.disk)
            self._table_rows[lookup][: rows.size] = rows.ravel()
        program = forward.whole if logit_rows else forward.body
        self.executor.run(program, tokens, logit_rows, can_repeat=not self.is_recurrent)
        return self._logits[:logit_rows]

    def forward(self, ids: Sequence[int], first: int, is_prefill: bool, logit_rows: int) -> Logits:
        """Runs the model on a sequence's `ids` from position `first` on. Returns the logits after the last few."""
        return self._run(self._programs.prefill if is_prefill else self._programs.decode, ids, first, first, logit_rows)

    def prefill_logits(self, rows: range) -> Logits:
        """Returns the logits after some tokens of the prefill that has just run."""
        self._logit_rows[: len(rows)] = rows
        self.executor.run(self._programs.prefill.head, 0, len(rows))
        return self._logits[: len(rows)]

    def draft(self, token: int, position: int, is_first: bool) -> Logits:
        """Returns the MTP head's logits after a token that the model has not read."""
        return self._run(self._programs.drafts[is_first], [token], 0, position, 1)

    def replay(self, position: int, tokens: int) -> None:
        """After rejected draft tokens, reruns the recurrences from the checkpoint over the accepted ones."""
        self._write_header(position, tokens, range(0))
        self.executor.run(self._programs.decode.replay, tokens, 0)

    def save_state(self, checkpoint: int) -> None:
        self._memory.backend.memory.copy(self._memory.checkpoints[checkpoint], self._memory.states)

    def restore_state(self, checkpoint: int) -> None:
        self._memory.backend.memory.copy(self._memory.states, self._memory.checkpoints[checkpoint])


def _table_rows(table: FileTensor, rows: NDArray[np.integer], disk: Disk | None) -> NDArray[np.uint8]:
    """Returns rows of an embedding table, as the file stores them."""
    if not disk and table.name != LOOKUP_TABLE:
        return np.take(table.data, rows, axis=0)
    row_bytes = table.rows(0, 1).nbytes
    offsets = table.offset + row_bytes * rows.astype(np.int64)
    if disk:
        distinct, places = np.unique(offsets, return_inverse=True)
        return disk.gather(table.shard, distinct.tolist(), row_bytes)[places]
    table.shard.expect(np.sort(offsets), row_bytes)
    return np.take(table.data, rows, axis=0)

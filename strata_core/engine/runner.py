"""Runs a model's steps: it loads the weights, writes each step's inputs, and calls the executor."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from strata_core.engine.executor import Executor
from strata_core.engine.model_memory import ModelMemory
from strata_core.engine.pager import Pager
from strata_core.engine.sampler import Floats
from strata_core.engine.tracing import MAX_DECODE_TOKENS, ForwardPass
from strata_core.engine.weight_loader import copy_weights
from strata_core.experts.profiles.history import History
from strata_core.experts.residency import expert_map
from strata_core.experts.runner import ExpertRunner
from strata_core.experts.stats import CacheStats, total_stats
from strata_core.kv.prefix import CachedSequence
from strata_core.nn.step import SEGMENT_WORDS
from strata_core.ops.tensor import Tensor
from strata_core.runtime.memory import host_view
from strata_core.weights.disk import Disk
from strata_core.weights.gguf_file import FileTensor
from strata_core.weights.shards import LOOKUP_TABLE, FileWatch

_KEPT_GRAPHS = 80


class StepData(NamedTuple):
    """A step's inputs as plain data, which stays valid while the step waits in a queue or goes to another machine."""

    is_prefill: bool
    tokens: int
    logit_rows: int
    segments: list[int | None]
    row_ids: list[NDArray[np.integer]]  # for each of the model's lookups


class ModelRunner:
    """A step leaves its result in `logits`. A decode step may still be running when its method returns."""

    def __init__(self, memory: ModelMemory, history: History) -> None:
        self._memory, self._programs, backend = memory, memory.programs, memory.backend
        self.plan, self.context, self.chunk_multiple = memory.plan, memory.context, memory.chunk_multiple
        self.is_recurrent, self.parallel = bool(memory.states), memory.parallel
        self.has_windows = any(layout.window for layout in memory.page_tables)
        copy_weights(backend.memory, memory.to_copy, memory.disk)
        for table, _, contents in memory.cache.entries.values():
            if contents:
                backend.memory.upload(table, contents())
        experts = None
        if cache := memory.expert_cache:
            top_k = cache.experts.top_k
            experts = ExpertRunner(
                backend, cache, memory.groups, history, self.plan.chunk, top_k, MAX_DECODE_TOKENS * top_k
            )
        self.executor = Executor(backend, _KEPT_GRAPHS, memory.queues, experts, memory.weight_fetches)

        inputs = self._programs.pinned_inputs
        self._segments, self._logit_rows = host_view(inputs.segments), host_view(inputs.logit_rows)
        self._table_rows = {lookup: host_view(rows).view(np.uint8) for lookup, rows in inputs.table_rows.items()}
        self.logits = self._programs.logits
        self._files = FileWatch(memory.network.weights.file.shards)

    @cached_property
    def pager(self) -> Pager:
        return Pager({self._memory.stage_plan: self._memory}, self.context.page_bytes)

    @property
    def is_asynchronous(self) -> bool:
        return self.executor.is_asynchronous

    @property
    def has_queued_chunks(self) -> bool:
        return False

    def drain(self) -> None:
        """Waits for the prefill chunks that are only queued. One device queues none."""

    def stats(self) -> CacheStats:
        return self.executor.experts.cache.stats if self.executor.experts else total_stats([])

    def expert_map(self) -> list[str]:
        return expert_map(self.executor.experts.cache) if self.executor.experts else []

    def most_pages(self, tokens: int) -> int:
        """Returns the most pages that a sequence of this length holds while it runs."""
        return self._memory.cache.most_pages(min(tokens, self.context.tokens), self.plan.chunk)

    def _step(self, sequences: Sequence[CachedSequence], is_prefill: bool, logit_rows: int) -> StepData:
        segments: list[int | None] = []
        row_ids: list[list[NDArray[np.integer]]] = []
        row = 0
        for sequence in sequences:
            count = len(sequence.ids) - sequence.length
            segments += (sequence.length, sequence.slot, row, row + count) * (1 if is_prefill else count)
            row_ids.append([lookup.row_ids(sequence.ids, sequence.length).ravel() for lookup in self._table_rows])
            row += count
        joined = row_ids[0] if len(sequences) == 1 else list(map(np.concatenate, zip(*row_ids, strict=True)))
        return StepData(is_prefill, row, logit_rows, segments, joined)

    def _pass_for(self, step: StepData) -> ForwardPass:
        return self._programs.prefill if step.is_prefill else self._programs.decode

    def _write_inputs(self, forward: ForwardPass, step: StepData) -> None:
        self._memory.backend.synchronise()  # the last step must have read its own
        self._files.check(at_once=step.is_prefill)
        self._segments[: len(step.segments)] = step.segments
        for row in range(step.logit_rows):  # which is quicker than a slice for the usual single one
            self._logit_rows[row] = step.tokens - step.logit_rows + row
        for index, (lookup, target) in enumerate(self._table_rows.items()):
            if lookup in forward.lookups:
                rows = table_rows(lookup.table, step.row_ids[index], self._memory.disk)
                target[: rows.size] = rows.ravel()

    def _run(self, forward: ForwardPass, step: StepData, then: Callable[[], None] | None = None) -> None:
        program = forward.whole if step.logit_rows else forward.body
        self.executor.run(
            program, step.tokens, step.logit_rows, can_repeat=not self.is_recurrent, waits=step.is_prefill, then=then
        )

    def forward(self, sequences: Sequence[CachedSequence], is_prefill: bool, logit_rows: int) -> None:
        """Runs each sequence's ids beyond its length, with logits for the last rows. A prefill takes only one."""
        step = self._step(sequences, is_prefill, logit_rows)
        self._write_inputs(forward := self._pass_for(step), step)
        self._run(forward, step)

    def prefill_logits(self, rows: range) -> Floats:
        """Returns the logits after some tokens of the prefill that has just run."""
        self._logit_rows[: len(rows)] = rows
        self.executor.run(self._programs.prefill.head, 0, len(rows))
        return self.logits.read(len(rows))

    def draft(self, sequence: CachedSequence, ids: Sequence[int]) -> None:
        """Runs the MTP head on the last of some further ids, which the model has not read."""
        segment = [sequence.length + len(ids) - 1, sequence.slot, 0, 1]
        row_ids = [np.array(ids[-1:])]  # the head reads only the first table, which is the token embedding
        forward, step = self._programs.drafts[len(ids) == 1], StepData(False, 1, 1, segment, row_ids)
        self._write_inputs(forward, step)
        self._run(forward, step)

    def _states(self, sequence: CachedSequence) -> tuple[Tensor, Tensor]:
        """Returns a sequence's recurrent state, and its copy from before a draft."""
        assert sequence.slot is not None
        return self._memory.states[sequence.slot], self._memory.states[self._memory.slots + sequence.slot]

    def save_state(self, sequence: CachedSequence) -> None:
        state, copy = self._states(sequence)
        self._memory.backend.memory.copy(copy, state)

    def replay(self, accepted: Sequence[tuple[CachedSequence, range]]) -> None:
        """After rejected draft tokens, reruns the recurrences from the saved states over the accepted rows."""
        self._memory.backend.synchronise()
        segments = self._segments.reshape(-1, SEGMENT_WORDS)
        segments[:] = 0  # which leaves the other sequences alone
        for sequence, rows in accepted:
            self._memory.backend.memory.copy(*self._states(sequence))
            segments[rows] = sequence.length - len(rows), sequence.slot, rows.start, rows.stop
        self.executor.run(self._programs.decode.replay, max(rows.stop for _, rows in accepted), 0)


def table_rows(table: FileTensor, rows: NDArray[np.integer], disk: Disk | None) -> NDArray[np.uint8]:
    """Returns rows of an embedding table, as the file stores them."""
    if not disk and table.name != LOOKUP_TABLE:
        return table.data.take(rows, axis=0)
    row_bytes = table.rows(0, 1).nbytes
    offsets = table.offset + row_bytes * rows.astype(np.int64)
    if disk:
        distinct, places = np.unique(offsets, return_inverse=True)
        return disk.gather(table.shard, distinct.tolist(), row_bytes)[places]
    table.shard.expect(np.sort(offsets), row_bytes)
    return table.data.take(rows, axis=0)

"""Runs a model whose layers are divided between stages: pipeline parallelism."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from itertools import pairwise
from typing import Any, cast

import numpy as np

from strata_core.engine.division import divide
from strata_core.engine.model_memory import ModelMemory
from strata_core.engine.pager import Pager
from strata_core.engine.request import Request
from strata_core.engine.runner import StepData
from strata_core.engine.sampler import Floats
from strata_core.engine.stage import Residual, Stage, StageRunner
from strata_core.engine.stage_plan import StagePlan, joined_plan, plan_lines
from strata_core.engine.stage_queue import Caller, LocalCaller, QueuedMemory, StageQueues
from strata_core.experts.profiles.history import History
from strata_core.experts.stats import CacheStats, total_stats
from strata_core.kv.prefix import CachedSequence
from strata_core.models.architectures import Network
from strata_core.runtime.backend import Backend
from strata_core.runtime.registry import open_host
from strata_core.util.errors import InputError, StrataError
from strata_core.util.tasks import Task


class Pipeline(StageRunner):
    """The last stage's runner, which also drives the earlier stages. So logits and MTP drafts are always at hand.

    A prefill chunk that needs no logits is only queued, and the next one follows it through the stages.
    """

    def __init__(
        self,
        memory: ModelMemory,
        history: History,
        plans: Sequence[StagePlan],
        earlier: Sequence[Caller],
        queues: StageQueues,
    ) -> None:
        super().__init__(memory, history)
        self._plans, self._earlier, self._queues = plans, earlier, queues
        self.plan = joined_plan(plans)
        assert self.plan.context
        self.context, self.parallel = self.plan.context, min(plan.parallel for plan in plans)
        self.chunk_multiple = max(plan.chunk_multiple for plan in plans)
        self.is_recurrent = any(plan.state_bytes for plan in plans)
        self.has_windows = any(layout.window for plan in plans for layout in plan.layouts)
        proxies = {plan: cast(ModelMemory, QueuedMemory(queues, stage)) for stage, plan in enumerate(plans)}
        self.pager = Pager(proxies, self.context.page_bytes)
        self._chunks: list[Task[Residual]] = []  # the latest that were queued
        local = [cast(Stage, each.stage).runner for each in earlier if isinstance(each, LocalCaller)]
        has_events = len(local) == len(earlier) and all(after.can_follow(of) for of, after in pairwise([*local, self]))
        self._chained = local if has_events else []

    @property
    def is_asynchronous(self) -> bool:
        return bool(self._chained) and all(runner.executor.is_asynchronous for runner in (*self._chained, self))

    @property
    def has_queued_chunks(self) -> bool:
        return bool(self._chunks)

    def most_pages(self, tokens: int) -> int:
        return sum(plan.most_bytes(min(tokens, self.context.tokens)) for plan in self._plans)

    def _collect(self, waits: bool) -> None:
        """A failure may be that of an earlier chunk, whose tokens already count as cached. So it empties the cache."""
        try:
            self._queues.collect(waits)
        except BaseException:
            self.pager.is_suspect = True
            raise

    def drain(self) -> None:
        self._collect(waits=True)
        self._chunks.clear()

    def forward(self, sequences: Sequence[CachedSequence], is_prefill: bool, logit_rows: int) -> None:
        if not self._chunks:
            self._memory.backend.synchronise()  # then every stage has read the last step's residual
        if is_prefill and (self._chunks or not logit_rows):
            self._queue_chunk(self._step(sequences, True, logit_rows))
            return
        self.drain()
        # Resident weights are read once for a whole batch. Only misses make its parts quicker than the whole.
        is_plain_batch = 1 < len(sequences) == logit_rows and not self.plan.cache.is_complete
        if is_plain_batch:
            self._decode_in_parts(sequences)
        elif self._chained and not is_prefill:
            self._launch_from(0, self._step(sequences, False, logit_rows))
        else:
            step, residual = self._step(sequences, is_prefill, logit_rows), None
            for stage in range(len(self._plans)):
                residual = self._call(stage, "run", step, residual)

    def _call(self, stage: int, method: str, step: StepData, residual: Residual | None) -> Any:
        """Calls a method of a stage's runner. Only the last stage computes logits."""
        if stage == len(self._earlier):
            return getattr(self, method)(step, residual)
        return self._earlier[stage](f"runner.{method}", step._replace(logit_rows=0), residual)

    def _launch_from(self, stage: int, step: StepData) -> None:
        before = self._chained[stage - 1] if stage else None
        if stage == len(self._chained):
            self.launch(step, before, None)
        else:
            self._chained[stage].launch(
                step._replace(logit_rows=0), before, partial(self._launch_from, stage + 1, step)
            )

    def _submit(self, step: StepData) -> Task[Any]:
        """Queues a step on every stage. Each waits for the residual from the one before.

        A stage in this process leaves the residual in its pinned memory, so it goes on only once the next has a copy.
        """

        def call_after(before: Task[Any], stage: int, method: str) -> Any:
            return self._call(stage, method, step, before.result())

        task = self._queues.submit(0, self._call, 0, "run", step, None)
        for stage, sender in enumerate(self._earlier, 1):
            if isinstance(sender, LocalCaller):
                task = self._queues.submit(stage, call_after, task, stage, "receive")
                self._queues.submit(stage - 1, task.wait)
            task = self._queues.submit(stage, call_after, task, stage, "run")
        return task

    def _queue_chunk(self, step: StepData) -> None:
        """Each stage can then be at one chunk, with one more waiting for the first."""
        self._chunks.append(self._submit(step))
        if step.logit_rows:
            self.drain()
        elif len(self._chunks) > len(self._plans):
            self._chunks.pop(0).wait()
            self._collect(waits=False)

    def _decode_in_parts(self, sequences: Sequence[CachedSequence]) -> None:
        """Sends a micro-batch for each stage through them all. The last goes first, and its logits move to its rows."""
        logits, memory = self.logits.tensor, self._memory.backend.memory
        for rows in reversed(np.array_split(range(len(sequences)), min(len(self._plans), len(sequences)))):
            first, count = int(rows[0]), len(rows)
            self._chunks.append(self._submit(self._step(sequences[first : first + count], False, count)))
            if first:
                self._queues.submit(len(self._earlier), memory.copy, logits[first : first + count], logits[:count])
        self.drain()

    def prefill_logits(self, rows: range) -> Floats:
        self.drain()
        return super().prefill_logits(rows)

    def draft(self, sequence: CachedSequence, ids: Sequence[int]) -> None:
        self.drain()
        super().draft(sequence, ids)

    def _on_recurrent_stages(self, method: str, argument: object) -> None:
        self.drain()
        for caller, plan in zip(self._earlier, self._plans, strict=False):
            if plan.state_bytes:
                caller(method, argument)

    def save_state(self, sequence: CachedSequence) -> None:
        self._on_recurrent_stages("runner.save_state", _place_of(sequence))
        if self._memory.states:
            super().save_state(sequence)

    def replay(self, accepted: Sequence[tuple[CachedSequence, range]]) -> None:
        self._on_recurrent_stages("runner.replay", [(_place_of(sequence), rows) for sequence, rows in accepted])
        if self._memory.states:
            super().replay(accepted)

    def stats(self) -> CacheStats:
        self.drain()
        return total_stats([*(caller("runner.stats") for caller in self._earlier), super().stats()])

    def expert_map(self) -> list[str]:
        self.drain()
        return [row for caller in self._earlier for row in caller("runner.expert_map")] + super().expert_map()


def _place_of(sequence: CachedSequence) -> CachedSequence:
    """Returns a sequence's slot and length alone, to send to another process."""
    place = CachedSequence([])
    place.slot, place.length = sequence.slot, sequence.length
    return place


def plan_stages(
    callers: Sequence[Caller], network: Network, request: Request, max_context: int | None, drafts: bool
) -> list[StagePlan]:
    """Divides the layers, and allocates every stage's memory. It copies nothing."""
    shares = divide(network, [caller("offer") for caller in callers], request)
    plans = list[StagePlan]()
    for caller, share in zip(callers, shares, strict=True):
        try:
            plans.append(caller("plan", share, max_context, drafts))
        except StrataError as error:  # its sizes are those of one stage, and not those that the user gave
            raise type(error)(f"stage {len(plans) + 1} of {len(callers)}: {error}") from None
    return plans


def open_pipeline(
    earlier: Sequence[Backend | Caller],
    last: Stage,
    request: Request,
    max_context: int | None,
    history: History,
    drafts: bool,
    at_close: ExitStack,
) -> Pipeline:
    """Plans and loads every stage. An earlier one is a device of this process, or a stage that another has opened."""
    backends, network = [each for each in earlier if isinstance(each, Backend)], last.network
    for rank, each in enumerate(earlier, 1):
        if not isinstance(each, Backend) and each("fingerprint") != last.fingerprint():
            raise InputError(f"rank {rank} has another model file than rank 0, or another --draft or release")
    if history.recording and len(backends) < len(earlier):
        raise InputError("a profile or a hotlist cannot be recorded over several ranks")
    host = open_host()  # one pool of CPU workers serves every stage's offloading
    for backend in *backends, last.backend:
        backend.offload_host = host
    for backend in host, *backends:
        at_close.enter_context(backend)
    callers = [
        LocalCaller(Stage(each, network.for_another_stage())) if isinstance(each, Backend) else each for each in earlier
    ]
    plans = plan_stages([*callers, LocalCaller(last)], network, request, max_context, drafts)
    for line in plan_lines(plans):
        logging.getLogger("strata").info(line)
    queues = StageQueues([*callers, LocalCaller(last)])
    at_close.callback(queues.close)
    for stage in range(len(callers)):  # other machines load meanwhile
        queues.post(stage, "load", history, any(plan.state_bytes for plan in plans))
    pipeline = Pipeline(last.memory, history, plans, callers, queues)
    queues.collect(waits=True)
    return pipeline

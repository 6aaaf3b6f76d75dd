"""Chooses each step of a model that several requests share: continuous batching, with chunked prefill."""

from collections.abc import Callable
from itertools import accumulate
from time import monotonic, perf_counter

from strata_core.engine.continuation import Continuation
from strata_core.engine.draft_policy import DraftPolicy
from strata_core.engine.executor import LostStepError
from strata_core.engine.runner import ModelRunner
from strata_core.engine.sequence import Sequence
from strata_core.engine.tracing import MAX_DECODE_TOKENS
from strata_core.runtime.memory import NoRoomError

_TURN_TOKENS = 256  # after this many, a request lets those that wait go first


class Scheduler:
    """It has no thread. Whoever needs a token calls `step` under the model's lock, which serves the others too."""

    def __init__(self, runner: ModelRunner) -> None:
        self._runner, self._pager = runner, runner.pager
        self._queue: list[Continuation] = []
        self._stepping: list[Continuation] = []  # those of a step that has not finished
        self.is_launched = False  # that step was launched ahead, and lacks only its sampling
        self._pages = runner.context.shared_pages  # fewer while memory that the plan counted on cannot be had
        self._prefill_due = 0.0
        self._draft_policy = DraftPolicy()
        self.drafted = self.accepted = 0

    def add(self, request: Continuation) -> None:
        self._queue.append(request)

    def step(self) -> None:
        """Runs one decode batch or one prefill chunk. A failure goes to the requests that it concerns.

        Where it can, it then launches the next decode batch, which runs while the readers take their tokens. The next
        call only has to finish that. A first token does not wait for a launch, though: its request may bring the batch
        to a size that has no graph yet, and recording one takes as long as several steps.
        """
        wanted = [request for request in self._queue if request.is_awaited or not request.ready]  # not paused
        was_launched = self.is_launched
        self.update_queue()
        if not was_launched and (running := self._running(wanted)):
            self._attempt(self._choose_step, running)
        if self._runner.is_asynchronous and not self._stepping:
            running = self._running(wanted)
            if running and all(each.is_decoding and each.generated > 1 and not each.drafter for each in running):
                self._attempt(self._launch, running)

    def _attempt(self, action: Callable[[list[Continuation]], None], running: list[Continuation]) -> None:
        """Runs a step or a part of one. If that fails, `_stepping` is left for `update_queue` to clear away."""
        try:
            action(running)
        except LostStepError:
            return  # their sequences are built again
        except Exception as error:
            if not (isinstance(error, NoRoomError) and len(running) > 1):
                for request in self._stepping or running[:1]:
                    request.fail(error)
                return
            self._pages = sum(map(self._most_pages, running)) - 1
        if not self.is_launched:
            self._stepping = []

    def _choose_step(self, running: list[Continuation]) -> None:
        decoding = [request for request in running if request.is_decoding]
        if len(decoding) == len(running) or (decoding and monotonic() < self._prefill_due):
            self._decode(decoding, running)
        else:
            self._prefill([request for request in running if request not in decoding], running)

    def update_queue(self) -> None:
        """Leaves the tokens of the requests that are done, or whose step failed, to the prefix cache."""
        if self.is_launched:
            self._attempt(self._finish, self._stepping)
        self._pager.recover()
        while self._stepping:
            self._stepping[-1].sequence.close()
            self._stepping.pop()
        for request in self._queue[:]:
            if request.is_done:
                request.sequence.close(keeps_end=not request.is_exact)
                self._queue.remove(request)
                self._pages = self._runner.context.shared_pages

    def _most_pages(self, request: Continuation) -> int:
        return self._runner.most_pages(len(request.history) + MAX_DECODE_TOKENS)

    def _running(self, wanted: list[Continuation]) -> list[Continuation]:
        """Returns the first of these requests that fit together, and have not ended."""
        wanted = [request for request in wanted if not request.is_done]
        if len(wanted) < 2:
            return wanted
        pages = list(map(self._most_pages, wanted))
        count = min(len(wanted), self._runner.parallel)
        while count > 1 and sum(pages[:count]) > self._pages:
            count -= 1
        # Turns are worth taking only if RAM can hold those that are set aside.
        if count < len(wanted) and sum(pages) <= self._pager.most_idle_pages:
            for request in wanted[:count]:
                if request.turn >= _TURN_TOKENS:
                    request.turn = 0
                    self._queue = [*(other for other in self._queue if other is not request), request]
        return wanted[:count]

    def _unread(self, request: Continuation) -> int:
        sequence = request.sequence
        return len(request.history) - (sequence.length or sequence.reusable(request.prompt, request.is_exact))

    def _prefill(self, waiting: list[Continuation], running: list[Continuation]) -> None:
        """Runs a chunk for the first request, unless another needs only one."""
        request, start = waiting[0], monotonic()
        if len(waiting) > 1:
            request = next((each for each in waiting if self._unread(each) <= each.sequence.chunk), request)
        self._stepping = [request]
        sequence, prompt, history = request.sequence, request.prompt, request.history
        company = [other.sequence for other in running]
        if not sequence.length:
            sequence.start(prompt, request.is_exact, request.separators)
            if not request.started:
                request.started, request.reused = start, sequence.length
        if sequence.length < len(prompt):
            sequence.read_prompt(prompt, company)
            if sequence.length == len(history):
                self._sample({request: 0})
        else:  # it has lost its pages. Generated tokens are decoded again, which gives them the same bits
            ids = history[sequence.length : -1][:MAX_DECODE_TOKENS]
            sequence.reserve(len(ids), company)
            sequence.decode(ids, 0)
        if any(other.is_decoding for other in running):
            self._runner.drain()  # or a chunk that stages have only queued would seem to take no time
        # Decoding gets as much time as a long prefill. That also bounds the time spent on refilling the expert
        # cache's slots, which each chunk borrows.
        self._prefill_due = 0.0 if request.is_decoding or request.is_done else 2 * monotonic() - start

    def _batch(
        self, decoding: list[Continuation], running: list[Continuation], longest_draft: int = 0
    ) -> dict[Sequence, list[int]]:
        """Returns each request's last token, and drafts in the rows that are left. It is empty if one cannot run."""
        self._stepping, company = decoding, [request.sequence for request in running]
        batch, spare = dict[Sequence, list[int]](), MAX_DECODE_TOKENS - len(decoding)
        for index, request in enumerate(decoding):
            sequence, history, most = request.sequence, request.history, 0
            if not sequence.length:  # it was set aside, and another has just taken its pages
                return {}
            if sequence.length == sequence.capacity:
                request.fail(sequence.overflow(len(history)))
                return {}
            if longest_draft:
                share = -(-spare // (len(decoding) - index))
                most = min(longest_draft, share, request.left - 1, sequence.capacity - len(history))
            sequence.reserve(1 + most, company)
            batch[sequence] = ids = history[-1:] + (request.drafter.draft(most) if request.drafter else [])
            spare -= len(ids) - 1
        return batch

    def _launch(self, running: list[Continuation]) -> None:
        if batch := self._batch(running, running):
            Sequence.decode_batch(batch)
            self.is_launched = True

    def _finish(self, launched: list[Continuation]) -> None:
        self.is_launched = False
        if rows := {request: row for row, request in enumerate(launched) if not request.is_done}:
            self._sample(rows)
        else:
            self._runner.logits.read(0)  # which only waits, so that no step runs on unnoticed

    def _sample(self, rows: dict[Continuation, int]) -> None:
        """Gives each request a token, from its row of the logits."""
        picks = self._runner.logits.sample([request.draw(row) for request, row in rows.items()])
        for request, pick in zip(rows, picks, strict=True):
            request.accept(pick)

    def _decode(self, decoding: list[Continuation], running: list[Continuation]) -> None:
        """Runs a decode batch. Every token is drawn from the model's own logits: a right draft only saves a step."""
        start, has_drafts = perf_counter(), any(request.drafter for request in decoding)
        if not (batch := self._batch(decoding, running, self._draft_policy.limit(len(decoding)) if has_drafts else 0)):
            return
        Sequence.decode_batch(batch)
        drafts = {request: batch[request.sequence][1:] for request in decoding}
        rows = dict(zip(decoding, accumulate(map(len, batch.values()), initial=0), strict=False))
        kept = dict.fromkeys(decoding, 0)
        while rows:  # a draw depends on the tokens before it, so a draft is checked a token at a time
            self._sample(rows)
            rows = {
                request: row + 1
                for request, row in rows.items()
                if not request.is_done and drafts[request][kept[request] :][:1] == request.history[-1:]
            }
            for request in rows:
                kept[request] += 1
        if has_drafts:
            counts = [(len(drafts[request]), kept[request]) for request in decoding]
            Sequence.reject(batch, [drafted - right for drafted, right in counts])
            self._draft_policy.saw_step(counts, perf_counter() - start)
            self.drafted += sum(map(len, drafts.values()))
            self.accepted += sum(kept.values())

"""Chooses each step of a model that several requests share: continuous batching, with chunked prefill."""

from time import monotonic

from strata_core.engine.continuation import Continuation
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
        self._pages = runner.context.shared_pages  # fewer while memory that the plan counted on cannot be had
        self._prefill_due = 0.0
        self.drafted = self.accepted = 0

    def add(self, request: Continuation) -> None:
        self._queue.append(request)

    def step(self) -> None:
        """Runs one decode batch or one prefill chunk. A failure goes to the requests that it concerns."""
        self.update_queue()
        running = self._running()
        try:
            if len(running) == 1 and (request := running[0]).is_decoding and not request.drafter:
                self._stepping, ids = running, request.history[-1:]  # the usual step, with the least work on the host
                request.sample(request.sequence.decode(ids), ids)
            elif running:
                self._choose_step(running)
        except LostStepError:
            return  # their sequences are built again
        except Exception as error:
            if not (isinstance(error, NoRoomError) and len(running) > 1):
                for request in self._stepping or running[:1]:
                    request.fail(error)
                return
            self._pages = sum(map(self._most_pages, running)) - 1
        self._stepping = []

    def _choose_step(self, running: list[Continuation]) -> None:
        decoding = [request for request in running if request.is_decoding]
        if len(decoding) == len(running) or (decoding and monotonic() < self._prefill_due):
            self._decode(decoding, running)
        else:
            self._prefill([request for request in running if request not in decoding], running)

    def update_queue(self) -> None:
        """Leaves the tokens of the requests that are done, or whose step failed, to the prefix cache."""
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

    def _running(self) -> list[Continuation]:
        """Returns the first requests that fit together. One whose reader has paused gets no further ahead."""
        wanted = [request for request in self._queue if request.is_awaited or not request.ready]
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
            logits = sequence.read_prompt(prompt, company)
            if sequence.length == len(history):
                request.sample(logits, history[-1:])
        else:  # it has lost its pages. Generated tokens are decoded again, which gives them the same bits
            ids = history[sequence.length : -1][:MAX_DECODE_TOKENS]
            sequence.reserve(len(ids), company)
            sequence.decode(ids, 0)
        # Decoding gets as much time as a long prefill. That also bounds the time spent on refilling the expert
        # cache's slots, which each chunk borrows.
        self._prefill_due = 0.0 if request.is_decoding or request.is_done else 2 * monotonic() - start

    def _decode(self, decoding: list[Continuation], running: list[Continuation]) -> None:
        """Runs each request's last token, and drafts in the rows that are left."""
        self._stepping, company = decoding, [request.sequence for request in running]
        batch, spare = dict[Sequence, list[int]](), MAX_DECODE_TOKENS - len(decoding)
        for index, request in enumerate(decoding):
            sequence, history, most = request.sequence, request.history, 0
            if not sequence.length:  # it was set aside, and another has just taken its pages
                return
            if sequence.length == sequence.capacity:
                return request.fail(sequence.overflow(len(history)))
            if request.drafter:
                most = min(-(-spare // (len(decoding) - index)), request.left - 1, sequence.capacity - len(history))
            sequence.reserve(1 + most, company)
            batch[sequence] = ids = [history[-1], *request.drafter.draft(most)] if request.drafter else history[-1:]
            spare -= len(ids) - 1
        logits, row, rejected = Sequence.decode_batch(batch), 0, []
        for request, ids in zip(decoding, batch.values(), strict=True):
            rejected.append(len(ids) - request.sample(logits[row:], ids))
            row += len(ids)
        if drafted := row - len(decoding):
            Sequence.reject(batch, rejected)
            self.drafted, self.accepted = self.drafted + drafted, self.accepted + drafted - sum(rejected)

"""One request for tokens, as the scheduler and its reader share it."""

from collections import deque
from collections.abc import Container

from strata_core.engine.drafters import Drafter
from strata_core.engine.logits import Draw, Pick
from strata_core.engine.sampler import Sampler, TokenScore
from strata_core.engine.sequence import Sequence
from strata_core.util.errors import StrataError


class Continuation:
    """A prompt and the tokens that have been sampled after it. Its reader takes them from `ready`, with no lock."""

    def __init__(
        self,
        sequence: Sequence,
        prompt: list[int],
        limit: int,
        sampler: Sampler,
        stop_ids: frozenset[int],
        is_exact: bool,
        separators: Container[int],
    ) -> None:
        """`is_exact` and `separators` are as `Sequence.start` takes them."""
        self.sequence, self.prompt, self.history, self.left = sequence, prompt, list(prompt), limit
        self._sampler, self._stop_ids, self.is_exact, self.separators = sampler, stop_ids, is_exact, separators
        self.drafter: Drafter | None = None
        self.ready = deque[tuple[int, TokenScore | None]]()
        self.is_done = not limit  # nothing more will be ready. The reader sets it to cancel
        self.is_awaited = False  # the reader's thread waits for a step
        self.error: Exception | None = None  # why it is done, if it failed
        self.started = 0.0  # the time of its first step
        self.reused = 0  # the prompt's tokens that needed no prefill then
        self.turn = 0  # the tokens since it last went to the back of the queue

    @property
    def is_decoding(self) -> bool:
        """Whether its sequence lacks only the last token that was sampled."""
        return len(self.prompt) <= self.sequence.length == len(self.history) - 1

    @property
    def generated(self) -> int:
        return len(self.history) - len(self.prompt)

    def fail(self, error: Exception) -> None:
        self.error, self.is_done = error, True

    def draw(self, row: int) -> Draw:
        return Draw(row, self._sampler, self.history)

    def accept(self, pick: Pick) -> None:
        """Takes the token of its `draw`."""
        try:
            if (token := pick()) in self._stop_ids:
                self.is_done = True
                return
            self.history.append(token)
            self.ready.append((token, self._sampler.last_score))
            self.left, self.turn = self.left - 1, self.turn + 1
            if not self.left:
                self.is_done = True
        except Exception as error:  # a fault of its own, such as its grammar's, ends no other
            self.fail(error)
        except BaseException:
            self.fail(StrataError("the generation was interrupted while it sampled a token"))
            raise

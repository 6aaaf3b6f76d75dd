"""The constraint that ends reasoning at its budget, and a reply at its first call if only one is wanted."""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from strata_core.text.constraint import Constraint
from strata_core.text.conversation import ToolCall
from strata_core.text.reply import ReplyParser


class ReplyLimits:
    """Adds both limits to `grammar`. Reasoning is ended by one of `endings`, and a first call by one of `stop_ids`."""

    def __init__(
        self,
        grammar: Constraint | None,
        parser: ReplyParser,
        vocabulary: int,
        budget: int | None,
        endings: Sequence[list[int]],
        stop_ids: Collection[int],
    ) -> None:
        self._grammar, self._parser, self._vocabulary = grammar, parser, vocabulary
        self._budget, self._endings, self._stop_ids = budget, endings, stop_ids
        self._spent = 0
        self._forced: list[list[int]] = []  # The next tokens are those of one of these.
        self._force_if_spent()

    def allowed(self) -> NDArray[np.bool_] | None:
        allowed = self._grammar.allowed() if self._grammar else None
        forced = [tokens[0] for tokens in self._forced if allowed is None or allowed[tokens[0]]]
        if not forced:  # A grammar may need a character finished first.
            return allowed
        only = np.zeros(self._vocabulary, np.bool_)
        only[forced] = True
        return only

    def accept(self, token: int) -> None:
        if self._grammar:
            self._grammar.accept(token)
        self._spent += self._parser.is_reasoning
        self._forced = [tokens[1:] for tokens in self._forced if tokens[0] == token and tokens[1:]]
        if any(isinstance(part, ToolCall) for part in self._parser.push(token)) and self._stop_ids:
            self._forced = [[stop] for stop in self._stop_ids]
        self._force_if_spent()

    def _force_if_spent(self) -> None:
        if self._budget is not None and self._spent >= self._budget and self._parser.is_reasoning and not self._forced:
            self._forced = list(self._endings)

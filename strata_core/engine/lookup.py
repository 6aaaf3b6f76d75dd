"""Guesses the next tokens from what followed the last few when they came before."""

from strata_core.ops import MAX_GEMV_TOKENS

_KEY = 3  # tokens that must match


class Lookup:
    def __init__(self, history: list[int]) -> None:
        """`history` may grow."""
        self._history, self._indexed = history, _KEY
        self._following: dict[tuple[int, ...], int] = {}  # where the latest continuation of each key starts

    def guess(self, most: int) -> list[int]:
        """A wrong token costs its experts, so a guess is only as long as the match behind it makes likely."""
        history, end = self._history, len(self._history)
        for start in range(self._indexed, end):
            self._following[tuple(history[start - _KEY : start])] = start
        self._indexed = max(self._indexed, end)
        start = self._following.get(tuple(history[-_KEY:]), 0)
        reach = min(start, MAX_GEMV_TOKENS)
        matched = next((back for back in range(reach) if history[start - 1 - back] != history[end - 1 - back]), reach)
        return history[start : start + max(0, min(most, matched - 1))]

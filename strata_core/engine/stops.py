"""Ends a text at a stop string, which may arrive in several pieces."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from strata_core.text.tokenizer import Tokenizer
from strata_core.util.errors import ParameterError

MAX_STOPS, MAX_STOP_LENGTH = 16, 256


class StopFilter:
    """Cuts streamed text at the first stop string to be complete, however the text is split into pieces."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self._beginnings = {stop[:length] for stop in stops for length in range(1, len(stop))}
        self.found: str | None = None

    def push(self, piece: str) -> str:
        """Returns the text that is now certain to come before any stop string."""
        if self.found:
            return ""
        text = self._held + piece
        if found := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            end, start = min(found)
            self.found, self._held = text[start:end], ""
            return text[:start]
        certain = next((start for start in range(len(text)) if text[start:] in self._beginnings), len(text))
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        """Returns the text that was held back as the possible start of a stop string, once no more will come."""
        held, self._held = self._held, ""
        return held

    def cut(self, pieces: Iterable[str]) -> Iterator[str]:
        """Yields the pieces up to a stop string, and takes no more after it."""
        for piece in pieces:
            if text := self.push(piece):
                yield text
            if self.found:
                return
        if text := self.flush():
            yield text


def checked_stops(given: object, param: str) -> list[str]:
    """Returns the stop strings. Clients send an empty one to mean none."""
    stops: Sequence[Any] = given if isinstance(given, list | tuple) else [given]
    if len(stops) > MAX_STOPS or not all(isinstance(stop, str) and len(stop) <= MAX_STOP_LENGTH for stop in stops):
        allowed = f"a string of up to {MAX_STOP_LENGTH} characters, or a list of up to {MAX_STOPS}"
        raise ParameterError(f"{param} must be {allowed}", param)
    return list(filter(None, stops))


def control_stops(tokenizer: Tokenizer, stops: Sequence[str]) -> dict[int, str]:
    """Returns, by id, the stop strings that are control tokens, which never appear in the text to be matched."""
    spelt = {stop: tokenizer.encode(stop, add_bos=False) for stop in stops}
    return {ids[0]: stop for stop, ids in spelt.items() if len(ids) == 1 and not any(tokenizer.pieces(ids))}

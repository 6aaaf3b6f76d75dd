"""Ends a text at a stop string, which may arrive in several pieces."""

from collections.abc import Sequence


class StopFilter:
    """Cuts streamed text at the first stop string to be complete, however the text is split into pieces."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops, self._held = stops, ""
        self._beginnings = {stop[:length] for stop in stops for length in range(1, len(stop))}
        self.has_stopped = False

    def push(self, piece: str) -> str:
        """Returns the text that is now certain to come before any stop string."""
        if self.has_stopped:
            return ""
        text = self._held + piece
        if found := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.has_stopped, self._held = True, ""
            return text[: min(found)[1]]
        certain = next((start for start in range(len(text)) if text[start:] in self._beginnings), len(text))
        self._held = text[certain:]
        return text[:certain]

    def flush(self) -> str:
        """Returns the text that was held back as the possible start of a stop string, once no more will come."""
        held, self._held = self._held, ""
        return held

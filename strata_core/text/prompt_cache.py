"""Remembers how recent prompts were tokenized, since an agent sends its whole history again at every turn."""

import bisect
import threading
from collections.abc import Mapping
from typing import NamedTuple

from strata_core.text.escaping import Escaper, Spellings
from strata_core.text.tokenizer import Tokenizer

MAX_PROMPTS, MAX_CHARACTERS = 64, 8 << 20  # of them all
_REWRITTEN_CUTS = 8  # a prompt takes the place of one that it shares all but this many markers with


class _Cut(NamedTuple):
    """The place after a marker. The text on either side of one is tokenized by itself."""

    characters: int
    tokens: int


class _Prompt(NamedTuple):
    text: str
    stand_ins: Mapping[str, str]
    ids: list[int]
    cuts: list[_Cut]


_NOTHING = _Prompt("", {}, [], [_Cut(0, 0)])


class PromptCache:
    """Tokenizes a template's output from the last marker that it has in common with an earlier prompt."""

    def __init__(self, tokenizer: Tokenizer, markers: Spellings) -> None:
        self._tokenizer, self._markers = tokenizer, markers
        self._prompts: list[_Prompt] = []  # the latest first
        self._lock = threading.Lock()

    def encode(self, text: str, escaper: Escaper) -> list[int]:
        """Returns ids that the caller must not change. Prompts share their int objects, so they compare quickly."""
        alike = (prompt for prompt in self._prompts if prompt.stand_ins == escaper.stand_ins)
        matches = ((prompt, self._shared_cuts(prompt, text)) for prompt in (_NOTHING, *alike))
        earlier, shared = max(matches, key=lambda match: match[0].cuts[match[1] - 1])
        cuts = earlier.cuts[:shared]
        position, ids = cuts[-1].characters, earlier.ids[: cuts[-1].tokens]

        runs, spellings = self._markers.split(text[position:])
        *encoded, last = self._tokenizer.encode_plain([escaper.restore(run) for run in runs])
        for run, tokens, spelling in zip(runs, encoded, spellings, strict=False):
            ids.extend([*tokens, self._markers.ids[spelling]])
            position += len(run) + len(spelling)
            cuts.append(_Cut(position, len(ids)))
        ids.extend(last)
        is_next_turn = len(earlier.cuts) - shared <= _REWRITTEN_CUTS
        self._keep(_Prompt(text, dict(escaper.stand_ins), ids, cuts), earlier if is_next_turn else None)
        return ids

    def _shared_cuts(self, prompt: _Prompt, text: str) -> int:
        """Counts the cuts that `text` has too. What follows must agree as well, or a marker might be a longer one."""
        agreed = 0  # characters, which the search need not compare again

        def differs(cut: _Cut) -> bool:
            nonlocal agreed
            end = cut.characters + self._markers.longest
            if end > len(prompt.text) or not text.startswith(prompt.text[agreed:end], agreed):
                return True
            agreed = end
            return False

        return bisect.bisect_left(prompt.cuts, True, lo=1, key=differs)

    def _keep(self, prompt: _Prompt, replaced: _Prompt | None) -> None:
        with self._lock:
            prompts = [prompt, *(other for other in self._prompts if other is not replaced)][:MAX_PROMPTS]
            while sum(len(each.text) for each in prompts) > MAX_CHARACTERS:
                prompts.pop()
            self._prompts = prompts

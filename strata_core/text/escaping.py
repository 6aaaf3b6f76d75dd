"""Keeps a conversation's text from becoming control tokens.

A template returns one string, in which its own `<|im_end|>` looks like one in a web page that a tool fetched. So before
rendering, the first character of each such spelling gives way to a stand-in. The rendered prompt is cut at the tokens
that remain, which are the template's, and the text between them gets its characters back and is tokenized as text.
"""

import bisect
import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from strata_core.text.tokenizer import Tokenizer
from strata_core.util.errors import ParameterError

# Rare ideographs are printable, caseless and not space, so `repr`, `upper` and `trim` all leave them alone.
STAND_INS = range(0x20000, 0x2A6D0)
_STAND_IN = re.compile(f"[{chr(STAND_INS[0])}-{chr(STAND_INS[-1])}]")


class Spellings:
    """Finds the spellings of some of a vocabulary's tokens in text."""

    def __init__(self, tokenizer: Tokenizer, ids: Mapping[str, int]) -> None:
        self._tokenizer, self._ids, self._sorted = tokenizer, ids, sorted(ids)
        lengths = defaultdict[str, set[int]](set)
        for spelling in ids:
            lengths[spelling[0]].add(len(spelling))
        self._lengths = {first: sorted(each, reverse=True) for first, each in lengths.items()}
        self._longest = max(map(len, ids), default=0)
        self._heads = re.compile("|".join(map(re.escape, {spelling[:2] for spelling in ids})) or "(?!)")

    def find(self, text: str) -> Iterator[tuple[int, str]]:
        """Yields each position where a spelling starts, with the longest one there."""
        start = -1
        while head := self._heads.search(text, start + 1):
            start = head.start()
            candidates = (text[start : start + length] for length in self._lengths[text[start]])
            if spelling := next((candidate for candidate in candidates if candidate in self._ids), None):
                yield start, spelling

    def find_unfinished(self, text: str) -> Iterator[int]:
        """Yields each position from which the text's end could grow into a spelling, if more text were joined to it."""
        text = text.rstrip()
        for start in range(max(len(text) - self._longest, 0), len(text)):
            if text[start] in self._lengths:
                index = bisect.bisect_left(self._sorted, text[start:])
                if index < len(self._sorted) and self._sorted[index].startswith(text[start:]):
                    yield start

    def split(self, text: str) -> tuple[list[str], list[int]]:
        """Returns the runs of text, and the tokens between them."""
        runs, tokens, end = [], [], 0
        for start, spelling in self.find(text):
            if start >= end:
                runs.append(text[end:start])
                tokens.append(self._ids[spelling])
                end = start + len(spelling)
        return [*runs, text[end:]], tokens

    def join(self, runs: list[str], tokens: list[int], exact: bool = False) -> list[int]:
        """Tokenizes what `split` returned."""
        ids, *others = self._tokenizer.encode_plain(runs, exact)
        for token, run in zip(tokens, others, strict=True):
            ids += [token, *run]
        return ids


class Escaper:
    """Holds the stand-ins of one prompt. None of them occurs in `everything`, which is all the text that goes in."""

    def __init__(self, everything: str) -> None:
        used = set(_STAND_IN.findall(everything))
        self._unused = (c for c in map(chr, STAND_INS) if c not in used and _ascii(c) not in everything)
        self._stand_ins: dict[str, str] = {}

    def unused_character(self) -> str:
        if character := next(self._unused, None):
            return character
        raise ParameterError("the messages hold every character of CJK Extension B; leave a few out", "messages")

    def escape(self, value: Any, spellings: Spellings) -> Any:
        """Returns a JSON value in which no string holds one of `spellings`, or the start of one at its end."""
        if isinstance(value, str):
            return self._replace(value, {start for start, _ in spellings.find(value)}, spellings)
        if isinstance(value, dict):
            return {self._escape_key(str(key), spellings): self.escape(item, spellings) for key, item in value.items()}
        return [self.escape(item, spellings) for item in value] if isinstance(value, list | tuple) else value

    def restore(self, text: str) -> str:
        for character, stand_in in self._stand_ins.items():
            text = text.replace(stand_in, character).replace(_ascii(stand_in), _ascii(character))
        return text

    def _escape_key(self, key: str, spellings: Spellings) -> str:
        starts = {start for start, _ in spellings.find(key)}
        # Some templates make a tag of each key in a schema, and the key "|im_end|" would complete a token.
        if key and any(start == 0 for tag in (f"<{key}>", f"</{key}>") for start, _ in spellings.find(tag)):
            starts.add(0)
        return self._replace(key, starts, spellings)

    def _replace(self, text: str, starts: set[int], spellings: Spellings) -> str:
        pieces, end = [], 0
        for start in sorted(starts.union(spellings.find_unfinished(text))):
            if text[start] not in self._stand_ins:
                self._stand_ins[text[start]] = self.unused_character()
            pieces += [text[end:start], self._stand_ins[text[start]]]
            end = start + 1
        return "".join([*pieces, text[end:]])


def _ascii(character: str) -> str:
    """Returns a character as `tojson(ensure_ascii=true)` writes it."""
    return json.dumps(character)[1:-1]

"""Holds a reply to a grammar, with llguidance."""

import functools
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from strata_core.text.escaping import Spellings
from strata_core.text.grammar import without_token_ids
from strata_core.text.sandbox import Sandbox
from strata_core.text.tokenizer import Tokenizer
from strata_core.util.errors import ModelFileError, StrataError
from strata_core.util.tasks import Task, TaskThread

SPECIAL = b"\xff"  # llguidance's prefix for a token that no text matches


class GrammarCompiler:
    """Compiles grammars for one vocabulary, whose trie takes up to a second to build."""

    def __init__(self, tokenizer: Tokenizer, sandbox: Sandbox) -> None:
        import llguidance

        if not tokenizer.stop_ids:
            raise ModelFileError("the model file names no token that ends a reply, so no grammar can end one")
        vocabulary = llguidance.TokenizerWrapper(_Vocabulary(tokenizer))
        trie = llguidance.LLTokenizer(vocabulary, eos_token=sorted(tokenizer.stop_ids))
        self.compile = functools.partial(_compile, trie, sandbox)


class GrammarConstraint:
    """Follows one reply through a compiled grammar. Masks are computed on a thread, where llguidance drops the GIL."""

    def __init__(self, matcher: Any, vocabulary: int) -> None:
        self._matcher, self._vocabulary = matcher.deep_copy(), vocabulary
        self._thread = TaskThread("strata-grammar")
        self._mask = self._thread.put(Task(_next_mask, self._matcher, None, vocabulary))

    def allowed(self) -> NDArray[np.bool_]:
        return self._mask.result()

    def accept(self, token: int) -> None:
        self._mask = self._thread.put(Task(_next_mask, self._matcher, token, self._vocabulary))


class _Vocabulary:
    """A tokenizer as llguidance's TokenizerWrapper reads one. A grammar matches markers as text, but not controls."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokens = [tokenizer.token_bytes(token) or SPECIAL + b"<unused>" for token in range(tokenizer.size)]
        self.special_token_ids = sorted({*tokenizer.control_ids.values(), *tokenizer.stop_ids})
        self.eos_token_id = min(tokenizer.stop_ids)
        special = set(self.special_token_ids)
        self._markers = Spellings(tokenizer, {text: i for text, i in tokenizer.marker_ids.items() if i not in special})

    def __call__(self, text: bytes) -> list[int]:
        return self._markers.encode(text.decode())


def _compile(trie: Any, sandbox: Sandbox, lark: str, prefill: str) -> Any:
    """Returns a matcher that has read `prefill`, or raises ValueError."""
    import llguidance

    if not sandbox.survives(without_token_ids(lark)):
        raise ValueError("compiling it takes too much time or memory, or its references go too deep")
    limits = llguidance.LLParserLimits(verbose_errors=False, max_items_in_row=20_000, step_max_items=500_000)
    matcher = llguidance.LLMatcher(trie, lark, log_level=0, limits=limits)
    if prefill:
        matcher.consume_tokens(trie.tokenize_str(prefill))
    matcher.compute_bitmask()  # Some faults show only now. It keeps the work, so each copy has its first mask at once.
    if matcher.is_error():
        raise ValueError(_cause(matcher))
    return matcher


def _next_mask(matcher: Any, token: int | None, vocabulary: int) -> NDArray[np.bool_]:
    if token is not None and not matcher.is_stopped():
        matcher.consume_token(token)
    bits = np.frombuffer(matcher.compute_bitmask(), np.uint8)
    if matcher.is_error():  # Its mask would now allow the stop token, and the reply would pass for complete.
        raise StrataError(f"the reply could not be held to its grammar: {_cause(matcher)}")
    return np.unpackbits(bits, count=vocabulary, bitorder="little").view(np.bool_)


def _cause(matcher: Any) -> str:
    """Returns llguidance's error without its position, which is in a grammar that the client never saw."""
    return repr(re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error().partition("\n")[0])[:200])

"""OpenAI's Completions API, which continues prompts with no chat template."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal

from strata_core.engine.query import Delta, Prompt, Query
from strata_core.protocols.choices import Alternatives, ChoicesReply, ChoicesRequest, joined_lists, token_name
from strata_core.protocols.request import Defaults, Reply, Served, invalid
from strata_core.text.conversation import Json, Text
from strata_core.text.tokenizer import Detokenizer

MAX_PROMPTS = 2048
_USUAL_LIMIT = 16  # OpenAI's default


class CompletionRequest(ChoicesRequest):
    WITHOUT_EFFECT = ChoicesRequest.WITHOUT_EFFECT | {"parallel_tool_calls"}
    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {
        **ChoicesRequest.UNSUPPORTED,
        "json_schema": (),
        "response_format": ({"type": "text"},),
        "tool_choice": ("none", "auto"),
        "tools": ([],),
        "top_logprobs": (0,),
    }

    prompt: str | list[Any]
    echo: bool = False
    logprobs: Alternatives | Literal[False] = False

    def query(self, defaults: Defaults) -> Query:
        query = self.common_query(self._prompts(), defaults, _USUAL_LIMIT, self.echo)
        return replace(query, top_logprobs=None if self.logprobs is False else self.logprobs)

    def _prompts(self) -> list[Prompt]:
        given = self.prompt
        prompts = given if isinstance(given, list) and given and isinstance(given[0], str | list) else [given]
        if len(prompts) > MAX_PROMPTS:
            raise invalid("prompt", f"holds {len(prompts):,} prompts, and the limit is {MAX_PROMPTS:,}")
        if not all(isinstance(prompt, str) or is_token_list(prompt) for prompt in prompts):
            raise invalid("prompt", "must be a string, a list of token ids, or a list of those")
        return list(prompts)

    def reply(self, served: Served) -> Reply:
        return _CompletionReply(self, served)


def is_token_list(given: object) -> bool:
    return isinstance(given, list) and all(type(token) is int and 0 <= token < 1 << 31 for token in given)


class _CompletionReply(ChoicesReply):
    def __init__(self, request: CompletionRequest, served: Served) -> None:
        super().__init__(request, served, "cmpl", "text_completion")
        self._tokenizer = served.tokenizer
        self._offset, self._shown = 0, served.tokenizer.stream()  # where the next token starts in the choice's text

    def _piece(self, delta: Delta) -> Json:
        text = "".join(part.text for part in delta.parts if isinstance(part, Text))
        if delta.index not in self._chunks:
            self._offset, self._shown = 0, self._tokenizer.stream()
        return {"text": text, "logprobs": self._logprobs(delta, text) if delta.scores else None}

    def _logprobs(self, delta: Delta, text: str) -> Json:
        def name(token: int) -> str:
            return token_name(self._tokenizer.token_bytes(token))

        # An echoed prompt shows its control tokens, except a BOS that the tokenizer added.
        is_prompt, offsets = delta.scores[0].logprob is None, []
        shown = Detokenizer(self._tokenizer.token_bytes) if is_prompt else self._shown
        for score in delta.scores:
            offsets.append(self._offset)
            piece = shown.push(score.token)
            self._offset += len(piece) if score.logprob is not None or text.startswith(piece) else 0
        tops = ({name(token): value for token, value in (*s.top, (s.token, s.logprob))} for s in delta.scores)
        return {
            "tokens": [name(score.token) for score in delta.scores],
            "token_logprobs": [score.logprob for score in delta.scores],
            "top_logprobs": [None if s.logprob is None else top for s, top in zip(delta.scores, tops, strict=True)],
            "text_offset": offsets,
        }

    def _joined(self, pieces: list[Json]) -> Json:
        text = "".join(piece["text"] for piece in pieces)
        return {"text": text, "logprobs": joined_lists([piece["logprobs"] for piece in pieces])}

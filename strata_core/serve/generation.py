"""Runs one request on the model, in steps between which it can be cancelled."""

from collections.abc import Iterator
from dataclasses import dataclass

from strata_core.engine.engine import Engine, checked_ids
from strata_core.engine.sampler import Sampling
from strata_core.serve.errors import ApiError, invalid
from strata_core.serve.queries import Conversation, Query
from strata_core.serve.stops import StopFilter
from strata_core.text.chat import conversation_ids, has_chat_template
from strata_core.text.tokenizer import Tokenizer

_COMPLETION_TOKENS = 16  # OpenAI's default for a plain prompt. A chat has none.


@dataclass
class Usage:
    prompt: int = 0
    cached: int = 0  # of the prompt's tokens
    generated: int = 0


class Generation:
    """One request's generation. The constructor checks the prompt without the device, so it need not queue."""

    def __init__(self, model: Engine, tokenizer: Tokenizer, query: Query) -> None:
        self._model, self._tokenizer, self._query = model, tokenizer, query
        self._prompt = self._prompt_ids()
        self._limit = self._checked_limit()
        self._stop_ids = tokenizer.stop_ids | self._unshown_stops()
        self.usage = Usage(len(self._prompt))
        self.finish_reason: str | None = None

    def _prompt_ids(self) -> list[int]:
        prompt, metadata = self._query.prompt, self._model.metadata
        if isinstance(prompt, Conversation):
            if not has_chat_template(metadata):
                raise invalid("messages", "cannot be used, as the model has no chat template: use /v1/completions")
            prompt = conversation_ids(metadata, self._tokenizer, prompt.messages)
        elif isinstance(prompt, str):
            prompt = self._tokenizer.encode(prompt)
        if not prompt:
            raise invalid("prompt", "is empty")
        return checked_ids(prompt, self._model.network.vocabulary)

    def _checked_limit(self) -> int:
        query, capacity, length = self._query, self._model.sequence.capacity, len(self._prompt)
        room = capacity - length + 1  # the last token generated never enters the KV cache
        if room < (query.max_tokens or 1):
            answer = f" and {query.max_tokens:,} of answer" if room > 0 else ""
            raise ApiError(
                400,
                f"{length:,} tokens of prompt{answer} overflow the context of {capacity:,}: "
                "ask for less, or raise the server's --max-context",
                param="max_tokens" if answer else "messages" if query.is_chat else "prompt",
                code="context_length_exceeded",
            )
        return query.max_tokens or (room if query.is_chat else min(room, _COMPLETION_TOKENS))

    def _unshown_stops(self) -> set[int]:
        """Returns the ids of stop strings that are control tokens, which never appear in the text to be matched."""
        spelt = (self._tokenizer.encode(stop, add_bos=False) for stop in self._query.stops)
        return {ids[0] for ids in spelt if len(ids) == 1 and not any(self._tokenizer.pieces(ids))}

    def steps(self) -> Iterator[str]:
        """Yields the new text, which may be empty, after each prefill chunk and each decoded token."""
        model, prompt, usage = self._model, self._prompt, self.usage
        usage.cached, chunk = model.sequence.reusable(prompt), model.sequence.chunk
        for end in range(usage.cached + chunk, len(prompt), chunk):  # each call reuses the last one's KV cache
            next(model.continuation(prompt[:end], 1, Sampling(), frozenset()))
            yield ""

        text, stops = self._tokenizer.stream(), StopFilter(self._query.stops)
        for token in model.continuation(prompt, self._limit, self._query.sampling, self._stop_ids):
            usage.generated += 1
            yield stops.push(text.push(token))
            if stops.has_stopped:
                break
        yield stops.push(text.flush()) + stops.flush()
        self.finish_reason = "length" if usage.generated == self._limit and not stops.has_stopped else "stop"

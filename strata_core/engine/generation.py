"""Answers one query, in steps between which it can be cancelled."""

from collections.abc import Generator, Iterable, Iterator
from dataclasses import replace
from time import monotonic

from strata_core.engine.continuation import Continuation
from strata_core.engine.engine import Engine, checked_ids
from strata_core.engine.query import Delta, Finish, Prompt, Query, Usage
from strata_core.engine.sampler import Sampler, Sampling
from strata_core.engine.stops import StopFilter, control_stops
from strata_core.text.chat import ChatPrompt, ChatTemplate
from strata_core.text.conversation import Conversation, Part, Text, ToolCall
from strata_core.text.tokenizer import Tokenizer
from strata_core.util.errors import ParameterError


class _PlainParser:
    """The parser of a plain completion, in which everything is text."""

    is_reasoning = False

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._text = tokenizer.stream()

    def push(self, token: int) -> list[Part]:
        return [Text(self._text.push(token))]

    def flush(self) -> list[Part]:
        return [Text(self._text.flush())]


class Prompter:
    """Turns prompts into token ids for one model. It takes no lock, so it works while the model is busy."""

    def __init__(self, model: Engine, tokenizer: Tokenizer, template: ChatTemplate | None) -> None:
        self.tokenizer, self._template = tokenizer, template
        self.vocabulary, self.capacity = model.network.vocabulary, model.sequence.capacity
        self.has_template = template is not None

    def refuse_far_too_long(self, prompt: Prompt) -> None:
        """Spares the template and the tokenizer a huge text. A template may drop what the assistant wrote."""
        if isinstance(prompt, Conversation):
            text = "\n".join(message.content for message in prompt.messages if message.role != "assistant")
            self.tokenizer.refuse_far_too_long(text, self.capacity, "messages")
        elif isinstance(prompt, str):
            self.tokenizer.refuse_far_too_long(prompt, self.capacity)

    def encode(self, prompt: Prompt) -> tuple[list[int], ChatPrompt | None]:
        chat = None
        if isinstance(prompt, Conversation):
            if not self._template:
                message = "messages cannot be used, as the model has no chat template: give a plain prompt"
                raise ParameterError(message, "messages")
            chat = self._template.prompt(prompt, self.vocabulary)
            if self.tokenizer.size <= self.vocabulary:  # so a long history's ids need no check
                return chat.ids, chat
            prompt = chat.ids
        elif isinstance(prompt, str):
            prompt = self.tokenizer.encode(prompt)
        if not prompt:
            raise ParameterError("prompt is empty", "prompt")
        return checked_ids(prompt, self.vocabulary), chat


class Generation:
    """One query's answer. The constructor checks the query without the device, so a refusal need not queue."""

    def __init__(self, model: Engine, prompter: Prompter, query: Query) -> None:
        self._model, self._tokenizer, self._capacity = model, prompter.tokenizer, prompter.capacity
        for prompt in query.prompts:
            prompter.refuse_far_too_long(prompt)
        self._query, self._prompts = query, [prompter.encode(prompt) for prompt in query.prompts]
        for ids, chat in self._prompts:
            if len(ids) > self._capacity:
                raise ParameterError(
                    f"{len(ids):,} tokens of prompt overflow the context of {self._capacity:,}: "
                    f"send less, or {model.runner.context.remedy('--max-context')}",
                    "messages" if chat else "prompt",
                    "context_length_exceeded",
                )
        if (token := max(query.sampling.logit_bias, default=0)) >= prompter.vocabulary:
            message = f"logit_bias has token {token}, but the vocabulary has {prompter.vocabulary:,}"
            raise ParameterError(message, "logit_bias")
        self._control_stops = control_stops(self._tokenizer, query.stops)
        self.usage = Usage(sum(len(ids) for ids, _ in self._prompts))
        self.started = 0.0  # the time of its first step
        self._counted = 0  # the prompts whose reused tokens `usage` has
        self._request: Continuation | None = None  # the current choice's

    def prompt_progress(self) -> tuple[int, int] | None:
        """Returns how many tokens of the current prompt were reused and how many are read, once it has had a step."""
        if (request := self._request) and request.started:
            return request.reused, min(request.sequence.length, len(request.prompt))
        return None

    def steps(self) -> Iterator[Delta]:
        """Yields a delta, which may be empty, for each token."""
        return filter(None, self.deltas(waits=True))

    def deltas(self, waits: bool) -> Generator[Delta | None, None, None]:
        """Yields the same. Unless it `waits`, it yields None where the caller must run a step of the model."""
        query = self._query
        for number, (ids, chat) in enumerate(self._prompts):
            first, given, scores = number * query.choices, query.prompts[number], []
            if query.echo and query.top_logprobs is not None:
                self.started = self.started or monotonic()
                for rows in self._model.prompt_scores(ids, query.top_logprobs):
                    scores += rows
                    yield None
            for choice in range(query.choices):
                if query.echo:
                    text = given if isinstance(given, str) else self._tokenizer.decode(ids)
                    yield Delta(first + choice, [Text(text)], scores)
                seed = None if query.sampling.seed is None else query.sampling.seed + choice
                yield from self._choice(first + choice, ids, chat, replace(query.sampling, seed=seed), waits)

    def _choice(
        self, index: int, ids: list[int], chat: ChatPrompt | None, sampling: Sampling, waits: bool
    ) -> Iterator[Delta | None]:
        query, usage = self._query, self.usage
        room = self._capacity - len(ids) + 1  # the last token generated never enters the KV cache
        left = room if query.max_tokens is None else min(room, query.max_tokens)
        parser, constraint = (chat.parser(), chat.constraint()) if chat else (_PlainParser(self._tokenizer), None)
        sampler, stops, has_calls = Sampler(sampling, constraint, query.top_logprobs), StopFilter(query.stops), False
        ends = frozenset() if query.ignores_eos and not constraint else self._tokenizer.stop_ids

        ends = ends.union(self._control_stops)
        self._request = request = self._model.request(ids, left, sampler, ends, False, self._tokenizer.separators)
        for sampled in self._model.tokens(request, waits):
            if not sampled:
                yield None
                continue
            token, score = sampled
            self._count_prompt(index, request)
            parts = list(_before_stop(parser.push(token), stops))
            has_calls |= any(isinstance(part, ToolCall) for part in parts)
            left -= 1
            usage.generated += 1
            usage.reasoning += parser.is_reasoning
            yield Delta(index, parts, [score] if score else ())
            if stops.found:
                break
        self._count_prompt(index, request)
        parts = [*_before_stop(parser.flush(), stops), *_held_text(stops)]
        if not left and not stops.found:
            finish = Finish("length")
        elif has_calls or any(isinstance(part, ToolCall) for part in parts):
            finish = Finish("tool_calls")
        else:
            finish = Finish("stop", stops.found or self._control_stops.get(sampler.last_token))
        yield Delta(index, parts, finish=finish)

    def _count_prompt(self, index: int, request: Continuation) -> None:
        """Notes how a prompt's first choice started, once it has."""
        self.started = self.started or request.started
        if index == self._counted * self._query.choices:
            self.usage.cached, self._counted = self.usage.cached + request.reused, self._counted + 1


def _before_stop(parts: Iterable[Part], stops: StopFilter) -> Iterator[Part]:
    """Yields the parts that come before a stop string. Reasoning and a call's arguments are not searched for one."""
    for part in parts:
        if stops.found:
            return
        if not isinstance(part, Text):
            yield from _held_text(stops)
            yield part
        elif text := stops.push(part.text):
            yield Text(text)


def _held_text(stops: StopFilter) -> Iterator[Text]:
    if text := stops.flush():
        yield Text(text)

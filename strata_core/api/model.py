"""`load`, and the model that it returns."""

from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any, Literal, Self, overload

import numpy as np
from numpy.typing import NDArray

from strata_core.engine.context_plan import parse_context
from strata_core.engine.engine import DRAFTS, Engine, checked_ids
from strata_core.engine.file_sampling import file_sampling
from strata_core.engine.generation import Generation, Prompter
from strata_core.engine.request import parse_request
from strata_core.engine.sampler import Sampling
from strata_core.engine.scores import ScoreLog, requested_log, scored
from strata_core.engine.stops import StopFilter, checked_stops, control_stops
from strata_core.experts.profiles.history import PathName, open_history
from strata_core.experts.stats import CacheStats
from strata_core.models.architectures import chosen_draft, read_network
from strata_core.runtime.registry import open_backends
from strata_core.text.conversation import Json
from strata_core.util.errors import InputError, quoted
from strata_core.weights.hub import open_model

Messages = Sequence[Mapping[str, Any]]


class Model:
    """A loaded model, which `load` returns."""

    def __init__(self, engine: Engine, name: str, log: ScoreLog | None) -> None:
        self._engine, self._name, self._log = engine, name, log

    @property
    def stats(self) -> CacheStats:
        """The expert cache's totals so far."""
        return self._engine.stats

    @property
    def max_context(self) -> int:
        """The most tokens that a prompt and its answer can have."""
        return self._engine.sequence.capacity

    def tokenize(self, text: str) -> list[int]:
        """Returns the ids of the text, with no chat template."""
        if not isinstance(text, str):
            raise InputError(f"text must be a str, not {type(text).__name__}")
        return self._engine.tokenizer.encode(text)

    def detokenize(self, ids: Sequence[int]) -> str:
        """Returns the text of the ids, with any control tokens."""
        tokenizer = self._engine.tokenizer
        return tokenizer.decode(checked_ids(ids, self._engine.network.vocabulary))

    def logits(self, ids: Sequence[int]) -> NDArray[np.float32]:
        """Returns float32 [len(ids), vocabulary], from an empty context."""
        logits = self._engine.logits(ids)
        if self._log:
            self._log.append(scored(logits, checked_ids(ids, logits.shape[1])[1:], 0))
        return logits

    def generate(
        self,
        prompt: str | Sequence[int],
        max_tokens: int | None = None,
        *,
        chat: bool = False,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        min_p: float = 0.0,
        repeat_penalty: float = 1.0,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
    ) -> Iterator[str]:
        """Continue text or token ids until the model stops, yielding pieces of text. The default is greedy.

        With `chat`, the prompt is put in the model's template as a user's message. The text ends before any `stop`.
        """
        sampling = Sampling(temperature, top_k, top_p, min_p, repeat_penalty, seed)
        if not isinstance(chat, Integral | np.bool_) or chat not in (0, 1):
            raise InputError(f"chat must be True or False, not {quoted(chat)}")
        if isinstance(prompt, str):
            self._engine.tokenizer.refuse_far_too_long(prompt, self.max_context)
            prompt = self._engine.chat_ids(prompt) if chat else self.tokenize(prompt)
        elif isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            raise InputError("generate takes text or token ids: give a list of messages to chat()")
        elif chat:
            raise InputError("a chat needs its prompt as text, not as token ids")
        tokenizer, stops = self._engine.tokenizer, checked_stops(() if stop is None else stop, "stop")
        stop_ids = tokenizer.stop_ids.union(control_stops(tokenizer, stops))
        return StopFilter(stops).cut(
            tokenizer.pieces(self._engine.continuation(prompt, max_tokens, sampling, stop_ids))
        )

    @overload
    def chat(self, messages: Messages, *, stream: Literal[False] = False, **parameters: Any) -> Json: ...
    @overload
    def chat(self, messages: Messages, *, stream: Literal[True], **parameters: Any) -> Iterator[Json]: ...
    def chat(self, messages: Messages, *, stream: bool = False, **parameters: Any) -> Json | Iterator[Json]:
        """Answers a conversation. The parameters and the result are those of the server's /v1/chat/completions.

        The result is a dict, or with `stream` an iterator of chunks.
        """
        from strata_core.protocols.chat_completions import ChatRequest  # pydantic takes a tenth of a second to import
        from strata_core.protocols.request import Defaults, Served

        if unknown := ChatRequest.unknown(parameters):
            raise InputError(f"chat has no parameter {quoted(unknown[0])}")
        engine = self._engine
        given = list(messages) if isinstance(messages, tuple) else messages
        request = ChatRequest.read({"messages": given, "stream": stream, **parameters})
        query = request.query(Defaults(file_sampling(engine.metadata, Defaults().sampling)))
        generation = Generation(engine, Prompter(engine, engine.tokenizer, engine.template), query)
        reply = request.reply(Served(self._name, engine.tokenizer, generation.usage))
        return reply.events(generation.steps()) if stream else reply.collect(generation.steps())

    def close(self) -> None:
        """Give back all memory, mappings and threads. Closing twice is harmless."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def engine_of(model: Model) -> Engine:
    """Returns the model's engine, for the project's own tests and benchmarks. It is not public."""
    return model._engine


def load(
    path: PathName,
    backend: str = "auto",
    expert_cache: str | int = "auto",
    max_context: str | int = "auto",
    *,
    device: int | str | Sequence[int | str] | None = None,
    prefill: str | int = "auto",
    ssd_streaming: bool | None = None,
    host_cache: str | int = "auto",
    warm_from: PathName | None = None,
    expert_profile: PathName | None = None,
    draft: str = "off",
    draft_model: PathName | None = None,
    kv: str = "f16",
) -> Model:
    """Open a GGUF model by its file, any of its shards, their folder, or "owner/repo:QUANT" on Hugging Face.

    `device` may be several, as [0, 1], "cuda:0,cpu:0" or "all", which then divide the layers between them.
    `expert_cache` and `host_cache` are "auto", a number of slots, a size such as "4GiB", or a share such as "25%".
    `max_context` is the most tokens of a prompt and its answer; "auto" is the model's own, as far as memory allows.
    `prefill` is the tokens of a prompt that are read at a time: "auto", "auto:N" for at most N, or N.
    `ssd_streaming` reads experts from the disk; None does so if they do not fit in RAM.
    `warm_from` is a profile to fill the cache from, and `expert_profile` is one to record.
    `draft` proposes tokens, to check several at a time: "lookup" from earlier text, and "mtp" by the file's MTP head.
    The text stays the same. `draft_model` names a file with the head, if it is neither the model's nor beside it.
    `kv` as "int8" stores the KV cache in little more than half the memory, with some loss.
    """
    request = parse_request(expert_cache, prefill, ssd_streaming, host_cache, kv)
    context = parse_context(max_context)
    if not isinstance(draft, str) or draft not in DRAFTS:
        raise InputError(f"draft must be one of {', '.join(DRAFTS)}, not {quoted(draft)}")
    draft = chosen_draft(draft, draft_model)
    with open_model(path, with_mtp=draft == "mtp" and draft_model is None) as file:
        network, log = read_network(file, draft, draft_model), requested_log()
        history = open_history(file, network.profiled_experts, warm_from, expert_profile)
        *earlier, last = open_backends(backend, device)
        return Model(Engine(last, network, request, context, history, draft, earlier), file.name, log)

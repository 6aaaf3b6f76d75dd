"""A loaded model, as users see it."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from numbers import Integral

import numpy as np
from numpy.typing import NDArray

from strata_core.backend.backend import Backend
from strata_core.backend.registry import open_backend
from strata_core.cache.request import Request, parse_request
from strata_core.cache.stats import CacheStats
from strata_core.errors import InputError, quoted
from strata_core.layers.experts import LostStepError
from strata_core.layers.history import History, PathName, open_history
from strata_core.layers.standalone import Standalone, checked_array, checked_integer
from strata_core.models import gpt_oss, granitemoe, qwen3moe, qwen4exp, qwen35moe
from strata_core.models.context import Context
from strata_core.models.lookup import Lookup
from strata_core.models.mtp import Mtp
from strata_core.models.scores import ScoreLog, requested_log, scored
from strata_core.models.transformer import Transformer, main_layers
from strata_core.text.chat import has_chat_template, render_chat
from strata_core.text.sampling import Sampler, Sampling
from strata_core.text.tokenizer import Tokenizer
from strata_core.weights.gguf_file import ModelFile
from strata_core.weights.gguf_header import file_error

ARCHITECTURES: dict[str, Callable[[ModelFile], Transformer]] = {
    "gpt-oss": gpt_oss.build,
    "granitemoe": granitemoe.build,
    "qwen35moe": qwen35moe.build,
    "qwen3moe": qwen3moe.build,
    "qwen4exp": qwen4exp.build,
}
MAX_CONTEXT = 1 << 22
DEFAULT_CONTEXT = 8192
DRAFTS = ("off", "lookup", "mtp")


def read_network(file: ModelFile, draft: str = "off") -> Transformer:
    """Checks the whole file, and touches no device."""
    if file.architecture not in ARCHITECTURES:
        known = ", ".join(ARCHITECTURES)
        raise file_error(file.path, f"has the architecture {file.architecture!r}; those supported are {known}")
    if draft != "mtp":
        return ARCHITECTURES[file.architecture](file)
    if file.architecture != "qwen4exp":
        raise InputError(f"draft mtp is for qwen4exp models, and this is {file.architecture}: try lookup")
    if f"blk.{len(main_layers(file))}.nextn.eh_proj.weight" not in file.tensors:
        raise file_error(file.path, "has no MTP head to draft with: try lookup")
    return qwen4exp.build(file, drafts=True)


def checked_ids(given: Sequence[int], vocabulary: int) -> list[int]:
    ids = checked_array(given, "the list of token ids", "iu", (None,))
    if (outside := ids[(ids < 0) | (ids >= vocabulary)]).size:
        raise InputError(f"token id {outside[0]} is out of range: the vocabulary has {vocabulary:,}")
    return [int(token) for token in ids]


def conversation_ids(metadata: Mapping[str, object], tokenizer: Tokenizer, messages: list[dict[str, str]]) -> list[int]:
    turns = [m | {"content": tokenizer.answer_in(m["content"])} if m["role"] == "assistant" else m for m in messages]
    return tokenizer.encode(render_chat(metadata, turns, tokenizer.bos_text, tokenizer.eos_text), add_bos=False)


def chat_ids(metadata: Mapping[str, object], tokenizer: Tokenizer, text: str) -> list[int]:
    """`text` as a user's turn, or as it is if the model has no template."""
    if not has_chat_template(metadata):
        return tokenizer.encode(text)
    return conversation_ids(metadata, tokenizer, [{"role": "user", "content": text}])


class Model(Standalone):
    """What `load` returns."""

    def __init__(
        self,
        backend: Backend,
        file: ModelFile,
        network: Transformer,
        request: Request,
        capacity: int,
        history: History,
        draft: str,
        log: ScoreLog | None = None,
    ) -> None:
        super().__init__(backend)
        with self._opening():
            self._metadata, self._network, self._log = file.metadata, network, log
            self._at_close.callback(history.close)
            if capacity > (trained := file.integer("{arch}.context_length", capacity)):
                logging.getLogger("strata").warning(
                    f"max_context is {capacity:,}, but the model is for {trained:,} tokens: more may make no sense"
                )
            self._context = Context(backend, network, request, capacity, speculates=draft != "off")
            self._at_close.callback(self._context.close)
            self._draft, self._guessed, self._accepted = draft, 0, 0
            self._holder: object = None  # the generation whose tokens the context holds
            network.start(history)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer(self._metadata)

    @property
    def stats(self) -> CacheStats:
        """The expert cache's totals so far."""
        with self._in_use():
            return self._network.routed.cache.stats

    def tokenize(self, text: str) -> list[int]:
        """With no chat template."""
        with self._in_use():
            if not isinstance(text, str):
                raise InputError(f"text must be a str, not {type(text).__name__}")
            return self._tokenizer.encode(text)

    def _emptied(self) -> Context:
        self._holder = None
        self._context.clear()
        return self._context

    def logits(self, ids: Sequence[int]) -> NDArray[np.float32]:
        """float32 [len(ids), vocabulary], from an empty context."""
        with self._in_use():
            ids, context = checked_ids(ids, self._network.vocabulary), self._emptied()
            context.require_room(len(ids))
            logits, done = np.empty((len(ids), self._network.vocabulary), np.float32), 0
            for rows in context.scored_prompt(ids):
                logits[done : done + len(rows)] = rows
                done += len(rows)
            if self._log:
                self._log.append(scored(logits, ids[1:], 0))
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
    ) -> Iterator[str]:
        """Continue text or token ids until the model stops, yielding pieces of text. The default is greedy.

        With `chat`, the prompt is put in the model's template as a user's message.
        """
        with self._in_use():
            sampling = Sampling(temperature, top_k, top_p, min_p, repeat_penalty, seed=seed)
            if not isinstance(chat, Integral | np.bool_) or chat not in (0, 1):
                raise InputError(f"chat must be True or False, not {quoted(chat)}")
            if isinstance(prompt, str):
                prompt = chat_ids(self._metadata, self._tokenizer, prompt) if chat else self.tokenize(prompt)
            elif chat:
                raise InputError("a chat needs its prompt as text, not as token ids")
            tokens = self._continuation(prompt, max_tokens, sampling, self._tokenizer.stop_ids)
            return self._tokenizer.pieces(tokens)

    def _continuation(
        self, prompt: Sequence[int], max_tokens: int | None, sampling: Sampling, stop_ids: frozenset[int]
    ) -> Iterator[int]:
        """Checks its arguments now, and computes as it is iterated."""
        history = checked_ids(prompt, self._network.vocabulary)
        if not history:
            raise InputError("the prompt is empty")
        limit = MAX_CONTEXT if max_tokens is None else checked_integer(max_tokens, "max_tokens", 0, MAX_CONTEXT)
        self._context.require_capacity(len(history) + (0 if max_tokens is None else max(limit - 1, 0)))
        return self._decode(history, limit, Sampler(sampling), stop_ids, self._guesser(history))

    def _guesser(self, history: list[int]) -> Lookup | Mtp | None:
        if self._draft == "mtp":
            return Mtp(history, self._context, self._backend.settings.integer("DRAFT_CONFIDENCE") / 100)
        return Lookup(history) if self._draft == "lookup" else None

    def _decode(
        self, history: list[int], limit: int, sampler: Sampler, stop_ids: frozenset[int], guesser: Lookup | Mtp | None
    ) -> Iterator[int]:
        """Every token is drawn from the model's own logits. A right guess only means that the next are ready."""
        prompted = len(history)
        ready, guessed = np.empty((0, 0), np.float32), list[int]()  # logits, and the tokens that lie between them
        for left in reversed(range(limit)):
            with self._in_use():
                context = self._context
                if self._holder is history and not len(ready):
                    try:
                        guessed = guesser.guess(min(left, context.capacity - len(history))) if guesser else []
                        ready = context.window([history[-1], *guessed], 1 + len(guessed), is_guess=bool(guessed))
                        self._guessed += len(guessed)
                    except LostStepError:
                        self._holder = None
                if self._holder is not history:  # also at the first token, and after any other use of the model
                    self._holder = history
                    ready, guessed = context.restore(history[:prompted], history[prompted:]), []
                token = sampler.pick(ready[0], history)
                if guessed[:1] == [token]:
                    ready, guessed, self._accepted = ready[1:], guessed[1:], self._accepted + 1
                else:
                    context.reject(len(guessed))
                    ready = ready[:0]
            if token in stop_ids:
                return
            history.append(token)
            yield token


def load(
    path: PathName,
    backend: str = "auto",
    expert_cache: str | int = "auto",
    max_context: int = DEFAULT_CONTEXT,
    *,
    device: int | None = None,
    prefill: str | int = "auto",
    ssd_streaming: bool | None = None,
    host_cache: str | int = "auto",
    warm_from: PathName | None = None,
    expert_profile: PathName | None = None,
    draft: str = "off",
    kv: str = "f16",
) -> Model:
    """Open a GGUF model by its file, any of its shards, or their folder.

    `expert_cache` and `host_cache` are "auto", a number of slots, a size such as "4GiB", or a share such as "25%".
    `prefill` is the tokens of a prompt that are read at a time: "auto", "auto:N" for at most N, or N.
    `ssd_streaming` reads experts from the disk; None does so if they do not fit in RAM.
    `warm_from` is a profile to fill the cache from, and `expert_profile` is one to record.
    `draft` guesses tokens, to check several at a time: "lookup" from earlier text, and "mtp" by the file's MTP head.
    The text stays the same.
    `kv` as "int8" stores keys and values in little more than half the memory, with some loss.
    """
    request = parse_request(expert_cache, prefill, ssd_streaming, host_cache, kv)
    capacity = checked_integer(max_context, "max_context", 1, MAX_CONTEXT)
    if not isinstance(draft, str) or draft not in DRAFTS:
        raise InputError(f"draft must be one of {', '.join(DRAFTS)}, not {quoted(draft)}")
    with ModelFile(path) as file:
        network, log = read_network(file, draft), requested_log()
        history = open_history(file, network.experts, warm_from, expert_profile)
        return Model(open_backend(backend, device), file, network, request, capacity, history, draft, log)

"""What OpenAI's two completion APIs share: the fields of a request, and a reply that is a list of choices."""

import time
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar
from uuid import uuid4

from pydantic import Field

from strata_core.engine.query import Delta, Prompt, Query
from strata_core.engine.stops import checked_stops
from strata_core.ops import MAX_ALTERNATIVES
from strata_core.protocols.request import Defaults, Fields, ListOf, Reply, Served, invalid
from strata_core.protocols.sampling import SampledRequest, TokenLimit
from strata_core.text.conversation import Json

MAX_CHOICES = 128
Alternatives = Annotated[int, Field(ge=0, le=MAX_ALTERNATIVES)]  # the likeliest tokens that come with each one


class StreamOptions(Fields):
    WITHOUT_EFFECT = frozenset({"include_obfuscation"})  # it only pads the chunks

    include_usage: bool = False


class ChoicesRequest(SampledRequest):
    # These serve billing, storage and speed. There is one model, and each reply names it.
    WITHOUT_EFFECT = frozenset(
        {"cache_prompt", "metadata", "model", "prediction", "safety_identifier", "service_tier", "store", "user"}
        | {"prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
    )
    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {
        "audio": (),
        "best_of": (1,),
        "dry_multiplier": (0,),
        "function_call": ("none", "auto"),
        "functions": ([],),
        "grammar": ("",),
        "min_tokens": (0,),
        "mirostat": (0,),
        "modalities": (["text"],),
        "prompt_logprobs": (),
        "structured_outputs": (),
        "suffix": ("",),
        "typical_p": (1,),
        "web_search_options": (),
        "xtc_probability": (0,),
    }

    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    n_predict: TokenLimit | None = None  # llama.cpp's name, which overrides the other two there
    stop: str | ListOf[str] = ""
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    logit_bias: dict[str | int, Any] = Field(default_factory=dict)  # pydantic would report every bad entry
    ignore_eos: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

    def common_query(self, prompts: list[Prompt], defaults: Defaults, usual_limit: int | None, echo: bool) -> Query:
        limits = {self.max_tokens, self.max_completion_tokens} - {None}
        if len(limits) > 1:
            raise invalid("max_tokens", "and max_completion_tokens differ: give only one")
        name, limit = "max_tokens", limits.pop() if limits else usual_limit
        if self.n_predict is not None:
            name, limit = "n_predict", self.n_predict
        if limit == 0 and not echo:
            raise invalid(name, "must be at least 1, or -1 for the rest of the context")
        if not all(str(token).isascii() and str(token).isdigit() and len(str(token)) < 10 for token in self.logit_bias):
            raise invalid("logit_bias", "must have token ids as its keys")
        for token, value in self.logit_bias.items():
            if isinstance(value, bool) or not isinstance(value, int | float) or not -100 <= value <= 100:
                raise invalid(f"logit_bias.{token}", "must be a number from -100 to 100")
        bias = {int(token): float(value) for token, value in self.logit_bias.items()}
        return Query(
            prompts,
            replace(self.sampling(defaults.sampling), logit_bias=bias),
            max_tokens=None if limit == -1 else limit,
            stops=checked_stops(self.stop, "stop"),
            choices=self.n,
            echo=echo,
            ignores_eos=self.ignore_eos,
        )


class ChoicesReply(Reply):
    """A reply whose subclass gives the members of a choice, for a whole answer and for a chunk."""

    ends_with_done = True

    def __init__(self, request: ChoicesRequest, served: Served, id_prefix: str, kind: str) -> None:
        self._usage, self._streams_usage = served.usage, request.stream_options.include_usage
        self._head = {"id": f"{id_prefix}-{uuid4().hex}", "object": kind, "created": int(time.time())}
        self._head["model"] = served.model_name
        self._chunks = defaultdict[int, list[Json]](list)  # each choice as it was streamed

    @abstractmethod
    def _piece(self, delta: Delta) -> Json:
        """Returns the members of a streamed choice, but for its index and finish reason."""

    @abstractmethod
    def _joined(self, pieces: list[Json]) -> Json:
        """Returns those of the whole choice."""

    def _chunk(self, index: int, piece: Json, finish_reason: str | None = None) -> Json:
        self._chunks[index].append(choice := {"index": index, **piece, "finish_reason": finish_reason})
        return self._head | {"choices": [choice]} | ({"usage": None} if self._streams_usage else {})

    def push(self, delta: Delta) -> Iterator[Json]:
        if delta.parts or delta.scores:
            yield self._chunk(delta.index, self._piece(delta))
        if delta.finish:
            yield self._chunk(delta.index, self._piece(Delta(delta.index)), delta.finish.reason)

    def end(self) -> Iterator[Json]:
        if self._streams_usage:
            yield self._head | {"choices": [], "usage": self._counts()}

    def whole(self) -> Json:
        choices = [pieces[-1] | self._joined(pieces) for pieces in self._chunks.values()]
        for choice in choices:
            choice.pop("delta", None)
        return self._head | {"choices": choices, "usage": self._counts()}

    def _counts(self) -> Json:
        usage = self._usage
        return {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.generated,
            "total_tokens": usage.prompt + usage.generated,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
        }


def joined_lists(objects: list[Json | None]) -> dict[str, list[Any]] | None:
    """Concatenates objects of lists, key by key, as a choice's log-probabilities are when it is not streamed."""
    if not (present := list(filter(None, objects))):
        return None
    return {key: [item for each in present for item in each[key]] for key in present[0]}


def token_name(data: bytes) -> str:
    """Returns a token's text, or as OpenAI does its bytes if they are only part of a character."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)

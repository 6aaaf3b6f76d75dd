"""Checks the body of a request. A parameter is obeyed, or cannot change the answer, or is refused by name."""

import json
from dataclasses import dataclass, replace
from typing import Any

from strata_core.engine.engine import MAX_CONTEXT
from strata_core.engine.sampler import Sampling
from strata_core.serve.errors import ApiError, invalid
from strata_core.util.errors import InputError

MAX_STOPS, MAX_STOP_LENGTH = 16, 256

_SHAPING = ("temperature", "top_k", "top_p", "min_p", "repeat_penalty")
_OBEYED = {*_SHAPING, "seed", "stop", "max_tokens", "max_completion_tokens", "stream", "stream_options"}
# These serve OpenAI's own billing, storage and speed. There is one model, and each reply names it.
_WITHOUT_EFFECT = {
    "metadata",
    "model",
    "parallel_tool_calls",
    "prediction",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
# Not implemented, but many clients always send them, with a value that asks for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "frequency_penalty": (0, 0.0),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "logit_bias": ({},),
    "logprobs": (False,),
    "modalities": (["text"],),
    "n": (1,),
    "presence_penalty": (0, 0.0),
    "response_format": ({"type": "text"},),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "top_logprobs": (0,),
}
_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, str]]


@dataclass(frozen=True)
class Query:
    prompt: str | list[int] | Conversation
    sampling: Sampling
    max_tokens: int | None
    stops: list[str]
    is_streamed: bool
    streams_usage: bool

    @property
    def is_chat(self) -> bool:
        return isinstance(self.prompt, Conversation)


def read_query(data: bytes, is_chat: bool) -> Query:
    body, source = _object(data), "messages" if is_chat else "prompt"
    if source not in body:
        raise invalid(source, "is required")
    for name, value in body.items():
        if name != source and name not in _OBEYED and name not in _WITHOUT_EFFECT:
            _require_neutral(name, value)
    return Query(
        _conversation(body[source]) if is_chat else _prompt(body[source]),
        _sampling(body),
        _max_tokens(body),
        _stops(body.get("stop", [])),
        _flag(body.get("stream"), "stream"),
        _streams_usage(body.get("stream_options", {})),
    )


def _object(data: bytes) -> dict[str, Any]:
    """Parses the body as a JSON object, and drops nulls, which mean the same as leaving a parameter out."""
    try:
        body = json.loads(data)
    except RecursionError:
        raise ApiError(400, "the body's JSON is nested too deeply") from None
    except ValueError as error:
        raise ApiError(400, f"the body is not valid JSON: {error!s:.200}") from None
    if not isinstance(body, dict):
        raise ApiError(400, "the body must be a JSON object")
    return {name: value for name, value in body.items() if value is not None}


def _unsupported(param: str, advice: str = "") -> ApiError:
    return ApiError(400, f"{param!r:.80} is not supported{advice}", param=param[:80], code="unsupported_parameter")


def _require_neutral(name: str, value: object) -> None:
    if name not in _NEUTRAL:
        raise _unsupported(name)
    # Types count: False equals 0, but a `logprobs` of 0 asks for the chosen tokens' probabilities.
    if not any(type(value) is type(neutral) and value == neutral for neutral in _NEUTRAL[name]):
        raise _unsupported(name, f": leave it out, or give {json.dumps(_NEUTRAL[name][0])}")


def _integer(value: object, param: str, least: int, most: int) -> int:
    if type(value) is not int or not least <= value <= most:
        raise invalid(param, f"must be an integer from {least:,} to {most:,}")
    return value


def _flag(value: object, param: str) -> bool:
    if not isinstance(value, bool | None):
        raise invalid(param, "must be true or false")
    return bool(value)


def _sampling(body: dict[str, Any]) -> Sampling:
    sampling = Sampling(temperature=1.0)  # OpenAI's default
    for name in filter(body.__contains__, _SHAPING):
        try:
            sampling = replace(sampling, **{name: body[name]})
        except InputError as error:
            raise ApiError(400, str(error), param=name) from None
    if "seed" not in body:
        return sampling
    return replace(sampling, seed=_integer(body["seed"], "seed", -(1 << 63), (1 << 64) - 1) % (1 << 64))


def _max_tokens(body: dict[str, Any]) -> int | None:
    names = filter(body.__contains__, ("max_tokens", "max_completion_tokens"))
    limits = {_integer(body[name], name, 1, MAX_CONTEXT) for name in names}
    if len(limits) > 1:
        raise invalid("max_tokens", "and max_completion_tokens differ: give only one")
    return limits.pop() if limits else None


def _stops(given: Any) -> list[str]:
    stops = given if isinstance(given, list) else [given]
    if len(stops) > MAX_STOPS or not all(isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in stops):
        raise invalid("stop", f"must be a string of 1 to {MAX_STOP_LENGTH} characters, or a list of up to {MAX_STOPS}")
    return stops


def _streams_usage(options: object) -> bool:
    if not isinstance(options, dict):
        raise invalid("stream_options", "must be an object")
    for name in options:
        if name not in ("include_usage", "include_obfuscation"):  # the second only pads the chunks
            raise _unsupported(f"stream_options.{name}")
    return _flag(options.get("include_usage"), "stream_options.include_usage")


def _prompt(given: object) -> str | list[int]:
    if isinstance(given, list) and given and isinstance(given[0], str | list):
        if len(given) > 1:
            raise invalid("prompt", f"holds {len(given):,} prompts: send one in each request")
        given = given[0]
    if isinstance(given, str):
        return given
    if isinstance(given, list) and all(type(token) is int and 0 <= token < 1 << 31 for token in given):
        return given
    raise invalid("prompt", "must be a string or a list of token ids")


def _conversation(given: object) -> Conversation:
    if not isinstance(given, list) or not given:
        raise invalid("messages", "must be a list of at least one message")
    return Conversation([_message(message, f"messages[{index}]") for index, message in enumerate(given)])


def _message(given: object, param: str) -> dict[str, str]:
    if not isinstance(given, dict):
        raise invalid(param, "must be an object with a role and a content")
    if not isinstance(role := given.get("role"), str) or role not in _ROLES:
        raise invalid(f"{param}.role", f"must be one of {', '.join(_ROLES)}")
    for name, value in given.items():
        if value and name not in ("role", "content"):  # a client sends an earlier reply back with its empty fields
            raise _unsupported(f"{param}.{name}")
    return {"role": _ROLES[role], "content": _content(given.get("content"), f"{param}.content")}


def _content(given: object, param: str) -> str:
    if isinstance(given, str):
        return given
    if not isinstance(given, list):
        raise invalid(param, "must be a string or a list of text parts")
    for index, part in enumerate(given):
        if not isinstance(part, dict) or part.get("type") != "text" or not isinstance(part.get("text"), str):
            raise invalid(f"{param}[{index}]", 'must be {"type": "text", "text": ...}: only text is supported')
    return "\n".join(part["text"] for part in given)

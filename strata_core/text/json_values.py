"""Reads JSON that a model wrote. Whatever is wrong with it, the error is a ValueError."""

import json
from typing import Any

from strata_core.text.conversation import ToolCall

MAX_DEPTH = 64  # of any JSON value in a conversation
MAX_NAME_CHARACTERS = 1024  # of the tool that a call names, which a model may have made up

_DECODER = json.JSONDecoder(strict=False)  # Models write line breaks inside strings.
_ENCODER = json.JSONEncoder(ensure_ascii=False, allow_nan=False)
_CONTAINERS = dict, list, tuple


def read_json(text: str, start: int) -> tuple[Any, int]:
    """Returns the value at `start`, and where it ends."""
    try:
        value, end = _DECODER.raw_decode(text, start)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    json_text(value)
    return value, end


def parse_json(text: str) -> Any:
    value, end = read_json(text := text.strip(), 0)
    if end < len(text):
        raise ValueError("text follows the value")
    return value


def json_text(value: Any) -> str:
    """Returns a value as JSON, if any client could read it: it has no NaN, no lone surrogate and no deep nesting."""
    level = {id(value): value} if isinstance(value, _CONTAINERS) and value else {}  # the containers that hold anything
    for _ in range(MAX_DEPTH):
        if not level:
            break
        level = {
            id(item): item
            for each in level.values()
            for item in (each.values() if isinstance(each, dict) else each)
            if isinstance(item, _CONTAINERS) and item
        }
    else:
        raise ValueError(f"it is nested more than {MAX_DEPTH} deep")
    try:
        text = _ENCODER.encode(value)
        text.encode()
    except TypeError as error:
        raise ValueError(str(error)) from None
    except UnicodeEncodeError:
        raise ValueError("it holds a lone surrogate, which is not valid Unicode") from None
    return text


def tool_call(name: object, arguments: object) -> ToolCall:
    if isinstance(arguments, str):  # Some models encode the arguments twice, as OpenAI's API does.
        arguments = parse_json(arguments)
    if not (isinstance(name, str) and 0 < len(name) <= MAX_NAME_CHARACTERS and isinstance(arguments, dict)):
        raise ValueError("a call needs a name, and an object of arguments")
    return ToolCall(name, json_text(arguments))

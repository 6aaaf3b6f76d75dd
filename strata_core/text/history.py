"""Puts a conversation's messages and tools in the shapes that templates read, with nothing left out."""

import itertools
from collections.abc import Sequence
from dataclasses import replace

from strata_core.text.conversation import Json, Message, Tool, ToolCall
from strata_core.text.json_values import parse_json


def tool_json(tool: Tool) -> Json:
    function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return {"type": "function", "function": function}


def message_json(message: Message, reasoning_keys: Sequence[str]) -> Json:
    """Templates test whether a key is present, so only those with a value are."""
    calls = [{"id": call.id, "type": "function", "function": call_json(call)} for call in message.tool_calls]
    optional = {"tool_calls": calls, "tool_call_id": message.tool_call_id, "name": message.name}
    optional |= dict.fromkeys(reasoning_keys, message.reasoning)
    return {"role": message.role, "content": message.content} | {key: value for key, value in optional.items() if value}


def call_json(call: ToolCall) -> Json:
    """Clients send back whatever a model wrote, and templates need an object, so anything else is wrapped in one."""
    try:
        arguments = parse_json(call.arguments.strip() or "{}")
    except ValueError:
        arguments = None
    return {"name": call.name, "arguments": arguments if isinstance(arguments, dict) else {"arguments": call.arguments}}


def with_results_in_order(messages: Sequence[Message]) -> list[Message]:
    """Sorts results as their calls are, since most templates show no ids, and gives each the name of its tool."""
    ordered: list[Message] = []
    for is_result, run in itertools.groupby(messages, lambda message: message.role == "tool"):
        if not (is_result and ordered):
            ordered += run
            continue
        calls = ordered[-1].tool_calls
        ranks = {call.id: rank for rank, call in enumerate(calls) if call.id}
        for result in sorted(run, key=lambda result: ranks.get(result.tool_call_id, len(calls))):
            name = result.name or (calls[ranks[result.tool_call_id]].name if result.tool_call_id in ranks else "")
            # `replace` takes twice as long, and an agent's history has hundreds of these.
            ordered.append(
                Message("tool", result.content, result.reasoning, result.tool_calls, result.tool_call_id, name)
            )
    return ordered


def with_one_system_message(messages: Sequence[Message]) -> list[Message]:
    """Joins the leading system messages. Later ones become the user's, since moving them would change the prefix."""
    leading = list(itertools.takewhile(lambda message: message.role == "system", messages))
    joined = [replace(leading[0], content="\n\n".join(message.content for message in leading))] if leading else []
    return joined + spoken_by_user(messages[len(leading) :], "system")


def spoken_by_user(messages: Sequence[Message], role: str) -> list[Message]:
    """Gives a role's messages to the user, joined to any beside them, since some templates need turns to alternate."""
    turns: list[Message] = []
    for _, group in itertools.groupby(messages, lambda message: message.role in (role, "user")):
        run = list(group)
        if any(message.role == role for message in run):
            run = [Message("user", "\n\n".join(message.content for message in run))]
        turns += run
    return turns


def with_text_before_calls(messages: Sequence[Message]) -> list[Message]:
    """Gives the text that accompanies calls a message of its own."""
    turns = []
    for message in messages:
        if message.tool_calls and message.content:
            turns += [replace(message, tool_calls=()), replace(message, content="", reasoning="")]
        else:
            turns.append(message)
    return turns

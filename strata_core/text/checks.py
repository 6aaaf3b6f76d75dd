"""Refuses a conversation that is too large or that contradicts itself, before any work is spent on it."""

import re
from collections.abc import Sequence

from strata_core.text.conversation import Conversation, Message, Tool
from strata_core.text.json_values import MAX_NAME_CHARACTERS, json_text
from strata_core.util.errors import ParameterError, quoted

MAX_MESSAGES = 50_000
MAX_CALLS = 2048  # in one message
MAX_TOOLS = 2048
MAX_TOOLS_CHARACTERS = 8 << 20  # of all their definitions, as JSON
MAX_SCHEMA_CHARACTERS = 1 << 20  # of one schema, as JSON
TOOL_NAME = re.compile(r"[\w.:/-]{1,256}")  # Formats write a name without quoting it.
RESERVED_VARIABLES = frozenset(
    ("messages", "tools", "add_generation_prompt", "bos_token", "eos_token", "raise_exception", "strftime_now")
)


def check_conversation(conversation: Conversation) -> dict[str, str]:
    """Returns the JSON of each tool's description and schema, by its name. That tells whether a tool has changed."""
    _check_messages(conversation.messages, conversation.continues_final_message)
    definitions, allowed = _check_tools(conversation.tools), conversation.allowed_tools
    if unknown := [name for name in allowed or () if name not in definitions]:
        raise ParameterError(f"tool_choice names {quoted(unknown[0])}, which is not among the tools", "tool_choice")
    if conversation.tool_choice == "required" and not (definitions if allowed is None else allowed):
        raise ParameterError("tool_choice requires a call, but there is no tool to call", "tool_choice")
    if conversation.json_schema is not None:
        _check_schema(conversation.json_schema, "the reply's schema", "response_format")
    if conversation.reasoning_budget is not None and conversation.reasoning_budget < 0:
        raise ParameterError("the budget for reasoning must be 0 or more", "reasoning_budget")
    _json(conversation.reasoning_effort, "reasoning_effort", "reasoning_effort")
    _json(dict(conversation.template_variables), "chat_template_kwargs", "chat_template_kwargs")
    if reserved := RESERVED_VARIABLES.intersection(conversation.template_variables):
        raise ParameterError(f"chat_template_kwargs may not set {min(reserved)!r}", "chat_template_kwargs")
    return definitions


def _check_messages(messages: Sequence[Message], continues: bool) -> None:
    if not 0 < len(messages) <= MAX_MESSAGES:
        raise ParameterError(f"there must be from 1 to {MAX_MESSAGES:,} messages, not {len(messages):,}", "messages")
    for index, message in enumerate(messages):
        if len(message.tool_calls) > MAX_CALLS:
            raise ParameterError(f"message {index} passes the limit of {MAX_CALLS:,} tool calls", "messages")
        try:
            "".join(message.texts()).encode()
        except (TypeError, UnicodeEncodeError):
            raise ParameterError(f"message {index} must hold only strings of valid Unicode", "messages") from None
        for call in message.tool_calls:
            if len(call.name) > MAX_NAME_CHARACTERS:
                problem = f"calls a tool whose name passes the limit of {MAX_NAME_CHARACTERS:,} characters"
                raise ParameterError(f"message {index} {problem}", "messages")
    if continues and (messages[-1].role != "assistant" or messages[-1].tool_calls):
        raise ParameterError("only an assistant's message with no tool calls can be continued", "messages")


def _check_tools(tools: Sequence[Tool]) -> dict[str, str]:
    if len(tools) > MAX_TOOLS:
        raise ParameterError(f"there may be at most {MAX_TOOLS:,} tools, not {len(tools):,}", "tools")
    definitions, characters = dict[str, str](), 0
    for tool in tools:
        if not TOOL_NAME.fullmatch(tool.name):
            raise ParameterError(
                f"a tool's name must be 1 to 256 letters, digits or _.:/-, not {quoted(tool.name)}", "tools"
            )
        if tool.name in definitions:
            raise ParameterError(f"two tools are named {tool.name!r}", "tools")
        description = _json(tool.description, f"the description of {tool.name!r}", "tools")
        definitions[tool.name] = description + _check_schema(tool.parameters, f"the schema of {tool.name!r}", "tools")
        characters += len(definitions[tool.name])
        if characters > MAX_TOOLS_CHARACTERS:
            raise ParameterError(f"the tools pass the limit of {MAX_TOOLS_CHARACTERS:,} characters", "tools")
    return definitions


def _check_schema(schema: object, what: str, param: str) -> str:
    """Returns the schema as JSON."""
    if not isinstance(schema, dict):
        raise ParameterError(f"{what} must be an object", param)
    if len(text := _json(schema, what, param)) > MAX_SCHEMA_CHARACTERS:
        raise ParameterError(f"{what} passes the limit of {MAX_SCHEMA_CHARACTERS:,} characters", param)
    return text


def _json(value: object, what: str, param: str) -> str:
    try:
        return json_text(value)
    except ValueError as error:
        raise ParameterError(f"{what} cannot be used: {error}", param) from None

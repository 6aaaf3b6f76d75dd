"""What goes into a chat and what comes out of it, whichever API or command carries them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Json = dict[str, Any]


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    description: str = ""
    parameters: Json = field(default_factory=lambda: {"type": "object", "properties": {}})  # a JSON schema
    strict: bool = False  # a grammar holds its calls to the schema


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # a JSON object
    id: str = ""  # as a client sent it back; a call that the model has just made has none yet


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


Part = Text | Reasoning | ToolCall  # of a reply. Text and reasoning come in pieces, and a call comes whole.


@dataclass(frozen=True)
class Message:
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str = ""  # the call that a tool's message answers
    name: str = ""

    def __post_init__(self) -> None:
        object.__setattr__(self, "tool_calls", tuple(self.tool_calls))  # so that it can be a cache's key

    def texts(self) -> list[str]:
        texts = [self.role, self.content, self.reasoning, self.name, self.tool_call_id]
        for call in self.tool_calls:
            texts += call.name, call.arguments, call.id
        return texts


@dataclass(frozen=True)
class Conversation:
    """The messages so far, and what is asked of the next reply."""

    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] = "auto"
    allowed_tools: Sequence[str] | None = None  # the names that may be called, if not all
    parallel_tool_calls: bool = True
    json_schema: Json | None = None  # the reply's text must match it
    reasoning_effort: str | None = None  # "none" turns reasoning off; otherwise "minimal", "low", "medium" and so on
    reasoning_budget: int | None = None  # the most tokens of reasoning
    separates_reasoning: bool = True  # if not, reasoning stays in the text, with its markers
    continues_final_message: bool = False
    template_variables: Mapping[str, Any] = field(default_factory=dict)

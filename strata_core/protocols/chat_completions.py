"""A request of OpenAI's Chat Completions API, which `Model.chat` takes too."""

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from strata_core.engine.query import Query
from strata_core.protocols.chat_completions_reply import ChatReply
from strata_core.protocols.choices import Alternatives, ChoicesRequest
from strata_core.protocols.request import Defaults, Fields, ListOf, Reply, Served, invalid
from strata_core.text.conversation import Conversation, Json, Message, Tool, ToolCall
from strata_core.util.errors import ParameterError, quoted

Budget = Annotated[int, Field(ge=-1)]  # -1 is no limit


class _TextPart(Fields):
    WITHOUT_EFFECT = frozenset({"cache_control", "prompt_cache_breakpoint"})

    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _only_text(cls, given: object) -> object:
        if isinstance(given, dict) and (kind := given.get("type") or "text") != "text":
            raise ParameterError(f" has the type {quoted(kind)}: only text is supported", code="unsupported_parameter")
        return given


class _CalledFunction(Fields):
    WITHOUT_EFFECT = frozenset({"parsed_arguments"})

    name: str
    arguments: str | Json = "{}"


class _ToolCall(Fields):
    WITHOUT_EFFECT = frozenset({"index"})

    id: str = ""
    type: Literal["function"] = "function"
    function: _CalledFunction

    def call(self) -> ToolCall:
        name, arguments = self.function.name, self.function.arguments
        return ToolCall(name, arguments if isinstance(arguments, str) else json.dumps(arguments), self.id)


class _Message(Fields):
    WITHOUT_EFFECT = frozenset({"annotations", "cache_control", "parsed", "refusal"})
    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {"audio": ({},), "function_call": ({},), "images": ([],)}

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | ListOf[_TextPart] = ""
    reasoning_content: str = ""
    reasoning: str = ""  # vLLM's and Ollama's name for it
    tool_calls: ListOf[_ToolCall] = Field(default_factory=list)
    tool_call_id: str = ""
    name: str = ""

    def message(self) -> Message:
        return Message(
            "system" if self.role == "developer" else self.role,
            self.content if isinstance(self.content, str) else "\n".join(part.text for part in self.content),
            self.reasoning_content or self.reasoning,
            [call.call() for call in self.tool_calls],
            self.tool_call_id,
            self.name,
        )


class _Function(Fields):
    name: str
    description: str = ""
    parameters: Json | None = None
    strict: bool = False


class _Tool(Fields):
    WITHOUT_EFFECT = frozenset({"cache_control"})

    type: Literal["function"] = "function"
    function: _Function

    def tool(self) -> Tool:
        function = self.function
        if function.parameters:
            return Tool(function.name, function.description, function.parameters, function.strict)
        return Tool(function.name, function.description, strict=function.strict)


class _AllowedTools(Fields):
    mode: Literal["auto", "required"]
    tools: ListOf[_Tool]


class _ToolChoice(Fields):
    type: Literal["function", "allowed_tools"]
    function: _Function | None = None
    allowed_tools: _AllowedTools | None = None


class _JsonSchema(Fields):
    WITHOUT_EFFECT = frozenset({"description", "name", "strict"})  # the schema is always enforced

    definition: Json | None = Field(None, alias="schema")


class _ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _JsonSchema | None = None
    definition: Json | None = Field(None, alias="schema")  # where llama.cpp takes it

    def required_schema(self) -> Json | None:
        definition = self.json_schema.definition if self.json_schema else self.definition
        if self.type == "json_schema" and definition is None:
            raise invalid("response_format.json_schema.schema", "is required")
        return None if self.type == "text" else {"type": "object"} if definition is None else definition


class ChatRequest(ChoicesRequest):
    UNSUPPORTED: ClassVar[Mapping[str, tuple[object, ...]]] = {**ChoicesRequest.UNSUPPORTED, "echo": (False,)}

    messages: Annotated[ListOf[_Message], Field(min_length=1)]
    tools: ListOf[_Tool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | _ToolChoice = "auto"
    parallel_tool_calls: bool = True
    response_format: _ResponseFormat | None = None
    json_schema: Json | None = None  # llama.cpp's short form
    reasoning_effort: str | None = None
    reasoning_budget_tokens: Budget | None = None
    thinking_budget_tokens: Budget | None = None  # llama.cpp takes both names
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0

    def query(self, defaults: Defaults) -> Query:
        if self.add_generation_prompt == self.continue_final_message:
            raise invalid("add_generation_prompt", "must be false with continue_final_message, and otherwise true")
        if self.top_logprobs and not self.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true")
        budgets = self.reasoning_budget_tokens, self.thinking_budget_tokens, defaults.reasoning_budget
        budget = next((budget for budget in budgets if budget is not None), -1)
        conversation = Conversation(
            [message.message() for message in self.messages],
            [tool.tool() for tool in self.tools],
            parallel_tool_calls=self.parallel_tool_calls,
            json_schema=self.response_format.required_schema() if self.response_format else self.json_schema,
            reasoning_effort=self.reasoning_effort,
            reasoning_budget=None if budget < 0 else budget,
            separates_reasoning=defaults.separates_reasoning,
            continues_final_message=self.continue_final_message,
            template_variables={**defaults.template_variables, **self.chat_template_kwargs},
        )
        query = self.common_query([self._with_tool_choice(conversation)], defaults, usual_limit=None, echo=False)
        return replace(query, top_logprobs=self.top_logprobs if self.logprobs else None)

    def _with_tool_choice(self, conversation: Conversation) -> Conversation:
        choice = self.tool_choice
        if isinstance(choice, str):
            return replace(conversation, tool_choice=choice)
        if choice.type == "function" and choice.function:
            names = [choice.function.name]
            return replace(conversation, tool_choice="required", allowed_tools=names, parallel_tool_calls=False)
        if choice.type == "allowed_tools" and choice.allowed_tools:
            names = [tool.function.name for tool in choice.allowed_tools.tools]
            return replace(conversation, tool_choice=choice.allowed_tools.mode, allowed_tools=names)
        raise invalid(f"tool_choice.{choice.type}", "is required")

    def reply(self, served: Served) -> Reply:
        return ChatReply(self, served)

"""Turns a conversation into a prompt with a chat template, and provides the parser and the constraint for its reply."""

import itertools
import json
import re
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from strata_core.text import history
from strata_core.text.checks import check_conversation
from strata_core.text.constraint import Constraint
from strata_core.text.conversation import Conversation, Json, Message, Tool, ToolCall
from strata_core.text.escaping import Escaper, Spellings
from strata_core.text.formats import format_of
from strata_core.text.formats.base import Format
from strata_core.text.matcher import GrammarCompiler, GrammarConstraint
from strata_core.text.prompt_cache import PromptCache
from strata_core.text.reply import ReplyParser, ReplySpec
from strata_core.text.reply_grammar import compile_reply, needs_grammar
from strata_core.text.reply_limits import ReplyLimits
from strata_core.text.sandbox import Sandbox
from strata_core.text.tokenizer import Tokenizer
from strata_core.util.errors import ModelFileError, ParameterError
from strata_core.util.recent import Recent

__all__ = ["ChatPrompt", "ChatTemplate", "ReplyParser", "chat_ids", "has_chat_template"]

TEMPLATE_KEY = "tokenizer.chat_template"
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")  # Templates differ in which they read.
RECENT_CHARACTERS = 4 << 20  # of the messages, and of the tools, that are remembered as needing no escapes
RECENT_GRAMMARS = 4
_ENTRY_CHARACTERS = 200  # what an empty message counts as

# A template renders a kind of message if this word comes out of it as often as it goes in.
PROBE = "quokka"
_SYSTEM, _ASK = Message("system", PROBE), Message("user", "Hi")
_CALL = Message("assistant", tool_calls=[ToolCall("f", "{}", "abcdefghi")])
PROBES = {
    "user": [Message("user", PROBE)],
    "later system": [_SYSTEM, _ASK, Message("assistant", "Hi"), _SYSTEM, _ASK],
    "call": [_ASK, Message("assistant", tool_calls=[ToolCall(PROBE, "{}", "abcdefghi")])],
    "text beside a call": [_ASK, replace(_CALL, content=PROBE)],
    "result": [_ASK, _CALL, Message("tool", PROBE, tool_call_id="abcdefghi", name="f")],
}


def has_chat_template(metadata: Mapping[str, object]) -> bool:
    template = metadata.get(TEMPLATE_KEY)
    return isinstance(template, str) and bool(template.strip())


def chat_ids(metadata: Mapping[str, object], tokenizer: Tokenizer, text: str) -> list[int]:
    """Tokenizes `text` as a user's turn, or as plain text if the model has no chat template."""
    if not has_chat_template(metadata):
        return tokenizer.encode(text)
    return ChatTemplate(metadata, tokenizer).prompt(Conversation([Message("user", text)]), tokenizer.size).ids


@dataclass(frozen=True)
class ChatPrompt:
    """A rendered conversation. Each choice of reply needs a parser and a constraint of its own."""

    ids: list[int]
    _tokenizer: Tokenizer
    _format: Format
    _spec: ReplySpec
    _matcher: Any
    _reasoning_budget: int | None
    _vocabulary: int

    def parser(self) -> ReplyParser:
        return self._format.parser(self._tokenizer, self._spec)

    def constraint(self) -> Constraint | None:
        grammar = None if self._matcher is None else GrammarConstraint(self._matcher, self._vocabulary)
        stop_ids = self._tokenizer.stop_ids if self._spec.tools and not self._spec.parallel_calls else frozenset()
        if self._reasoning_budget is None and not stop_ids:
            return grammar
        endings = [self._tokenizer.encode(text, add_bos=False) for text in self._format.reasoning_endings(self._spec)]
        return ReplyLimits(grammar, self.parser(), self._vocabulary, self._reasoning_budget, endings, stop_ids)


class ChatTemplate:
    """A model file's chat template, or `source` in its place. Several threads may share one."""

    def __init__(self, metadata: Mapping[str, object], tokenizer: Tokenizer, source: str | None = None) -> None:
        if source is None and not has_chat_template(metadata):
            raise ModelFileError("the model file has no chat template; give it a plain prompt instead")
        self._source = str(metadata[TEMPLATE_KEY]) if source is None else source
        self._tokenizer, self._sandbox = tokenizer, Sandbox()
        self.format = format_of(self._source)
        self._controls = Spellings(tokenizer, tokenizer.control_ids)
        self._markers = Spellings(tokenizer, tokenizer.marker_ids)
        self._reasoning_keys = [key for key in REASONING_KEYS if re.search(rf"[.'\"]{key}\b", self._source)]
        self._lists_tools = bool(re.search(r"\btools\b", self._source))
        self._prompts = PromptCache(tokenizer, self._markers)
        self._plain_messages, self._plain_tools = (Recent[object, Json](RECENT_CHARACTERS) for _ in range(2))
        self._matchers = Recent[object, Any](RECENT_GRAMMARS)
        self._probed: dict[str, bool] = {}
        self._compiler: GrammarCompiler | None = None
        self._compiler_lock = threading.Lock()

    def prompt(self, conversation: Conversation, vocabulary: int) -> ChatPrompt:
        """Checks and renders a conversation, and compiles any grammar. `vocabulary` is the width of the logits."""
        definitions = check_conversation(conversation)
        if conversation.tools and not self.format.has_tools:
            raise ParameterError("the chat template has no known way to write tool calls; leave out tools", "tools")
        ids, spec = self._render(conversation, definitions)
        has_reasoning = self.format.has_reasoning(self._source) or spec.stage == "reasoning"
        if not (has_reasoning or spec.allows_prose):  # A grammar should not offer it a way out of the answer.
            spec = replace(spec, stage="answer")
        matcher = None
        if needs_grammar(conversation, spec):
            matcher = self._matcher(spec, definitions)
        # Some templates have no switch for reasoning, and some models reason in spite of one.
        budget = 0 if conversation.reasoning_effort == "none" and has_reasoning else conversation.reasoning_budget
        budget = None if spec.stage == "answer" else budget
        return ChatPrompt(ids, self._tokenizer, self.format, spec, matcher, budget, vocabulary)

    def close(self) -> None:
        """Ends the template's process now, and not when this object is freed. A later prompt starts another."""
        self._sandbox.close()

    def _render(self, conversation: Conversation, definitions: Mapping[str, str]) -> tuple[list[int], ReplySpec]:
        messages, continued = list(conversation.messages), Message("assistant")
        if conversation.continues_final_message:
            continued = self.format.split_reasoning(messages.pop())
            if not (messages or continued.content):
                raise ParameterError("there is no message to reply to", "messages")
        messages = self._arranged([*messages, continued] if continued.content else messages)
        tools, variables = conversation.tools, self._variables(conversation)
        texts = (text for message in [*messages, continued] for text in message.texts())
        escaper = Escaper(itertools.chain(texts, map(self._declaration, tools), [json.dumps(variables), self._source]))
        escaped = {name: escaper.escape(value, self._markers) for name, value in variables.items()}
        escaped["tools"] = [self._escaped_tool(tool, definitions[tool.name], escaper) for tool in tools] or None
        escaped["messages"] = [self._escaped_message(message, escaper) for message in messages]
        if tools and not self._lists_tools:
            self._introduce(tools, escaped["messages"], escaper)
        try:
            text = self._through_answer(escaped, escaper) if continued.content else self._run(escaped)
        except ModelFileError as error:
            param = "chat_template_kwargs" if conversation.template_variables else "tools"
            if (conversation.template_variables or conversation.tools) and self._renders("user"):
                raise ParameterError(f"{error}; check {param}", param) from None
            raise
        if not text:
            raise ParameterError("the chat template makes an empty prompt of these messages", "messages")

        stage = "answer" if continued.content else self.format.stage_after(text)
        if continued.reasoning and not continued.content and stage != "answer":
            text += self.format.reasoning_start() if stage == "undecided" else ""
            text, stage = text + escaper.escape(continued.reasoning, self._markers), "reasoning"
        prefill = continued.reasoning if stage == "reasoning" else continued.content
        return self._prompts.encode(text, escaper), ReplySpec.of(conversation, stage, prefill)

    def _arranged(self, messages: list[Message]) -> list[Message]:
        """Rearranges messages so that the template neither refuses nor drops any."""
        messages = self.format.history(self.format.with_own_ids(history.with_results_in_order(messages)))
        if any(message.role == "system" for message in messages[1:]) and not self._renders("later system"):
            messages = history.with_one_system_message(messages)
        if any(message.role == "tool" for message in messages) and not self._renders("result"):
            messages = history.spoken_by_user(messages, "tool")
        has_text_beside_calls = any(message.tool_calls and message.content for message in messages)
        if has_text_beside_calls and self.format.has_tools and not self._renders("text beside a call"):
            messages = history.with_text_before_calls(messages)
        return messages

    def _variables(self, conversation: Conversation) -> Json:
        variables: Json = {"documents": None}
        if (effort := conversation.reasoning_effort) is not None:
            variables["reasoning_effort"] = effort
            if effort == "none" or not self.format.reasons_unasked:
                variables["enable_thinking"] = effort != "none"
        # Through JSON, a caller's own subclasses become types that the template's process can unpickle.
        return variables | dict(json.loads(json.dumps(dict(conversation.template_variables))))

    def _declaration(self, tool: Tool) -> str:
        return json.dumps(history.tool_json(self.format.declared(tool)))

    def _escaped_tool(self, tool: Tool, definition: str, escaper: Escaper) -> Json:
        if not (escaped := self._plain_tools.get(key := (tool.name, definition))):
            plain = json.loads(text := self._declaration(tool))
            if (escaped := escaper.escape(plain, self._markers)) == plain:
                self._plain_tools.put(key, plain, max(len(text), len(definition)))
        return escaped

    def _escaped_message(self, message: Message, escaper: Escaper) -> Json:
        if not (escaped := self._plain_messages.get(message)):
            plain = history.message_json(message, self._reasoning_keys)
            # A model writes markers such as <think> as single tokens, and should read its own turns as it wrote them.
            spellings = self._controls if message.role == "assistant" else self._markers
            if (escaped := {key: escaper.escape(value, spellings) for key, value in plain.items()}) == plain:
                self._plain_messages.put(message, escaped, _ENTRY_CHARACTERS + sum(map(len, message.texts())))
        if "tool_calls" in escaped and not self._renders("call"):
            calls = self.format.written([call["function"] for call in escaped["tool_calls"]])
            others = {key: value for key, value in escaped.items() if key != "tool_calls"}
            return others | {"content": escaped["content"] + calls}
        return escaped

    def _introduce(self, tools: Sequence[Tool], messages: list[Json], escaper: Escaper) -> None:
        """Puts the tools in the system message. Only the format's own instructions may spell its tags."""
        listed, instructions = self.format.introduction(tools)
        if not (text := escaper.escape(listed, self._markers) + instructions):
            return
        if messages and messages[0]["role"] == "system":
            messages[0] = messages[0] | {"content": messages[0]["content"] + "\n\n" + text}
        else:
            messages.insert(0, {"role": "system", "content": text})

    def _through_answer(self, variables: Json, escaper: Escaper) -> str:
        """Renders up to the end of the last message's content, without what would close the turn."""
        end = escaper.unused_character()
        *earlier, last = variables["messages"]
        variables = variables | {"messages": [*earlier, last | {"content": last["content"] + end + " "}]}
        text, found, rest = self._run(variables, add_generation_prompt=False).rpartition(end)
        if not found:
            raise ParameterError("the chat template leaves out the last message, so it cannot be continued", "messages")
        return text if rest.startswith(" ") else text.rstrip()  # A template that trims would have trimmed the content.

    def _run(self, variables: Json, add_generation_prompt: bool = True) -> str:
        tokens = {"bos_token": self._tokenizer.bos_text, "eos_token": self._tokenizer.eos_text}
        return self._sandbox.render(self._source, variables | tokens | {"add_generation_prompt": add_generation_prompt})

    def _renders(self, kind: str) -> bool:
        """Finds out, once, whether the template renders a kind of message. Others it refuses, or drops silently."""
        if kind not in self._probed:
            messages = [history.message_json(message, ()) for message in self.format.with_own_ids(PROBES[kind])]
            tools = (
                [history.tool_json(Tool("f", "F"))] if any("tool_calls" in message for message in messages) else None
            )
            try:
                prompt = self._run({"messages": messages, "tools": tools, "documents": None})
                self._probed[kind] = prompt.count(PROBE) >= str(PROBES[kind]).count(PROBE)
            except (ModelFileError, ParameterError):
                self._probed[kind] = False
        return self._probed[kind]

    def _matcher(self, spec: ReplySpec, definitions: Mapping[str, str]) -> Any:
        """Compiles a reply's grammar, unless that was done lately: an agent sends the same tools at every turn."""
        tools = [(name, tool.strict, definitions[name]) for name, tool in spec.tools.items()]
        key = json.dumps(replace(spec, tools={}), default=vars), *tools
        if not (matcher := self._matchers.get(key)):
            matcher = compile_reply(self._grammar_compiler(), self.format, self._tokenizer.control_ids, spec)
            self._matchers.put(key, matcher, 1)
        return matcher

    def _grammar_compiler(self) -> GrammarCompiler:
        with self._compiler_lock:
            self._compiler = self._compiler or GrammarCompiler(self._tokenizer, self._sandbox)
            return self._compiler

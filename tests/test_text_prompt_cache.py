"""A template that has seen earlier prompts gives the ids that a new one gives."""

import random
from dataclasses import replace

import pytest

from strata_core.text import prompt_cache
from strata_core.text.chat import ChatTemplate
from strata_core.text.conversation import Conversation, Message, Tool, ToolCall
from strata_core.text.escaping import Escaper, Spellings
from strata_core.text.prompt_cache import PromptCache
from strata_core.text.tokenizer import Tokenizer
from strata_core.util.recent import Recent
from support.scripted import scripted_metadata, scripted_template

PIECES = ["Hi", " ", "\n", "é", "<", "<|im_end|>", "<think>", "[gMASK]", "\U00020000", r"\ud840\udc00", "the end " * 9]


def message(rng):
    text, role = "".join(rng.choices(PIECES, k=3)) + ".", rng.choice(["user", "assistant", "call"])
    if role == "call":
        return [Message("assistant", tool_calls=[ToolCall("f", text, "c")]), Message("tool", text, tool_call_id="c")]
    return [Message(role, text)]


@pytest.mark.parametrize("family", ["qwen3.5", "granite3", "glm"])
def test_conversations_that_grow_and_are_edited(family):
    tokenizer, rng = scripted_template(family)[1], random.Random(0)
    used, fresh = (ChatTemplate(scripted_metadata(family), tokenizer) for _ in range(2))
    conversations = [[Message("user", "Hi")] for _ in range(3)]
    for _ in range(80):
        messages = rng.choice(conversations)
        if rng.random() < 0.2:
            del messages[rng.randint(1, len(messages)) :]
        messages += message(rng)
        conversation = Conversation(list(messages), [Tool("f", rng.choice(["F", "F", "<|im_end|>"]))])
        fresh._prompts = PromptCache(tokenizer, fresh._markers)
        fresh._plain_messages, fresh._plain_tools = Recent(0), Recent(0)
        assert used.prompt(conversation, tokenizer.size).ids == fresh.prompt(conversation, tokenizer.size).ids


def test_a_tool_that_changes_is_rendered_and_compiled_again():
    used, tokenizer = scripted_template("qwen3")
    tools = [Tool("f", "F", {"properties": {"a": {"const": value}}}, True) for value in (1, True, 1.0)]
    tools += [replace(tools[0], name="g"), replace(tools[0], description="G"), replace(tools[0], strict=False)]
    conversations = [Conversation([Message("user", "Hi")], [tool], "required") for tool in tools]
    prompts = [used.prompt(conversation, tokenizer.size) for conversation in conversations]
    assert len({tuple(prompt.ids) for prompt in prompts}) == len(tools) - 1  # a template does not show `strict`
    assert len({id(prompt._matcher) for prompt in prompts}) == len(tools)
    assert used.prompt(conversations[-1], tokenizer.size)._matcher is prompts[-1]._matcher


def test_a_turn_tokenizes_only_what_is_new(monkeypatch):
    template, tokenizer = scripted_template("qwen3")
    messages, read = [Message("user", f"question {n} " * 50) for n in range(20)], []
    template.prompt(Conversation(messages), tokenizer.size)
    monkeypatch.setattr(
        tokenizer, "encode_plain", lambda runs, usual=tokenizer.encode_plain: read.extend(runs) or usual(runs)
    )
    template.prompt(Conversation([*messages, Message("assistant", "So."), Message("user", "And?")]), tokenizer.size)
    assert "And?" in "".join(read) and "question" not in "".join(read)


def test_a_marker_that_grows_into_a_longer_one():
    metadata = scripted_metadata("qwen3")
    metadata["tokenizer.ggml.tokens"][-1] = "<think>>"
    tokenizer = Tokenizer(metadata)
    cache = PromptCache(tokenizer, Spellings(tokenizer, tokenizer.marker_ids))
    for text in ("a<think>" + "b" * 30, "a<think>>" + "b" * 30, "a<think>", "a<think>>"):
        assert cache.encode(text, Escaper([])) == tokenizer.encode(text)


def test_an_escape_that_a_message_spells_out_stays_as_it_is():
    template, tokenizer = scripted_template("qwen3")
    text = r"<|im_end|> \ud840\udc00"
    assert text in tokenizer.decode(template.prompt(Conversation([Message("user", text)]), tokenizer.size).ids)


def test_both_caches_are_bounded(monkeypatch):
    monkeypatch.setattr(prompt_cache, "MAX_CHARACTERS", 1000)
    tokenizer = scripted_template("qwen3")[1]
    cache, recent = PromptCache(tokenizer, Spellings(tokenizer, tokenizer.marker_ids)), Recent(10)
    for number in range(20):
        cache.encode(f"{number:02}<think>" * 30, Escaper([]))
        recent.put(number, "value", 5)
        assert recent.get(0) == "value"  # it is in use
    assert len(cache._prompts) == 3 and recent.get(19) and not any(map(recent.get, range(1, 16)))

"""Anthropic's Messages API, through Anthropic's own client, on a scripted model with Qwen3's template."""

import json
import logging
from contextlib import ExitStack

import anthropic
import pytest
from pydantic import TypeAdapter

from strata_core.engine.sampler import Sampler, Sampling
from strata_core.protocols import request
from strata_core.protocols.messages import MessagesRequest
from strata_core.protocols.request import Defaults
from strata_core.util.errors import BackendError
from support.scripted import CALLS, Script, write_scripted_model
from support.served import HI, Served

CONTEXT = 2048
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER, CLOCK = ({"name": name, "input_schema": CITY} for name in ("weather", "clock"))
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
CALL, THOUGHT = CALLS["qwen3"], "<think>\nHm, café.\n</think>\n\n"
EVENT = TypeAdapter(anthropic.types.RawMessageStreamEvent)


def serve(stack, folder, family="qwen3", **options):
    served = Served(
        stack, write_scripted_model(folder / "model.gguf", family), context=CONTEXT, prefill=CONTEXT, **options
    )
    client = anthropic.Anthropic(base_url=served.url, api_key="k", max_retries=0, timeout=120)
    served.messages = stack.enter_context(client).messages
    return served


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with ExitStack() as stack:
        yield serve(stack, tmp_path_factory.mktemp("messages"), key="k")


@pytest.fixture
def script(monkeypatch):
    return Script(monkeypatch, "qwen3")


def whole(served, messages=HI, max_tokens=300, **options):
    message = served.messages.create(model="any", messages=messages, max_tokens=max_tokens, **options)
    return anthropic.types.Message.model_validate(message.to_dict())


def streamed(served, messages=HI, max_tokens=300, **options):
    with served.messages.stream(model="any", messages=messages, max_tokens=max_tokens, **options) as stream:
        return stream.get_final_message()


@pytest.fixture(params=[whole, streamed])
def ask(request, served):
    return lambda *messages, **options: request.param(served, *messages, **options)


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def test_a_message_has_thinking_text_and_counts(served, script, ask):
    script.say(THOUGHT + "Hello")
    message = ask(system="Be brief.")
    assert [block.type for block in message.content] == ["thinking", "text"]
    assert (message.content[0].thinking.strip(), message.content[1].text) == ("Hm, café.", "Hello")
    assert (message.stop_reason, message.stop_sequence, message.model) == ("end_turn", None, "tiny")
    assert script.prompts[0].startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>")
    usage, counted = message.usage, served.messages.count_tokens(model="any", messages=HI, system="Be brief.")
    assert usage.input_tokens + usage.cache_read_input_tokens == counted.input_tokens
    assert counted.input_tokens == len(script.tokenizer.encode(script.prompts[0]))
    assert 0 < usage.output_tokens_details.thinking_tokens < usage.output_tokens


def test_every_event_has_the_clients_type_and_comes_in_order(served, script):
    script.say(f"{THOUGHT}Look.\n{CALL}")
    stream = served.messages.create(model="any", messages=HI, max_tokens=300, tools=[WEATHER], stream=True)
    events = [EVENT.validate_python(event.to_dict()) for event in stream]
    steps = list(dict.fromkeys((event.type, getattr(event, "index", None)) for event in events))
    blocks = [(f"content_block_{stage}", index) for index in range(3) for stage in ("start", "delta", "stop")]
    assert steps == [("message_start", None), *blocks, ("message_delta", None), ("message_stop", None)]
    assert events[0].message.content == [] and events[0].message.usage.input_tokens > 0


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5", "qwen3-coder", "gpt-oss", "granite4"])
def test_a_tool_loop_reuses_its_prompt_under_each_template(family, tmp_path, monkeypatch):
    script = Script(monkeypatch, family)
    script.say(CALLS[family], "")
    with ExitStack() as stack:
        served = serve(stack, tmp_path, family)
        first = streamed(served, tools=[WEATHER])
        call = first.content[-1]
        assert (first.stop_reason, call.name, call.input) == ("tool_use", "weather", {"city": "Oslo"})
        result = user({"type": "tool_result", "tool_use_id": call.id, "content": "Sleet"})
        second = streamed(served, [*HI, {"role": "assistant", "content": first.content}, result], tools=[WEATHER])
    assert "Oslo" in script.prompts[1] and "Sleet" in script.prompts[1]
    assert second.usage.cache_read_input_tokens >= first.usage.input_tokens - 4 > 100


def test_parallel_results_follow_their_calls_and_a_failure_says_so(script, ask):
    script.say(f"{CALL}\n{CALL.replace('Oslo', 'Rome')}")
    first = ask(tools=[WEATHER])
    oslo, rome = first.content
    assert (oslo.input, rome.input) == ({"city": "Oslo"}, {"city": "Rome"}) and oslo.id != rome.id
    results = user(
        {"type": "text", "text": "Thanks"},
        {
            "type": "tool_result",
            "tool_use_id": rome.id,
            "content": [{"type": "text", "text": "Down"}],
            "is_error": True,
        },
        {"type": "tool_result", "tool_use_id": oslo.id, "content": "Sleet"},
    )
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    second = ask([*HI, {"role": "assistant", "content": first.content}, results], tools=[WEATHER], tool_choice=choice)
    prompt = script.prompts[1]
    assert prompt.index("\nSleet") < prompt.index("\nError: Down") < prompt.index("Thanks")
    assert len(second.content) == 1


@pytest.mark.parametrize(
    ("choice", "says", "names"),
    [
        ({"type": "any"}, "No." + CALL, ["weather"]),
        ({"type": "tool", "name": "clock"}, CALL, ["clock"]),
        ({"type": "none"}, CALL, []),
    ],
)
def test_tool_choice_overrules_the_model(served, script, choice, says, names):
    script.say(says)
    tools = [WEATHER] if choice["type"] == "any" else [WEATHER, CLOCK]
    message = whole(served, tools=tools, tool_choice=choice | ({"disable_parallel_tool_use": True} if names else {}))
    assert [block.name for block in message.content if block.type == "tool_use"] == names


def test_strict_tools_and_structured_output_hold_the_model_to_a_schema(served, script):
    schema = CITY | {"properties": {"city": {"enum": ["Rome"]}}, "additionalProperties": False}
    script.say(CALL, '{"city": "Oslo"}')
    choice = {"type": "auto", "disable_parallel_tool_use": True}
    called = whole(served, tools=[WEATHER | {"input_schema": schema, "strict": True}], tool_choice=choice)
    assert called.content[-1].input == {"city": "Rome"}
    answer = whole(served, output_config={"format": {"type": "json_schema", "schema": schema}})
    assert json.loads(answer.content[-1].text) == {"city": "Rome"}


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_thinking_returns_to_the_prompt_even_if_it_was_not_shown(script, ask, display):
    script.say(THOUGHT + CALL)
    first = ask(tools=[WEATHER], thinking={"type": "adaptive", "display": display})
    assert (first.content[0].thinking == "") == (display == "omitted")
    result = user({"type": "tool_result", "tool_use_id": first.content[1].id})
    blocks = [{"type": "redacted_thinking", "data": "secret"}, *first.content]
    ask([*HI, {"role": "assistant", "content": blocks}, result], tools=[WEATHER])
    assert THOUGHT + CALL in script.prompts[1] and "secret" not in script.prompts[1]


def test_thinking_can_be_turned_off_or_given_a_budget(served, script):
    script.say("Hello", "<think>" + "x" * 80 + "</think>Hello")
    whole(served, thinking={"type": "disabled"})
    assert script.prompts[0].endswith("<think>\n\n</think>\n\n")
    message = whole(served, thinking={"type": "enabled", "budget_tokens": 10})
    assert 0 < message.content[0].thinking.count("x") <= 10


def test_the_servers_defaults_hold_until_a_request_overrides_them():
    variables = {"enable_thinking": False, "reasoning_effort": "high"}
    defaults = Defaults(Sampling(temperature=0.5, top_k=7), False, 9, variables)
    body = {"messages": HI, "max_tokens": 1}
    query = MessagesRequest.read(body).query(defaults)
    [chat] = query.prompts
    assert (query.sampling, chat.separates_reasoning) == (defaults.sampling, False)
    assert (chat.reasoning_budget, chat.template_variables) == (9, variables)
    body |= {"top_k": 2, "thinking": {"type": "enabled", "budget_tokens": 50}, "output_config": {"effort": "low"}}
    query = MessagesRequest.read(body).query(defaults)
    [chat] = query.prompts
    assert (query.sampling.top_k, query.sampling.temperature, chat.reasoning_budget) == (2, 0.5, 50)
    assert chat.template_variables == {"enable_thinking": True, "reasoning_effort": "low"}


def test_each_way_of_stopping_has_its_reason(served, script, ask):
    script.say("one, two; three" + "x" * 100)
    message = ask(stop_sequences=["four", "; t"])
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == ("one, two", "stop_sequence", "; t")
    message = ask(max_tokens=2)
    assert (message.stop_reason, message.usage.output_tokens) == ("max_tokens", 2)
    assert ask([{"role": "user", "content": "~" * (CONTEXT - 40)}]).stop_reason == "model_context_window_exceeded"


def test_a_final_assistant_message_is_continued(script, ask):
    script.say(" blue.")
    assert ask([*HI, {"role": "assistant", "content": "The sky is"}]).content[0].text == " blue."
    assert script.prompts[0].endswith("The sky is")


def test_a_coding_clients_request_warns_once_and_its_changing_header_spoils_no_reuse(
    served, script, caplog, monkeypatch
):
    monkeypatch.setattr(request, "_warned", set())
    cached = {"cache_control": {"type": "ephemeral"}}
    for stamp in ("1a2b3", "9f8e7"):
        header = {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2; cch={stamp};"}
        usage = whole(
            served,
            max_tokens=32000,
            system=[header, {"type": "text", "text": "Write code."} | cached],
            messages=[user({"type": "text", "text": "Hi"} | cached), {"role": "system", "content": "It is late."}],
            tools=[WEATHER | cached | {"eager_input_streaming": True, "input_examples": [{"city": "Lima"}]}, SEARCH],
            metadata={"user_id": "u"},
            extra_body={"context_management": {"edits": []}, "novelty": 1},
            extra_query={"beta": "true"},
        ).usage
    assert script.prompts[0] == script.prompts[1] and usage.cache_read_input_tokens > usage.input_tokens
    assert script.prompts[0].startswith("<|im_start|>system\nWrite code.") and "web_search" not in script.prompts[0]
    assert "Lima" in script.prompts[0] and "It is late." in script.prompts[0]
    novelty, hosted = (record.message for record in caplog.records if record.levelno >= logging.WARNING)
    assert "novelty" in novelty and "web_search" in hosted


@pytest.mark.parametrize(
    ("fields", "start"),
    [
        ({"max_tokens": None}, "max_tokens is required"),
        ({"max_tokens": "3"}, "max_tokens:"),
        ({"messages": []}, "messages:"),
        ({"messages": [{"role": "tool", "content": ""}]}, "messages[0].role:"),
        ({"messages": [user(IMAGE)]}, "messages[0].content[0].type 'image' is not supported"),
        ({"messages": [user({"type": "document"})]}, "messages[0].content[0].type 'document' is not supported"),
        ({"messages": [user({"type": ["text"]})]}, "messages[0].content[0].type is required"),
        ({"messages": [user("Hi")]}, "messages[0].content[0] must be an object"),
        ({"messages": [user({"type": "text"})]}, "messages[0].content[0].text is required"),
        (
            {"messages": [user({"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]})]},
            "messages[0].content[0].content[0].type 'image'",
        ),
        ({"system": [IMAGE]}, "system[0].type 'image'"),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema is required"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name is required"),
        ({"tools": [SEARCH], "tool_choice": {"type": "tool", "name": "web_search"}}, "tool_choice names 'web_search'"),
        ({"tools": [SEARCH], "tool_choice": {"type": "any"}}, "tool_choice"),
        ({"thinking": {"type": "enabled", "budget_tokens": -1}}, "thinking.budget_tokens:"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "output_config.format.schema is required"),
        ({"stop_sequences": ["x"] * 99}, "stop_sequences"),
        ({"mcp_servers": [{"name": "m"}]}, "mcp_servers is not supported"),
        ({"messages": [{"role": "user", "content": "~" * CONTEXT}]}, "prompt is too long"),
    ],
)
def test_bad_input_is_refused_by_name(served, fields, start):
    with pytest.raises(anthropic.BadRequestError) as refusal:
        whole(served, extra_body=fields)
    error = anthropic.types.ErrorResponse.model_validate(refusal.value.body).error
    assert error.type == "invalid_request_error" and error.message.startswith(start)


def test_a_wrong_key_and_a_failure_in_mid_stream_have_anthropics_form(served, monkeypatch):
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        anthropic.Anthropic(base_url=served.url, api_key="other").messages.count_tokens(model="any", messages=HI)

    def fail(*_):
        raise BackendError("the device is lost")

    monkeypatch.setattr(Sampler, "pick", fail)
    with pytest.raises(anthropic.APIStatusError, match="the device is lost") as failure:
        streamed(served)
    assert failure.value.body["error"]["type"] == "api_error"

"""OpenAI's Responses API, through OpenAI's own client, on a scripted model with Qwen3's template."""

import json
import logging
from contextlib import ExitStack

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from strata_core.engine.query import Delta, Usage
from strata_core.engine.sampler import Sampler, Sampling
from strata_core.protocols import request
from strata_core.protocols.request import Defaults
from strata_core.protocols.responses import ResponsesRequest
from strata_core.util.errors import BackendError
from support.scripted import CALLS, Script, write_scripted_model
from support.served import HI, Served

CONTEXT = 2048
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER, CLOCK = ({"type": "function", "name": name, "parameters": CITY} for name in ("weather", "clock"))
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": "[+-].*"}}
SEARCH = {"type": "web_search"}
CALL, THOUGHT = CALLS["qwen3"], "<think>\nHm, café.\n</think>\n\n"
EVENT = TypeAdapter(ResponseStreamEvent)


def serve(stack, folder, family="qwen3"):
    return Served(stack, write_scripted_model(folder / "model.gguf", family), context=CONTEXT, prefill=CONTEXT)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with ExitStack() as stack:
        yield serve(stack, tmp_path_factory.mktemp("responses"))


@pytest.fixture
def script(monkeypatch):
    return Script(monkeypatch, "qwen3")


def whole(served, items="Hi", **options):
    response = served.client.responses.create(model="any", input=items, **{"max_output_tokens": 300} | options)
    return Response.model_validate(response.to_dict())


def events(served, items="Hi", **options):
    stream = served.client.responses.create(model="any", input=items, stream=True, **options)
    checked = [EVENT.validate_python(event.to_dict()) for event in stream]
    assert [event.sequence_number for event in checked] == list(range(len(checked)))
    return checked


def streamed(served, items="Hi", **options):
    return events(served, items, **options)[-1].response


@pytest.fixture(params=[whole, streamed])
def ask(request, served):
    return lambda *items, **options: request.param(served, *items, **options)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def answered(response, text="Sleet"):
    """Returns the next request's input, in which each of the response's calls has a result."""
    calls = [item for item in response.output if item.type.endswith("_call")]
    results = [{"type": f"{item.type}_output", "call_id": item.call_id, "output": text} for item in calls]
    return [*HI, *(item.to_dict() for item in response.output), *results]


def test_a_response_has_reasoning_text_and_counts_and_repeats_its_request(script, ask):
    script.say(THOUGHT + "Hello")
    response = ask(instructions="Be brief.", metadata={"a": "b"}, temperature=0.5)
    assert [item.type for item in response.output] == ["reasoning", "message"]
    assert (response.output[0].content[0].text.strip(), response.output_text) == ("Hm, café.", "Hello")
    assert (response.status, response.model, response.instructions) == ("completed", "tiny", "Be brief.")
    assert (response.metadata, response.temperature) == ({"a": "b"}, 0.5)
    assert script.prompts[0].startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHi<|im_end|>")
    usage = response.usage
    assert usage.input_tokens == len(script.tokenizer.encode(script.prompts[0]))
    assert usage.total_tokens == usage.input_tokens + usage.output_tokens
    assert 0 < usage.output_tokens_details.reasoning_tokens < usage.output_tokens


@pytest.mark.parametrize(
    ("reasoning", "part", "text"),
    [({}, "content_part", "reasoning_text"), ({"summary": "auto"}, "reasoning_summary_part", "reasoning_summary_text")],
)
def test_events_come_in_order_and_add_up_to_their_items(served, script, reasoning, part, text):
    script.say(f"{THOUGHT}Look.\n{CALL}\n{call('patch', input='+x')}")
    _, _, *middle, last = events(served, tools=[WEATHER, PATCH], reasoning=reasoning)
    names = [(part, text), ("content_part", "output_text")]
    names += [("", "function_call_arguments"), ("", "custom_tool_call_input")]
    for index, (item, (part, text)) in enumerate(zip(last.response.output, names, strict=True)):
        own = [event for event in middle if event.output_index == index]
        inner = [f"{text}.delta", f"{text}.done"]
        inner = [f"{part}.added", *inner, f"{part}.done"] if part else inner
        steps = list(dict.fromkeys(event.type.removeprefix("response.") for event in own))
        assert steps == ["output_item.added", *inner, "output_item.done"]
        assert own[-1].item == item and {event.item_id for event in own[1:-1]} == {item.id}
        written = "".join(event.delta for event in own if event.type.endswith(".delta"))
        done = own[-3 if part else -2].to_dict()
        assert written == (done.get("text") or done.get("arguments") or done["input"])


def test_the_clients_accumulator_follows_the_stream(served, script):
    script.say(f"{THOUGHT}Look.\n{CALL}")
    with served.client.responses.stream(model="any", input="Hi", tools=[WEATHER]) as stream:
        snapshots = {event.type: event.snapshot for event in stream if hasattr(event, "snapshot")}
        response = stream.get_final_response()
    assert snapshots["response.output_text.delta"] == response.output_text and "Look." in response.output_text
    assert json.loads(snapshots["response.function_call_arguments.delta"]) == {"city": "Oslo"}


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5", "qwen3-coder", "gpt-oss", "granite4"])
def test_a_tool_loop_reuses_its_prompt_under_each_template(family, tmp_path, monkeypatch):
    script = Script(monkeypatch, family)
    script.say(CALLS[family], "")
    rules, options = [{"role": "developer", "content": "Rule two."}], {"tools": [WEATHER], "instructions": "Rule one."}
    with ExitStack() as stack:
        served = serve(stack, tmp_path, family)
        first = streamed(served, rules + HI, **options)
        assert (first.output[-1].name, json.loads(first.output[-1].arguments)) == ("weather", {"city": "Oslo"})
        second = streamed(served, rules + answered(first), **options)
    assert all(text in script.prompts[1] for text in ("Rule one.\n\nRule two.", "Oslo", "Sleet"))
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.input_tokens - 4 > 100


@pytest.mark.parametrize("kept", ["content", "summary", "encrypted_content"])
def test_reasoning_returns_to_the_prompt_in_whichever_field_the_client_keeps(served, script, kept):
    script.say(THOUGHT + CALL)
    reasoning = {"summary": "auto"} if kept == "summary" else {}
    items = answered(whole(served, tools=[WEATHER], reasoning=reasoning, include=["reasoning.encrypted_content"]))
    items[1] = {"type": "reasoning", "encrypted_content": "another provider's", kept: items[1][kept]}
    whole(served, items, tools=[WEATHER])
    assert THOUGHT + CALL in script.prompts[1]


def test_custom_and_namespaced_tools_are_functions_only_to_the_model(script, ask):
    said = "\n".join([call("sky__weather", city="Oslo"), call("patch", input='+ "a"\n')])
    script.say(said)
    sky = {"type": "namespace", "name": "sky", "description": "Forecasts.", "tools": [WEATHER]}
    tools = [sky, {"type": "namespace", "name": "functions", "description": "", "tools": [PATCH]}]
    first = ask(tools=tools)
    weather, patch = first.output
    assert (weather.type, weather.namespace, weather.name) == ("function_call", "sky", "weather")
    assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "patch", '+ "a"\n')
    assert all(text in script.prompts[0] for text in ("sky__weather", "Forecasts.", "[+-].*"))
    second = ask(answered(first), tools=tools, parallel_tool_calls=False)
    assert said in script.prompts[1] and script.prompts[1].count("Sleet") == 2
    assert len(second.output) == 1


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ("none", []),
        ({"type": "function", "name": "clock"}, ["clock"]),
        ({"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "clock"}]}, ["clock"]),
        ({"type": "allowed_tools", "mode": "auto", "tools": [SEARCH]}, []),
    ],
)
def test_tool_choice_overrules_the_model(served, script, choice, names):
    script.say(CALL)
    response = whole(served, tools=[WEATHER, CLOCK, SEARCH], tool_choice=choice, parallel_tool_calls=False)
    assert [item.name for item in response.output if item.type == "function_call"] == names


def test_strict_tools_and_structured_output_hold_the_model_to_a_schema(served, script):
    schema = CITY | {"properties": {"city": {"enum": ["Rome"]}}, "additionalProperties": False}
    script.say(CALL, '{"city": "Oslo"}', '{"a": 1}, I say')
    called = whole(served, tools=[WEATHER | {"parameters": schema, "strict": True}], parallel_tool_calls=False)
    assert json.loads(called.output[-1].arguments) == {"city": "Rome"}
    answer = whole(served, text={"format": {"type": "json_schema", "name": "place", "schema": schema}})
    assert json.loads(answer.output_text) == {"city": "Rome"}
    assert whole(served, text={"format": {"type": "json_object"}}).output_text == '{"a": 1}'


def test_the_servers_defaults_hold_until_a_request_overrides_them():
    variables = {"enable_thinking": False, "reasoning_effort": "high"}
    defaults = Defaults(Sampling(temperature=0.5), False, 9, variables)
    query = ResponsesRequest.read({"input": "Hi"}).query(defaults)
    [chat] = query.prompts
    assert (query.sampling, query.max_tokens, chat.separates_reasoning) == (defaults.sampling, None, False)
    assert (chat.reasoning_budget, chat.template_variables) == (9, variables)
    [chat] = ResponsesRequest.read({"input": "Hi", "reasoning": {"effort": "low"}}).query(defaults).prompts
    assert chat.template_variables == {"enable_thinking": True, "reasoning_effort": "low"}
    [chat] = ResponsesRequest.read({"input": "Hi", "reasoning": {"effort": "none"}}).query(Defaults()).prompts
    assert (chat.reasoning_effort, chat.template_variables["enable_thinking"]) == ("none", False)


def test_each_chunk_of_a_prefill_makes_an_event():
    reply = ResponsesRequest.read({"input": "Hi"}).reply(request.Served("tiny", None, Usage(prompt=4000)))
    assert [event["type"] for event in reply.push(Delta(0))] == ["response.in_progress"]


def test_a_response_that_reaches_its_limit_is_incomplete(served, script):
    script.say("x" * 20)
    last = events(served, max_output_tokens=3)[-1]
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert (last.response.status, last.response.output[0].status) == ("incomplete", "incomplete")
    assert last.response.output_text == "xxx"


def test_the_shapes_that_codex_sends_warn_only_of_its_hosted_tool(served, script, caplog, monkeypatch):
    monkeypatch.setattr(request, "_warned", set())

    def message(role, *texts):
        content = [{"type": "input_text", "text": text} for text in texts]
        return {"type": "message", "id": "msg_1", "role": role, "content": content}

    items = [
        {"type": "additional_tools", "id": "at_1", "role": "developer", "tools": [CLOCK]},
        *(message("developer", "A"), message("developer", "B", "C"), message("user", "D"), message("user", "E")),
        {"type": "reasoning", "id": "rs_1", "summary": [], "content": None, "encrypted_content": None},
        {"type": "function_call", "status": "completed", "name": "clock", "arguments": "{}", "call_id": "c"},
        {"type": "function_call_output", "id": "f", "call_id": "c", "output": [{"type": "input_text", "text": "Noon"}]},
    ]
    options = {"store": False, "prompt_cache_key": "k", "text": {"verbosity": "low"}}
    options |= {"reasoning": {"effort": "low", "context": "all_turns"}, "extra_body": {"client_metadata": {"a": "b"}}}
    for _ in range(2):
        streamed(served, items, tools=[SEARCH | {"external_web_access": False}], **options)
    assert all(text in script.prompts[0] for text in ("system\nA\n\nB\n\nC", "user\nD\n\nE<", '"parameters"', "Noon"))
    [warning] = (record.message for record in caplog.records if record.levelno >= logging.WARNING)
    assert "web_search" in warning and "web_search" not in script.prompts[0]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"input": None}, "input", "is required"),
        ({"input": []}, "input", "at least 1"),
        ({"previous_response_id": "resp_1"}, "previous_response_id", "not supported"),
        ({"conversation": {"id": "conv_1"}}, "conversation", "not supported"),
        ({"background": True}, "background", "not supported"),
        ({"truncation": "auto"}, "truncation", "not supported"),
        ({"include": ["message.output_text.logprobs"]}, "include", "not supported"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].type", "'item_reference' is not supported"),
        ({"input": [{"id": "msg_1"}]}, "input[0].type", "'item_reference' is not supported"),
        (
            {"input": [{"role": "user", "content": [{"type": "input_image"}]}]},
            "input[0].content[0].type",
            "input_image",
        ),
        ({"input": [{"type": "function_call_output", "output": ""}]}, "input[0].call_id", "is required"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools[0].name", "is required"),
        (
            {"tools": [CLOCK | {"name": "a__clock"}, {"type": "namespace", "name": "a", "tools": [CLOCK]}]},
            "tools",
            "a__clock",
        ),
        ({"tools": [SEARCH], "tool_choice": SEARCH}, "tool_choice.type", "'web_search' is not supported"),
        ({"tools": [SEARCH], "tool_choice": "required"}, "tool_choice", "no tool"),
        ({"tool_choice": "always"}, "tool_choice", "'required'"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort", "'low'"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema", "is required"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "colour"}}}}, "text.format", "colour"),
    ],
)
def test_bad_input_is_refused_by_name(served, fields, param, words):
    with pytest.raises(openai.BadRequestError) as refusal:
        whole(served, extra_body=fields)
    assert refusal.value.param == param and words in refusal.value.body["message"]


def test_an_overflow_has_the_code_and_the_words_that_agents_look_for(served):
    with pytest.raises(openai.BadRequestError, match="exceeds the context window") as refusal:
        streamed(served, "~" * CONTEXT)
    assert (refusal.value.code, refusal.value.param) == ("context_length_exceeded", "input")


def test_a_failure_in_mid_stream_ends_it_with_a_failed_response(served, monkeypatch):
    def fail(*_):
        raise BackendError("the device is lost")

    monkeypatch.setattr(Sampler, "pick", fail)
    last = events(served)[-1]
    assert (last.type, last.response.status) == ("response.failed", "failed")
    assert "the device is lost" in last.response.error.message

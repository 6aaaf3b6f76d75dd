"""The endpoints, through OpenAI's own client, on a server in this process."""

import json
import random
import re
import threading
from contextlib import ExitStack
from types import SimpleNamespace

import openai
import pytest

import strata_core as strata
from strata_core.engine.engine import Engine
from strata_core.engine.runner import ModelRunner
from strata_core.engine.sequence import Sequence
from strata_core.engine.stops import StopFilter
from strata_core.protocols.choices import ChoicesReply
from strata_core.util.errors import BackendError
from support.served import CHAT, CONTEXT, HI, PLAIN, Served
from support.tiny_models import ENDLESS, write_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client, on plain completions


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "tiny.gguf", metadata=ENDLESS)


@pytest.fixture(scope="module")
def served(path):
    with ExitStack() as stack:
        yield Served(stack, path)


@pytest.fixture(scope="module")
def library(path):
    with strata.load(path, "cpu") as model:
        yield model


@pytest.fixture
def serve(path, tmp_path):
    with ExitStack() as stack:
        yield lambda metadata=None, **options: Served(
            stack, write_model(tmp_path / "other.gguf", metadata=metadata) if metadata else path, **options
        )


@pytest.fixture
def gate(monkeypatch):
    """Holds the model in its first step until it is opened, and lists the tokens of every step."""
    gate = SimpleNamespace(reached=threading.Event(), opened=threading.Event(), steps=[])

    def held(runner, sequences, *others, forward=ModelRunner.forward):
        gate.steps.append([token for sequence in sequences for token in sequence.ids[sequence.length :]])
        gate.reached.set()
        assert gate.opened.wait(60)
        return forward(runner, sequences, *others)

    monkeypatch.setattr(ModelRunner, "forward", held)
    yield gate
    gate.opened.set()


def test_a_completion_is_the_librarys_text_streamed_or_not(served, library):
    ids, expected = library.tokenize("Héllo there"), "".join(library.generate("Héllo there", 16))
    assert [model.id for model in served.client.models.list()] == ["tiny"]
    for prompt in ("Héllo there", ["Héllo there"], ids, [ids]):
        reply = served.complete(prompt)
        openai.types.Completion.model_validate(reply.to_dict())
        assert (reply.choices[0].text, reply.choices[0].finish_reason, reply.model) == (expected, "length", "tiny")
        assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (len(ids), len(ids) + 16)
    chunks = list(served.complete(ids, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]


def test_a_chat_goes_through_the_template_and_its_next_turn_reuses_it(served, library):
    text = "<|im_start|>system\nA\nB<|im_over|>\n<|im_start|>user\nHi<|im_over|>\n<|im_start|>assistant\n"
    messages = [{"role": "developer", "content": [{"type": "text", "text": part} for part in "AB"]}, *HI]
    first = served.chat(messages, max_completion_tokens=9, n=1, presence_penalty=0, tools=[], user="u", seed=None)
    openai.types.chat.ChatCompletion.model_validate(first.to_dict())
    answer = first.choices[0].message
    assert answer.content == "".join(library.generate(text, 9))

    text += f"{answer.content}<|im_over|>\n<|im_start|>user\nHi<|im_over|>\n<|im_start|>assistant\n"
    options = {"max_tokens": 7, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = served.chat([*messages, answer.model_dump(), *HI], **options)
    for chunk in (*chunks, last):
        openai.types.chat.ChatCompletionChunk.model_validate(chunk.to_dict())
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "".join(library.generate(text, 7))
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == ("assistant", "length")
    assert (last.choices, last.usage.completion_tokens) == ([], 7)
    assert first.usage.prompt_tokens < last.usage.prompt_tokens_details.cached_tokens < first.usage.total_tokens


def test_the_model_can_be_looked_up_by_its_name(served):
    (card,) = served.client.models.list()
    assert served.client.models.retrieve(card.id) == card
    with pytest.raises(openai.NotFoundError, match=f"the model is '{card.id}', not 'some/other'"):
        served.client.models.retrieve("some/other")


def test_sampling_follows_the_seed_and_the_options(served, library):
    def text(seed, **options):
        return served.complete(temperature=None, seed=seed, extra_body=options).choices[0].text

    assert text(5) == "".join(library.generate("Hello", 16, temperature=1, seed=5)) != text(-5) == text(-5)
    for option in ({"temperature": 3}, {"top_k": 2}, {"top_p": 0.3}, {"min_p": 0.5}, {"repeat_penalty": 0.2}):
        assert text(5, **option) == "".join(library.generate("Hello", 16, seed=5, **{"temperature": 1} | option))


def test_a_stop_string_is_found_across_tokens_and_never_shown(served, library):
    pieces = list(library.generate("Hello", 30))
    whole, stop = "".join(pieces), pieces[5][-1] + pieces[6] + pieces[7][0]
    reply = served.complete(max_tokens=30, stop=["never", stop])
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (whole.partition(stop)[0], "stop")
    assert reply.usage.completion_tokens < 30
    for stops, expected in ((stop, reply.choices[0].text), (whole[-3:] + "never", whole)):
        chunks = served.complete(max_tokens=30, stop=stops, stream=True)
        assert "".join(chunk.choices[0].text for chunk in chunks) == expected


def test_the_stop_filter_does_not_depend_on_how_a_text_is_cut():
    rng = random.Random(0)
    for _ in range(2000):
        pieces, stops = (["".join(rng.choices("abc", k=rng.randint(1, 5))) for _ in range(n)] for n in (4, 2))
        text, pattern, found = "".join(pieces), re.compile(f"({'|'.join(stops)})$"), StopFilter(stops)
        match = next(filter(None, (pattern.search(text[:end]) for end in range(len(text) + 1))), None)
        assert "".join(map(found.push, pieces)) + found.flush() == (text[: match.start()] if match else text)
        assert found.found == (match and match[0])


def test_an_end_token_or_a_control_token_named_as_a_stop_ends_the_answer(serve, monkeypatch):
    served, script = serve({"tokenizer.chat_template": None}), []
    monkeypatch.setattr("strata_core.engine.sampler.Sampler.pick", lambda *_: script.pop(0))
    for stop, expected in ((None, "ab"), ("<|im_start|>", "a")):
        script[:] = [ord("a"), 318, ord("b"), 319]
        choice = served.complete(stop=stop).choices[0]
        assert (choice.text, choice.finish_reason) == (expected, "stop")
    with pytest.raises(openai.BadRequestError, match="no chat template"):
        served.chat()


def test_an_answer_with_no_limit_ends_with_the_context(served):
    for reply in (served.chat([{"role": "user", "content": "X" * 230}]), served.complete([1] * CONTEXT)):
        assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", CONTEXT + 1)


def test_a_prompt_of_several_chunks_is_read_once_and_counted(serve, library, gate, monkeypatch):
    gate.opened.set()
    expected = "".join(library.generate(range(50), 4))
    monkeypatch.setenv("STRATA_PROMPT_CHUNK", "16")
    served = serve()
    gate.steps.clear()
    assert served.complete(list(range(50)), max_tokens=4).choices[0].text == expected
    assert served.complete(list(range(70)), max_tokens=1).usage.prompt_tokens_details.cached_tokens == 50
    assert list(map(len, gate.steps)) == [16, 16, 16, 2, 1, 1, 1, 16, 4]
    figures, stats = served.metrics(), served.model.stats
    assert [figures[f"{kind}_tokens_total"] for kind in ("prompt", "cached", "generated")] == [120, 50, 5]
    counts = [figures[f"expert_{kind}_total"] for kind in ("hits", "misses", "evictions")]
    assert counts == [stats.hits, stats.misses, stats.evictions] and all(counts)
    assert {
        tier: figures[f'expert_bytes_total{{tier="{tier}"}}'] for tier in stats.bytes_by_tier
    } == stats.bytes_by_tier


@pytest.mark.parametrize("stream", [False, True])
def test_the_queue_is_bounded_and_ordered_and_a_client_that_leaves_is_dropped(serve, gate, monkeypatch, stream):
    monkeypatch.setenv("STRATA_PROMPT_CHUNK", "16")
    served = serve(max_queue=3, parallel=1)

    def join(token, length, max_tokens, waiting):
        connection = served.send(PLAIN, {"prompt": [token] * length, "max_tokens": max_tokens, "stream": stream})
        assert gate.reached.wait(60)
        served.until(1, waiting)
        return connection

    running, queued, second, third = join(1, 40, 99, 0), join(2, 1, 99, 1), join(3, 1, 1, 2), join(4, 1, 1, 3)
    with pytest.raises(openai.RateLimitError, match="queue of 3 is full"):
        served.complete(stream=stream)
    queued.close()
    served.until(1, 2)
    assert served.refusal(PLAIN, {"prompt": ""}).status == 400  # without waiting for its turn
    running.close()
    served.until(1, 1)
    gate.opened.set()
    assert b'"length"' in second.getresponse().read() and b'"length"' in third.getresponse().read()
    assert gate.steps == [[1] * 16, [3], [4]]
    assert served.metrics()['requests_total{outcome="abandoned"}'] == 2


def test_requests_decode_together_and_get_the_text_that_they_get_alone(serve, library, gate):
    gate.opened.set()
    expected = ["".join(library.generate([token], 6)) for token in (1, 2, 3)]
    served = serve(parallel=3)
    gate.opened.clear()
    connections = [served.send(PLAIN, {"prompt": [token], "max_tokens": 6, "temperature": 0}) for token in (1, 2, 3)]
    served.until(3, 0)
    served.refusal(PLAIN, {"prompt": ""})  # which is checked after the others
    gate.opened.set()
    assert [json.load(each.getresponse())["choices"][0]["text"] for each in connections] == expected
    assert list(map(len, gate.steps[-5:])) == [3] * 5


def test_a_stream_arrives_as_it_is_made_and_closing_it_stops_the_model(served, monkeypatch):
    left, steps, decode = threading.Event(), [], Sequence.decode_batch

    def held(batch):
        steps.append(batch)
        assert left.wait(60)
        return decode(batch)

    monkeypatch.setattr("strata_core.engine.sampler.Sampler.pick", lambda *_: ord("a"))
    monkeypatch.setattr(Sequence, "decode_batch", held)
    with served.complete(max_tokens=200, stream=True) as stream:
        assert next(stream).choices[0].text == "a"
    served.until(0, 0)
    left.set()
    served.complete(max_tokens=1)
    assert len(steps) <= 1


def test_the_first_token_is_sent_before_the_model_goes_on(serve, monkeypatch):
    def note(owner, name):
        usual = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *given: (events.append(name), usual(*given))[1])

    served, events = serve(), []
    monkeypatch.setattr("strata_core.serve.worker._HANDOVER_SECONDS", 60)
    note(ChoicesReply, "push")
    note(Engine, "step")
    list(served.complete(max_tokens=3, stream=True, logprobs=0))
    assert events[:3] == ["step", "push", "step"]


def test_a_failure_of_the_device_reaches_the_client_and_the_server_goes_on(served, monkeypatch):
    def fail(*_, **options):
        raise BackendError("the device was lost")

    with monkeypatch.context() as patch:
        patch.setattr(Sequence, "decode_batch", fail)
        with pytest.raises(openai.InternalServerError, match="device was lost"):
            served.complete()
        with pytest.raises(openai.APIError, match="device was lost"):
            list(served.complete(stream=True))
    assert served.complete().usage.completion_tokens == 16


@pytest.mark.parametrize(
    ("change", "param"),
    [
        *(({name: 3}, name) for name in ("best_of", "frequency_penalty", "presence_penalty", "mirostat", "suffix")),
        *(({"n": value}, "n") for value in (0, 129)),
        *(({"max_tokens": value}, "max_tokens") for value in (0, -2, 1.5, True, "8", 10**30)),
        *(({"temperature": value}, "temperature") for value in (-1, "hot", float("nan"), 10**400)),
        *(({"stop": value}, "stop") for value in (1, ["a"] * 17, "a" * 257)),
        *(({"prompt": value}, "prompt") for value in (None, "", [], 5, [1, "a"], [-1], ["a", ""], "X" * 257)),
        *(({"logprobs": value}, "logprobs") for value in (21, True)),
        *(({"logit_bias": value}, "logit_bias") for value in ({"a": 5}, {"-1": 5}, {"320": 5}, [1])),
        ({"logit_bias": {"1": 101}}, "logit_bias.1"),
        ({"stop": [1]}, "stop[0]"),
        ({"seed": "1"}, "seed"),
        ({"stream": "yes"}, "stream"),
        ({"stream_options": {"include_usage": 1}}, "stream_options.include_usage"),
        ({"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "repetition_penalty"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"messages": HI, "tools": [{"type": "function"}]}, "tools[0].function"),
        ({"messages": HI, "tools": [{"type": "custom"}]}, "tools[0].type"),
        ({"messages": HI, "tool_choice": {"type": "function"}}, "tool_choice.function"),
        ({"messages": HI, "response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
        ({"messages": HI, "top_logprobs": 2}, "top_logprobs"),
        ({"messages": HI, "echo": True}, "echo"),
        ({"messages": HI, "grammar": "root ::= 'a'"}, "grammar"),
        ({"messages": HI, "add_generation_prompt": False}, "add_generation_prompt"),
        ({"messages": []}, "messages"),
        ({"messages": ["Hi"]}, "messages[0]"),
        ({"messages": [{"role": "robot", "content": ""}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
        ({"messages": [{"role": "user", "audio": {"id": "a"}}]}, "messages[0].audio"),
        ({"messages": [*HI, {"role": "assistant", "tool_calls": [{}]}]}, "messages[1].tool_calls[0].function"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages[0].content[0]"),
    ],
)
def test_a_bad_or_unsupported_parameter_is_refused_by_name(served, change, param):
    request = (CHAT, change) if "messages" in change else (PLAIN, {"prompt": "a", "stream": True} | change)
    refusal = served.refusal(*request)
    assert (refusal.status, refusal.param) == (400, param)
    assert param in refusal.message or refusal.code == "context_length_exceeded"


@pytest.mark.parametrize(
    ("path_", "body", "headers", "status", "cause"),
    [
        (PLAIN, b"{", {}, 400, "not valid JSON"),
        (PLAIN, b'"\xff"', {}, 400, "not valid JSON"),
        (PLAIN, b"[]", {}, 400, "JSON object"),
        (PLAIN, b"[" * 500_000, {}, 400, "nested"),
        (PLAIN, {"prompt": "\ud800"}, {}, 400, "surrogate"),
        (PLAIN, {"prompt": [320]}, {}, 400, "token id 320"),
        (PLAIN, b"", {"Content-Length": str(1 << 40)}, 413, "limit of 1,056,768 bytes"),
        (PLAIN, [b" " * (1 << 16)] * 20, {}, 413, "limit of"),  # in chunks, with no length
        (PLAIN, {"prompt": "a"}, {"Content-Type": "text/plain"}, 415, "application/json"),
        (PLAIN, {"prompt": "a"}, {"Origin": "https://example.com"}, 403, "Origin"),
        ("/metrics", None, {"Host": "localhost.example.com:8080"}, 403, "Host"),
        (PLAIN, None, {}, 405, "POST /v1/completions"),
        ("/v1/embeddings", {}, {}, 404, "/v1/embeddings"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_refused_with_its_cause(served, path_, body, headers, status, cause):
    refusal = served.refusal(path_, body, headers)
    assert refusal.status == status and cause in refusal.message


def test_the_usual_names_of_loopback_are_answered(served):
    for host in ("localhost", "LocalHost:1", "[::1]:8080", "host.docker.internal:8080"):
        assert served.send("/v1/models", None, {"Host": host}).getresponse().status == 200


def test_a_key_guards_every_endpoint_and_then_a_proxys_headers_pass(serve):
    served = serve(key="secret")
    with pytest.raises(openai.AuthenticationError):
        served.complete()
    for headers in ({}, *({"Authorization": text} for text in ("secret", "Bearer secre", "Basic secret", "Bearer é"))):
        assert {served.refusal(path, None, headers).status for path in ("/metrics", "/v1/models", "/none")} == {401}
    served.client.api_key = "secret"
    assert served.complete(extra_headers={"Host": "example.com", "Origin": "https://example.com"}).choices[0].text

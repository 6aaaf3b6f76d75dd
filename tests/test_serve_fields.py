"""The fields that shape an answer, held to the library's own logits; and the routes that generate nothing."""

import json
import logging
from contextlib import ExitStack

import numpy as np
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

import strata_core as strata
from strata_core.protocols import request
from support.served import CHAT, CONTEXT, HI, PLAIN, Served
from support.tiny_models import ENDLESS, write_model

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # the client, on plain completions
PAGE = "http://localhost:3000"


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "tiny.gguf", metadata=ENDLESS)


@pytest.fixture(scope="module")
def served(path):
    with ExitStack() as stack:
        yield Served(stack, path, origins=[PAGE])


@pytest.fixture(scope="module")
def library(path):
    with strata.load(path, "cpu", max_context=CONTEXT) as model:
        yield model


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits.astype(np.float64), axis=-1, keepdims=True)


def greedy(library, ids, count, adjust=lambda logits, generated: logits):
    """Returns the ids that follow, each from a fresh pass over all before it."""
    generated = []
    for _ in range(count):
        generated.append(int(adjust(library.logits(ids + generated)[-1], generated).argmax()))
    return generated


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_an_echoed_prompt_is_scored_as_the_library_scores_it(served, library, max_tokens):
    prompts = ["Héllo there, " * 4, "a"]
    reply = served.complete(prompts, echo=True, logprobs=2, max_tokens=max_tokens)
    for index, (prompt, choice) in enumerate(zip(prompts, reply.choices, strict=True)):
        ids, scores = library.tokenize(prompt), choice.logprobs
        whole = ids + greedy(library, ids, max_tokens)
        exact = log_softmax(library.logits(whole))[:-1]
        assert (choice.index, choice.text) == (index, library.detokenize(whole))
        assert (scores.token_logprobs[0], scores.top_logprobs[0], len(scores.tokens)) == (None, None, len(whole))
        chosen = exact[np.arange(len(exact)), whole[1:]]
        np.testing.assert_allclose(scores.token_logprobs[1 : len(ids)], chosen[: len(ids) - 1], atol=1e-5)
        np.testing.assert_allclose(scores.token_logprobs[1:], chosen, atol=0.05)  # decode rounds differently
        for top, row in zip(scores.top_logprobs[1 : len(ids)], exact, strict=False):
            np.testing.assert_allclose(sorted(top.values())[-2:], np.sort(row)[-2:], atol=1e-5)
        for token, offset in list(zip(scores.tokens, scores.text_offset, strict=True))[: len(ids)]:
            assert token.startswith("bytes:") or choice.text[offset:].startswith(token)
    assert reply.usage.prompt_tokens == sum(len(library.tokenize(prompt)) for prompt in prompts)


def test_a_chats_logprobs_spell_its_text_whole_or_streamed(served):
    options = {"logprobs": True, "top_logprobs": 3, "max_tokens": 8}
    reply = served.chat(**options)
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict())
    scores = reply.choices[0].logprobs.content
    assert (
        bytes(b for score in scores for b in score.bytes).decode(errors="replace") == reply.choices[0].message.content
    )
    assert [(s.top_logprobs[0].logprob, len(s.top_logprobs)) for s in scores] == [(s.logprob, 3) for s in scores]
    chunks = [chunk.choices[0].logprobs for chunk in served.chat(stream=True, **options)]
    assert [score for chunk in filter(None, chunks) for score in chunk.content] == scores


def test_llama_cpps_n_predict_is_the_limit(served):
    assert served.complete(max_tokens=9, extra_body={"n_predict": 2}).usage.completion_tokens == 2
    assert served.chat(max_tokens=None, extra_body={"n_predict": 3}).usage.completion_tokens == 3
    with pytest.raises(openai.BadRequestError, match="n_predict must be at least 1"):
        served.chat(extra_body={"n_predict": 0})


def test_a_seed_of_minus_one_repeats_like_any_other(served):
    first, second = (served.complete(seed=-1, temperature=100).choices[0].text for _ in range(2))
    assert first == second


def test_each_choice_has_the_next_seed_and_the_prompt_counts_once(served):
    options = {"temperature": 2, "max_tokens": 6}
    alone = [served.chat(seed=seed, **options) for seed in (7, 8, 9)]
    texts = [reply.choices[0].message.content for reply in alone]
    together = served.chat(seed=7, n=3, **options)
    assert [(choice.index, choice.message.content) for choice in together.choices] == list(enumerate(texts))
    assert len(set(texts)) == 3
    assert (together.usage.prompt_tokens, together.usage.completion_tokens) == (alone[0].usage.prompt_tokens, 18)
    with served.client.chat.completions.stream(model="any", messages=HI, seed=7, n=3, **options) as stream:
        for _ in stream:
            pass
        assert [choice.message.content for choice in stream.current_completion_snapshot.choices] == texts


def test_penalties_and_bias_follow_openais_formula(served, library):
    ids, bias = library.tokenize("Hello"), {ord("a"): 30, ord("b"): 29}

    def adjust(logits, generated):
        counts = np.bincount(np.array(generated, int), minlength=len(logits))
        logits[list(bias)] += list(bias.values())
        return logits - 1.5 * (counts > 0) - 2 * counts

    options = {"logit_bias": bias, "max_tokens": 24}
    text = served.complete(ids, presence_penalty=1.5, frequency_penalty=2, **options).choices[0].text
    assert (
        text == library.detokenize(greedy(library, ids, 24, adjust)) != served.complete(ids, **options).choices[0].text
    )


def test_repetition_penalty_covers_the_whole_context_as_in_transformers(served, library):
    ids = [*range(128), *[200] * 64]

    def adjust(logits, generated):
        seen = ids + generated
        logits[seen] = np.where(logits[seen] > 0, logits[seen] / 0.01, logits[seen] * 0.01)
        return logits

    whole, recent = (
        served.complete(ids, max_tokens=4, extra_body={name: 0.01}).choices[0].text
        for name in ("repetition_penalty", "repeat_penalty")
    )
    assert whole == library.detokenize(greedy(library, ids, 4, adjust)) != recent


def test_what_other_servers_take_is_taken(served):
    room = served.complete([1] * 250, max_tokens=10**6).usage.completion_tokens
    assert room == served.complete([1] * 250, max_tokens=-1).usage.completion_tokens == CONTEXT - 250 + 1
    messages = [*HI, {"role": "assistant", "content": None, "refusal": None}, HI[0] | {"name": "user_1"}]
    assert served.chat(messages, max_tokens=2, stop="", extra_body={"top_k": -1, "cache_prompt": True}).choices


def test_an_unknown_field_gets_one_warning_and_each_request_a_line(served, caplog, monkeypatch):
    monkeypatch.setattr(request, "_warned", set())
    with caplog.at_level(logging.INFO, "strata"):
        for _ in range(2):
            served.complete([5] * 20, max_tokens=3, extra_body={"unheard\x1b": 1, "user": "u"})
        served.refusal(PLAIN, {})
    warning, _, line, refusal = caplog.messages
    assert warning == r"the field 'unheard\x1b' of a request is unknown, and is ignored"
    assert line.startswith("/v1/completions finished: prompt 20 tokens, 19 reused, at ") and "generated 3 at" in line
    assert refusal == "/v1/completions refused (prompt is required)"


def test_latencies_are_histograms(served):
    def counts():
        families = text_string_to_metric_families(served.send("/metrics").getresponse().read().decode())
        samples = (sample for family in families if family.type == "histogram" for sample in family.samples)
        return {sample.name: sample.value for sample in samples if sample.name.endswith("_count")}

    before = counts()
    served.complete(max_tokens=5)
    assert {name: value - before[name] for name, value in counts().items()} == {
        "strata_time_to_first_token_seconds_count": 1,
        "strata_prefill_seconds_count": 1,
        "strata_inter_token_latency_seconds_count": 4,
        "strata_request_duration_seconds_count": 1,
    }


def test_text_is_tokenized_and_detokenized(served, library):
    text = "Héllo <|im_over|>"
    ids = served.post("/tokenize", content=text)["tokens"]
    assert ids == library.tokenize(text) and served.post("/detokenize", tokens=ids) == {"content": text}
    assert served.post("/tokenize", content=text, with_pieces=True)["tokens"][-1] == {"id": 319, "piece": "<|im_over|>"}
    assert "not 320" in served.refusal("/detokenize", {"tokens": [320]}).message
    assert served.refusal("/tokenize", {"content": "a", "parse_special": False}).param == "parse_special"


def test_only_a_named_origin_is_let_in(served):
    def origin_allowed(path, body, origin):
        reply = served.send(path, body, {"Origin": origin}).getresponse()
        return reply.status, reply.getheader("Access-Control-Allow-Origin")

    body = {"messages": HI, "max_tokens": 1}
    assert origin_allowed(CHAT, body, PAGE) == (200, PAGE)
    assert origin_allowed(CHAT, body | {"stream": True}, PAGE) == (200, PAGE)
    assert origin_allowed(CHAT, {}, PAGE) == (400, PAGE)
    for other in (PAGE + "0", "http://localhost", "null"):
        assert origin_allowed(CHAT, body, other) == origin_allowed("/health", None, other) == (403, None)


def test_health_and_preflights_need_no_key(path):
    with ExitStack() as stack:
        served = Served(stack, path, key="secret", origins=[PAGE])
        assert json.load(served.send("/health").getresponse()) == {"status": "ok"}
        (card,) = json.load(served.send("/v1/models", None, {"x-api-key": "secret"}).getresponse())["data"]
        assert card["context_length"] == card["max_model_len"] == CONTEXT
        assert served.refusal("/v1/models", None, {"x-api-key": "other"}).status == 401
        asked = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
        for origin, status in ((PAGE, 200), ("https://example.com", 400)):
            assert served.send(CHAT, None, asked | {"Origin": origin}, "OPTIONS").getresponse().status == status


def test_a_silent_stream_gets_comments(served, monkeypatch):
    monkeypatch.setattr("strata_core.serve.job._SILENCE_SECONDS", 0)
    text = served.send(PLAIN, {"prompt": [9] * 200, "max_tokens": 2, "stream": True}).getresponse().read().decode()
    assert ": working\n\n" in text and text.endswith("data: [DONE]\n\n")


def test_the_library_chats_as_the_server_does(served, library):
    options = {"max_tokens": 9, "seed": 3, "n": 2, "logprobs": True}
    assert library.chat(HI, **options)["choices"] == served.post(CHAT, messages=HI, **options)["choices"]
    chunks = list(library.chat(HI, stream=True, max_tokens=9, temperature=0))
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == "".join(
        library.generate("Hi", 9, chat=True)
    )
    for messages, options, cause in (
        ("Hi", {}, "messages"),
        (HI, {"temprature": 0}, "temprature"),
        (HI, {"n": 0}, "n"),
    ):
        with pytest.raises(strata.StrataError, match=cause):
            library.chat(messages, stream=True, **options)


def test_the_library_stops_at_a_string(library):
    whole = "".join(library.generate("Hello", 30))
    for stop in (whole[9:12], ["never", whole[9:12]]):
        assert "".join(library.generate("Hello", 30, stop=stop)) == whole.partition(whole[9:12])[0]
    with pytest.raises(strata.StrataError, match="stop must be"):
        library.generate("Hello", stop=5)

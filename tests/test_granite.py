"""The real model: downloaded, converted, and held to its own tokenizer and to an exact pass over the same file."""

import json

import numpy as np
import pytest

import strata_core as strata
from strata_core.cli.main import main
from strata_core.convert import DEFAULT_MODEL, default_model
from support.oracles import import_oracle, is_required
from support.reference_model import reference_logits, softmax

pytestmark = pytest.mark.skipif(
    not is_required("granite"), reason="a 2.7 GB download; set STRATA_TEST_TOOLCHAINS=granite"
)

TEXT = (
    "A cache keeps what was used lately close at hand, in the hope that it will be wanted again.  In 1965, Maurice "
    "Wilkes called it a slave memory.\n\n    def hit_rate(hits, misses):\n        return hits / (hits + misses)\n"
)


@pytest.fixture(scope="module")
def granite():
    return default_model()


def test_it_answers_through_a_quarter_of_its_experts(backend_name, granite, capsys):
    prompt = ["--raw", "-p", "The capital of France is", "-n", "4", "--temperature", "0"]
    assert not main(["run", str(granite), *prompt, "--backend", backend_name, "--expert-cache", "25%"])
    printed = capsys.readouterr()
    assert "Paris" in printed.out
    assert "expert hits" in printed.err


def test_ids_are_hugging_faces_and_logits_are_near_the_exact_ones(granite):
    with strata.load(granite, "cpu") as model:
        ids = model.tokenize(TEXT)
        ours = softmax(model.logits(ids).astype(np.float64))
    assert ids == import_oracle("transformers").AutoTokenizer.from_pretrained(DEFAULT_MODEL).encode(TEXT)
    exact = softmax(reference_logits(granite, ids, np.float32).astype(np.float64))
    assert np.mean(np.sum(exact * np.log(exact / ours), axis=1)) < 0.014  # llama.cpp's own at Q8_0


def test_it_calls_a_tool_and_reads_the_result(granite):
    schema = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
    function = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": schema}
    options = {"tools": [{"type": "function", "function": function}], "temperature": 0, "max_tokens": 60}
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    with strata.load(granite, "cpu", max_context=512) as model:
        messages.append(model.chat(messages, **options)["choices"][0]["message"])
        (call,) = messages[-1]["tool_calls"]
        assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == (
            "get_weather",
            {"city": "Oslo"},
        )
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": "It is 17 degrees and foggy."})
        assert "17" in model.chat(messages, **options)["choices"][0]["message"]["content"]

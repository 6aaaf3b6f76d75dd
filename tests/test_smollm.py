"""The trained SmolLM2-135M-Instruct, as llama.cpp's converter writes it, is held to Transformers on real text."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import strata_core as strata
from strata_core.cli.main import main
from strata_core.runtime.registry import choose_device
from strata_core.util.files import cache_directory
from strata_core.util.writing import locked, published
from support.oracles import import_oracle, is_required, llama_source
from support.reference_model import softmax
from support.routing import position_errors

pytestmark = pytest.mark.skipif(
    not is_required("granite"), reason="a 270 MB download; set STRATA_TEST_TOOLCHAINS=granite"
)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "Why is the sky blue?"
ANSWER_TOKENS = 24
TEXT = (
    "A cache keeps what was used lately close at hand, in the hope that it will be wanted again.  In 1965, Maurice "
    "Wilkes described one.\n\n    def hit_rate(hits, misses):\n        return hits / (hits + misses)\n\n"
    "With 1,024 hits and 256 misses that's 80%. Ça marche très bien, n'est-ce pas? 缓存很快。 A larger cache misses "
    "less often, but each lookup takes longer, so processors have several levels of them."
)
AWKWARD_TEXTS = [
    "",
    " ",
    "3.14159, 1,000,000 and 2026-12-29; x86_64   42 007",
    "½ ² Ⅷ ٣٤٥ \uff14\uff12 七",
    "  two before, three after   ",
    "tabs\t\tand\r\nlines\n\n\n  \n \u00a0\u2003\u3000end\n",
    "I'm sure they'll say it's DON'T, not 'tis or it\u2019s",
    "caf\u00e9 cafe\u0301 Straße İstanbul привет مرحبا नमस्ते 日本語 한국어",
    "🙂 👩\u200d👩\u200d👧 🇳🇴 \ufeff\ufffd\U0010ffff",
    "\x00\x01\x1b[0m\x7f",
    "<|im_start|>user\n 1<|im_end|> <|endoftext|><|im_end <repo_name>",
    "=" * 300 + " " * 300 + "9" * 30,
]


@pytest.fixture(scope="module")
def checkpoint():
    files = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
    return Path(import_oracle("huggingface_hub").snapshot_download(MODEL, allow_patterns=files))


@pytest.fixture(scope="module")
def path(checkpoint):
    """The file is converted once for each revision of the model and version of the converter."""
    llama, script = llama_source(), Path(__file__).parent / "support" / "convert_llama.py"
    path = cache_directory() / "models" / f"{Path(MODEL).name}-F16-{checkpoint.name[:8]}-{llama.name}.gguf"
    path.parent.mkdir(parents=True, exist_ok=True)
    with locked(path.with_suffix(".lock")):
        if not path.exists():
            with published(path) as draft:
                subprocess.run([sys.executable, script, llama, checkpoint, draft], check=True)
    return path


@pytest.fixture(scope="module")
def tokenizer(checkpoint):
    """This class follows tokenizer.json. AutoTokenizer takes GPT-2's, which drops the rule that splits digits off."""
    return import_oracle("transformers").PreTrainedTokenizerFast.from_pretrained(checkpoint)


@pytest.fixture(scope="module")
def oracle(checkpoint):
    model = import_oracle("transformers").AutoModelForCausalLM.from_pretrained(checkpoint, dtype="float32")
    return model.requires_grad_(False)


@pytest.fixture(scope="module")
def answer(oracle, tokenizer):
    """This is Transformers' greedy answer to QUESTION."""
    messages = [{"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
    ids = oracle.generate(**prompt, max_new_tokens=ANSWER_TOKENS, do_sample=False)[0, prompt["input_ids"].shape[1] :]
    return tokenizer.decode(ids, skip_special_tokens=True)


@pytest.fixture
def fast_backend(backend_name):
    if backend_name == "sycl" and not choose_device(backend_name)[1].is_gpu:
        pytest.skip("SYCL's CPU device takes minutes over this model, and runs the seeded ones in its place")
    return backend_name


def test_token_ids_are_hugging_faces(path, tokenizer):
    messages = [{"role": "user", "content": " 12 + 30?\n"}, {"role": "assistant", "content": "42"}]
    with strata.load(path, "cpu", max_context=16) as model:
        for text in TEXT, *AWKWARD_TEXTS, tokenizer.apply_chat_template(messages, tokenize=False):
            assert model.tokenize(text) == tokenizer.encode(text), repr(text)


def test_logits_match_at_every_position(fast_backend, path, tokenizer, oracle):
    ids = tokenizer.encode(TEXT)
    expected = oracle(import_oracle("torch").tensor([ids])).logits[0].numpy()
    with strata.load(path, fast_backend, max_context=len(ids)) as model:
        logits = model.logits(ids)
    errors = position_errors(logits, expected)
    exact, ours = softmax(expected.astype(np.float64)), softmax(logits.astype(np.float64))
    divergences = np.sum(exact * np.log(exact / ours), axis=1)
    assert np.median(errors) < 1e-3
    assert errors.max() < 5e-3
    assert divergences.max() < 2e-5


def test_the_greedy_chat_answer_is_transformers(fast_backend, path, answer):
    with strata.load(path, fast_backend, max_context=128) as model:
        assert "".join(model.generate(QUESTION, ANSWER_TOKENS, chat=True)) == answer


def test_the_command_answers_and_stops_at_the_end_of_the_turn(path, capsys):
    options = ["--backend", "cpu", "--temperature", "0", "--max-context", "128"]  # to outgrow that is an error
    assert not main(["run", str(path), "-p", "What is the capital of France?", *options])
    assert capsys.readouterr().out == "The capital of France is Paris.\n"

"""Writes a release's folder: its public surface, a file of each stored format, and the values that those give.

usage: PYTHONPATH=tests python tests/release/record.py CHECKOUT

CHECKOUT is a clean checkout of the release, and must be the `strata_core` that Python imports, with the torch and serve
extras. The folder is named for its commit. First add the release's new reports and requests to the lists below.
"""

import io
import json
import os
import re
import subprocess
import sys
import tempfile
from contextlib import redirect_stderr, suppress
from pathlib import Path
from unittest import mock

import numpy as np
from safetensors.numpy import save_file

import strata_core as strata
from release import observe
from support.reference_model import ReferenceModel
from support.tiny_models import CHAT_TEMPLATE, vocabulary

TEXT = "the rain in the north is heavier than in the south, and it lasts for 12 hours. " * 5
REPORTS = [
    "bench {folder}/model.gguf --workloads WORKLOADS --decode-steps 8 --json",
    "build {folder}/model.gguf --json",
    "defaults --json",
    "doctor --backend cpu --test --types Q8_0 --json",
    "inspect {folder}/model.gguf --tensors --vram 8GiB --ram 16GiB --json",
    "perplexity {folder}/model.gguf -f {folder}/text.txt --chunk 16 --json",
    "perplexity --compare {folder}/scores.tsv {folder}/scores.tsv --json",
    "profile {folder}/model.gguf -f {folder}/text.txt --json",
    "tune {folder}/model.gguf --only THREADS --output {scratch}/tuned.toml --json",
]
OPTIONAL_PACKAGES = "cuda-python", "hip-python", "dpctl"  # `strata doctor` lists them only where they are installed

PLAIN = {"prompt": "the rain", "max_tokens": 4, "temperature": 0}
CHAT = {"messages": [{"role": "user", "content": "the rain"}], "max_tokens": 4, "temperature": 0}
STREAMED = {"stream": True, "stream_options": {"include_usage": True, "include_obfuscation": False}}
EVERY_PARAMETER = {
    "messages": [
        {"role": "system", "content": "a"},
        {"role": "developer", "content": "b"},
        {"role": "assistant", "content": "c"},
        {"role": "user", "content": [{"type": "text", "text": "d"}]},
    ],
    **{"temperature": 0, "top_k": 5, "top_p": 0.9, "min_p": 0.1, "repeat_penalty": 1.1, "seed": -1, "stop": ["never"]},
    **{"max_completion_tokens": 4, "stream": False, "model": "any", "user": "u", "metadata": {}, "store": False},
    **{"parallel_tool_calls": True, "prediction": {"type": "content", "content": ""}, "service_tier": "auto"},
    **{"prompt_cache_key": "k", "prompt_cache_options": {}, "prompt_cache_retention": "24h", "safety_identifier": "s"},
    **{"best_of": 1, "echo": False, "frequency_penalty": 0, "presence_penalty": 0, "logit_bias": {}, "n": 1},
    **{"function_call": "none", "functions": [], "tool_choice": "auto", "tools": [], "logprobs": False},
    **{"top_logprobs": 0, "modalities": ["text"], "response_format": {"type": "text"}, "suffix": ""},
}
COMPLETE, CONVERSE = {"route": "POST /v1/completions"}, {"route": "POST /v1/chat/completions"}
REQUESTS = {
    "models": {"route": "GET /v1/models"},
    "model": {"route": "GET /v1/models/model"},
    "completion": COMPLETE | {"body": PLAIN},
    "completion of ids": COMPLETE | {"body": PLAIN | {"prompt": [1, 2, 3]}},
    "streamed completion": COMPLETE | {"body": PLAIN | STREAMED},
    "chat": CONVERSE | {"body": CHAT},
    "chat with every parameter": CONVERSE | {"body": EVERY_PARAMETER},
    "streamed chat": CONVERSE | {"body": CHAT | STREAMED},
    "metrics": {"route": "GET /metrics"},
    "wrong key": {"route": "GET /v1/models", "headers": {"Authorization": "Bearer wrong"}},
    "unknown route": {"route": "GET /v1/nothing"},
    "unknown model": {"route": "GET /v1/models/nothing"},
    "wrong method": {"route": "GET /v1/completions"},
    "wrong media type": COMPLETE | {"body": PLAIN, "headers": {"Content-Type": "text/plain"}},
    "bad value": COMPLETE | {"body": PLAIN | {"temperature": -1}},
    "unknown parameter": COMPLETE | {"body": PLAIN | {"nothing": 1}},
    "overflow": COMPLETE | {"body": PLAIN | {"max_tokens": 40000}},
    "error in a stream": CONVERSE | {"body": CHAT | STREAMED | {"max_tokens": 32000}, "stops_server": True},  # last
}


def write_checkpoint(folder):
    """A seeded Qwen3-MoE of 2 layers of 4 experts, as small as blocks of 32 allow."""
    config = {"architectures": ["Qwen3MoeForCausalLM"], "vocab_size": 272, "num_hidden_layers": 2, "hidden_size": 32}
    config |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "max_position_embeddings": 32768}
    config |= {"num_experts": 4, "num_experts_per_tok": 2, "norm_topk_prob": True, "rope_theta": 500.0}
    config |= {"intermediate_size": 32, "moe_intermediate_size": 32}
    attention = {"q_proj": (64, 32), "k_proj": (32, 32), "v_proj": (32, 32), "o_proj": (32, 64)}
    layer = {f"self_attn.{name}": shape for name, shape in (attention | {"q_norm": (32,), "k_norm": (32,)}).items()}
    layer |= {"input_layernorm": (32,), "post_attention_layernorm": (32,), "mlp.gate": (4, 32)}
    layer |= {f"mlp.experts.{index}.{part}_proj": (32, 32) for index in range(4) for part in ("gate", "up", "down")}
    shapes = {"model.embed_tokens": (272, 32), "lm_head": (272, 32), "model.norm": (32,)}
    shapes |= {f"model.layers.{index}.{name}": shape for index in range(2) for name, shape in layer.items()}
    rng = np.random.default_rng(0)
    tensors = {
        f"{name}.weight": np.float32(rng.normal(0, shape[1] ** -0.5, shape) if shape[1:] else rng.uniform(0.7, 1.3, 32))
        for name, shape in shapes.items()
    }
    tensors["lm_head.weight"][-3:] = 0  # greedy text then never ends
    save_file(tensors, folder / "model.safetensors")

    tokens, merges = vocabulary(272)
    tokenizer = {
        "model": {"type": "BPE", "vocab": {token: id for id, token in enumerate(tokens[:-3])}, "merges": merges},
        "added_tokens": [{"id": id, "content": tokens[id], "special": True} for id in range(269, 272)],
        "pre_tokenizer": {"type": "ByteLevel"},
    }
    special = {"eos_token": tokens[-1], "chat_template": CHAT_TEMPLATE}
    for name, contents in {"config": config, "tokenizer": tokenizer, "tokenizer_config": special}.items():
        (folder / f"{name}.json").write_text(json.dumps(contents))


def kernel_names(variable, architecture):
    """The refusal of a wrong name lists the right ones."""
    wrong = mock.patch.dict(os.environ, {variable: "unknown"})
    with wrong, redirect_stderr(io.StringIO()) as errors, suppress(AssertionError):
        observe.run(f"defaults --arch {architecture}")
    return re.search(r"must be one of (.*) on the", errors.getvalue())[1].split(", ")


def variables(checkout):
    """By architecture, each variable's choices or the ends of its range. GPUs differ only in their kernels' names."""
    page, values = (checkout / "docs" / "settings.md").read_text(), {}
    for name, accepted in re.findall(r"(?m)^\| `(STRATA_\w+)` \| ([^|]*) \| [^|]* \| [^|]* \|$", page):
        if name.startswith("STRATA_KERNEL_"):
            values[name] = kernel_names(name, "cpu")
        else:
            special = {"0 or 1": "0, 1, false, true, off, ON", "auto or a number from 0 to 1": "auto, 0, 0.5, 1"}
            values[name] = re.split(", | or | to ", special.get(accepted, accepted).removeprefix("an integer from "))
    on_gpus = {name: kernel_names(name, "sm_90") for name in values if name.startswith("STRATA_KERNEL_")}
    special = {"STRATA_BACKEND": ["auto", "cpu"], "STRATA_API_KEY": ["key"], "STRATA_TUNED": ["{folder}/tuned.toml"]}
    for name in re.findall(r"(?m)^\| `((?:STRATA|DS4)_\w+)` \| [^|]* \|$", page):
        values[name] = special.get(name, [f"{{scratch}}/{name.lower()}"])
    tables = sorted(path.stem for path in (checkout / "arch_defaults").glob("*.toml") if path.stem != "generic")
    return {"cpu": values | {f"STRATA_{table.upper()}_DEFAULTS": ["0", "1"] for table in tables}, "sm_90": on_gpus}


def must_be_listed(text):
    """Of the kernels' variables only the product's selects anything, so `strata defaults` may drop the others."""
    return not text.startswith("STRATA_KERNEL_") or bool(re.match(r"STRATA_KERNEL_PRODUCT\b", text))


def surface(folder, scratch, accepted):
    commands = re.findall(r"(?m)^    (\w+)", observe.run("--help"))
    workloads = re.search(r"some of (\S+)", observe.run("bench --help"))[1]
    reports = {}
    for line in (line.replace("WORKLOADS", workloads) for line in REPORTS):
        keys = filter(must_be_listed, observe.report_keys(line, folder, scratch))
        reports[line] = [key for key in keys if not any(name in key for name in OPTIONAL_PACKAGES)]
    flags = {command: observe.flags(command) for command in ["", *commands]}
    assert {line.split()[0] for line in reports} == {command for command in commands if "--json" in flags[command]}
    with observe.serving(folder / "model.gguf") as server:
        replies = {name: {"request": sent, "reply": observe.reply(server, **sent)} for name, sent in REQUESTS.items()}
    return {
        "strata_core": observe.python_names(folder / "model.gguf"),
        "strata_core.torch": observe.torch_names(),
        "flags": flags,
        "variables": accepted,
        "reports": reports,
        "server": replies,
    }


def write_table(path, values):
    """`strata tune` keeps the rows that are there, so it writes these again in its own form."""
    rows = (f'{name} = {{ value = "{value}", evidence = "reported", note = "A sample." }}' for name, value in values)
    path.write_text("\n".join(["version = 1", *rows]))
    observe.run("tune {folder}/model.gguf --only THREADS --output {path}", folder=path.parent, path=path)
    report = observe.defaults("cpu", {"STRATA_TUNED": str(path)})
    return {name: row for name, row in report.items() if row["source"] == "tuned file" and must_be_listed(name)}


def ids_with_clear_routing(model):
    """No router is near a tie on these, so every CPU takes the same experts."""
    reference, rng = ReferenceModel(model), np.random.default_rng(0)
    while True:
        reference.logits(ids := rng.integers(269, size=6).tolist())
        if reference.routing_margins.min() > 0.25:
            return ids


def stored_files(folder, scratch, accepted):
    """Writes a file of each format, and returns what each gives when it is opened."""
    model, paths = folder / "model.gguf", {"folder": folder, "scratch": scratch}
    (checkpoint := scratch / "tiny").mkdir()
    write_checkpoint(checkpoint)
    observe.run("convert {scratch}/tiny {folder}/model.gguf", **paths)
    (folder / "text.txt").write_text(TEXT.strip() + "\n")
    with mock.patch.dict(os.environ, STRATA_EXPERT_HOTLIST=str(folder / "hotlist.txt")):
        observe.run("profile {folder}/model.gguf -f {folder}/text.txt --expert-profile {folder}/profile.bin", **paths)
    ids = ids_with_clear_routing(model)
    with mock.patch.dict(os.environ, STRATA_LOGPOS=str(folder / "scores.tsv")), strata.load(model) as opened:
        logits, tokens = opened.logits(ids).astype(float).round(3).tolist(), opened.tokenize(TEXT[:79])

    curve = json.loads(observe.run("profile {folder}/profile.bin --sizes 2,4,6 --json", **paths))
    curve["sizes"] = [{key: size[key] for key in size if key != "policy"} for size in curve["sizes"]]  # it may improve
    del curve["suggested"]
    scores = json.loads(observe.run("perplexity --compare {folder}/scores.tsv {folder}/scores.tsv --json", **paths))
    last = {name.removeprefix("STRATA_"): values[-1] for name, values in accepted["cpu"].items()}
    kernels = [(name, value) for name, value in last.items() if name.startswith("KERNEL_")]
    usual = [("PULL_BLOCKS", 16), ("GRAPHS", 0), ("GR_PATH", "staged"), ("CPU_SHARE", 0.25)]
    return {
        "model.gguf": {"text": TEXT[:79], "tokens": tokens, "ids": ids, "logits": logits},
        "profile.bin": {"warms": observe.warmed_experts(model, folder / "profile.bin"), "report": curve},
        "hotlist.txt": {"warms": observe.warmed_experts(model, folder / "hotlist.txt")},
        "scores.tsv": {"positions": scores["positions"], "perplexity": scores["files"][0]["perplexity"]},
        "tuned.toml": write_table(folder / "tuned.toml", usual),
        "kernels.toml": write_table(folder / "kernels.toml", kernels),
    }


def readable(value, indent=""):
    """JSON in which whatever is short, and any list of numbers, takes one line."""
    inner, line = indent + "  ", json.dumps(value)
    if isinstance(value, dict) and len(line) > 90:
        rows = (f"{inner}{json.dumps(key)}: {readable(item, inner)}" for key, item in value.items())
        return "{\n" + ",\n".join(rows) + f"\n{indent}}}"
    if isinstance(value, list) and len(line) > 90 and not isinstance(value[0], int | float):
        return "[\n" + ",\n".join(inner + readable(item, inner) for item in value) + f"\n{indent}]"
    return line


def main(checkout):
    if not Path(strata.__file__).resolve().is_relative_to(checkout):
        sys.exit(f"Python imports {strata.__file__}, which is not in {checkout}")
    commit = subprocess.check_output(["git", "-C", checkout, "rev-parse", "--short=7", "HEAD"], text=True).strip()
    (folder := Path(__file__).resolve().with_name(commit)).mkdir()
    with tempfile.TemporaryDirectory() as temporary, observe.clean_environment(scratch := Path(temporary)):
        accepted = variables(checkout)
        (folder / "values.json").write_text(readable(stored_files(folder, scratch, accepted)) + "\n")
        (folder / "surface.json").write_text(readable(surface(folder, scratch, accepted)) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())

"""The commands, end to end on the CPU backend."""

import io
import json
import math
import os
import re
import signal
import subprocess
import sys
from importlib import metadata
from types import SimpleNamespace

import gguf
import numpy as np
import pytest

import strata_core as strata
from strata_core import ops
from strata_core.cli import doctor, gpus
from strata_core.cli.main import main
from strata_core.runtime.backend import Backend
from strata_core.settings.resolve import resolve
from strata_core.util.errors import BackendError
from support.gguf_files import Blocks
from support.reference_model import reference_logits, softmax
from support.tiny_models import write_dense_model, write_experts, write_model

CPU = ("--backend", "cpu")
GREEDY = (*CPU, "--temperature", 0, "-n", 12)
NO_VOCABULARY = {"tokenizer.ggml.model": "no_vocab", "tokenizer.ggml.tokens": None}
UNKNOWN_TYPE = {"blk.0.ffn_up_exps.weight": Blocks(np.zeros((16, 256, 64), np.uint8), 200, (16, 256, 256))}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = write_model(tmp_path_factory.mktemp("model") / "tiny.gguf")
    assert main(["build", str(path), *CPU]) == 0  # or the first test to run would see the compiler's progress
    return path


@pytest.fixture(scope="module")
def bare_model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model") / "bare.gguf", metadata=NO_VOCABULARY)


@pytest.fixture
def report(command):
    return lambda *words: json.loads(command(*words, "--json").out)


@pytest.fixture
def no_loading(monkeypatch):
    monkeypatch.setattr(Backend, "prepare", lambda *_: pytest.fail("the load began"))


def start(*words, stdout=subprocess.PIPE, **variables):
    words = [sys.executable, "-m", "strata_core", *map(str, words)]
    # A suite that runs in a shell's background ignores SIGINT, and so would its children.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        return subprocess.Popen(words, stdout=stdout, stderr=subprocess.PIPE, env=os.environ | variables)
    finally:
        signal.signal(signal.SIGINT, inherited)


def test_version():
    assert start("--version").communicate() == (f"strata-core {metadata.version('strata-core')}\n".encode(), b"")


@pytest.mark.parametrize("name", ["run", "perplexity", "bench", "inspect", "convert", "defaults", "build", "doctor"])
def test_help(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert capsys.readouterr().out.startswith(f"usage: strata {name}")


def test_run_streams_to_stdout_and_reports_on_stderr(command, model):
    out, err = command("run", model, "--raw", "-p", "Hi", *GREEDY, "--expert-cache", "25%")
    plan, context, hint, summary = err.splitlines()
    assert context.startswith("a context of up to 32,768 tokens")
    assert re.search(r"B = .* of prompt headroom .* \+ a cache of .* for 8 of 32 experts", plan) and hint.startswith(
        "hint"
    )
    assert re.fullmatch(r"prompt: 2 at [\d,.]+ tok/s; generated: 12 at [\d,.]+ tok/s; expert hits: \d\d?\.\d%", summary)
    assert out.endswith("\n") and out == command("run", model, "--ids", "72,105", *GREEDY).out


def test_the_template_is_applied_to_a_prompt_from_anywhere(command, model, tmp_path, monkeypatch):
    chat = "<|im_start|>user\nhé<|im_end|>\n<|im_start|>assistant\n"
    expected = command("run", model, "--raw", "-p", chat, *GREEDY).out
    assert expected != command("run", model, "--raw", "-p", "hé", *GREEDY).out
    (tmp_path / "prompt").write_text("hé", "utf-16")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("hé".encode()), "ascii"))
    for source in (("-p", "hé"), ("-f", tmp_path / "prompt"), ()):
        assert command("run", model, *source, *GREEDY).out == expected


def test_with_no_model_the_default_one_runs(command, model, monkeypatch):
    monkeypatch.setattr("strata_core.cli.loading.default_model", lambda: model)
    assert command("run", "-p", "Hi", *GREEDY).out == command("run", model, "-p", "Hi", *GREEDY).out


def test_a_seed_repeats_and_each_sampling_option_counts(command, bare_model):
    def sampled(*words):
        return command("run", bare_model, *CPU, "--ids", "1", "-n", 40, "--seed", 1, *words).out

    assert sampled() == sampled()
    changes = {"--seed": 2, "--temperature": 3, "--top-k": 2, "--top-p": 0.3, "--min-p": 0.6, "--repeat-penalty": 9}
    assert all(sampled(*change) != sampled() for change in changes.items())


def test_a_model_with_no_vocabulary_takes_and_prints_ids(command, refusal, bare_model):
    ids = [1, 2, 3]
    with strata.load(bare_model, "cpu") as loaded:
        for _ in range(12):
            ids.append(int(loaded.logits(ids)[-1].argmax()))
    for given in "1, 2,3", "[1, 2, 3]":
        assert command("run", bare_model, "--ids", given, *GREEDY).out == ",".join(map(str, ids[3:])) + "\n"
    assert "pass token ids" in refusal("run", bare_model, "-p", "Hi", *CPU)


def test_control_characters_never_reach_the_terminal(command, model, tmp_path):
    out = command("run", model, *CPU, "-p", "Hi", "-n", 300, "--temperature", 9, "--top-k", 0, "--seed", 0).out
    assert "\\x" in out and not re.search(r"[\x00-\x08\x0b-\x1f]", out)
    path = write_experts(tmp_path / "\x1b[2J\n.gguf", extra_tensors={"\x1b[2J": np.ones(1, np.float32)})
    assert "\x1b" not in command("inspect", path, "--tensors").out


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["-p", ""], "the prompt is empty"),
        (["-f", "absent.txt"], "cannot read 'absent.txt'"),
        (["-p", "a", "--ids", "1"], "not allowed with"),
        (["--ids", "1,x"], "not 'x'"),
        (["--ids", ","], "the list is empty"),
        (["--ids", "320"], "token id 320 is out of range"),
        (["--ids", "1", "-n", "-3"], "-n/--max-tokens: must be an integer"),
        (["--ids", "1", "--temperature", "nan"], "temperature must be"),
        (["--ids", "1", "--seed", "-1"], "seed must be"),
        (["--ids", "1", "--expert-cache", "lots"], "the expert cache must be"),
        (["--ids", "1", "--expert-cache", "3"], "the expert cache is too small"),
        (["--ids", "1", "--expert-cache", "1KiB"], "the expert cache is too small"),
        (["--ids", "1", "--kv", "INT8", "--draft", "Lookup", "--backend", "Abacus"], "there is no backend 'abacus'"),
        (["--ids", "1", "--device", "7"], "has no device 7"),
        (["--ids", "1,2,3", "--max-context", "2"], "overflow the context of 2: raise --max-context"),
        (["--ids", "1,2,3", "--max-context", "8", "-n", "7"], "overflow the context of 8"),
        (["--ids", "1", "--no-such\noption"], "unrecognized arguments"),
    ],
)
def test_a_mistake_is_one_line_before_the_load(refusal, model, no_loading, words, cause):
    assert cause in refusal("run", model, *CPU, *words)


def test_a_model_named_as_the_text_is_not_read_whole(refusal, model, tmp_path):
    with (tmp_path / "large.gguf").open("wb") as file:
        file.truncate(1 << 40)
    assert "above the limit of 268,435,456 bytes" in refusal("run", model, "-f", file.name)


def test_a_raw_prompt_is_never_a_chat(refusal, model, monkeypatch):
    monkeypatch.setattr(sys, "stdin", SimpleNamespace(isatty=lambda: True))
    assert "there is no prompt" in refusal("run", model, "--raw")


@pytest.mark.parametrize("words", [("run", "-p", "Hi"), ("bench",), ("perplexity", "-f", __file__), ("build",)])
def test_a_bad_file_is_one_line(refusal, model, tmp_path, no_loading, words):
    (tmp_path / "cut.gguf").write_bytes(model.read_bytes()[:-1000])
    for path, cause in {
        tmp_path / "absent.gguf": "does not exist",
        tmp_path / "cut.gguf": "cut short",
        __file__: "not a GGUF",
        write_experts(tmp_path / "other.gguf", "llama4"): "llama4",
        write_model(tmp_path / "type.gguf", extra_tensors=UNKNOWN_TYPE): "'blk.0.ffn_up_exps.weight' as type 200",
    }.items():
        assert cause in refusal(*words, path)


def test_an_absent_vendor_never_falls_back_to_the_cpu(refusal, report, model, monkeypatch):
    monkeypatch.setitem(sys.modules, "cuda.bindings", None)
    assert "[cuda] extra" in refusal("run", model, "-p", "Hi", "--backend", "cuda")
    findings = report("doctor", "--backend", "cuda")["backends"]["cuda"]
    assert not findings["usable"] and "[cuda] extra" in findings["problems"][0]


def test_an_absent_compiler(refusal, report, model, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert "'no-such-compiler'" in refusal("run", model, "-p", "Hi", *CPU)
    findings = report("doctor", *CPU)["backends"]["cpu"]
    assert not findings["usable"] and "'no-such-compiler'" in findings["problems"][0]


def test_an_answer_that_outgrows_the_context_is_kept(command, bare_model):
    words = "run", bare_model, *CPU, "--ids", "1,2,3", "--max-context", 8, "--seed", 0
    out, err = command(*words, status=2)
    assert out == command(*words, "-n", 6).out
    assert err.splitlines()[-1].startswith("strata: error: 9 tokens overflow the context of 8")


@pytest.mark.parametrize("error", [MemoryError(), PermissionError(13, "Permission denied", "a\nfile")])
def test_the_systems_errors_are_one_line(refusal, monkeypatch, error):
    def fail(_):
        raise error

    monkeypatch.setattr("strata_core.cli.inspect.open_model", fail)
    assert re.search("memory|denied", refusal("inspect", "model.gguf"))


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGPIPE])
def test_ctrl_c_and_a_closed_pipe_are_quiet(model, bare_model, ending):
    with start("run", bare_model, *CPU, "--ids", "1", "--max-context", 32_768) as process:
        assert process.stdout.read(1)
        if ending == signal.SIGINT:
            process.send_signal(ending)
        else:
            process.stdout.close()
        assert process.wait(60) == 128 + ending
        assert process.stderr.read().splitlines()[2:] == []  # after the plan


@pytest.mark.parametrize("library", ["argparse", "numpy"])
def test_ctrl_c_while_the_libraries_load_is_quiet(tmp_path, library):
    (tmp_path / f"{library}.py").write_text("raise KeyboardInterrupt")
    process = start("doctor", PYTHONPATH=os.pathsep.join([str(tmp_path), *sys.path]))
    assert (process.communicate(), process.returncode) == ((b"", b""), 130)


@pytest.mark.parametrize("words", [("defaults", *CPU), ("--help",)])
def test_a_full_disk_is_one_line(words):
    with open("/dev/full", "w") as full:  # noqa: PTH123
        process = start(*words, stdout=full, PYTHONUNBUFFERED="")
    assert process.communicate()[1].endswith(b"error: cannot write to the standard output: No space left on device\n")
    assert process.returncode == 1


def test_an_ascii_locale_reads_and_writes_any_text(command, model):
    words = "run", model, "--raw", "-p", "hé", *GREEDY
    expected = command(*words).out
    process = start(*words, LC_ALL="C", PYTHONUTF8="0", PYTHONIOENCODING="")
    assert not expected.isascii() and process.communicate()[0] == expected.encode("ascii", "backslashreplace")


def test_inspect_agrees_with_gguf_and_opens_no_backend(command, report, tmp_path, monkeypatch):
    monkeypatch.setenv("STRATA_BACKEND", "abacus")
    path = write_model(tmp_path / "m.gguf", types={"blk.1.ffn_down": "Q6_K"}, shards=3)
    shards, found = sorted(tmp_path.iterdir()), report("inspect", tmp_path, "--tensors")
    tensors = [tensor for shard in shards for tensor in gguf.GGUFReader(shard).tensors]
    assert found["shards"] == list(map(str, shards))
    assert found["parameters"] == sum(tensor.n_elements for tensor in tensors)
    assert found["types"]["Q8_0"] == sum(tensor.n_bytes for tensor in tensors if tensor.tensor_type.name == "Q8_0")
    assert found["experts"]["bytes"] == sum(tensor.n_bytes for tensor in tensors if "_exps" in tensor.name)
    assert [tensor["name"] for tensor in found["tensors"]] == [tensor.name for tensor in tensors]
    assert re.search(r"load +supported", command("inspect", path).out)


def test_inspect_says_why_a_file_is_not_supported(command, report, tmp_path):
    support = report("inspect", write_experts(tmp_path / "other.gguf", "olmoe"))["support"]
    assert support["open_experts"]["supported"] and "'olmoe'" in support["load"]["reason"]
    out = command("inspect", write_model(tmp_path / "type.gguf", extra_tensors=UNKNOWN_TYPE), "--tensors").out
    assert re.search(r"open_experts +no: .* as type 200", out) and re.search(r"up_exps.weight +type 200", out)


@pytest.mark.parametrize(
    ("chunk", "chunks", "adds_bos"), [(40, 9, False), (25, 2, True), (512, 1, False), (3, 5, True)]
)
def test_perplexity_matches_the_reference(report, tmp_path, chunk, chunks, adds_bos):
    path = write_model(tmp_path / "m.gguf", types={"": "F32"}, metadata={"tokenizer.ggml.add_bos_token": adds_bos})
    text = np.random.default_rng(0).integers(ord("A"), ord("Z"), 90, np.uint8)  # a capital's id is its byte
    (tmp_path / "text").write_bytes(text.tobytes())
    bos = [317] * adds_bos
    ids, size, losses = bos + text.tolist(), min(chunk, 90), []
    for first in range(0, min(chunks, len(ids) // size) * size, size):
        piece = bos + ids[first + adds_bos : first + size]
        probabilities = softmax(reference_logits(path, piece))
        losses += [-math.log(probabilities[t - 1, piece[t]]) for t in range(size // 2 + 1, size)]
    found = report("perplexity", path, *CPU, "-f", tmp_path / "text", "--chunk", chunk, "--chunks", chunks)
    assert found["tokens"] == len(losses)
    assert found["perplexity"] == pytest.approx(math.exp(np.mean(losses)), rel=2e-3)


def test_perplexity_reads_stdin(report, model, tmp_path, monkeypatch):
    (tmp_path / "text").write_text("Some text to score")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"Some text to score")))
    assert report("perplexity", model, *CPU, "-f", "-") == report("perplexity", model, *CPU, "-f", tmp_path / "text")


def test_perplexity_needs_a_text_and_a_sound_model(command, refusal, model, tmp_path):
    (tmp_path / "text").write_text("A")
    assert "too short" in refusal("perplexity", model, *CPU, "-f", tmp_path / "text")
    damaged = write_model(tmp_path / "m.gguf", extra_tensors={"output_norm.weight": np.full(256, np.nan, np.float32)})
    assert "not finite" in command("perplexity", damaged, *CPU, "-f", __file__, "--chunk", 8, status=1).err


def test_bench_reports_the_chosen_workloads_in_their_order(command, report, refusal, bare_model):
    words = "bench", bare_model, *CPU, "--decode-steps", 16, "--expert-cache", 8, "--workloads"
    found = report(*words, "prompt158,window4,decode")
    assert list(found) == ["load_s", "backend", "device", "cache_bytes", "workloads", "on_trace"]
    assert (found["backend"], found["cache_bytes"]) == ("cpu", 8 * 3 * 256 * 272)
    assert list(found["workloads"]) == ["decode", "window4", "prompt158"]
    assert all(result["value"] > 0 and 0 <= result["hit_rate"] < 1 for result in found["workloads"].values())
    assert re.search(r"window4 +[\d,.]+ tok/s", command(*words, "window4").out)
    assert "no workload 'prefill'" in refusal(*words, "prefill")
    assert "overflow the context" in refusal(*words, "prompt4096", "--max-context", 4095)


def test_convert_names_its_output_and_leaves_a_hub_id_as_text(command, monkeypatch):
    calls = []
    monkeypatch.setattr("strata_core.cli.convert.convert", lambda *call: calls.append(call) or call[1])
    assert command("convert", "owner/name-1.5b", "--type", "f16").out == "name-1.5b-F16.gguf\n"
    assert command("convert", "./folder/", "out.gguf").out == "out.gguf\n"
    assert [(source, kind) for source, _, kind in calls] == [("owner/name-1.5b", "F16"), ("./folder/", "Q8_0")]


def test_convert_refuses_what_it_cannot_read_or_write(refusal, tmp_path):
    assert "config.json" in refusal("convert", tmp_path, tmp_path / "out.gguf")
    assert "invalid choice: 'Q4_K'" in refusal("convert", tmp_path, "--type", "Q4_K")
    assert "llama-quantize" in refusal("convert", tmp_path / "in.gguf", tmp_path / "out.gguf")
    (tmp_path / "config.json").write_text("{}")
    assert "names no architecture" in refusal("convert", tmp_path, tmp_path / "out.gguf")


def test_build_compiles_a_models_types_once(report, refusal, model, monkeypatch):
    first = report("build", model, *CPU)
    assert (first["compiled"], sorted(first["present"])) == ([], ["F32", "Q8_0", "binding", "untyped"])
    monkeypatch.setenv("STRATA_THREADS", "1")
    second = report("build", *CPU, "--arch", first["architecture"], "--types", "q8_0")
    assert (second["folder"], second["compiled"]) == (first["folder"], [])
    assert "'Q9' is not supported" in refusal("build", *CPU, "--types", "Q9")
    assert "--backend" in refusal("build", "--arch", "abacus")
    assert "for the rocm backend, not for cuda" in refusal("build", "--arch", "gfx1151", "--backend", "cuda")


def test_defaults_for_any_architecture(command, report, refusal, monkeypatch):
    monkeypatch.setenv("STRATA_PULL_BLOCKS", "7")
    found = report("defaults", "--arch", "gfx1151:xnack-")
    assert found == resolve("gfx1151").report()
    assert (found["STRATA_REFILL_PARTS"]["value"], found["STRATA_REFILL_PARTS"]["source"]) == (1, "gfx1151")
    assert re.search(r"STRATA_PULL_BLOCKS +7 +environment +untested", command("defaults", *CPU).out)
    assert "no backend 'abacus'" in refusal("defaults", "--arch", "sm_90", "--backend", "abacus")
    monkeypatch.setenv("STRATA_KERNEL_PRODUCT", "subgroup")
    assert report("defaults", "--arch", "sm_90")["STRATA_KERNEL_PRODUCT"]["value"] == "subgroup"
    assert "must be one of auto, simd, portable on the cpu backend" in refusal("defaults", *CPU)
    monkeypatch.setenv("STRATA_KERNEL_PRODUCT", "simd")
    assert "on the cuda backend, not 'simd'" in refusal("defaults", "--arch", "sm_90")
    monkeypatch.setenv("STRATA_PULL_BLOCKS", "0")
    assert "STRATA_PULL_BLOCKS must be an integer from 1 to 256" in refusal("defaults", "--arch", "sm_90")


def test_the_doctor_passes_a_sound_backend(command):
    out = command("doctor", *CPU, "--test", "--types", "F32,Q8_0").out
    assert "cpu: usable" in out and "compiler" in out
    assert re.findall(r"ok +(.*):", out) == ["F32 product", "Q8_0 product", "Q8_0 experts through 6 slots"]


def test_the_doctor_finds_no_problem_with_a_backend_whose_gpu_is_absent(command, monkeypatch, tmp_path):
    def load_plugin(name, usual=doctor.load_plugin):
        if name != "cpu":
            raise BackendError(f"install {name}")
        return usual(name)

    def problems(*flags):
        return re.findall("problem +install (.*)", command("doctor", *flags).out)

    def add_device(name, vendor, kind):
        (folder := tmp_path / "sys/bus/pci/devices" / name).mkdir(parents=True)
        (folder / "vendor").write_text(f"{vendor}\n"), (folder / "class").write_text(f"{kind}\n")

    monkeypatch.setattr(doctor, "load_plugin", load_plugin)
    monkeypatch.setattr(gpus, "ROOT", tmp_path)
    monkeypatch.setenv("STRATA_BACKEND", "cpu")
    add_device("bridge", "0x8086", "0x060000")
    assert problems() == [] and "ready: models will run on" in command("doctor").out
    assert problems("--backend", "rocm") == ["rocm"]
    add_device("card", "0x10de", "0x030200")
    assert problems() == ["cuda"]
    (tmp_path / "dev/dxg").mkdir(parents=True)
    assert problems() == ["cuda", "rocm", "sycl"]


def test_llama_cpps_short_flags(command, model, monkeypatch):
    monkeypatch.setenv("STRATA_THREADS", "0")  # so that it is put back
    usual = command("run", model, "--ids", 1, *GREEDY).out
    short = command("run", "-m", model, "-c", 64, "-t", 1, "--ids", 1, *GREEDY)
    assert short.out == usual and "a context of up to 64 tokens" in short.err
    assert resolve("cpu", "cpu").integer("THREADS") == 1
    assert "up to 32,768 tokens" in command("run", "-c", 0, "-m", model, "--ids", 1, *GREEDY).err
    assert "named twice, as 'a' and 'b'" in command("run", "a", "-m", "b", status=2).err
    assert "window4" in command("bench", "-m", model, "-t", 1, *CPU, "--decode-steps", 8, "--workloads", "window4").out
    assert "up to 4,096 tokens" in command("inspect", model, "--vram", "1GiB", "-c", 4096).out


def test_inspect_calls_the_prompt_headroom_by_one_name(command, model):
    out = command("inspect", model, "--vram", "1GiB").out
    assert re.search(r"([\d.]+ \w+) of prompt headroom.*\s\1  prompt headroom\n", out, re.DOTALL)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run -m m.gguf -ngl 99", "no -ngl: leave it out"),
        ("run -m m.gguf --n-cpu-moe 30", "no --n-cpu-moe: leave it out"),
        ("run m.gguf -fa on", "no -fa: leave it out"),
        ("run -hf owner/repo", "no -hf: give just owner/repo:QUANT"),
        ("run -hff m.gguf", "no -hff (see"),
        ("run m.gguf --temp=0", "no --temp: use --temperature"),
        ("run m.gguf -ctk q8_0", "no -ctk: use --kv int8"),
        ("run m.gguf -md d.gguf", "no -md: use --draft-model"),
        ("run m.gguf -mm p.gguf", "no -mm (see"),
        ("run -m m.gguf --mirostat 2", "no --mirostat (see `strata run --help`)"),
        ("run m.gguf --cache-ram 1", "no --cache-ram (see"),
        ("serve m.gguf --cache-ram 1", "no --cache-ram: use --conversation-cache"),
        ("serve m.gguf -n 4", "no -n (see"),  # argparse would take it for -np
        ("inspect -m m.gguf", "no -m: give just the model's path"),
        ("run m.gguf Why?", "Why?; a prompt goes after -p"),
        ("bench", "give the MODEL"),
    ],
)
def test_a_flag_that_the_command_lacks_is_named(refusal, line, cause):
    assert cause in refusal(*line.split())


def test_a_value_is_not_taken_for_a_flag(command, refusal, model):
    for apart, attached in (("-n", 3), ("-n3",)), (("-p", "hi"), ("-phi",)), (("-p", "-s=1 ?"), ("--prompt=-s=1 ?",)):
        words = "run", model, *GREEDY, "-p", "Hi"
        assert command(*words, *apart).out == command(*words, *attached).out
    assert "'-ngl' does not exist" in refusal("inspect", "--", "-ngl")


def test_bench_gives_a_dense_model_no_hit_rate(command, tmp_path):
    words = "bench", write_dense_model(tmp_path / "dense.gguf"), *CPU, "--decode-steps", 8, "--workloads", "window4"
    assert "no experts" in command(*words).out


def test_a_cache_of_nearly_every_expert_is_not_said_to_miss_often(command, model):
    assert "hint" not in command("run", model, "--ids", 1, *GREEDY, "--expert-cache", "99%").err


def test_the_doctor_hides_the_servers_key(command, monkeypatch):
    monkeypatch.setenv("STRATA_API_KEY", "sesame")
    for out in command("doctor", *CPU).out, command("doctor", *CPU, "--json").out:
        assert "STRATA_API_KEY" in out and "sesame" not in out


def test_the_doctor_notices_experts_that_never_reach_their_slots(command, monkeypatch):
    record = Backend.record

    def without_fetches(self, operations, *choice):
        return record(self, (call for call in operations if not isinstance(call, ops.Fetch)), *choice)

    monkeypatch.setattr(Backend, "record", without_fetches)
    assert "FAIL  Q8_0 experts" in command("doctor", *CPU, "--test", "--types", "Q8_0", status=1).out

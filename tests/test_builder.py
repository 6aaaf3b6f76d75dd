"""The first-use builder. A stand-in for the compiler logs what it is asked for, which keeps these quick."""

import os
import pickle
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from strata_core.ops import layout
from strata_core.runtime import builder as builder_module
from strata_core.runtime import self_check
from strata_core.runtime.builder import BINDING, COMMON, UNTYPED, Builder, Toolchain, find_compiler
from strata_core.runtime.registry import open_backend
from strata_core.settings.tunables import DECLARED, Choice, Flag, Integer
from strata_core.util.errors import BackendError
from strata_core.weights.types import TYPES

COMPILER = """
import os, pathlib, signal, sys, time
here, output = pathlib.Path(__file__).parent, pathlib.Path(sys.argv[sys.argv.index("-o") + 1])
types = [word.partition("=")[2] for word in sys.argv if word.startswith("-DSTRATA_TYPE=")]
unit = types[0] if types else "binding" if any(word.endswith("binding.cpp") for word in sys.argv) else "untyped"
with (here / "calls").open("a") as calls:
    print(unit, file=calls)
with (here / "namespaces").open("a") as namespaces:
    print(*(word.partition("=")[2] for word in sys.argv if word.startswith("-Dstrata=")), file=namespaces)
output.write_text("half")
if (here / f"refuse-{unit}").exists():
    sys.exit("In file included from typed.cpp:\\nqueue.h:3: error: no such thing\\n1 problem")
if (here / f"kill-{unit}").exists():
    os.kill(os.getpid(), signal.SIGKILL)
if (here / f"stall-{unit}").exists():
    (here / f"stall-{unit}").unlink()
    signal.pause()
time.sleep(0.1)
output.write_text("whole")
"""
RIVAL = """
import pickle, sys
from strata_core.runtime.builder import Builder
print("ready", flush=True)
builder = Builder(pickle.load(sys.stdin.buffer))
builder.build(sys.argv[1:])
print(*(builder.path(unit).read_bytes()[:5].decode() for unit in sys.argv[1:]))
"""
UNITS = [BINDING, UNTYPED, "Q4_K"]
SOURCES = {
    "kernels/untyped.cpp": '#include "attention.h"\n#include "queue.h"\n#include <vector>\n',
    "kernels/typed.cpp": '#include "kernels/gemv.h"\n#include "queue.h"\n',
    "kernels/attention.h": '#include "../kernels/basics.h"\n',
    "kernels/gemv.h": '#include "basics.h"\n#if 1\n  #  include <decoders.inc>\n#endif\n',
    "kernels/basics.h": '#include "../kernels/basics.h"\n#include "operations.h"\n',
    "kernels/unused.h": "",
    "attention.h": "// hidden by the one beside untyped.cpp",
    "decoders.inc": "",
    "queue.h": "",  # the real binding includes it
}


@pytest.fixture
def toolchain(tmp_path, monkeypatch):
    monkeypatch.setenv("STRATA_HOME", str(tmp_path / "a home, née \udce9"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))  # for what a killed process leaves behind
    (tmp_path / "compiler.py").write_text(COMPILER)
    (tmp_path / "kernels").mkdir()
    for name, text in SOURCES.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "calls").touch()
    command = [sys.executable, "-S", str(tmp_path / "compiler.py")]
    return Toolchain("test-target", "version 1", tmp_path, command, host_compile=command, kernels=tmp_path / "kernels")


def compiled(toolchain):
    return sorted((toolchain.folder / "calls").read_text().split())


def recompiled(toolchain):
    """The units that a new start compiles."""
    (toolchain.folder / "calls").write_text("")
    Builder(toolchain).build(UNITS)
    return set(compiled(toolchain))


def edit(path):
    path.write_text(path.read_text() + "\n// edited\n")


def keys(builder):
    return {unit: builder.key(unit) for unit in UNITS}


@contextmanager
def stalled_build(toolchain):
    """Another process is half way through Q4_K, and is killed at the end."""
    stall = toolchain.folder / "stall-Q4_K"
    stall.touch()
    with subprocess.Popen([sys.executable, "-c", RIVAL, "Q4_K"], stdin=subprocess.PIPE, process_group=0) as process:
        process.stdin.write(pickle.dumps(toolchain))
        process.stdin.flush()
        while stall.exists() and process.poll() is None:
            time.sleep(0.01)
        try:
            yield
        finally:
            os.killpg(process.pid, signal.SIGKILL)


def test_only_what_is_missing_is_compiled(toolchain):
    Builder(toolchain).build(UNITS)
    assert compiled(toolchain) == sorted(UNITS)
    Builder(toolchain).build(UNITS)
    assert compiled(toolchain) == sorted(UNITS)
    Builder(toolchain).build([*UNITS, "Q6_K"])
    assert compiled(toolchain) == sorted([*UNITS, "Q6_K"])


@pytest.mark.parametrize(
    ("name", "units"),
    [
        ("kernels/attention.h", {UNTYPED}),
        ("kernels/untyped.cpp", {UNTYPED}),
        ("kernels/gemv.h", {"Q4_K"}),
        ("decoders.inc", {"Q4_K"}),
        ("kernels/basics.h", {UNTYPED, "Q4_K"}),
        ("queue.h", set(UNITS)),
        ("kernels/unused.h", set()),
        ("attention.h", set()),
    ],
)
def test_an_edit_rebuilds_only_the_libraries_that_include_it(toolchain, name, units):
    Builder(toolchain).build(UNITS)
    edit(toolchain.folder / name)
    assert recompiled(toolchain) == units
    (toolchain.folder / name).write_text(SOURCES[name])
    assert not recompiled(toolchain)


def test_a_changed_operation_rebuilds_the_libraries_that_include_its_header(toolchain, monkeypatch):
    Builder(toolchain).build(UNITS)
    monkeypatch.setattr(layout, "header", lambda: "// other structs")
    assert recompiled(toolchain) == set(UNITS)


@pytest.mark.parametrize(("package", "units"), [("gguf", {"Q4_K"}), ("nanobind", {BINDING})])
def test_a_new_package_rebuilds_the_libraries_that_use_it(toolchain, monkeypatch, package, units):
    (toolchain.folder / "decoders.inc").write_text('#include "codebooks.h"')
    Builder(toolchain).build(UNITS)
    version = builder_module.metadata.version
    monkeypatch.setattr(builder_module.metadata, "version", lambda name: "0" if name == package else version(name))
    assert recompiled(toolchain) == units


def test_the_real_keys_cover_exactly_the_files_that_the_preprocessor_reads(tmp_path, monkeypatch):
    """A change to a GPU kernel therefore never rebuilds the cpu backend. Each copied file is edited in turn."""
    backend = open_backend("cpu")
    real = backend.plugin.toolchain(backend.device.architecture, 32)
    original, common, cpu = keys(Builder(real)), tmp_path / "common", tmp_path / "cpu"
    shutil.copytree(COMMON, common)
    shutil.copytree(real.folder, cpu)
    monkeypatch.setattr(builder_module, "COMMON", common)
    copied = replace(real, folder=cpu, kernels=cpu / real.kernels.relative_to(real.folder))
    builder = Builder(copied)
    assert keys(builder) == original  # another checkout of the same sources shares the libraries

    command = [real.compile[0], "-std=c++17", "-MM", "-MG", f"-I{cpu}", f"-I{common}"]
    sets = "PORTABLE", "AVX2", "AVX512", "NEON"  # a key covers the headers of every instruction set

    def files_read(unit):
        listings = (subprocess.check_output([*command, f"-DSTRATA_{name}", builder._source(unit)]) for name in sets)
        return b" ".join(listings).decode().split()

    read = {unit: files_read(unit) for unit in UNITS}
    for path in [*tmp_path.rglob("*.h"), *tmp_path.rglob("*.cpp")]:
        text = path.read_bytes()
        edit(path)
        changed = {unit for unit, key in keys(Builder(copied)).items() if key != original[unit]}
        assert changed == {unit for unit in UNITS if path in map(Path, read[unit])}, path
        path.write_bytes(text)


def test_flags_compiler_and_target_each_change_every_key(toolchain):
    changes = [{}, {"identity": "version 2"}, {"target": "other"}, {"link": ["-lm"]}, {"compile": ["cc", "-O1"]}]
    changes += [{"host_compile": ["cc"]}, {"environment": {"PLATFORM": "other"}}]
    found = {key for change in changes for key in keys(Builder(replace(toolchain, **change))).values()}
    assert len(found) == len(changes) * len(UNITS)


def test_no_two_libraries_share_a_namespace(toolchain):
    first = Builder(toolchain)
    first.build([*UNITS, "Q6_K"])
    edit(toolchain.folder / "queue.h")
    second = Builder(toolchain)
    second.build(UNITS)
    namespaces = set((toolchain.folder / "namespaces").read_text().split())
    assert len(namespaces) == 7 and all(name.isidentifier() for name in namespaces)
    assert len({first.module_name, second.module_name} & namespaces) == 2


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-1], lambda data: b"W" + data[1:]])
def test_a_damaged_library_is_rebuilt(toolchain, damage):
    Builder(toolchain).build(UNITS)
    path = Builder(toolchain).path("Q4_K")
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    assert recompiled(toolchain) == {"Q4_K"}
    assert path.read_bytes() == whole


def test_sources_edited_after_the_start_are_not_cached_under_the_old_key(toolchain):
    builder = Builder(toolchain)
    edit(toolchain.folder / "kernels/gemv.h")
    with pytest.raises(BackendError, match="sources of Q4_K for test-target changed"):
        builder.build(UNITS)
    assert not builder.path("Q4_K").exists()


def test_a_verdict_lasts_as_long_as_the_libraries_that_it_judged(toolchain, monkeypatch):
    def checked(tile_type="bfloat16"):
        checks = []
        monkeypatch.setattr(self_check, "matmul_error", lambda *_, **__: checks.append("product") or 0)
        monkeypatch.setattr(self_check, "attention_error", lambda _: checks.append("attention") or 0)
        backend = SimpleNamespace(builder=Builder(toolchain), device=SimpleNamespace(name="a device"))
        backend.settings = SimpleNamespace(text=lambda _: tile_type)
        backend.builder.build(UNITS)
        assert not self_check.needs_portable_gemv(backend, TYPES["Q4_K"])
        assert self_check.tiles_are_right(backend, TYPES["Q4_K"])
        return checks

    assert checked() == ["product", "product", "attention"]
    assert checked() == []
    assert checked("int8") == ["product"]
    edit(toolchain.folder / "kernels/gemv.h")
    assert checked() == ["product", "product"]
    edit(toolchain.folder / "kernels/attention.h")
    assert checked() == ["product", "product", "attention"]


def test_no_tuning_variable_makes_a_new_build(monkeypatch):
    first = keys(open_backend("cpu").builder)
    for tunable in DECLARED:
        match tunable.accepts:
            case _ if tunable.name in ("SUBGROUP", "KERNEL_PRODUCT"):
                continue
            case Flag():
                values = (0, 1)
            case Integer(low, high):
                values = (low, high)
            case Choice(options):
                values = options
        for value in values:
            monkeypatch.setenv(tunable.variable, str(value))
            assert keys(open_backend("cpu").builder) == first, tunable.variable


def test_a_failure_quotes_the_cause_keeps_a_log_and_leaves_no_library(toolchain):
    builder, refusal = Builder(toolchain), toolchain.folder / "refuse-Q4_K"
    refusal.touch()
    with pytest.raises(BackendError, match=r"^compiling Q4_K for test-target .*error: no such thing.*Q4_K-\w+\.log$"):
        builder.build(UNITS)
    assert "1 problem" in builder.path("Q4_K").with_suffix(".log").read_text()
    assert not builder.path("Q4_K").exists()
    refusal.unlink()
    builder.build(UNITS)
    assert builder.path("Q4_K").read_bytes().startswith(b"whole")


def test_a_failure_in_a_folder_with_a_shells_character_points_to_it(toolchain, monkeypatch):
    (toolchain.folder / "Zoë's").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(toolchain.folder / "Zoë's"))
    (toolchain.folder / "refuse-Q4_K").touch()
    with pytest.raises(BackendError, match=r"""no such thing, perhaps for the "'" in .*Zoë's"""):
        Builder(toolchain).build(UNITS)


def test_two_processes_at_once_compile_each_library_once(toolchain):
    command, pipe = [sys.executable, "-c", RIVAL, *UNITS], subprocess.PIPE
    processes = [subprocess.Popen(command, stdin=pipe, stdout=pipe) for _ in range(2)]
    for process in processes:
        assert process.stdout.readline() == b"ready\n"
    for process in processes:
        process.stdin.write(pickle.dumps(toolchain))
        process.stdin.flush()
    assert [process.communicate(timeout=120)[0].split() for process in processes] == [[b"whole"] * len(UNITS)] * 2
    assert compiled(toolchain) == sorted(UNITS)


def test_a_build_that_is_killed_half_way_leaves_nothing_in_the_next_ones_way(toolchain):
    builder = Builder(toolchain)
    with stalled_build(toolchain):
        pass
    assert not list(builder.folder.glob("*.so"))
    builder.build(UNITS)
    assert {path: path.read_bytes()[:5] for path in builder.folder.glob("*.so")} == {
        builder.path(unit): b"whole" for unit in UNITS
    }


def test_a_build_does_not_wait_for_one_of_other_sources(toolchain):
    with stalled_build(toolchain):
        edit(toolchain.folder / "kernels/gemv.h")
        command = [sys.executable, "-c", RIVAL, *UNITS]
        assert subprocess.check_output(command, input=pickle.dumps(toolchain), timeout=60).count(b"whole") == 3


def test_no_compiler_starts_after_one_was_stopped(toolchain, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    (toolchain.folder / f"kill-{UNITS[0]}").touch()
    with pytest.raises(BackendError):
        Builder(toolchain).build(UNITS)
    assert compiled(toolchain) == UNITS[:1]


def test_a_compiler_that_is_killed_is_named_as_the_cause(toolchain):
    (toolchain.folder / "kill-Q4_K").touch()
    with pytest.raises(BackendError, match="killed, perhaps for lack of memory"):
        Builder(toolchain).build(UNITS)


def test_a_disk_too_full_for_the_log_is_named_as_the_cause(toolchain):
    builder = Builder(toolchain)
    builder.folder.mkdir(parents=True)
    builder.path("Q4_K").with_suffix(".log").symlink_to("/dev/full")
    (toolchain.folder / "refuse-Q4_K").touch()
    with pytest.raises(BackendError, match=r"cannot build in .*No space left on device"):
        builder.build(["Q4_K"])
    assert not list(builder.folder.glob("*.so"))


def test_a_cache_folder_that_cannot_be_made(toolchain, monkeypatch):
    monkeypatch.setenv("STRATA_HOME", str(toolchain.folder / "queue.h"))
    with pytest.raises(BackendError, match=r"cannot build in .*queue\.h"):
        Builder(toolchain).build(UNITS)


def test_an_absent_compiler_comes_with_its_remedy(monkeypatch):
    with pytest.raises(BackendError, match="install it, or set STRATA_TEST_COMPILER"):
        find_compiler("STRATA_TEST_COMPILER", ["no-such-compiler"], "install it")
    monkeypatch.setenv("STRATA_TEST_COMPILER", "no-such-compiler")
    with pytest.raises(BackendError, match="STRATA_TEST_COMPILER names the compiler 'no-such-compiler'"):
        find_compiler("STRATA_TEST_COMPILER", [sys.executable], "install it")

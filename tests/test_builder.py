"""The first-use builder. A stand-in for the compiler logs what it is asked for, which keeps these quick."""

import os
import pickle
import signal
import subprocess
import sys
import time
from dataclasses import replace

import pytest

from strata_core.backend.builder import BINDING, UNTYPED, Builder, Toolchain, find_compiler
from strata_core.backend.registry import open_backend
from strata_core.backend.tunables import DECLARED, Choice, Flag, Integer
from strata_core.errors import BackendError

COMPILER = """
import os, pathlib, signal, sys, time
here, output = pathlib.Path(__file__).parent, pathlib.Path(sys.argv[sys.argv.index("-o") + 1])
types = [word.partition("=")[2] for word in sys.argv if word.startswith("-DSTRATA_TYPE=")]
unit = types[0] if types else "binding" if any(word.endswith("binding.cpp") for word in sys.argv) else "untyped"
with (here / "calls").open("a") as calls:
    print(unit, file=calls)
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
from strata_core.backend.builder import Builder
print("ready", flush=True)
builder = Builder(pickle.load(sys.stdin.buffer))
builder.build(sys.argv[1:])
print(*(builder.path(unit).read_text() for unit in sys.argv[1:]))
"""
UNITS = [BINDING, UNTYPED, "Q4_K"]


@pytest.fixture
def toolchain(tmp_path, monkeypatch):
    monkeypatch.setenv("STRATA_HOME", str(tmp_path / "a home, née \udce9"))
    (tmp_path / "compiler.py").write_text(COMPILER)
    (tmp_path / "queue.h").write_text("// first")
    (tmp_path / "calls").touch()
    command = [sys.executable, "-S", str(tmp_path / "compiler.py")]
    return Toolchain("test-target", "version 1", tmp_path, command, host_compile=command)


def compiled(toolchain):
    return sorted((toolchain.folder / "calls").read_text().split())


def test_only_what_is_missing_is_compiled(toolchain):
    Builder(toolchain).build(UNITS)
    assert compiled(toolchain) == sorted(UNITS)
    Builder(toolchain).build(UNITS)
    assert compiled(toolchain) == sorted(UNITS)
    Builder(toolchain).build([*UNITS, "Q6_K"])
    assert compiled(toolchain) == sorted([*UNITS, "Q6_K"])


def test_sources_flags_compiler_and_target_each_make_a_new_build(toolchain):
    changes = [{}, {"identity": "version 2"}, {"target": "other"}, {"link": ["-lm"]}, {"compile": ["cc", "-O1"]}]
    folders = {Builder(replace(toolchain, **change)).folder for change in changes}
    (toolchain.folder / "queue.h").write_text("// second")
    assert len(folders | {Builder(toolchain).folder}) == len(changes) + 1


def test_no_tuning_variable_makes_a_new_build(monkeypatch):
    folder = open_backend("cpu").builder.folder
    for tunable in DECLARED:
        match tunable.accepts:
            case _ if tunable.name == "SUBGROUP":
                continue
            case Flag():
                values = (0, 1)
            case Integer(low, high):
                values = (low, high)
            case Choice(options):
                values = options
        for value in values:
            monkeypatch.setenv(tunable.variable, str(value))
            assert open_backend("cpu").builder.folder == folder, tunable.variable


def test_a_failure_quotes_the_cause_keeps_a_log_and_leaves_no_library(toolchain):
    builder, refusal = Builder(toolchain), toolchain.folder / "refuse-Q4_K"
    refusal.touch()
    with pytest.raises(BackendError, match=r"^compiling Q4_K for test-target .*error: no such thing.*Q4_K\.log$"):
        builder.build(UNITS)
    assert "1 problem" in (builder.folder / "Q4_K.log").read_text()
    assert all(path.read_text() == "whole" for path in builder.folder.iterdir() if path.suffix == ".so")
    refusal.unlink()
    builder.build(UNITS)
    assert builder.path("Q4_K").read_text() == "whole"


def test_a_failure_in_a_folder_with_a_shells_character_points_to_it(toolchain, monkeypatch):
    monkeypatch.setenv("STRATA_HOME", str(toolchain.folder / "Zoë's"))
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
    builder, stall = Builder(toolchain), toolchain.folder / "stall-Q4_K"
    stall.touch()
    with subprocess.Popen([sys.executable, "-c", RIVAL, *UNITS], stdin=subprocess.PIPE, process_group=0) as process:
        process.stdin.write(pickle.dumps(toolchain))
        process.stdin.flush()
        while stall.exists() and process.poll() is None:
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGKILL)
    assert "half" in [draft.read_text() for draft in builder.folder.glob(".*.so")]
    builder.build(UNITS)
    assert {path.name: path.read_text() for path in builder.folder.glob("*.so")} == {f"{u}.so": "whole" for u in UNITS}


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
    (builder.folder / "Q4_K.log").symlink_to("/dev/full")
    (toolchain.folder / "refuse-Q4_K").touch()
    with pytest.raises(BackendError, match=r"cannot build in .*No space left on device"):
        builder.build(["Q4_K"])
    assert not list(builder.folder.glob("*.so"))


def test_a_cache_folder_that_cannot_be_made(toolchain, monkeypatch):
    monkeypatch.setenv("STRATA_HOME", str(toolchain.folder / "queue.h"))
    with pytest.raises(BackendError, match=r"cannot build in .*queue\.h"):
        Builder(toolchain).build(UNITS)


def test_an_absent_compiler_comes_with_its_mend(monkeypatch):
    with pytest.raises(BackendError, match="install it, or set STRATA_TEST_COMPILER"):
        find_compiler("STRATA_TEST_COMPILER", ["no-such-compiler"], "install it")
    monkeypatch.setenv("STRATA_TEST_COMPILER", "no-such-compiler")
    with pytest.raises(BackendError, match="STRATA_TEST_COMPILER names the compiler 'no-such-compiler'"):
        find_compiler("STRATA_TEST_COMPILER", [sys.executable], "install it")

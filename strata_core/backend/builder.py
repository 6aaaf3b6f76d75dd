"""Compiles a plugin on first use: the binding, a library of untyped kernels, and one for each weight type."""

import hashlib
import os
import shlex
import shutil
import signal
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from threading import Event

from strata_core.backend import codebooks, layout
from strata_core.errors import BackendError
from strata_core.files import cache_directory, package_folder
from strata_core.progress import progress
from strata_core.writing import locked, published

COMMON = package_folder("strata_common")
BINDING = "binding"
UNTYPED = "untyped"


@dataclass(frozen=True)
class Toolchain:
    """A vendor's recipe. Each library is `compile ... SOURCE -o LIBRARY link`, in one command."""

    target: str  # names the build folder, as in cuda-sm_90
    identity: str  # the compiler's version, and whatever else changes its output without showing in the flags
    folder: Path  # holds queue.h and primitives.h
    compile: Sequence[str]  # makes a shared library of kernels
    link: Sequence[str] = ()
    host_compile: Sequence[str] = ("g++",)  # a GCC-like command that can compile queue.h, for the binding
    kernels: Path = COMMON / "kernels"  # holds untyped.cpp and typed.cpp
    environment: Mapping[str, str] = field(default_factory=dict)


def run_tool(*command: str) -> str:
    """The output of a quick command, such as a compiler's version."""
    try:
        return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True, errors="replace", timeout=60)
    except (OSError, subprocess.SubprocessError) as error:
        raise BackendError(f"cannot run {command[0]!r}: {error}") from None


def find_compiler(variable: str, candidates: Iterable[str | Path], mend: str) -> str:
    """The program that `variable` names, else the first candidate that exists."""
    if chosen := os.environ.get(variable):
        if found := shutil.which(chosen):
            return found
        raise BackendError(f"{variable} names the compiler {chosen!r}, which does not exist or is not a program")
    for candidate in candidates:
        if found := shutil.which(str(candidate)):
            return found
    raise BackendError(f"no compiler found: {mend}, or set {variable}")


class Builder:
    def __init__(self, toolchain: Toolchain) -> None:
        self._toolchain = toolchain
        self._header = layout.header()
        self.folder = cache_directory() / "builds" / f"{toolchain.target}-{self._key()}"

    def _key(self) -> str:
        toolchain = self._toolchain
        versions = [metadata.version("nanobind"), metadata.version("gguf"), sysconfig.get_config_var("SOABI")]
        commands = [toolchain.identity, toolchain.compile, toolchain.link, toolchain.host_compile]
        digest = hashlib.sha256(repr([versions, commands, self._header]).encode())
        sources = {
            path for root in (COMMON, toolchain.folder) for path in root.rglob("*") if path.suffix in (".h", ".cpp")
        }
        for path in [Path(__file__), Path(codebooks.__file__), *sorted(sources)]:
            digest.update(path.read_bytes())
        return digest.hexdigest()[:16]

    @property
    def module_name(self) -> str:
        """Unique to the build, as is its C++ namespace, so that several can load into one process."""
        return "strata_" + "".join(letter if letter.isalnum() else "_" for letter in self.folder.name)

    def path(self, unit: str) -> Path:
        return self.folder / f"{unit}.so"

    def build(self, units: Sequence[str]) -> None:
        """Make sure of each unit: BINDING, UNTYPED, or a weight type's name."""
        if all(self.path(unit).exists() for unit in units):
            return
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            with locked(self.folder / "lock"):
                for draft in self.folder.glob(".*.so"):  # of a build that was killed
                    draft.unlink(missing_ok=True)
                self._build([unit for unit in units if not self.path(unit).exists()])
        except OSError as error:
            raise BackendError(f"cannot build in {str(self.folder)!r}: {error}") from None

    def _build(self, units: list[str]) -> None:
        if not units:
            return
        with tempfile.TemporaryDirectory(prefix="strata-") as generated:
            Path(generated, "operations.h").write_text(self._header)
            Path(generated, "codebooks.h").write_text(codebooks.header())
            pool, has_failed = ThreadPoolExecutor(len(os.sched_getaffinity(0))), Event()

            def compile_unless_failed(unit: str) -> None:
                """A worker whose compiler Ctrl-C ended may reach its next job before that is cancelled."""
                try:
                    if not has_failed.is_set():
                        self._compile(unit, generated)
                except BaseException:
                    has_failed.set()
                    raise

            try:
                jobs = [pool.submit(compile_unless_failed, unit) for unit in units]
                with progress(f"compiling {self._toolchain.target} (first use)", len(jobs), "library") as bar:
                    for job in as_completed(jobs):
                        job.result()
                        bar.update()
            finally:
                pool.shutdown(cancel_futures=True)

    def _compile(self, unit: str, generated: str) -> None:
        toolchain = self._toolchain
        shared = [
            "-std=c++17",
            f"-I{generated}",
            f"-I{toolchain.folder}",
            f"-I{COMMON}",
            f"-Dstrata={self.module_name}",
        ]
        if unit == BINDING:
            command = [*toolchain.host_compile, *shared, *_binding_arguments()]
        elif unit == UNTYPED:
            command = [*toolchain.compile, *shared, str(toolchain.kernels / "untyped.cpp")]
        else:
            command = [*toolchain.compile, *shared, f"-DSTRATA_TYPE={unit}", str(toolchain.kernels / "typed.cpp")]
        with published(self.path(unit)) as draft:
            result = subprocess.run(
                [*command, "-o", str(draft), *toolchain.link],
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                env={**os.environ, **toolchain.environment},
            )
            if result.returncode:
                log = self.folder / f"{unit}.log"
                log.write_text(f"{shlex.join(command)}\n{result.stdout}", "utf-8", "surrogateescape")
                cause = _cause(result) + _odd_folder(self.folder, COMMON, Path(generated))
                raise BackendError(f"compiling {unit} for {toolchain.target} failed ({cause}); see {log}")


def _cause(result: subprocess.CompletedProcess[str]) -> str:
    if result.returncode == -signal.SIGKILL:
        return "the compiler was killed, perhaps for lack of memory"
    lines = result.stdout.splitlines() or ["no message"]
    return next((line for mark in ("No space left", "error") for line in lines if mark in line), lines[-1]).strip()


def _odd_folder(*folders: Path) -> str:
    """Vendors' compilers hand paths on to their own tools through a shell, or in lists with commas between."""
    for folder in folders:
        if odd := [letter for letter in str(folder) if letter in ",'\"$`\\"]:
            return f", perhaps for the {odd[0]!r} in {str(folder)!r}"
    return ""


def _binding_arguments() -> list[str]:
    import nanobind

    root, python = Path(nanobind.__file__).parent, Path(sysconfig.get_path("include"))
    if not (python / "Python.h").exists():
        raise BackendError("Python's headers are missing: install python3-dev (Debian, Ubuntu) or python3-devel")
    folders = [root / "include", root / "ext" / "robin_map" / "include", python]
    flags = ["-O1", "-DNDEBUG", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-fno-strict-aliasing"]
    sources = [COMMON / "binding.cpp", root / "src" / "nb_combined.cpp"]
    return [*flags, *(f"-I{folder}" for folder in folders), *map(str, sources), "-ldl"]

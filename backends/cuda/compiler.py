"""Finds an nvcc that works on this machine, the system's or pip's, and says how to call it."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from strata_core.runtime.interface import BackendError, Toolchain, cache_directory, find_compiler, published, run_tool

_OLDEST_CUDA = 12
_MEND = "install strata-core with its [cuda] extra"
_MISCOMPILING = re.compile(r"V13\.2\.(51|78)\b")  # these are reported to miscompile reads of an int's bytes for sm_120

# An nvcc fails on this if it does not know the architecture, the host's compiler, or the headers of libc or libstdc++.
_TRIAL = """
#include <cuda_fp16.h>
#include <cmath>
#include <memory>
#include <string>
__global__ void trial(__half* x) { *x = __float2half(sqrtf(__half2float(*x))); }
"""


def _candidates() -> list[str]:
    system = [Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin", "nvcc"), Path("nvcc")]
    places = list(map(str, [*system, *(Path(folder, "nvidia", "cu13", "bin", "nvcc") for folder in sys.path)]))
    first = find_compiler("STRATA_NVCC", places, _MEND)
    others = [] if os.environ.get("STRATA_NVCC") else filter(None, map(shutil.which, places))
    return list(dict.fromkeys([first, *others]))


def _banner(nvcc: str, driver: int | None) -> str:
    """Only the major version must suit the driver: see "Minor Version Compatibility" in NVIDIA's CUDA Compatibility."""
    banner = run_tool(nvcc, "--version")
    major = int(release[1]) if (release := re.search(r"release (\d+)", banner)) else 0
    if major < _OLDEST_CUDA:
        raise BackendError(f"{nvcc} is older than CUDA {_OLDEST_CUDA}")
    if driver and major > driver:
        raise BackendError(f"{nvcc} is CUDA {major} but the driver runs only {driver} until it is updated")
    return banner


def _survey(driver: int | None) -> tuple[dict[str, str], list[str]]:
    """Returns the banner of each nvcc that suits the driver, in order of preference, and why the others do not."""
    banners, refusals = {}, []
    for nvcc in _candidates():
        try:
            banners[nvcc] = _banner(nvcc, driver)
        except BackendError as error:
            refusals.append(str(error))
    return dict(sorted(banners.items(), key=lambda item: bool(_MISCOMPILING.search(item[1])))), refusals


def _remedy() -> str:
    return "unset STRATA_NVCC, or name another" if os.environ.get("STRATA_NVCC") else f"{_MEND}, or set STRATA_NVCC"


def clashes(driver: int | None) -> list[str]:
    banners, refusals = _survey(driver)
    return [] if banners else [f"{refusal}. To fix it, {_remedy()}" for refusal in refusals]


def _output(nvcc: str, *arguments: str) -> str:
    """Unlike `run_tool`, this waits however long a compile takes, and fails with the compiler's own complaint."""
    result = subprocess.run(
        [nvcc, *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, errors="replace"
    )
    if result.returncode:
        lines = result.stdout.strip().splitlines() or [f"exit status {result.returncode}"]
        complaint = next((line for line in lines if re.search(r"error|fatal|cannot find", line)), lines[-1])
        raise BackendError(f"{nvcc} fails ({' '.join(complaint.split())})")
    return result.stdout


def _recipe(nvcc: str, identity: str, host: str, architecture: str) -> Toolchain:
    # nvcc's own variables know its folders, even behind a link or a wrapper script.
    plan = _output(nvcc, "--dryrun", "-ccbin", host, "-c", "-x", "cu", os.devnull)
    if not (top := re.search(r"^#\$ TOP=(.*)$", plan, re.MULTILINE)):
        raise BackendError(f"{nvcc} does not know its toolkit's folder")
    root = Path(top[1].strip()).resolve()
    return Toolchain(
        target=f"cuda-{architecture}",
        identity=identity,
        folder=Path(__file__).parent,
        compile=[
            *(nvcc, "-ccbin", host, "-x", "cu", "-O3", "-shared", "-Xcompiler=-fPIC,-fvisibility=hidden"),
            # Machine code alone: a driver of an earlier minor version runs that, and would refuse the PTX.
            f"-gencode=arch={architecture.replace('sm', 'compute')},code={architecture}",
            "-fmad=false",  # kernels say where they fuse, so that every instantiation rounds alike
            "--expt-relaxed-constexpr",
            "--cudart=none",
        ],
        link=[f"-L{root / 'lib'}", f"-L{root / 'lib64'}", "-lcudart_static", "-ldl", "-lrt", "-lpthread"],
        host_compile=[host, f"-I{root / 'include'}"],
    )


def _compile_trial(recipe: Toolchain) -> None:
    try:
        with tempfile.TemporaryDirectory(prefix="strata-") as folder:
            source = Path(folder, "trial.cpp")
            source.write_text(_TRIAL)
            _output(*recipe.compile, "-std=c++17", str(source), "-o", str(source.with_suffix(".so")), *recipe.link)
    except OSError as error:
        raise BackendError(f"cannot try {recipe.compile[0]}: {error}") from None


def _choice_file(*circumstances: object) -> Path:
    """The file names the nvcc that passed the trial. A change to any compiler or to libc leads to another file."""
    key = repr([circumstances, os.confstr("CS_GNU_LIBC_VERSION"), _TRIAL])
    return cache_directory() / "compilers" / f"nvcc-{hashlib.sha256(key.encode()).hexdigest()[:16]}"


def toolchain(architecture: str, driver: int | None) -> Toolchain:
    if not re.fullmatch(r"sm_\d{2,3}", architecture):
        raise BackendError(f"{architecture!r} is not a CUDA architecture such as sm_90")
    host = find_compiler("CXX", ["g++"], "install g++")
    host_banner = run_tool(host, "--version")
    banners, refusals = _survey(driver)
    choice = _choice_file(banners, host, host_banner, architecture)
    with suppress(OSError):
        if (nvcc := os.fsdecode(choice.read_bytes())) in banners:
            return _recipe(nvcc, banners[nvcc] + host_banner, host, architecture)

    for nvcc, banner in banners.items():
        try:
            recipe = _recipe(nvcc, banner + host_banner, host, architecture)
            _compile_trial(recipe)
        except BackendError as error:
            refusals.append(str(error))
            continue
        with suppress(OSError):  # a read-only cache may still hold the kernels
            choice.parent.mkdir(parents=True, exist_ok=True)
            with published(choice) as draft:
                draft.write_bytes(os.fsencode(nvcc))
        return recipe
    raise BackendError(f"no nvcc compiles for {architecture} here: {'; '.join(refusals)}. To fix it, {_remedy()}")

"""Finds hipcc, or a clang++ and a ROCm for it to use, and says how to call it."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from strata_core.runtime.interface import BackendError, Toolchain, find_compiler, run_tool
from strata_rocm.targets import build_target, wave_widths

_USUAL_ROOT = "/opt/rocm"
_VERSION_HEADER = "include/hip/hip_version.h"
_MEND = "install ROCm's HIP development packages (rocm-hip-runtime-dev, or hipcc and libamdhip64-dev)"


@dataclass(frozen=True)
class _Installation:
    compiler: str
    root: Path

    def find(self, what: str, *patterns: str) -> Path:
        for pattern in patterns:
            if found := sorted(self.root.glob(pattern)):
                return found[-1]
        raise BackendError(f"{str(self.root)!r} lacks {what}: {_MEND}, or set ROCM_PATH")

    @property
    def runtime(self) -> Path:
        """The HIP runtime library, by its soname, which ends in the major version."""
        folders = ("lib", "lib64", "lib/*-linux-gnu")
        names = ("libamdhip64.so.[0-9][0-9]", "libamdhip64.so.[0-9]")
        return self.find("the HIP runtime", *(f"{folder}/{name}" for folder in folders for name in names))

    @property
    def header_version(self) -> str:
        text = self.find("HIP's headers", _VERSION_HEADER).read_text(errors="replace")
        return ".".join(re.findall(r"#define HIP_VERSION_(?:MAJOR|MINOR|PATCH) +(\d+)", text))

    @property
    def locating_flags(self) -> list[str]:
        """hipcc knows its own ROCm, and a plain clang must be told."""
        if Path(self.compiler).name.startswith("hipcc"):
            return []
        places = ("amdgcn", "lib/amdgcn", "lib/llvm/amdgcn", "lib/llvm/lib/clang/*/lib/amdgcn")
        bitcode = self.find("the device libraries", *(f"{place}/bitcode/ockl.bc" for place in places)).parent
        return [f"--rocm-path={self.root}", f"--rocm-device-lib-path={bitcode}", f"--hip-version={self.header_version}"]


def _likely_roots(compiler: str) -> Iterator[Path]:
    if (hipconfig := Path(compiler).with_name("hipconfig")).exists():  # sees through a wrapper script
        yield Path(run_tool(str(hipconfig), "--rocmpath").strip())
    yield from Path(compiler).resolve().parents
    yield Path(_USUAL_ROOT)


def _installation() -> _Installation:
    chosen = os.environ.get("ROCM_PATH")
    hipcc = f"{chosen or _USUAL_ROOT}/bin/hipcc"
    compiler = find_compiler("STRATA_HIPCC", [hipcc] if chosen else ["hipcc", hipcc], _MEND)
    roots = (root for root in _likely_roots(compiler) if (root / _VERSION_HEADER).exists())
    return _Installation(compiler, Path(chosen or next(roots, _USUAL_ROOT)).resolve())


def clashes(loaded: int | None) -> list[str]:
    """`loaded` is the major version of the runtime that numbers the devices."""
    runtime = _installation().runtime
    if loaded is None or runtime.suffix == f".{loaded}":
        return []
    return [f"hip-python loads HIP {loaded}, but kernels link to {runtime}: set ROCM_PATH to the one to use"]


def toolchain(architecture: str, subgroup_width: int) -> Toolchain:
    target = build_target(architecture)
    if subgroup_width not in (32, 64):
        raise BackendError(f"AMD GPUs run waves of 32 or 64, not {subgroup_width!r}")
    usual_width = wave_widths(target)[0]
    width = max(subgroup_width, usual_width)
    rocm, host = _installation(), find_compiler("CXX", ["g++"], "install g++")
    headers, runtime = [f"-I{rocm.root / 'include'}", "-D__HIP_PLATFORM_AMD__"], rocm.runtime
    versions = [rocm.header_version, runtime.resolve().name]
    return Toolchain(
        target=f"rocm-{target}-wave{width}",
        identity=" ".join([*versions, run_tool(rocm.compiler, "--version"), run_tool(host, "--version")]),
        folder=Path(__file__).parent,
        compile=[
            *(rocm.compiler, *rocm.locating_flags, *headers, "-x", "hip", f"--offload-arch={target}"),
            *("-O3", "-shared", "-fPIC", "-fvisibility=hidden", f"-DSTRATA_WAVE={width}"),
            *(["-mwavefrontsize64"] if width != usual_width else []),
            "-ffp-contract=off",  # kernels say where they fuse, so that every instantiation rounds alike
            "-fno-strict-aliasing",  # they read one buffer as bytes, words and floats
        ],
        link=[f"-L{runtime.parent}", f"-l:{runtime.name}", f"-Wl,-rpath,{runtime.parent}", "-lpthread"],
        host_compile=[host, *headers],
        environment={"HIP_PLATFORM": "amd"},  # or hipcc may choose nvcc where it finds one
    )

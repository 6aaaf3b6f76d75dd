"""Finds icpx, checks that it goes with dpctl's runtime, and says how to call it."""

import os
import re
import sys
from importlib import metadata
from pathlib import Path

from strata_core.runtime.interface import BackendError, Toolchain, find_compiler, run_tool


def _icpx() -> tuple[str, str]:
    oneapi = Path(os.environ.get("ONEAPI_ROOT", "/opt/intel/oneapi"), "compiler", "latest", "bin", "icpx")
    remedy = "install Intel's oneAPI DPC++ compiler 2025.3 (on conda-forge, dpcpp_impl_linux-64=2025.3.2)"
    icpx = find_compiler("STRATA_ICPX", ["icpx", Path(sys.prefix, "bin", "icpx"), oneapi], remedy)
    return icpx, run_tool(icpx, "--version")


def version_clashes(banner: str, runtime: str) -> list[str]:
    """libsycl changes its ABI each year, and code from a later release may need what an earlier runtime lacks."""
    compiler, loaded = (re.search(r"\b(20\d\d)\.(\d+)", text) for text in (banner, runtime))
    if not compiler or not loaded or (compiler[1] == loaded[1] and int(compiler[2]) <= int(loaded[2])):
        return []
    return [
        f"icpx is {compiler[0]} but dpctl runs on intel-sycl-rt {loaded[0]}: install icpx {loaded[0]}, "
        "or for icpx 2025.3 install strata-core with its [sycl] extra"
    ]


def _clashes(banner: str) -> list[str]:
    try:
        return version_clashes(banner, metadata.version("intel-sycl-rt"))
    except metadata.PackageNotFoundError:  # the runtime is then the compiler's own
        return []


def clashes() -> list[str]:
    return _clashes(_icpx()[1])


def toolchain(architecture: str, subgroup_width: int) -> Toolchain:
    icpx, banner = _icpx()
    if found := _clashes(banner):
        raise BackendError(found[0])
    root = Path(icpx).resolve().parent.parent
    has_xmx = (architecture, subgroup_width) == ("xe2", 16)  # the engines' own width; see tile.h
    return Toolchain(
        target=f"sycl-subgroup{subgroup_width}{'-xmx' * has_xmx}",
        identity=banner,
        folder=Path(__file__).parent,
        compile=[
            *(icpx, "-fsycl", "-fsycl-device-code-split=per_kernel", "-O2", "-shared", "-fPIC"),
            *("-fvisibility=hidden", "-fno-strict-aliasing", f"-DSTRATA_SUBGROUP={subgroup_width}"),
            *(["-DSTRATA_XMX"] if has_xmx else []),
            "-fp-model=precise",
            "-ffp-contract=off",  # kernels say where they fuse, so that every instantiation rounds alike
        ],
        link=[f"-Wl,-rpath,{Path(sys.prefix, 'lib')}:{root / 'lib'}"],
        host_compile=[icpx, "-fsycl"],
    )

"""Lists SYCL devices through dpctl."""

import os
import sys
from pathlib import Path
from typing import Any

from strata_core.runtime.interface import BackendError, Device
from strata_sycl import descriptors


def sycl_devices() -> list[Any]:
    # pip puts the OpenCL runtime for processors in the environment, where the loader does not look.
    if (processor := Path(sys.prefix, "lib", "libintelocl.so")).exists():
        os.environ.setdefault("OCL_ICD_FILENAMES", str(processor))
    # SYCL_CACHE_PERSISTENT stays as the user has it. With 1, libsycl 2025.3 can crash while it sorts the device images
    # of a library that was loaded at run time (intel/llvm#22853).
    try:
        import dpctl
    except ImportError as error:
        raise BackendError(f"dpctl cannot be imported ({error}): install strata-core with its [sycl] extra") from None
    usable = [found for found in dpctl.get_devices() if found.has_aspect_usm_device_allocations]
    # A GPU is listed once for each driver, and Level Zero is the one with graphs.
    level_zero = {found.name for found in usable if found.backend.name == "level_zero"}
    return [found for found in usable if found.backend.name == "level_zero" or found.name not in level_zero]


def _gpu_architecture(found: Any) -> str:
    # An Intel GPU's value is its IP version, shifted by a byte: 10 bits of major version, 8 of minor, 14 of revision.
    major, minor = divmod(descriptors.architecture(found) >> 22, 256)
    if major in (20, 30):  # Xe3 takes the table and the matrix tile of Xe2
        return "xe2"
    return "xe_hpg" if major == 12 and minor in (55, 56, 57) else "intel_gpu"


def _describe(index: int, found: Any) -> Device:
    return Device(
        index,
        found.name.strip(),
        _gpu_architecture(found) if found.is_gpu else "spir64",
        unified_memory=not found.is_gpu or descriptors.has_host_memory(found),
        subgroup_widths=tuple(width for width in (16, 32) if width in found.sub_group_sizes),
        max_allocation=found.max_mem_alloc_size,
        is_gpu=found.is_gpu,
    )


def devices() -> list[Device]:
    described = [_describe(index, found) for index, found in enumerate(sycl_devices())]
    if usable := [device for device in described if device.subgroup_widths]:
        return usable
    raise BackendError("no SYCL device with sub-groups of 16 or 32: install Intel's GPU driver (libze-intel-gpu1)")

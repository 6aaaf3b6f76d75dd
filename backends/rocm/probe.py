"""Lists GPUs through the HIP runtime."""

import os
from pathlib import Path
from typing import Any

from strata_core.runtime.interface import BackendError, Device
from strata_rocm.targets import build_target, wave_widths

# These exist only in APUs, so they have unified memory whether or not a runtime says so.
_APUS = frozenset(f"gfx{n}" for n in ("902", "909", "90c", 1013, 1033, 1035, 1036, 1103, 1150, 1151, 1152, 1153))
_PCI_DEVICES = Path("/sys/bus/pci/devices")


def _hip() -> Any:
    try:
        from rocm.bindings import hip
    except ImportError:
        try:
            from hip import hip  # before hip-python 10
        except ImportError:
            raise BackendError("hip-python is not installed: install strata-core with its [rocm] extra") from None
    return hip


def _call(function: Any, *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except (RuntimeError, OSError) as error:  # hip-python opens the library, and finds each function, on first use
        raise BackendError(
            f"cannot load the HIP runtime ({error}): install ROCm 6 or later, or set ROCM_PATH"
        ) from None


def runtime_version() -> int | None:
    """The major version of the runtime that hip-python loads, or None if there is none."""
    try:
        status, version = _call(_hip().hipRuntimeGetVersion)
    except BackendError:
        return None
    return None if status else int(version) // 10_000_000


def _describe(hip: Any, index: int) -> Device:
    try:
        status, properties = _call(hip.hipGetDeviceProperties, index)
    except TypeError:  # older releases fill the caller's structure
        properties = hip.hipDeviceProp_t()
        (status,) = _call(hip.hipGetDeviceProperties, properties, index)
    if status:
        raise BackendError(f"the HIP runtime failed to describe GPU {index} ({status.name})")
    target = build_target(_text(properties.gcnArchName))
    is_apu = bool(properties.integrated) or target in _APUS
    carved_out = is_apu and _allocates_from_a_carve_out(properties)
    name = _text(properties.name) or target
    return Device(index, name, target, is_apu and not carved_out, wave_widths(target), has_carve_out=carved_out)


def _allocates_from_a_carve_out(properties: Any) -> bool:
    """amdgpu serves an APU's allocations from the GTT, which is the host's RAM, unless the carve-out is as large."""
    folder = _PCI_DEVICES / f"{properties.pciDomainID:04x}:{properties.pciBusID:02x}:{properties.pciDeviceID:02x}.0"
    try:
        vram, gtt = (int((folder / f"mem_info_{pool}_total").read_text()) for pool in ("vram", "gtt"))
    except OSError:  # WSL2 has no amdgpu. A GPU with more memory than the host cannot be using the host's.
        return bool(properties.totalGlobalMem > os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE"))
    return vram >= gtt


def _text(field: bytes | str) -> str:
    return (field if isinstance(field, str) else field.decode(errors="replace")).split("\0")[0]


def devices() -> list[Device]:
    hip = _hip()
    status, count = _call(hip.hipGetDeviceCount)
    if status or not count:
        raise BackendError(
            f"the HIP runtime finds no AMD GPU ({status.name}): install the amdgpu driver, "
            "join the render and video groups, and check rocminfo"
        )
    return [_describe(hip, index) for index in range(count)]

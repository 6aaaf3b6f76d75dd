"""Lists GPUs through the NVIDIA driver, without creating a context."""

from typing import Any

from strata_core.runtime.interface import BackendError, Device


def _driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError:
        raise BackendError("cuda-python is not installed: install strata-core with its [cuda] extra") from None
    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError):
        raise BackendError("no NVIDIA driver found (libcuda.so.1): install version 580 or later") from None
    if int(status):
        raise BackendError(f"the NVIDIA driver has no usable GPU ({status.name}): check nvidia-smi")
    return driver


def _value(result: tuple[Any, Any]) -> Any:
    status, value = result
    if int(status):
        raise BackendError(f"the NVIDIA driver failed to describe a GPU ({status.name})")
    return value


def driver_version() -> int | None:
    """The newest major version of CUDA that the driver runs, or None without a driver."""
    try:
        return int(_value(_driver().cuDriverGetVersion())) // 1000
    except BackendError:
        return None


def devices() -> list[Device]:
    driver = _driver()
    attributes = driver.CUdevice_attribute

    def describe(index: int) -> Device:
        handle = _value(driver.cuDeviceGet(index))
        major, minor, integrated = (
            _value(driver.cuDeviceGetAttribute(getattr(attributes, f"CU_DEVICE_ATTRIBUTE_{name}"), handle))
            for name in ("COMPUTE_CAPABILITY_MAJOR", "COMPUTE_CAPABILITY_MINOR", "INTEGRATED")
        )
        name = _value(driver.cuDeviceGetName(256, handle)).split(b"\0")[0].decode()
        return Device(index, name, f"sm_{major}{minor}", unified_memory=bool(integrated))

    return [describe(index) for index in range(_value(driver.cuDeviceGetCount()))]

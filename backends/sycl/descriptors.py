"""Asks a device what dpctl does not pass on, by calling `sycl::device::get_info` in the libsycl that dpctl loaded.

The two instantiations are exported, and so are part of libsycl's ABI. Each takes only `this`, and returns a number.
"""

import ctypes
from typing import Any

from strata_core.runtime.interface import BackendError

_GET_INFO = (
    "_ZNK4sycl3_V16device13get_info_implINS0_{descriptor}EEENS0_6detail11ABINeutralTINS{detail}_"
    "19is_device_info_descIT_E11return_typeEE4typeEv"
)
_ARCHITECTURE = _GET_INFO.format(descriptor="3ext6oneapi12experimental4info6device12architecture", detail=9)
_HOST_UNIFIED_MEMORY = _GET_INFO.format(descriptor="4info6device19host_unified_memory", detail=6)


def _get_info(device: Any, symbol: str, result: type) -> int:
    from dpctl import _sycl_device

    try:  # a library's handle also finds the symbols of those that it links
        function = ctypes.CDLL(_sycl_device.__file__)[symbol]
    except AttributeError:
        raise BackendError("dpctl loaded an unknown libsycl: install strata-core with its [sycl] extra") from None
    function.argtypes, function.restype = [ctypes.c_void_p], result
    return int(function(device.addressof_ref()))


def architecture(device: Any) -> int:
    """Returns a value of the enumeration in sycl/ext/oneapi/experimental/device_architecture.def."""
    return _get_info(device, _ARCHITECTURE, ctypes.c_uint64)


def has_host_memory(device: Any) -> bool:
    """Level Zero answers from ZE_DEVICE_PROPERTY_FLAG_INTEGRATED, and OpenCL from CL_DEVICE_HOST_UNIFIED_MEMORY."""
    return bool(_get_info(device, _HOST_UNIFIED_MEMORY, ctypes.c_bool))

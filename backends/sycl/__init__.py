"""The plugin for Intel GPUs, and any other SYCL device."""

from typing import Any

from strata_common import GPU_IMPLEMENTATIONS
from strata_core.runtime.interface import Device, Place, Plugin, Runtime, Settings, Toolchain
from strata_sycl import compiler, probe


class SyclPlugin(Plugin):
    name = "sycl"
    interface_version = 2
    implementations = GPU_IMPLEMENTATIONS
    is_asynchronous = True

    def devices(self) -> list[Device]:
        return probe.devices()

    def toolchain(self, architecture: str, subgroup_width: int) -> Toolchain:
        return compiler.toolchain(architecture, subgroup_width)

    def runtime(self, module: Any, device: Device, settings: Settings) -> Runtime:
        found = probe.sycl_devices()[device.index]  # must outlive the call, which copies what it points to
        return self.native_runtime(module, found.addressof_ref(), settings.integer("RING_THREADS"), settings)

    def can_read(self, device: Device, place: int, number: int) -> bool:
        return place == Place.ONEAPI  # libraries number devices in their own ways, so queue.h compares the devices

    def clashes(self) -> list[str]:
        return compiler.clashes()


plugin = SyclPlugin()

"""The plugin for AMD GPUs."""

from strata_common import GPU_IMPLEMENTATIONS
from strata_core.runtime.interface import Device, Place, Plugin, Toolchain
from strata_rocm import compiler, probe


class RocmPlugin(Plugin):
    name = "rocm"
    interface_version = 2
    implementations = GPU_IMPLEMENTATIONS
    is_asynchronous = True

    def devices(self) -> list[Device]:
        return probe.devices()

    def toolchain(self, architecture: str, subgroup_width: int) -> Toolchain:
        return compiler.toolchain(architecture, subgroup_width)

    def can_read(self, device: Device, place: int, number: int) -> bool:
        return place == Place.ROCM and number == device.index

    def clashes(self) -> list[str]:
        return compiler.clashes(probe.runtime_version())


plugin = RocmPlugin()
